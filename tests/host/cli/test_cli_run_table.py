"""The table that tsr-cutlass run prints."""

import re
import sys

import numpy as np
import pytest

from tsr_cutlass import Plan
from tsr_cutlass._cli import accuracy, baselines

RUN = "run A.npy B.npy --backend numpy"


def save(a_shape=(200, 64), b_shape=(64, 130), dtype=np.float32):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(dtype) for shape in (a_shape, b_shape))
    np.save("A.npy", a)
    np.save("B.npy", b)
    return a, b


def table(out):
    titles, *rows = (re.split(r" {3,}", line) for line in out.split("\n\n")[1].splitlines())
    return {row[0]: dict(zip(titles[1:], row[1:], strict=True)) for row in rows}


def is_quiet(printed):
    return all(line.startswith("tsr_cutlass: buil") for line in printed.err.splitlines())


def errors(out, column="error"):
    return {name: float(row[column]) for name, row in table(out).items()}


def relative(d, exact):
    return np.linalg.norm(d - exact) / np.linalg.norm(exact)


def test_the_errors_are_those_of_the_results(succeeds):
    a, b = save()
    out, exact = succeeds(RUN).out, a.astype(float) @ b
    results = {f"tau={tau}": Plan(tau, backend="numpy").run(a, b) for tau in (0, 2e-3)}
    results["FP32 (NumPy)"] = a @ b
    tiles = [np.s_[i : i + 128, j : j + 128] for i in (0, 128) for j in (0, 128)]
    overall = {name: relative(d, exact) for name, d in results.items()}
    worst = {name: max(relative(d[x], exact[x]) for x in tiles) for name, d in results.items()}
    assert errors(out) == pytest.approx(overall, rel=0.05)
    assert errors(out, "worst tile") == pytest.approx(worst, rel=0.05)
    assert [row["tiles recovered"] for row in table(out).values()] == ["4 of 4", "0 of 4", "-"]
    assert "over all tiles" in out and "no times" in out and "ms" not in table(out)["tau=0"]


@pytest.mark.parametrize(
    ("options", "second", "written"),
    [
        ("--tau 0", "tau=0.002", "tau=0"),
        ("--tau 0.01", "tau=0.01", "tau=0.01"),
        ("--atol 0.5", "tau=0, atol=0.5", "tau=0, atol=0.5"),
        ("--tau 50 --score instability", *["tau=50, score=instability"] * 2),
    ],
)
def test_the_options_choose_the_second_row_and_the_output(succeeds, options, second, written):
    a, b = save()
    found = errors(succeeds(f"{RUN} {options} -o D.npy").out)
    assert list(found)[:2] == ["tau=0", second] and found["tau=0"] < 1e-6 < found[second]
    assert relative(np.load("D.npy"), a.astype(float) @ b) == pytest.approx(
        found[written], rel=0.05
    )


def test_a_large_product_is_sampled(succeeds, monkeypatch):
    save((3, 200, 64))
    whole = errors(succeeds(RUN).out)
    monkeypatch.setattr(accuracy, "_MOST_TILES", 5)
    out = succeeds(RUN).out
    assert "sample of 5 of the 12 tiles" in out and errors(out) == pytest.approx(whole, rel=0.3)


SHAPES = [
    ((64,), (64,), "f4"),
    ((64,), (2, 64, 9), "f2"),
    ((2, 1, 9, 64), (3, 64, 9), "c8"),
    ((9, 64), (64,), "f8"),
    ((0, 64), (64, 9), "f4"),
    ((9, 0), (0, 9), "f4"),
]


@pytest.mark.parametrize("kind", SHAPES, ids=str)
def test_vectors_batches_and_empty_products(succeeds, backend, kind):
    save(*kind)
    printed = succeeds(f"run A.npy B.npy --backend {backend}")
    found = errors(printed.out)
    assert found["tau=0"] < 1e-5 and max(found.values()) < 2e-2 and is_quiet(printed)


def test_inf_and_nan_are_left_out_but_an_overflow_is_not(succeeds):
    a, _ = save(dtype=float)
    a[0, 0], a[1, 1] = np.nan, np.inf
    np.save("A.npy", a * 1e200)
    printed = succeeds(RUN)
    found = errors(printed.out)
    assert found["tau=0"] < 1e-14 and found["FP32 (NumPy)"] == np.inf and is_quiet(printed)
    assert "inf or NaN entries" in printed.out and "rounds the operands" in printed.out


def check_gpu_rows(printed, library):
    rows, found = table(printed.out), errors(printed.out)
    fp32, tf32 = f"FP32 ({library})", f"TF32 ({library})"
    assert list(rows) == ["tau=0", "tau=0.002", fp32, tf32] and is_quiet(printed)
    assert max(found["tau=0"], found[fp32]) < 1e-5 < min(found["tau=0.002"], found[tf32])
    for row in rows.values():
        speed = float(rows[fp32]["ms"]) / float(row["ms"])
        assert float(row["speed against FP32"].removesuffix("x")) == pytest.approx(speed, rel=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("allowed", [False, True])
def test_pytorch_gives_the_baselines_and_keeps_its_flag(succeeds, torch, allowed, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", allowed)
    save((2048, 2048), (2048, 2048))
    check_gpu_rows(succeeds("run A.npy B.npy --transpose-b"), "PyTorch")
    assert torch.backends.cuda.matmul.allow_tf32 == allowed


@pytest.mark.gpu
def test_cupy_gives_the_baselines_and_keeps_its_flag(succeeds, cupy, monkeypatch):
    monkeypatch.setattr(baselines, "_pytorch", lambda: None)
    save((2048, 2048), (2048, 2048))
    before = cupy._core.get_compute_type(np.float32)
    check_gpu_rows(succeeds("run A.npy B.npy"), "CuPy")
    assert cupy._core.get_compute_type(np.float32) == before


@pytest.mark.gpu
def test_a_float64_product_is_compared_with_fp64(succeeds, torch):
    save(dtype=float)
    found = errors(succeeds("run A.npy B.npy").out)
    assert max(found["tau=0"], found["FP64 (PyTorch)"]) < 1e-14 < found["FP32 (PyTorch)"]


@pytest.mark.gpu
def test_times_need_no_framework(succeeds, monkeypatch):
    for package in "torch", "cupy":
        monkeypatch.setitem(sys.modules, package, None)
    save()
    out = succeeds("run A.npy B.npy").out
    assert float(table(out)["tau=0"]["ms"]) > 0 and table(out)["FP32 (NumPy)"]["ms"] == "-"
    assert "needs CuPy" in out
