"""Multiply your own matrices, from .npy files, and report what each tile needed."""

import argparse
import contextlib
import dataclasses
import math
import os
import secrets
import shutil
import sys
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from .. import _plot
from .._gemm.options import FP16_TAU, RECOVERIES, SCORES
from .._runtime import dtypes
from ..plan import Plan
from ..report import Report
from .common import add_backend

_PICKLED = "which could run code when loaded: save a numeric array with numpy.save"
_DAMAGED = "is truncated or damaged in its header: save it again"
_FIRST_INEXACT = 2**53  # float64 holds every smaller integer
_HEADER_READERS = {  # by the format's version. The third differs only in its names' encoding
    (1, 0): npy.read_array_header_1_0,
    (2, 0): npy.read_array_header_2_0,
    (3, 0): npy.read_array_header_2_0,
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A.npy")
    parser.add_argument("b", type=Path, metavar="B.npy")
    parser.add_argument(
        "--tau",
        type=float,
        help="relative tolerance (default: 0, FP32's accuracy, and exact on integers)",
    )
    parser.add_argument(
        "--atol", type=float, default=0.0, help="tolerance on a tile's root-mean-square error"
    )
    parser.add_argument("--score", choices=SCORES, default="error", help="default: error")
    parser.add_argument("--recovery", choices=RECOVERIES, default="auto", help="default: auto")
    add_backend(parser, numpy=True)
    parser.add_argument("-o", "--output", type=Path, metavar="D.npy", help="save the product")
    parser.add_argument("--plot", type=Path, metavar="map.png", help="save the score map")


def _read(file: BinaryIO) -> np.ndarray:
    """Checks the header first, since NumPy would allocate whatever size that claims."""
    start = file.read(len(npy.MAGIC_PREFIX))
    if start.startswith(b"\x80"):
        raise ValueError(f"is a pickle, {_PICKLED}")
    if start.startswith(b"PK"):
        raise ValueError("is an archive, such as .npz or .pt: save one array with numpy.save")
    if not npy.MAGIC_PREFIX.startswith(start):
        raise ValueError("is not a .npy file: save the array with numpy.save")
    file.seek(0)
    try:
        shape, _, dtype = _HEADER_READERS[npy.read_magic(file)](file)
    except (ValueError, TypeError, LookupError, SyntaxError, tokenize.TokenError) as error:
        if "descr" in str(error) and "dtype" in str(error):  # as ml_dtypes' float8_e5m2 is saved
            raise ValueError("has a type that NumPy cannot load: save it as float32") from None
        raise ValueError(_DAMAGED) from None
    if not all(type(n) is int and 0 <= n <= sys.maxsize for n in shape):
        raise ValueError(_DAMAGED)
    if dtype.hasobject:
        raise ValueError(f"holds pickled objects, {_PICKLED}")
    needed = math.prod(shape) * dtype.itemsize
    if (held := os.fstat(file.fileno()).st_size - file.tell()) < needed:
        raise ValueError(f"is truncated, with {held} of {needed} bytes of data: save it again")
    file.seek(0)
    array = npy.read_array(file, allow_pickle=False)
    return array.astype(dtype.newbyteorder("="), copy=False)


def _converted(array: np.ndarray) -> np.ndarray:
    """In a type that plans take, with the same values. The type alone decides which."""
    dtype = array.dtype
    if dtype.name in dtypes.IN_PRODUCTS:
        return array
    if dtype.kind == "V" and not dtype.names and dtype.itemsize in (1, 2):
        return array  # as FP8 and bfloat16 are saved. The plan says how to convert those
    if dtype.kind not in "biufc":
        raise ValueError(f"holds {dtype}, which is not a type of number")
    wide = np.complex128 if dtype.kind == "c" else np.float64
    if np.can_cast(dtype, np.float32):
        return array.astype(np.float32)
    with np.errstate(all="ignore"):
        converted = array.astype(wide)
        lost = (converted.astype(dtype) != array) & ~np.isnan(array)
    if dtype.kind in "iu":  # the largest round up out of range, and may saturate on the way back
        lost |= converted >= float(np.iinfo(dtype).max + 1)
    if lost.any():
        raise ValueError(
            f"holds the {dtype} {array[lost][0]!s}, which {converted.dtype} would change: if that "
            f"is acceptable, save the array with .astype('{converted.dtype}')"
        )
    return converted


def _load(path: Path) -> tuple[np.ndarray, bool]:
    """The array, and whether the file held integers or booleans."""
    try:
        with open(path, "rb") as file:
            array = _read(file)
        return _converted(array), array.dtype.kind in "biu"
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror or error}") from None
    except ValueError as error:
        raise ValueError(f"{path} {error}") from None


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


def _summary(plan: Plan, report: Report, accuracy: str) -> str:
    if not plan._options.recovers_all:
        return str(report)
    engines = str(report).splitlines()[1]
    return (
        f"{report.engine.size} tiles computed {accuracy} on the {report.backend} backend\n"
        f"{engines}\npass --tau {FP16_TAU:g} to keep the FP16 result of the tiles that allow it"
    )


def _with_scores(plan: Plan, report: Report, a: np.ndarray, b: np.ndarray) -> Report:
    """A plan that recovers every tile scores none, so a first pass is run for the map alone."""
    if not plan._options.recovers_all:
        return report
    first_pass = Plan(math.inf, score=plan.score, backend=plan.backend)
    return dataclasses.replace(report, scores=first_pass.run_with_report(a, b)[1].scores)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from None


@contextlib.contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """A new file beside `path`, which takes its place if the block succeeds."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".tsr-cutlass-{secrets.token_hex(4)}"
    with _writing(path):
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise OSError("it exists, and is not a writable file")
        draft.touch(exist_ok=False)
    try:
        yield draft
        with _writing(path):
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def execute(arguments: argparse.Namespace) -> None:
    output, plot = arguments.output, arguments.plot
    plan = Plan(
        arguments.tau,
        atol=arguments.atol,
        score=arguments.score,
        recovery=arguments.recovery,
        backend=arguments.backend,
    )
    if output and plot and os.path.realpath(output) == os.path.realpath(plot):
        raise ValueError(f"-o and --plot both name {output}: give each its own file")
    if output and output.suffix.lower() not in (".npy", ""):
        raise ValueError(f"-o names {output}, but only the .npy format is written: end it in .npy")
    picture_format = _plot.format_of(plot) if plot else None
    (a, a_is_whole), (b, b_is_whole) = _load(arguments.a), _load(arguments.b)
    if is_exact := a_is_whole and b_is_whole and plan._options.recovers_all:
        a, b = a.astype(np.float64, copy=False), b.astype(np.float64, copy=False)
        _require_exact(plan, a, b)

    # Drafts come first, so that an unwritable output is found before the work and not after it.
    with contextlib.ExitStack() as stack:
        drafts = {path: stack.enter_context(_draft_of(path)) for path in (output, plot) if path}
        d, report = plan.run_with_report(a, b)
        if output:
            with _writing(output), open(drafts[output], "wb") as file:
                np.save(file, d, allow_pickle=False)
        if plot:
            figure = _with_scores(plan, report, a, b).plot(_plot.offscreen_axes())
            with _writing(plot):
                figure.savefig(drafts[plot], format=picture_format, dpi=150)
    print(f"{a.shape} @ {b.shape} gives {d.shape} {d.dtype}, at tau={plan.tau:g}")
    print(_summary(plan, report, "exactly" if is_exact else f"at {d.real.dtype}'s accuracy"))
    for path in drafts:
        print(f"wrote {path}")
