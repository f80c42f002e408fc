"""tsr-cutlass run on .npy files: its types, and its outputs."""

import errno
import os
import pickle
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tsr_cutlass import Report
from tsr_cutlass.testing import assert_close

RUN = "run A.npy B.npy --backend numpy"


@pytest.fixture
def operands():
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape, np.float32) for shape in ((200, 100), (100, 300)))
    np.save("A.npy", a)
    np.save("B.npy", b)
    return a, b


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_run_writes_the_product_and_the_map(succeeds, operands, backend, folder):
    pytest.importorskip("matplotlib")
    out = succeeds(f"run A.npy B.npy --tau 1e-5 -o D.npy --plot map.png --backend {backend}").out
    assert "6 of 6 tiles recovered" in out
    assert_close(np.load("D.npy"), *operands, tau=1e-5)
    assert Path("map.png").read_bytes().startswith(b"\x89PNG")
    assert set(contents(folder)) == {"A.npy", "B.npy", "D.npy", "map.png"}


def test_run_without_outputs_only_reports(succeeds, operands, folder):
    assert "0 of 6 tiles recovered" in succeeds(f"{RUN} --tau 2e-3").out
    assert set(contents(folder)) == {"A.npy", "B.npy"}


def test_run_is_as_accurate_as_fp32_by_default(succeeds, operands):
    out = succeeds(f"{RUN} -o D.npy").out
    assert "wrote D.npy, at tau=0\n" in out and "not tau" not in out
    assert_close(np.load("D.npy"), *operands, tau=0)


@pytest.mark.parametrize(("k", "options"), [(100, ""), (8, ""), (8, "--tau 2e-3")])
def test_the_map_has_scores_where_no_first_pass_ran(
    succeeds, operands, backend, monkeypatch, k, options
):
    blank, drawn = pytest.importorskip("matplotlib.figure").Figure((1, 1)), []
    monkeypatch.setattr(Report, "plot", lambda x, ax: drawn.append(x) or blank)
    np.save("A.npy", operands[0][:, :k])
    np.save("B.npy", operands[1][:k])
    succeeds(f"run A.npy B.npy --plot map.png --backend {backend} {options}")
    (report,) = drawn
    assert ((report.scores > 1e-4) & (report.scores < 2e-3)).all() and report.recovered.all()


@pytest.mark.parametrize("options", ["", "--tau 0 --recovery fp32"])
@pytest.mark.parametrize(
    ("dtype", "top"), [("int8", 127), ("uint8", 255), ("int16", 2**15), ("int64", 2**21)]
)
def test_a_product_of_integers_is_exact(succeeds, backend, dtype, top, options):
    a, b = np.random.default_rng(0).integers(top // 2, top, (2, 40, 2000))
    np.save("A.npy", a.astype(dtype))
    np.save("B.npy", b.T.astype(dtype))
    assert "exactly" in succeeds(f"run A.npy B.npy -o D.npy --backend {backend} {options}").out
    np.testing.assert_array_equal(np.load("D.npy").astype(np.int64), a @ b.T)


def test_integers_whose_sums_float64_would_round_are_refused(succeeds, fails):
    np.save("A.npy", [[2**52, 1, -(2**52)]])
    np.save("B.npy", [[1], [2**40], [0]])  # large entries that never meet
    succeeds(f"{RUN} -o D.npy")
    np.save("B.npy", [[2], [1], [2]])
    assert "float64 is exact only below 2**53" in fails(f"{RUN} -o D.npy")
    assert np.load("D.npy") == 2**52 + 2**40
    succeeds(f"{RUN} --tau 1e-9")


def test_run_reads_any_byte_order_and_layout(succeeds, operands):
    a, b = operands
    np.save("A.npy", np.asfortranarray(a.astype(">f4")))
    succeeds(f"{RUN} -o D.npy")
    assert_close(np.load("D.npy"), a, b)


@pytest.mark.parametrize(
    ("dtype", "largest", "result"),
    [
        ("bool", 1, "float32"),
        ("int8", 127, "float32"),
        ("uint8", 255, "float32"),
        (">i2", 2**15 - 1, "float32"),
        ("uint16", 2**16 - 1, "float32"),
        ("int32", 2**31 - 1, "float64"),
        ("uint32", 2**32 - 1, "float64"),
        ("int64", -(2**63), "float64"),
        ("uint64", 2**64 - 2**11, "float64"),
        ("longdouble", np.nan, "float64"),
        ("clongdouble", 1.5 + 2j, "complex128"),
    ],
)
def test_run_converts_ordinary_types_without_loss(dtype, largest, result, succeeds):
    a = np.array([[largest], [1], [0]], dtype)
    np.save("A.npy", a)
    np.save("B.npy", np.ones((1, 1), np.float32))
    assert f"(3, 1) {result}" in succeeds(f"{RUN} --tau 0 -o D.npy").out
    np.testing.assert_array_equal(np.load("D.npy").astype(dtype), a)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_the_conversion_suggested_for_raw_bytes_works(dtype, fails, succeeds, operands):
    a, b = operands[0], operands[1].astype(dtype)
    np.save("B.npy", b)
    cure = fails(RUN).rpartition(" use ")[2]
    np.save("B.npy", eval(cure, {"B": np.load("B.npy"), "ml_dtypes": ml_dtypes}))
    succeeds(f"{RUN} -o D.npy")
    assert_close(np.load("D.npy"), a, b)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_run_reads_every_version_of_the_format(version, succeeds, operands):
    with open("A.npy", "wb") as file:
        np.lib.format.write_array(file, operands[0], version)
    succeeds(f"{RUN} -o D.npy")
    assert_close(np.load("D.npy"), *operands)


def test_run_replaces_a_file_through_its_link_and_keeps_its_mode(succeeds, operands):
    Path("kept").touch(0o600)
    Path("D.npy").symlink_to("kept")
    succeeds(f"{RUN} -o D.npy")
    assert_close(np.load("kept"), *operands)
    assert Path("D.npy").is_symlink() and Path("kept").stat().st_mode & 0o777 == 0o600


def claiming(**claims):
    def write(path):
        with open(path, "wb") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (100, 5)} | claims
            np.lib.format.write_array_header_1_0(file, header)
            file.write(bytes(2000))

    return write


def from_a_later_format(path):
    claiming()(path)
    path.write_bytes(path.read_bytes().replace(b"NUMPY\x01", b"NUMPY\x09"))


def archive(path):
    with open(path, "wb") as file:
        np.savez(file, a=np.ones(3))


BAD_FILES = {
    "missing": (Path.unlink, "B.npy: No such file"),
    "folder": (lambda path: (path.unlink(), path.mkdir()), "B.npy: Is a directory"),
    "empty": (lambda path: os.truncate(path, 0), "B.npy is truncated"),
    "cut header": (lambda path: os.truncate(path, 40), "B.npy is truncated"),
    "cut data": (lambda path: os.truncate(path, 1000), "B.npy is truncated"),
    "huge header": (claiming(shape=(2**24, 2**24)), "B.npy is truncated"),
    "negative size": (claiming(shape=(-1, 5)), "B.npy is truncated or damaged"),
    "endless size": (claiming(shape=(0, 2**70)), "B.npy is truncated or damaged"),
    "boolean size": (claiming(shape=(True, 5)), "B.npy is truncated or damaged"),
    "no type": (claiming(descr=()), "B.npy is truncated or damaged"),
    "later format": (from_a_later_format, "B.npy is truncated or damaged"),
    "raw bytes": (claiming(descr="V4"), "B.npy holds |V4, which is not a type of number"),
    "pickle": (lambda path: path.write_bytes(pickle.dumps(np.ones(3))), "B.npy is a pickle"),
    "objects": (lambda path: np.save(path, np.array([{}])), "B.npy holds pickled objects"),
    "archive": (archive, "B.npy is an archive"),
    "text": (lambda path: path.write_text("1, 2\n3, 4\n"), "B.npy is not a .npy file"),
    "shape": (lambda path: np.save(path, np.ones((99, 5), "f4")), "B has 99 rows"),
    "rounded": (
        lambda path: np.save(path, np.ones((100, 5), "i8") + 2**53),
        "int64 9007199254740993",
    ),
    "largest": (lambda path: np.save(path, np.full((100, 5), 2**64 - 1, "u8")), "would change"),
    "long double": (lambda path: np.save(path, np.ones((100, 5), "g") / 3), "float64 would change"),
    "strings": (lambda path: np.save(path, np.full((100, 5), "x")), "not a type of number"),
    "records": (lambda path: np.save(path, np.ones((100, 5), "i1,i1")), "not a type of number"),
    "e5m2": (lambda path: np.save(path, np.ones(100, ml_dtypes.float8_e5m2)), "save it as float32"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_named_and_the_output_kept(kind, fails, operands, folder):
    spoil, cause = BAD_FILES[kind]
    spoil(Path("B.npy"))
    Path("D.npy").write_text("earlier")
    before = contents(folder)
    assert cause in fails(f"{RUN} -o D.npy")
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("outputs", "cause"),
    [
        ("-o D.npy --plot absent/map.png", "cannot write absent/map.png"),
        ("-o absent/D.npy --plot map.png", "cannot write absent/D.npy"),
        ("-o . --plot map.png", "not a writable file"),
        *((f"-o D.{x}", "end it in .npy, .npz") for x in ("csv", "npy.gz", "npz:W")),
        ("-o map.png", "end it in .npy"),
        ("-o ./B.npy", "B.npy is an input"),
        ("-o D.npy --plot map.txt", "end it in .png"),
        ("-o map.png --plot ./map.png", "its own file"),
        ("-o D.npy --plot map.png", "cannot write map.png: No space left"),
    ],
)
def test_one_bad_output_keeps_both(outputs, cause, fails, operands, folder, monkeypatch):
    def no_room(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(pytest.importorskip("matplotlib.figure").Figure, "savefig", no_room)
    for name in "D.npy", "map.png":
        Path(name).write_text("earlier")
    before = contents(folder)
    assert cause in fails(f"{RUN} {outputs}")
    assert contents(folder) == before


def test_a_plot_without_matplotlib_names_it(fails, operands, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    assert "pip install matplotlib" in fails(f"{RUN} -o D.npy --plot map.png")
    assert not Path("D.npy").exists()
