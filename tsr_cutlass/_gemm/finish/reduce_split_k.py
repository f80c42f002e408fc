"""The split-K reduction: adds up the partial sums that an engine wrote."""

from typing import NamedTuple

from ..._runtime.abi import Bytes, Int, Ints
from ..._runtime.jit.source import Source
from ..._runtime.layout import ceil_div
from ..._runtime.program import Kernel, Launch, persistent
from ..._runtime.structs import Matrix
from ..._runtime.target import Target
from ..._runtime.workspace import Matrices
from .. import builds
from ..arguments import Gemm
from ..work import Work

THREADS = 256
_BLOCKS_PER_SM = 4  # for flagged tiles, of which there are usually none
_LOG_THREADS = THREADS.bit_length() - 1
_RUN = 8  # slices that a thread has in flight
_LINE = 16  # entries that fill a cache line


class Flagged(NamedTuple):
    """The tiles that scoring gave to one engine."""

    engines: Bytes = 0  # per tile. Null if one engine took them all
    engine: Int = 0
    length: Ints = 0  # of their list


EVERY_TILE = Flagged()


class SplitKReductionParams(NamedTuple):
    base: Gemm
    parts: Matrix  # dense, slice after slice
    raw: Matrix
    slices: Int
    entries: Int  # in each: K is sliced only when the result is small
    log_width: Int  # of the run of entries that a block takes
    flagged: Flagged


@builds.cached
def kernel(target: Target) -> Kernel:
    source = Source(
        ["reduce_split_k.cuh"],
        [SplitKReductionParams],
        {"REDUCE_THREADS": THREADS, "REDUCE_RUN": _RUN},
    )
    return Kernel(builds.plain("reduce_split_k", target, source), "reduce_split_k", THREADS)


def launch(work: Work, parts: Matrices, slices: int, flagged: Flagged = EVERY_TILE) -> Launch:
    entries = work.product.batch.size * work.product.m * work.product.n
    log_threads_per_entry = ((slices - 1) // _RUN).bit_length()
    log_width = max(_LOG_THREADS - log_threads_per_entry, (min(entries, _LINE) - 1).bit_length())
    raw = work.raw.struct()
    params = SplitKReductionParams(
        work.gemm, parts.struct(), raw, slices, entries, log_width, flagged
    )
    runs = ceil_div(entries, 1 << log_width)
    if flagged is EVERY_TILE:
        return Launch(kernel(work.target), (runs, 1), params)
    return persistent(work.target, kernel(work.target), runs, _BLOCKS_PER_SM, params)
