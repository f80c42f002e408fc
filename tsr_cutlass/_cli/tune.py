"""Measure the first pass's configurations on this GPU, and keep any that beats no tuning."""

import argparse
import functools
import re
import sys

from .._gemm import tuning
from ..errors import DeviceError
from .common import add_backend, print_table


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){2}", text.lower()):
        raise argparse.ArgumentTypeError(
            f"a shape is three positive sizes, such as 4096x4096x1024, not {text!r}"
        )
    return tuple(map(int, text.lower().split("x")))


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "shapes", nargs="+", type=_shape, metavar="MxNxK", help="A is MxK and B is KxN"
    )
    add_backend(parser, numpy=False)


def _progress(name: str, done: int, total: int) -> None:
    """One line that counts up on a terminal, and a line per tenth in a log."""
    line = f"{name}: measured {done} of {total}"
    if sys.stderr.isatty():
        print(f"\r{line}", end="\n" if done == total else "", file=sys.stderr, flush=True)
    elif 10 * done // total > 10 * (done - 1) // total:
        print(line, file=sys.stderr)


def execute(arguments: argparse.Namespace) -> None:
    from .._gemm.backends import tuner
    from .._runtime import driver

    if reason := driver.why_no_gpu():
        raise DeviceError(f"there is no GPU ({reason}): run tune on the machine that has one")
    for m, n, k in dict.fromkeys(arguments.shapes):
        name = f"{m}x{n}x{k}"
        tuned = tuner.tune(m, n, k, arguments.backend, functools.partial(_progress, name))
        if not tuned.modelled:
            print(f"{name} takes a short path or streams an operand: nothing to tune")
            tuning.store(tuned.target, m, n, k, 1, None)
            continue
        print(f"{name} on the {tuned.target.name}, {len(tuned.seconds)} candidates, whole calls:")
        rows = []
        for label, config in ("best", tuned.best), ("model", tuned.modelled):
            seconds = tuned.seconds[config]
            speed = f"{2 * m * n * k / seconds / 1e12:.1f} TFLOP/s"
            rows.append([f"  {label}", str(config), f"{seconds * 1e3:.3f} ms", speed])
        print_table(rows, labels=2)
        share = tuned.seconds[tuned.best] / tuned.seconds[tuned.modelled]
        print(f"  The model's choice reaches {share:.1%} of the best speed.")
        path = tuning.store(tuned.target, m, n, k, 1, tuned.winner)
        kept = f"Stored in {path}" if tuned.winner else "No gain beyond noise, so it stays untuned."
        print(f"  {kept}", flush=True)
