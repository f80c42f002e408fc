"""The fastest way for one engine to take every tile."""

import functools
import math
from collections.abc import Sequence

from ... import _gpus
from ..._runtime import dtypes
from ..._runtime.layout import ceil_div
from ..._runtime.target import Target
from .. import costs, recovery
from ..finish import gather
from ..mainloops.slicing import Slicing, divided, undivided
from ..options import Options
from ..problem import UNSLICED_SIDE, Problem
from ..recovery import Engine, bf16
from ..recovery.engine import EVERY_HAZARD, Block, Estimate
from ..scoring.score import last_resort
from . import streamed
from .direct import Direct

Candidate = tuple[float, Direct]  # with its seconds

_LEAST_SLICE = 128
_LATENCY = 2e-6  # of a block that keeps few loads under way
_MEMORY_LOSS = 1.1
_WIDENED_BYTES = 2 + 4  # per entry: read and written
_LEAST_GAIN = 1.1  # from streaming, which is wasted on data with a wide range


def _block_count(problem: Problem, block: Block) -> int:
    m, n, _ = problem.extents
    return problem.count * ceil_div(m, block.rows) * ceil_div(n, block.columns)


def _rate(target: Target, engine: Engine, block: Block) -> float:
    """FLOP/s in one SM."""
    return block.rate * (engine.peak(target.peaks) / engine.peak(_gpus.H100))


def _seconds(
    problem: Problem, target: Target, engine: Engine, block: Block, slicing: Slicing
) -> float:
    """Bound by arithmetic or by memory."""
    (m, n, k), blocks = problem.extents, _block_count(problem, block)
    turns = ceil_div(blocks * slicing.slices, target.sms)
    rate = _rate(target, engine, block)
    multiplying = turns * 2 * block.rows * block.columns * slicing.depth / rate
    results = 1 if slicing.slices == 1 else 4 * slicing.slices  # in FP64: written, and read again
    moving = (
        4 * problem.count * (m * k + n * k + m * n * results) / target.bandwidth(costs.MEMORY_RATE)
    )
    setup = block.setup * ceil_div(blocks, target.sms) + (
        gather.SECONDS if slicing.slices > 1 else 0
    )
    return _LATENCY + max(multiplying, _MEMORY_LOSS * moving) + setup


def _estimates(problem: Problem, target: Target, engine: Engine, block: Block) -> list[Estimate]:
    """By its own model, or else with K whole, and with K divided until the blocks fill the GPU."""
    k = problem.extents[2]
    if k < block.least_k:
        return []
    if block.estimate:
        own = block.estimate(problem, target) if problem.tile_count else None
        return [own] if own else []
    slicings = [undivided(problem)]
    if problem.tile_count:
        most = min(target.sms * block.per_sm // _block_count(problem, block), k // _LEAST_SLICE)
        slicings += [divided(problem, most)] if most > 1 else []
    return [Estimate(_seconds(problem, target, engine, block, x), x) for x in slicings]


def _blocks(engine: Engine, real: str, options: Options, target: Target) -> Sequence[Block]:
    """Those that it offers, if it is fit to take tiles that nothing has scored."""
    too_coarse = options.may_use_fp64(real) and engine.sums != "float64"
    if too_coarse or engine.copes_with != EVERY_HAZARD:
        return ()
    return engine.blocks(target, options, real)


def finishing(problem: Problem, options: Options, target: Target) -> float:
    """The seconds that an epilogue or a narrow result adds, since no engine here fuses them."""
    if options.epilogue.is_identity and problem.result not in dtypes.NARROW:
        return 0.0
    entries = problem.count * problem.m * problem.n
    return _LATENCY + 2 * dtypes.SIZES[problem.real] * entries / target.bandwidth(costs.MEMORY_RATE)


def _widening(problem: Problem, target: Target, block: Block | None = None) -> float:
    """The seconds for copies of narrow operands, unless the block reads those in place."""
    if problem.types == ("float32", "float32"):  # the usual case, which every block asks about
        return 0.0
    of_a, of_b = (x in dtypes.NARROW and not (block and x in block.types) for x in problem.types)
    if not (of_a or of_b):
        return 0.0
    (m, n, k), (in_a, in_b) = problem.extents, problem.distinct
    rows, copies = of_a * in_a * m + of_b * in_b * n, of_a + of_b
    return copies * _LATENCY + _WIDENED_BYTES * rows * k / target.bandwidth(costs.MEMORY_RATE)


def streaming(problem: Problem, target: Target) -> Candidate:
    (seconds, slicing), form = streamed.estimate(problem, target)
    seconds += _widening(problem, target)
    return seconds, Direct(bf16.ENGINE, bf16.WHOLE_TILE, slicing, is_short=True, streamed=form)


@functools.lru_cache(maxsize=256)
def _offers(
    engines: tuple[Engine, ...], real: str, options: Options, target: Target
) -> list[tuple[Engine, Block, float]]:
    """Each block that the direct route may use, and the whole GPU's best FLOP/s with it."""
    recovering = recovery.serving(options, real, target.peaks)
    return [
        (engine, block, math.inf if block.estimate else target.sms * _rate(target, engine, block))
        for engine in engines
        for block in _blocks(engine, real, options, target)
        if not block.if_recovering or engine in recovering
    ]


def candidates(problem: Problem, options: Options, target: Target) -> list[Candidate]:
    """The blocks and slicings that each beat all before them, or else streaming, if it is best."""
    choices: list[Candidate] = []
    least, flops = math.inf, 2 * problem.count * math.prod(problem.extents)
    for engine, block, rate in _offers(recovery.by_cost(), problem.arithmetic, options, target):
        if flops / rate > least:
            continue
        for seconds, slicing in _estimates(problem, target, engine, block):
            if (total := seconds + _widening(problem, target, block)) < least:
                least = total
                choices.append((total, Direct(engine, block, slicing, is_short=True)))
    chooses = options.route == "auto"  # or else a test wants the short paths
    if (
        chooses
        and streamed.is_possible(problem, options, target)
        and streamed.is_promising(problem)
    ):
        seconds, route = streaming(problem, target)
        if (
            seconds * _LEAST_GAIN < least
            and route.workspace_bytes(problem) <= problem.workspace_limit
        ):
            return [(seconds, route)]
    return choices


def fastest(choices: Sequence[Candidate]) -> Candidate:
    return min(choices, key=lambda choice: choice[0])


def whole(problem: Problem, options: Options, target: Target, engines: Sequence[Engine]) -> Direct:
    """In the most accurate engine's largest blocks, as it would take scored tiles."""
    real = problem.arithmetic
    engine = last_resort([x for x in engines if _blocks(x, real, options, target)])
    block = max(_blocks(engine, real, options, target), key=lambda x: x.rows * x.columns)
    slicing = Slicing(1, problem.extents[2])
    may_slice = min(problem.m, problem.n) < UNSLICED_SIDE and target.family != "numpy"
    if (
        may_slice
        and options.route == "auto"
        and (found := _estimates(problem, target, engine, block))
    ):
        slicing = min(found, key=lambda estimate: estimate.seconds).slicing
    return Direct(engine, block, slicing, is_short=False)
