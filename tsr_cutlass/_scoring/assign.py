"""With no first pass there is nothing to score: each tile's engine follows from its hazards."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from .. import _engines
from .._engines.engine import EVERY_HAZARD, Engine, Hazard
from .._jit.build import Build
from .._model.problem import ceil_div
from .._program.abi import Byte, Bytes, Doubles, Float, Ints, Length
from .._program.arguments import Product, TileList
from .._program.steps import Kernel, Step
from .._stages.cast import Operand

_SIDE = 8  # a block takes this many tiles down and across
_THREADS = 2 * _SIDE * 32
_HAZARD_SETS = EVERY_HAZARD.value + 1
CONSTANTS = {"ASSIGN_SIDE": _SIDE, "ASSIGN_THREADS": _THREADS}


class AssignJob(NamedTuple):
    base: Product
    a: Operand
    b: Operand
    scores: Doubles
    engines: Bytes
    fallbacks: Bytes  # per tile: its engine if the guard finds its range too wide
    usual: TileList  # that of the engine for no hazard
    flagged: Ints  # the guard has work
    need_per_tiny: Float  # see guard.cuh
    by_hazards: Annotated[tuple[Byte, ...], Length(_HAZARD_SETS)]


def by_hazards(engines: Sequence[Engine]) -> tuple[int, ...]:
    """For each set of them, the code of the first engine that copes."""
    return tuple(
        next(_engines.code_of(x) for x in engines if hazards in x.copes_with)
        for hazards in map(Hazard, range(_HAZARD_SETS))
    )


def step(build: Build, job: AssignJob) -> Step:
    """It is part of the guard's build, which always follows it."""
    product = job.base
    squares = ceil_div(product.tiles_down, _SIDE) * ceil_div(product.tiles_across, _SIDE)
    return Step(Kernel(build, "assign", _THREADS), (product.batch.size * squares, 1), job)
