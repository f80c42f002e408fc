"""Copies the arrays that the other kernels cannot read as they are."""

from collections.abc import Iterable
from typing import NamedTuple

from ..._runtime.abi import Double, Int, Ints
from ..._runtime.jit.source import Source
from ..._runtime.layout import ceil_div
from ..._runtime.program import Kernel, Launch, persistent
from ..._runtime.structs import Batch, Matrix
from ..._runtime.target import Target
from ..._runtime.workspace import Matrices, Workspace, batch_struct
from .. import builds
from ..arguments import UTILITY_THREADS

# How a value is written: as it is, as float32 or NaN, as (re, im), or as a 2x2 block.
PLAIN, NARROW, PAIR, BLOCK = range(4)
_FORMS = {"PLAIN_FORM": PLAIN, "NARROW_FORM": NARROW, "PAIR_FORM": PAIR, "BLOCK_FORM": BLOCK}
_BLOCKS_PER_SM = 3
_RUN = 16  # the entries that a thread has under way
_CONSTANTS = _FORMS | {"COPY_RUN": _RUN, "COPY_BLOCKS": _BLOCKS_PER_SM}


class CopyParams(NamedTuple):
    source: Matrix
    to: Matrix
    batch: Batch
    real: Double  # the factor for a complex copy
    imaginary: Double
    rows: Int  # of `source`
    columns: Int
    form: Int
    wanted: Ints = 0  # a word that is zero if nothing will read the copy, or null


@builds.cached
def kernel(target: Target) -> Kernel:
    build = builds.plain("convert", target, Source(["convert.cuh"], [CopyParams], _CONSTANTS))
    return Kernel(build, "convert", UTILITY_THREADS)


def when(wanted: int, copies: Iterable[Launch]) -> list[Launch]:
    """The same copies, made only if the device finds that word set."""
    return [x._replace(params=x.params._replace(wanted=wanted)) for x in copies]


class Copier:
    """Gives a call's arrays in the form that is asked for, and collects the copies that takes."""

    def __init__(self, target: Target, workspace: Workspace) -> None:
        self._target, self._workspace = target, workspace
        self.launches: list[Launch] = []
        self.deferred: list[Launch] = []  # for `when`

    def defer(self, first: int) -> None:
        """Sets aside the launches from that one on, since only flagged tiles need their copies."""
        self.deferred += self.launches[first:]
        del self.launches[first:]

    def convert(
        self, source: Matrices, to: Matrices, form: int = PLAIN, factor: complex = 1
    ) -> None:
        """Copy the entries of `source`, once for each distinct matrix of `to`."""
        rows, columns = source.layout.shape[-2:]
        if entries := to.layout.matrices * rows * columns:
            batch = batch_struct(to.layout.own_batch)
            params = CopyParams(
                source.struct(), to.struct(), batch, factor.real, factor.imag, rows, columns, form
            )
            blocks = ceil_div(entries, UTILITY_THREADS)
            self.launches.append(
                persistent(self._target, kernel(self._target), blocks, _BLOCKS_PER_SM, params)
            )

    def copy(
        self, name: str, x: Matrices, dtype: str, form: int = PLAIN, factor: complex = 1
    ) -> Matrices:
        """A dense copy, which runs the same way as its source."""
        (*_, rows, columns), (*_, down, across), _ = x.layout
        if form in (PAIR, BLOCK):
            rows, columns = rows * (2 if form == BLOCK else 1), 2 * columns
        runs_down = 0 < abs(down) < abs(across)
        own = (*x.layout.own_batch, *((columns, rows) if runs_down else (rows, columns)))
        to = self._workspace.matrices(f"{name} as {dtype}", own, dtype, x.batch)
        to = to.transposed() if runs_down else to
        self.convert(x, to, form, factor)
        return to

    def readable(self, name: str, x: Matrices, dtype: str, aliases_out: bool = False) -> Matrices:
        """A or B transposed, in `dtype`, with contiguous rows or columns."""
        usable = None if aliases_out or x.dtype != dtype else x.with_unit_stride()
        if usable is None:
            # Only float64 holds values that float32 cannot. Marking those of any other type would
            # contradict the cast that prepared weights bring, which was made without the marks.
            narrows = (x.dtype, dtype) == ("float64", "float32")
            usable = self.copy(name, x, dtype, NARROW if narrows else PLAIN).with_unit_stride()
        assert usable
        return usable

    def elementwise(self, name: str, x: Matrices, dtype: str, aliases_out: bool) -> Matrices:
        """C or an epilogue's operand, in `dtype`. Any strides will do, and broadcasts stay."""
        if x.dtype == dtype and not aliases_out:
            return x
        shape, strides, _ = x.layout
        own = (n if step else min(n, 1) for n, step in zip(shape[-2:], strides[-2:], strict=True))
        distinct = x._replace(layout=x.layout._replace(shape=(*x.batch, *own)))
        copy = self.copy(name, distinct, dtype)
        return copy._replace(layout=copy.layout.broadcast(shape))
