"""The final reduction of an epilogue's extra outputs, from its strips' partial results."""

import math
from typing import NamedTuple

from ..._runtime import dtypes
from ..._runtime.abi import Int, Long, Memory
from ..._runtime.jit.source import Source, entry
from ..._runtime.layout import ceil_div
from ..._runtime.program import Kernel, Launch, persistent
from ..._runtime.target import Target
from ..._runtime.workspace import Workspace
from ...epilogues._graph import Output
from ...epilogues._reductions import REDUCTIONS
from .. import builds
from ..arguments import STEP_COLUMNS, STEPS_ACROSS, STRIP_ROWS
from ..bound import TILE
from ..problem import Problem

_THREADS = 512
_BLOCKS_PER_SM = 8
_RUN = 8  # partial results that a thread has in flight
_MOST_LOG_SHARES = 5  # so that neighbouring threads still read 16 neighbouring values


class FinalReductionParams(NamedTuple):
    """[matrix][rows][columns] partial results, reduced in blocks."""

    partials: Memory
    results: Memory
    result_count: Long
    rows: Int
    columns: Int
    block_rows: Int
    block_columns: Int
    down: Int  # blocks in each matrix
    across: Int
    log_shares: Int  # of the threads that share a block's rows
    wide: Int


@builds.cached
def kernel(target: Target, reduction: str = "sum") -> Kernel:
    """All are in one build."""
    call = "tsr::final_reduction::reduce<tsr::reductions::{}>(params)".format
    params, bounds = FinalReductionParams, f"{_THREADS}, 1"
    body = "".join(entry(f"final_{x}", bounds, params, call(x.capitalize())) for x in REDUCTIONS)
    source = Source(
        ["final_reduction.cuh"],
        [params],
        {"REDUCE_THREADS": _THREADS, "REDUCE_RUN": _RUN},
    )
    return Kernel(
        builds.plain("final_reduction", target, source, body), f"final_{reduction}", _THREADS
    )


def launch(
    target: Target, problem: Problem, output: Output, results: int, workspace: Workspace
) -> Launch:
    """The visitors must write to the launch's `partials`, which Reduce in nodes.cuh lays out."""
    strips, steps = ceil_div(problem.m, STRIP_ROWS), ceil_div(problem.n, STEP_COLUMNS)
    if output.per == "tile":
        rows, columns = strips, steps
        block, blocks = (TILE // STRIP_ROWS, STEPS_ACROSS), problem.grid
    else:
        along_row = output.per == "row"
        rows, columns = (steps, problem.m) if along_row else (strips, problem.width(output.paired))
        block, blocks = (rows, 1), (1, columns)
    size = dtypes.SIZES[problem.real] * (2 if output.is_index else 1)
    nbytes = problem.count * rows * columns * size
    partials = workspace.take(f"partial results of {output.name}", nbytes)
    # The order of a sum depends on its own length alone.
    log_shares = min((max(block[0] - 1, 0) // _RUN).bit_length(), _MOST_LOG_SHARES)
    count, wide = problem.count * math.prod(blocks), problem.real == "float64"
    params = FinalReductionParams(
        partials, results, count, rows, columns, *block, *blocks, log_shares, wide
    )
    items = ceil_div(count, _THREADS >> log_shares)
    return persistent(target, kernel(target, output.reduction), items, _BLOCKS_PER_SM, params)
