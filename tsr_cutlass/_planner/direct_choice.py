"""The fastest way for one engine to take every tile."""

from collections.abc import Sequence

from .. import _engines
from .._engines import Engine
from .._engines.engine import EVERY_HAZARD, Block, Slicing
from .._model import dtypes
from .._model.options import Options
from .._model.problem import Problem, ceil_div, round_up
from .._model.target import Target
from .._scoring.score import last_resort
from . import costs
from .direct import Direct

_LEAST_SLICE = 128
_SLICE_ALIGNMENT = 32  # so that a slice starts on a whole step of every engine
_SPARE_BYTES = 4096  # for padding between buffers
_GATHER = 3e-6  # the launch that adds up slices


def _block_count(problem: Problem, block: Block) -> int:
    m, n, _ = problem.extents
    return problem.count * ceil_div(m, block.rows) * ceil_div(n, block.columns)


def _seconds(problem: Problem, target: Target, block: Block, slicing: Slicing) -> float:
    """Bound by arithmetic or by memory."""
    (m, n, k), blocks = problem.extents, _block_count(problem, block)
    turns = ceil_div(blocks * slicing.slices, target.sms)
    multiplying = turns * 2 * block.rows * block.columns * slicing.depth / block.rate
    results = 1 if slicing.slices == 1 else 4 * slicing.slices  # in FP64: written, and read again
    moving = (
        4 * problem.count * (m * k + n * k + m * n * results) / (target.sms * costs.MEMORY_RATE)
    )
    setup = block.setup * ceil_div(blocks, target.sms) + (_GATHER if slicing.slices > 1 else 0)
    return max(multiplying, moving) + setup


def _slicings(problem: Problem, target: Target, block: Block) -> list[Slicing]:
    """K whole, and K divided until the blocks fill the GPU or their sums fill the workspace."""
    m, n, k = problem.extents
    whole = Slicing(1, round_up(max(k, 1), _SLICE_ALIGNMENT))
    if not problem.tile_count:
        return [whole]
    slice_bytes = problem.count * m * n * dtypes.SIZES["float64"]
    to_fill_gpu = target.sms * block.per_sm // _block_count(problem, block)
    to_fill_workspace = (problem.workspace_limit - _SPARE_BYTES) // slice_bytes
    slices = min(to_fill_gpu, to_fill_workspace, k // _LEAST_SLICE)
    if slices <= 1:
        return [whole]
    depth = round_up(ceil_div(k, slices), _SLICE_ALIGNMENT)
    return [whole, Slicing(ceil_div(k, depth), depth)]


def _blocks(engine: Engine, problem: Problem, options: Options, target: Target) -> Sequence[Block]:
    """Those that it offers, if it is fit to take tiles that nothing has scored."""
    too_coarse = options.may_use_fp64(problem.arithmetic) and engine.sums != "float64"
    if too_coarse or engine.copes_with != EVERY_HAZARD:
        return ()
    return engine.blocks(target, options, problem.arithmetic)


def fastest(problem: Problem, options: Options, target: Target) -> tuple[float, Direct]:
    choices = [
        (_seconds(problem, target, block, slicing), Direct(engine, block, slicing, True))
        for engine in _engines.by_cost()
        for block in _blocks(engine, problem, options, target)
        if problem.extents[2] >= block.least_k
        for slicing in _slicings(problem, target, block)
    ]
    return min(choices, key=lambda choice: choice[0])


def whole(problem: Problem, options: Options, target: Target, engines: Sequence[Engine]) -> Direct:
    """In the most accurate engine's largest blocks, as it would take scored tiles."""
    engine = last_resort([x for x in engines if _blocks(x, problem, options, target)])
    block = max(_blocks(engine, problem, options, target), key=lambda x: x.rows * x.columns)
    return Direct(engine, block, Slicing(1, problem.extents[2]), is_short=False)
