"""Multiply matrices with some cancelling tiles, and compare FP16, this library and FP32."""

import argparse
import math

import numpy as np

from .._gemm import recovery
from .._gemm.bound import TILE
from .._gemm.options import FP16_TAU
from .._gemm.reference.tiles import tile_norms
from ..plan import Plan
from ..report import Report
from .common import add_backend, print_table

_SMALLEST = 1024  # anything smaller may take a short path, which scores nothing
_ON_GPU = 4096
_GROUPS = 8  # one tile in this many cancels
_CANCELLATION = 100
_SYMBOLS = dict(zip(recovery.names(), ".#BFDXYZ", strict=False)) | {"short": "s"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--size",
        type=int,
        help=f"of the matrices, a multiple of {TILE} from {_SMALLEST} "
        f"(default: {_ON_GPU} on a GPU, {_SMALLEST} without)",
    )
    parser.add_argument("--tau", type=float, default=FP16_TAU, help="default: %(default)g")
    add_backend(parser, numpy=True)


def _operands(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Gaussian panels, in groups. A group repeats the first half of K with its own signs, negated
    in B, so the halves of a sum nearly cancel where both panels belong to the same group."""
    rng, half = np.random.default_rng(0), size // 2
    signs = rng.choice(np.array([-1, 1], np.float32), (_GROUPS, half))

    def operand(sign: int) -> np.ndarray:
        groups = (rng.permutation(size // TILE) % _GROUPS).repeat(TILE)
        first, noise = rng.standard_normal((2, size, half), np.float32)
        return np.hstack([first, sign * signs[groups] * first + noise / _CANCELLATION])

    return operand(1), np.ascontiguousarray(operand(-1).T)


def _print_map(report: Report) -> None:
    for row in report.engine:
        print("  " + " ".join(_SYMBOLS[engine] for engine in row))
    legend = (
        f"{symbol} {'accepted from FP16' if engine == 'fp16' else f'recovered by {engine}'}"
        for engine, symbol in _SYMBOLS.items()
        if engine in report.engine
    )
    print(f"\n  {'    '.join(legend)}\n\n{str(report).splitlines()[0]}.\n")


def execute(arguments: argparse.Namespace) -> None:
    from .._runtime import driver

    backend = arguments.backend
    if backend == "auto" and (reason := driver.why_no_gpu()):
        print(f"No GPU ({reason}): the NumPy backend shows the errors, but no speeds.")
        backend = "numpy"
    on_gpu = backend != "numpy"
    size = (_ON_GPU if on_gpu else _SMALLEST) if arguments.size is None else arguments.size
    if size < _SMALLEST or size % TILE:
        raise ValueError(f"--size must be a multiple of {TILE} from {_SMALLEST} up, not {size}")
    ours = Plan(arguments.tau, backend=backend)
    plans = {
        "plain FP16": Plan(math.inf, score="instability", backend=backend),
        f"tsr_cutlass, tau={ours.tau:g}": ours,
        "FP32": Plan(0, recovery="fp32", backend=backend),
    }

    a, b = _operands(size)
    result, report = ours.run_with_report(a, b)
    print(
        f"{size}x{size} matrices. About one {TILE}x{TILE} tile of their product in {_GROUPS} "
        f"cancels {_CANCELLATION}-fold:\n"
    )
    _print_map(report)

    exact = a.astype(np.float64) @ b.astype(np.float64)
    norms = tile_norms(exact)
    rows = [["Relative error against FP64", "overall", "worst tile"]]
    for name, plan in plans.items():
        errors = tile_norms((result if plan is ours else plan.run(a, b)) - exact)
        overall = np.linalg.norm(errors) / np.linalg.norm(norms)
        rows.append([name, f"{overall:.1e}", f"{(errors / norms).max():.1e}"])
    if not on_gpu:
        print_table(rows)
        return

    from .._gemm.backends.timing import Stopwatch

    watch = Stopwatch(a, b)
    rows[0] += ["ms", "TFLOP/s"]
    for row, plan in zip(rows[1:], plans.values(), strict=True):
        seconds = watch.seconds(plan._options)
        row += [f"{seconds * 1e3:.3f}", f"{2 * size**3 / seconds / 1e12:.1f}"]
    print_table(rows)
    print(
        "\nAll three are this library's own kernels, not cuBLAS. Each time is a whole call, cast\n"
        f"included, on matrices already on the {watch.gpu.name}."
    )
