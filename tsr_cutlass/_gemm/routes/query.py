"""What the planner asks each route, and what a route answers."""

from typing import NamedTuple, Protocol

from ..._runtime.program import Launch
from ..._runtime.target import Target
from ..._runtime.workspace import Workspace
from .. import recovery, stacking
from ..bound import SHORT_K
from ..options import Options
from ..problem import Problem
from ..recovery import Engine
from ..work import Work

LARGE_SIDE = 1024  # a product this large in M, N and K never takes a direct route for its speed
_DEEPEST_CAST = 1 << 29  # the kernels hold the length of a row of FP16 parts in 32 bits


class Route(Protocol):
    @property
    def divides_k(self) -> bool: ...

    def workspace_bytes(self, problem: Problem) -> int: ...

    def launches(self, work: Work, workspace: Workspace, wants_report: bool) -> list[Launch]: ...


class Offer(NamedTuple):
    seconds: float  # on ordinary data
    route: Route


class Query(NamedTuple):
    problem: Problem
    options: Options
    target: Target
    engines: tuple[Engine, ...]  # that take flagged tiles, cheapest first
    stacked: Problem  # as a route with no first pass computes it
    scored: Problem  # as a route with one does
    is_shallow: bool  # or empty
    may_cast: bool  # the routes that cast an operand apply
    must_cast: bool  # the direct routes do not

    @classmethod
    def of(cls, problem: Problem, options: Options, target: Target) -> "Query":
        engines = recovery.serving(options, problem.arithmetic, target.peaks)
        forms = stacking.stacked(problem), stacking.for_scoring(problem, options)
        is_shallow = problem.k <= SHORT_K or not problem.tile_count
        may_cast = not is_shallow and uses_casts(options, problem.arithmetic, engines)
        must_cast = may_cast and (options.always_scores or is_large(problem))
        return cls(problem, options, target, engines, *forms, is_shallow, may_cast, must_cast)

    def fits(self, route: Route) -> bool:
        """Whether a route that casts both operands is within the limits, or is the only kind."""
        return self.must_cast or (
            self.problem.extents[2] <= _DEEPEST_CAST
            and route.workspace_bytes(self.scored) <= self.problem.workspace_limit
        )


def is_large(problem: Problem) -> bool:
    return min(problem.m, problem.n, problem.k) >= LARGE_SIDE and problem.tile_count > 0


def uses_casts(options: Options, real: str, engines: tuple[Engine, ...]) -> bool:
    """False if every tile goes to one engine, which reads the operands as they are."""
    if not options.recovers_all:
        return True
    return not options.may_use_fp64(real) and any(x.on_fp16_parts for x in engines)
