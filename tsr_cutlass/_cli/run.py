"""Multiply your own matrices, and compare the error and time with those of FP32 and TF32."""

import argparse
import contextlib
import dataclasses
import math
import os
from pathlib import Path

import numpy as np

from .. import _plot
from .._gemm.bound import SHORT_K
from .._gemm.options import FP16_TAU, RECOVERIES, SCORES
from .._gemm.problem import Problem, analyse
from .._runtime.layout import Layout
from ..plan import Plan
from ..report import Report
from . import formats, inputs, outputs
from .common import add_backend

_FIRST_INEXACT = 2**53  # float64 holds every smaller integer


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "a",
        metavar="A",
        help=f"a {formats.USUAL_SUFFIXES} file, or FILE:NAME for one of its arrays",
    )
    parser.add_argument("b", metavar="B", help="the same")
    parser.add_argument("--transpose-a", action="store_true", help="swap A's last two axes")
    parser.add_argument(
        "--transpose-b", action="store_true", help="swap B's, as a linear layer's weight needs"
    )
    parser.add_argument(
        "--tau",
        type=float,
        help=f"relative tolerance (default: the table shows 0 and {FP16_TAU:g}, and -o uses 0, "
        "which is FP32's accuracy, and exact on integers)",
    )
    parser.add_argument(
        "--atol", type=float, default=0.0, help="tolerance on a tile's root-mean-square error"
    )
    parser.add_argument("--score", choices=SCORES, default="error", help="default: error")
    parser.add_argument("--recovery", choices=RECOVERIES, default="auto", help="default: auto")
    add_backend(parser, numpy=True)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="D.npy",
        help="save the product, in its suffix's format",
    )
    parser.add_argument("--plot", type=Path, metavar="map.png", help="save the score map")


def _problem(a: np.ndarray, b: np.ndarray, arguments: argparse.Namespace) -> Problem:
    layouts = {name: Layout.dense(x.shape, x.dtype.name) for name, x in (("A", a), ("B", b))}
    try:
        return analyse(layouts, None)
    except ValueError as error:
        cures = []
        if (k := a.shape[-1]) != (rows := b.shape[-2:][0]):
            for name, fits in ("b", b.shape[-1] == k), ("a", a.shape[-2:][0] == rows):
                verb = "drop" if getattr(arguments, f"transpose_{name}") else "pass"
                cures += [f"{verb} --transpose-{name}"] * fits
        raise ValueError(f"{error}: {' or '.join(cures)}" if cures else error) from None


def _require_exact(plan: Plan, a: np.ndarray, b: np.ndarray) -> None:
    """Of integers in float64. No partial sum, in any order, exceeds its entry of |A| @ |B|."""
    a, b = np.abs(a), np.abs(b)
    if math.prod(a.shape[-1:]) * a.max(initial=0) * b.max(initial=0) < _FIRST_INEXACT:
        return
    if (largest := plan.run(a, b).max(initial=0)) >= _FIRST_INEXACT:
        raise ValueError(
            f"the sums of this product of integers may reach {largest:.3g}, but float64 is exact "
            "only below 2**53: for a rounded product, pass a --tau above 0 or save A as float64"
        )


def _with_scores(plan: Plan, report: Report, a: np.ndarray, b: np.ndarray) -> Report:
    """Only a first pass scores tiles, so one is run for the map if the plan ran none."""
    if not np.isnan(report.scores).any():
        return report
    if (missing := SHORT_K + 1 - a.shape[-1]) > 0:  # zeros add nothing to a sum or its error
        a = np.insert(a, [0] * missing, 0, axis=-1)
        b = np.insert(b, [0] * missing, 0, axis=max(b.ndim - 2, 0))
    first_pass = Plan(math.inf, score=plan.score, backend=plan.backend)
    scored = first_pass._with_options(always_scores=True).run_with_report(a, b)[1]
    return dataclasses.replace(report, scores=scored.scores)


def _multiply_and_save(
    plan: Plan,
    a: np.ndarray,
    b: np.ndarray,
    problem: Problem,
    output: Path | None,
    plot: Path | None,
) -> tuple[np.ndarray, Report]:
    # Drafts come first, so that an unwritable output is found before the work and not after it.
    with contextlib.ExitStack() as stack:
        drafts = {x: stack.enter_context(outputs.draft_of(x)) for x in (output, plot) if x}
        if output:
            outputs.require_room(output, drafts[output], problem.out)
        d, report = plan.run_with_report(a, b)
        if output:
            with outputs.writing(output):
                outputs.format_of(output).write(drafts[output], d)
        if plot:
            figure = _with_scores(plan, report, a, b).plot(_plot.offscreen_axes())
            with outputs.writing(plot):
                figure.savefig(drafts[plot], format=_plot.format_of(plot), dpi=150)
    return d, report


def _check_outputs(output: Path | None, plot: Path | None, sources: list[Path]) -> None:
    if output and plot and os.path.realpath(output) == os.path.realpath(plot):
        raise ValueError(f"-o and --plot both name {output}: give each its own file")
    for path, format_of in (output, outputs.format_of), (plot, _plot.format_of):
        if path:
            format_of(path)
            if os.path.exists(path) and any(map(path.samefile, sources)):
                raise ValueError(f"{path} is an input, which would be lost: write to another file")


def execute(arguments: argparse.Namespace) -> None:
    from .comparison import label, print_comparison  # SciPy would slow every command's start

    output, plot = arguments.output, arguments.plot
    shared = {"recovery": arguments.recovery, "backend": arguments.backend}
    plan = Plan(arguments.tau, atol=arguments.atol, score=arguments.score, **shared)
    path_a, a, a_is_whole = inputs.load(arguments.a, arguments.transpose_a)
    path_b, b, b_is_whole = inputs.load(arguments.b, arguments.transpose_b)
    _check_outputs(output, plot, [path_a, path_b])
    if is_exact := a_is_whole and b_is_whole and plan._options.recovers_all:
        a, b = a.astype(np.float64, copy=False), b.astype(np.float64, copy=False)
    problem = _problem(a, b, arguments)
    if is_exact:
        _require_exact(plan, a, b)

    saved = _multiply_and_save(plan, a, b, problem, output, plot)
    exactly = ", exactly at tau=0" if is_exact else ""
    print(f"{a.shape} @ {b.shape} gives {problem.shape} {problem.result}{exactly}")
    for path in filter(None, (output, plot)):
        print(f"wrote {path}, at {label(plan)}")
    print(flush=True)

    is_strict = plan._options.recovers_all
    plans = (plan, Plan(FP16_TAU, **shared)) if is_strict else (Plan(0, **shared), plan)
    runs = {x: saved if x is plan else x.run_with_report(a, b) for x in plans}
    print_comparison(a, b, problem, runs)
