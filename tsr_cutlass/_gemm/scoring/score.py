"""The scoring kernel: accepts each tile or gives it an engine, and prepares for that engine."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..._runtime.abi import Bytes, Double, Doubles, Float, Int, Ints, Memory, Unsigned
from ..._runtime.jit.source import Source, entry, fits
from ..._runtime.layout import ceil_div
from ..._runtime.program import Kernel, Launch
from ..._runtime.target import Target
from ...epilogues._graph import Graph
from .. import builds, recovery
from ..arguments import Gemm, Lists, NormSlots
from ..cast import parts
from ..cast.cast import CONSTANTS, Operand
from ..finish import lowering
from ..first_pass.sums import TileSums
from ..recovery.engine import EVERY_HAZARD, Engine
from ..work import Work
from . import underflow_check

THREADS = 256
_BLOCKS_PER_SM = 2
_STATIC_BYTES = 6144  # of shared memory, beside the underflow check's
_LANES = 4  # for each tile


class Tolerance(NamedTuple):
    tau: Double
    atol: Double
    stated: Int  # tau and atol state an error that some engine could meet
    wide: Int  # the arithmetic is float64
    rounds_to_fp32: Int  # the result is float32 or complex64, even if `wide`


class Judged(NamedTuple):
    """What scoring and the report both know of the tiles. Only the tolerance, if none is scored."""

    base: Gemm
    tolerance: Tolerance
    a: Operand
    b: Operand
    norms: NormSlots = 0
    engines: Bytes = 0  # per tile


class EngineSet(NamedTuple):
    """The engines that a call may use."""

    engines: Unsigned  # a bit for each code
    last_resort: Int
    insists: Int  # an engine must meet the tolerance, and not only cope

    @classmethod
    @builds.cached
    def of(cls, engines: tuple[Engine, ...], insists: bool) -> "EngineSet":
        mask = sum(1 << recovery.code_of(engine) for engine in engines)
        return cls(mask, recovery.code_of(last_resort(engines)), insists)


class ScoreParams(NamedTuple):
    base: Judged  # whose operands' marks ask for low parts
    allowed: EngineSet
    sums: TileSums
    scores: Doubles
    fallbacks: Bytes  # per tile: its engine if it fails an underflow check
    skip_pass: Ints  # the pilots' verdict, or null
    cleared: Ints  # per tile, a bit for each step of a strip: see checkpoints.cuh. May be null
    needs_check: (
        Bytes  # per tile: the underflow check must look at it, if it is accepted. May be null
    )
    flagged: Ints  # some tile is not accepted, or is needs_check
    progress: Memory  # of the scoring. Null if an earlier launch has done that
    finished: Ints  # blocks that are done with the underflow check
    lists: Lists
    parts: parts.PartsParams
    loss: Double  # these three are the Summation's
    drift: Double
    pieces: Int
    may_accept: Int
    need_per_tiny: Float  # these two are the underflow check's
    most_stages: Int
    is_complex: Int
    stacked_rows: Int  # as Work has it
    recovers: Int  # it goes on from the scores to the underflow check, the lists and the parts


def last_resort(engines: Sequence[Engine]) -> Engine:
    """The most accurate of those that cope with anything."""
    coping = (x for x in engines if x.copes_with == EVERY_HAZARD)
    return min(coping, key=lambda engine: engine.error_bound.base)


def tolerance(work: Work) -> Tolerance:
    options, problem = work.options, work.problem
    wide, rounds = problem.arithmetic == "float64", problem.real == "float32"
    return Tolerance(options.tau, options.atol_for(problem), options.has_tolerance, wide, rounds)


def source(headers: Sequence[str], params: Any, constants: Mapping[str, float]) -> Source:
    """Of a kernel that includes the engine table."""
    return Source(
        headers, [params], {**CONSTANTS, **constants}, (("engines.cuh", recovery.header()),)
    )


@builds.cached
def kernel(target: Target, judge: str | Graph) -> Kernel:
    if isinstance(judge, Graph):
        lowered = lowering.score(judge)
    else:
        lowered = lowering.Lowered(f"using Judge = tsr::scoring::By{judge.capitalize()};\n", ())
    constants = {"SCORE_THREADS": THREADS, "SCORE_LANES": _LANES}
    constants |= underflow_check.CONSTANTS | parts.CONSTANTS
    code = source(["scoring_kernel.cuh", "operations.cuh"], ScoreParams, constants)
    # Where fewer blocks fit, each may have more registers.
    resident = min(
        _BLOCKS_PER_SM, target.shared_bytes // (underflow_check.SHARED_BYTES + _STATIC_BYTES)
    )
    body = fits("tsr::underflow_check::Kernel", underflow_check.SHARED_BYTES)
    body += entry(
        "score", f"{THREADS}, {resident}", ScoreParams, "tsr::scoring::run<Judge>(params)"
    )
    build = builds.plain("score", target, code, body, lowered)
    return Kernel(build, "score", THREADS, underflow_check.SHARED_BYTES)


def launch(work: Work, params: ScoreParams) -> Launch:
    tiles, most = work.product.tiles, _BLOCKS_PER_SM * work.target.sms
    blocks = (
        max(tiles, params.parts.items) if params.recovers else ceil_div(tiles * _LANES, THREADS)
    )
    return Launch(kernel(work.target, work.options.score), (min(blocks, most), 1), params)
