"""GPU time on lists of shapes, beside cuBLAS. `python -m bench.shapes` measures a few of them."""

import argparse
import re
from collections.abc import Iterable, Iterator

from tsr_cutlass import Plan

from . import entries, inputs, replays
from .candidates import SGEMM, TF32, cublas, engines
from .means import OVER_SGEMM, OVER_TF32, untargeted
from .sections import stages
from .tables import table
from .timing import Row
from .workloads import DEEPBENCH, PROGRAMS, Shape


def _row(shape: Shape, plans: dict[str, Plan], rounds: int, kernels: bool) -> Row:
    reference = entries.EntryReference(*inputs.shaped(shape))
    reports = {key: x.run_with_report(reference.a, reference.b)[1] for key, x in plans.items()}
    field = {key: entries.ours(reference, x, reports[key]) for key, x in plans.items()}
    field |= {"TF32": cublas(reference, TF32), "SGEMM": cublas(reference, SGEMM)}
    timings = replays.race(field, rounds)
    row = {
        "shape": shape.name,
        "M×N×K": shape.sizes,
        "layout": shape.layout,
        OVER_TF32: timings["TF32"].seconds / timings["tau=2e-3"].seconds,
        OVER_SGEMM: timings["SGEMM"].seconds / timings["tau=0"].seconds,
        **{f"{key} µs": 1e6 * timing.seconds for key, timing in timings.items()},
        **{f"{key} tiles": engines(report) for key, report in reports.items()},
        **{f"{key} error": timings[key].error for key in plans},
    }
    for key in plans if kernels else ():
        times = stages.kernel_times(field[key], rest=0)
        row[f"{key} kernels"] = ", ".join(f"{name} {x:.1f}" for name, x in times.items())
    return row


def measure(
    shapes: Iterable[Shape],
    backend: str = "auto",
    rounds: int = replays.ROUNDS,
    kernels: bool = False,
) -> Iterator[Row]:
    """With `kernels`, a row also has the microseconds of each of our kernels."""
    plans = {"tau=2e-3": Plan(2e-3, backend=backend), "tau=0": Plan(0, backend=backend)}
    for shape in shapes:
        try:
            yield _row(shape, plans, rounds, kernels)
        except AssertionError as error:
            error.add_note(f"The shape is {shape.name}.")
            raise


def programs() -> Iterator[Row]:
    return measure(PROGRAMS)


def deepbench() -> Iterator[Row]:
    return measure(DEEPBENCH, rounds=3)


def on_sm80() -> Iterator[Row]:
    return measure(PROGRAMS, "sm80", rounds=3)


def named(text: str) -> list[Shape]:
    """The listed shapes whose names start with `text`, or one such as 96x1024x64x1024:nt."""
    if match := re.fullmatch(r"(?:(\d+)x)?(\d+)x(\d+)x(\d+)(?::([nt]{2}))?", text):
        batch, m, n, k = (int(x or 1) for x in match.groups()[:4])
        return [Shape(text, m, n, k, match[5] or "nn", batch)]
    listed = (*PROGRAMS, *DEEPBENCH)
    found = [x for x in listed if x.name == text] or [x for x in listed if x.name.startswith(text)]
    if not found:
        raise argparse.ArgumentTypeError(f"no shape is called {text!r}: see bench/workloads.py")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.shapes", description=__doc__)
    parser.add_argument("shapes", nargs="+", type=named, help=named.__doc__)
    parser.add_argument("--backend", default="auto", choices=("auto", "sm90", "sm80"))
    parser.add_argument("--kernels", action="store_true", help="also time each kernel")
    arguments = parser.parse_args()
    shapes = (shape for group in arguments.shapes for shape in group)
    rows = list(measure(shapes, arguments.backend, kernels=arguments.kernels))
    print(table(rows), table(untargeted(rows)), sep="\n", end="")


if __name__ == "__main__":
    main()
