"""The table of `run`: the error, recovered tiles and time of each way to multiply."""

import os
import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from .._gemm.problem import Problem
from .._runtime import dtypes
from ..plan import Plan
from ..report import Report
from . import baselines
from .accuracy import Errors, Reference
from .common import print_table


class _Row(NamedTuple):
    name: str
    errors: Errors
    recovered: str
    seconds: float | None


def label(plan: Plan) -> str:
    atol = f", atol={plan.atol:g}" if plan.atol else ""
    score = f", score={plan.score}" if plan.score != "error" else ""
    return f"tau={plan.tau:g}{atol}{score}"


def _print_rows(rows: list[_Row]) -> None:
    fp32 = next((row.seconds for row in rows if row.name.startswith("FP32")), None)
    titles = ["", "error", "worst tile", "tiles recovered"]
    table = [titles + ["ms"] * bool(rows[0].seconds) + ["speed against FP32"] * bool(fp32)]
    for name, errors, recovered, seconds in rows:
        cells = [name, *(f"{x:.1e}" if x else "0" for x in errors), recovered]
        if seconds:
            cells += [f"{seconds * 1e3:.3f}"] + ([f"{fp32 / seconds:.2f}x"] if fp32 else [])
        table.append(cells + ["-"] * (len(table[0]) - len(cells)))
    print_table(table)


def _baseline(
    library: baselines.Library, name: str, a: np.ndarray, b: np.ndarray, reference: Reference
) -> _Row:
    real = "float64" if name == "FP64" else "float32"
    dtype = dtypes.COMPLEX_OF[real] if np.iscomplexobj(a) or np.iscomplexobj(b) else real
    with library.allowing_tf32(name == "TF32"), np.errstate(all="ignore"):
        x, y = (library.upload(operand.astype(dtype, copy=False)) for operand in (a, b))
        errors, seconds = reference.errors(library.download(x @ y)), None
        if library is not baselines.NUMPY:
            from .._gemm.backends.timing import median_seconds

            seconds = median_seconds(lambda: x @ y)
    return _Row(f"{name} ({library.name})", errors, "-", seconds)


def _on_cublas(a: np.ndarray, b: np.ndarray, problem: Problem, reference: Reference) -> list[_Row]:
    names = ["FP64"] * (problem.real == "float64") + ["FP32", "TF32"]
    try:
        library = baselines.on_gpu()
        return [_baseline(library, name, a, b, reference) for name in names] if library else []
    except (ImportError, MemoryError, OSError, RuntimeError) as error:  # our own rows still stand
        warnings.warn(f"the table leaves out cuBLAS, which failed: {error}", stacklevel=1)
        return []


def _times(a: np.ndarray, b: np.ndarray, plans: list[Plan]) -> tuple[dict[Plan, float], str]:
    """With the GPU's name. Its copies of the matrices are freed on return."""
    from .._gemm.backends.timing import Stopwatch

    watch = Stopwatch(a, b)
    return {plan: watch.seconds(plan._options) for plan in plans}, watch.gpu.name


def _notes(problem: Problem, reference: Reference, gpu: str, has_cublas: bool) -> Iterator[str]:
    tiles = "over all tiles"
    if reference.count < reference.total:
        tiles = f"on a random sample of {reference.count} of the {reference.total} tiles"
    yield f"Errors are relative to the product in float64, {tiles}."
    if not reference.is_finite:
        yield "That product has inf or NaN entries, which the errors leave out."
    if problem.real == "float64":
        yield "The product is in float64, but the FP32 row rounds the operands to float32."
    if not gpu:
        yield "Nothing ran on a GPU, so there are no times and no TF32 row."
        return
    yield f"Each time is a whole call, on matrices already on the {gpu}."
    if not has_cublas:
        yield "Timing FP32 and TF32 needs CuPy, or a CUDA build of PyTorch."
    elif override := os.environ.get("NVIDIA_TF32_OVERRIDE"):
        yield f"NVIDIA_TF32_OVERRIDE={override} makes cuBLAS run FP32 and TF32 alike."


def print_comparison(
    a: np.ndarray, b: np.ndarray, problem: Problem, runs: Mapping[Plan, tuple[np.ndarray, Report]]
) -> None:
    """Each plan's result gets a row, and the last one's report is printed in full."""
    reference, last = Reference(a, b, problem), list(runs)[-1]
    on_gpu = runs[last][1].backend != "numpy" and a.size and b.size
    times, gpu = _times(a, b, list(runs)) if on_gpu else ({}, "")
    rows = []
    for plan, (result, report) in runs.items():
        recovered = f"{report.recovered.sum()} of {report.engine.size}"
        rows.append(_Row(label(plan), reference.errors(result), recovered, times.get(plan)))
    cublas = _on_cublas(a, b, problem, reference) if on_gpu else []
    _print_rows(rows + (cublas or [_baseline(baselines.NUMPY, "FP32", a, b, reference)]))
    print("", *_notes(problem, reference, gpu, bool(cublas)), sep="\n")
    print(f"\nAt {label(last)}, {runs[last][1]}")
