"""The formats that tsr-cutlass run reads and writes."""

import bz2
import gzip
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse

from tsr_cutlass import Plan
from tsr_cutlass._cli.formats import matlab

W = np.array([[1.5, 0, -2], [0, 0.25, 3]], np.float32)  # exact in bfloat16 and FP8
BANNER = "%%MatrixMarket matrix"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def read(succeeds):
    """What the command takes a source to hold: its product with an identity."""

    def run(source, columns=3):
        np.save("I.npy", np.eye(columns, dtype=np.float32))
        succeeds(f"run {source} I.npy -o D.npy --backend numpy")
        return np.load("D.npy")

    return run


@pytest.fixture
def refusal(fails):
    return lambda source: fails(f"run {source} {source} --backend numpy")


def same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_a_name_picks_an_array_and_errors_list_the_names(read, refusal):
    np.savez_compressed("m.npz", w=W.astype(">f4", order="F"), b=2 * W, notes=np.array([{}]))
    same(read("m.npz:w"), W)
    assert refusal("m.npz").endswith("holds 3 arrays: pick one with m.npz:NAME, from w, b, notes")
    assert "no arrays named x: pick one with m.npz:NAME, from w, b" in refusal("m.npz:x")
    assert "m.npz:notes holds pickled objects" in refusal("m.npz:notes")
    assert "drop :w" in refusal("I.npy:w")
    np.savez("none.npz")
    assert "holds no array" in refusal("none.npz")


def test_colons_and_capitals(read):
    Path("12:30").mkdir()
    np.savez("m.npz", **{"dense/kernel:0": W})
    Path("m.npz").rename("12:30/a:b.NPZ")
    same(read("12:30/a:b.NPZ"), W)
    same(read("12:30/a:b.NPZ:dense/kernel:0"), W)


@pytest.mark.parametrize("layout", ["csr", "coo", "dia"])
def test_scipys_sparse_archives(read, layout):
    scipy.sparse.save_npz("s.npz", scipy.sparse.coo_array(W).asformat(layout))
    same(read("s.npz"), W)


def test_pytorch_checkpoints(read, refusal, torch):
    w = torch.from_numpy(W)
    state = {
        "parameter": torch.nn.Parameter(w),
        "bfloat16": w.bfloat16(),
        "fp8": w.to(torch.float8_e4m3fn),
        "sparse": w.to_sparse(),
        "view": w.T.contiguous().T,
    }
    torch.save({"epoch": 3, "model": state, "moments": [{0: w}]}, "last.ckpt")
    for name in *(f"model.{x}" for x in state), "moments.0.0":
        same(read(f"last.ckpt:{name}"), W)
    assert "from model.parameter, model.bfloat16" in refusal("last.ckpt")
    torch.save((1j * w).conj(), "old.pth", _use_new_zipfile_serialization=False)
    same(read("old.pth"), -1j * W)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_tensors_that_numpy_cannot_view(read, refusal, torch):
    w = torch.from_numpy(W)
    torch.save({"half": (1j * w).chalf(), "meta": w.to("meta"), "step": torch.tensor(3)}, "m.pt")
    same(read("m.pt:half"), 1j * W)
    assert "m.pt:meta is a meta tensor" in refusal("m.pt:meta")
    assert refusal("m.pt:step").endswith("m.pt:step is a scalar: pass a vector or a matrix")


def test_a_pickles_code_is_not_run(refusal, torch, monkeypatch):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"w": torch.ones(2, 2), "x": MakesAFolder()}, "code.pt")
    assert "mkdir object, which could run code" in refusal("code.pt:w")
    assert not Path("ran").exists()
    torch.save(torch.nn.Linear(2, 2), "model.pt")
    assert "model.state_dict()" in refusal("model.pt")


def test_safetensors_in_types_that_numpy_lacks(read, refusal, torch):
    types = {"a": torch.float32, "b": torch.bfloat16, "c": torch.float8_e5m2}
    tensors = {name: torch.tensor(W).to(dtype) for name, dtype in types.items()}
    pytest.importorskip("safetensors.torch").save_file(tensors, "m.safetensors")
    for name in types:
        same(read(f"m.safetensors:{name}"), W)
    assert "from a, b, c" in refusal("m.safetensors")


def test_matlab_variables(read, refusal):
    sparse = scipy.sparse.csc_array(W.astype(float))
    cell = np.array([W, 1], object)
    saved = {"z": 1j * W, "row": W[0], "Problem": {"A": sparse, "title": "text"}, "cell": cell}
    scipy.io.savemat("m.mat", saved, do_compression=True)
    same(read("m.mat:z"), 1j * W)
    same(read("m.mat:row"), W[:1])
    same(read("m.mat:Problem.A"), W.astype(float))
    assert refusal("m.mat").endswith("from z, row, Problem.A, cell")
    assert "m.mat:cell is a cell" in refusal("m.mat:cell")


def test_matlab_doubles_that_are_stored_as_bytes(read):
    scipy.io.savemat("m.mat", {"a": np.eye(3, dtype=np.uint8)})
    saved = bytearray(Path("m.mat").read_bytes())
    saved[144] = 6  # the variable's class becomes double, as MATLAB saves eye(3)
    Path("m.mat").write_bytes(saved)
    same(read("m.mat"), np.eye(3))


def test_text_and_plain_hdf5_are_not_called_damaged(refusal):
    Path("octave.mat").write_text("# name: A\n# type: matrix\n# rows: 1\n# columns: 2\n 1 2\n")
    np.savetxt("ascii.mat", W)
    for name in "octave.mat", "ascii.mat":
        assert "is text" in refusal(name) and "-v7" in refusal(name)
    pytest.importorskip("h5py").File("plain.mat", "w").close()
    assert "is plain HDF5" in refusal("plain.mat")


def test_matlab_version_7_3(read, refusal):
    def mark(node, kind):
        node.attrs["MATLAB_class"] = np.bytes_(kind)
        return node

    pairs, csc = np.rec.fromarrays([W.T, 2 * W.T], names="real,imag"), scipy.sparse.csc_array(W)
    with pytest.importorskip("h5py").File("m.mat", "w", userblock_size=512) as file:
        file.create_group("#refs#")
        mark(file.create_dataset("title", data=np.ones(4, "u2")), "char")
        mark(file.create_dataset("text", data=np.ones(6, "u4")), "string")
        mark(file.create_dataset("w", data=W.T), "single")
        mark(file.create_dataset("z", data=pairs), "single")
        sparse = mark(mark(file.create_group("s"), "struct").create_group("A"), "double")
        sparse.attrs["MATLAB_sparse"] = np.uint64(2)
        sparse["data"] = csc.data.astype(float)
        sparse["ir"], sparse["jc"] = csc.indices.astype("u8"), csc.indptr.astype("u8")
    with open("m.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    same(read("m.mat:w"), W)
    same(read("m.mat:z"), W + 2j * W)
    same(read("m.mat:s.A"), W.astype(float))
    assert refusal("m.mat").endswith("from s.A, text, w, z")
    assert "or an object" in refusal("m.mat:text")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "a.mtx",
            "array real general\r\n% 1,5 D\r\n2 2\r\n1\r\n-.5\r\n3E0\r\n4. ",
            [[1, 3], [-0.5, 4]],
        ),
        ("a.MTX.GZ", "coordinate real symmetric\n2 2 1\n2 1 0.1\n", [[0, 0.1], [0.1, 0]]),
        ("a.mtx", "array real symmetric\n\n2 2\n+1e+1\n\n\t+2\n3\n", [[10, 2], [2, 3]]),
        ("a.mtx", "array real skew-symmetric\n2 2\n5\n", [[0, -5], [5, 0]]),
        ("a.mtx", "coordinate real Symmetric\n2 2 2\n1 1 1\n1 2 +3\n", [[1, 3], [3, 0]]),
        ("a.mtx", "coordinate real symmetric\n2 2 0\n", np.zeros((2, 2))),
        ("a.mtx", "array real general\n0 2\n", np.zeros((0, 2))),
        ("a.mtx.bz2", "coordinate pattern general\n2 2 1\n1 2\n", [[0, 1], [0, 0]]),
        ("a.mm", "coordinate integer skew-symmetric\n2 2 1\n2 1 7\n", [[0, -7], [7, 0]]),
        ("a.mtx", "coordinate complex hermitian\n2 2 1\n2 1 0 1\n", [[0, -1j], [1j, 0]]),
    ],
)
def test_matrix_market(read, name, text, expected):
    compress = {".GZ": gzip.compress, ".bz2": bz2.compress}.get(Path(name).suffix, bytes)
    Path(name).write_bytes(compress(f"{BANNER} {text}".encode()))
    np.testing.assert_array_equal(read(name, 2), expected)


@pytest.mark.parametrize(("field", "word"), [("real", "1,5"), ("real", "1D+3"), ("integer", "1.5")])
def test_matrix_market_numbers_that_would_be_misread(refusal, field, word):
    Path("a.mtx").write_text(f"{BANNER} coordinate {field} general\n1 1 1\n1 1 {word}\n")
    assert f"a.mtx has '{word}' on line 3" in refusal("a.mtx")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("array real symmetric\n2 2\n1\n2\n", "has 2 entries, and its symmetric matrix needs 3"),
        ("array real skew-symmetric\n2 2\n", "has 0 entries"),
        ("array complex hermitian\n2 2\n1 0\n2 1\n", "has 2 entries"),
        ("array real general\n2 1\n1 2\n3 4\n", "must be 1, and it is 2"),
        ("coordinate real general\n2 2 1\n1 1 1 5\n", "must be 3, and it is 4"),
        ("coordinate pattern general\n2 2 1\n1 1 5\n", "must be 2, and it is 3"),
        ("coordinate real general\n2 2 1\n1 2.0 7\n", "'2.0' on line 3, which is not an index"),
        ("coordinate real symmetric\n2 2 2\n1 2 2\n2 1 2\n", "lists both (2, 1) and (1, 2)"),
        ("coordinate real symmetric\n3 2 1\n2 1 1\n", "3 rows and 2 columns"),
    ],
)
def test_matrix_market_entries_that_contradict_the_header(refusal, text, cause):
    Path("a.mtx").write_text(f"{BANNER} {text}")
    assert cause in refusal("a.mtx")


def test_a_sparse_matrix_too_large_to_make_dense(refusal):
    Path("a.mtx").write_text(f"{BANNER} coordinate real general\n{2**28} {2**28} 1\n1 1 1\n")
    assert "a.mtx does not fit in memory as a dense array" in refusal("a.mtx")


READERS = {
    "D.npz": lambda path: np.load(path)["D"],
    "D.pt": lambda path: sys.modules["torch"].load(path).numpy(),
    "D.safetensors": lambda path: sys.modules["safetensors.numpy"].load_file(path)["D"],
    "D.MAT": lambda path: scipy.io.loadmat(path)["D"],
    "D.mtx": scipy.io.mmread,
    "D.mtx.gz": scipy.io.mmread,
    "D.mtx.bz2": scipy.io.mmread,
}


@pytest.mark.parametrize("name", READERS)
def test_each_format_is_written_and_refused_when_cut_short(name, read, succeeds, refusal):
    if package := {"D.pt": "torch", "D.safetensors": "safetensors"}.get(name):
        pytest.importorskip(package)
    np.save("A.npy", W / 7)
    expected = read("A.npy")
    succeeds(f"run A.npy I.npy -o {name} --backend numpy")
    np.testing.assert_array_equal(READERS[name](name), expected)
    assert set(os.listdir()) == {"A.npy", "I.npy", "D.npy", name}
    os.truncate(name, os.path.getsize(name) // 2)
    assert f"{name} is damaged" in refusal(name)


@pytest.mark.parametrize(
    ("name", "a", "cause"),
    [
        ("D.mtx", np.ones((2, 2, 2)), "no batch"),
        ("D.safetensors", np.ones((2, 2), complex), "cannot hold a complex128 result"),
        ("D.mat", np.ones((8, 8)), "too large"),
    ],
)
def test_a_result_that_the_format_cannot_hold_is_not_computed(name, a, cause, fails, monkeypatch):
    pytest.importorskip("safetensors")
    monkeypatch.setattr(matlab, "MOST_BYTES", 500)
    monkeypatch.delattr(Plan, "run_with_report")
    np.save("A.npy", a)
    assert cause in fails(f"run A.npy A.npy -o {name}")
    assert os.listdir() == ["A.npy"]


def test_a_missing_library_is_named(fails, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "tsr_cutlass._cli.formats.pytorch", raising=False)
    np.save("A.npy", np.eye(2))
    assert "writing D.pt needs torch: pip install torch" in fails("run A.npy A.npy -o D.pt")
    Path("A.pt").touch()
    assert "reading A.pt needs torch: pip install torch" in refusal("A.pt")


def test_transposes_and_the_error_that_suggests_them(succeeds, fails):
    batch = np.stack([W, 2 * W])
    np.savez("m.npz", x=batch, w=W)
    run = "run m.npz:x m.npz:w -o D.npy --backend numpy"
    assert fails(run).endswith("pass --transpose-b or pass --transpose-a")
    assert "drop --transpose-b" in fails(f"{run} --transpose-a --transpose-b")
    succeeds(f"{run} --transpose-b")
    same(np.load("D.npy"), batch @ W.T)
    succeeds(f"{run} --transpose-a")
    same(np.load("D.npy"), batch.mT @ W)
