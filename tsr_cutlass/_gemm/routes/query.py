"""What the planner asks each route, and what a route answers."""

from typing import NamedTuple, Protocol

from ..._runtime.program import Launch
from ..._runtime.target import Target
from ..._runtime.workspace import Workspace
from .. import recovery, stacking
from ..bound import SHORT_K
from ..cast.cast import STATS_BYTES, pitch_of
from ..options import Options
from ..problem import Problem
from ..recovery import Engine
from ..work import Work

LARGE_SIDE = 1024  # a product this large in M, N and K never takes a direct route for its speed
_DEEPEST_CAST = 1 << 29  # the kernels hold the length of a row of FP16 parts in 32 bits
# The most that a route takes for each panel's rows, for each tile, and for sums and padding.
_PANEL_BYTES, _TILE_BYTES, _OTHER_BYTES = 8192, 640, 1 << 17


class Route(Protocol):
    @property
    def divides_k(self) -> bool: ...

    def workspace_bytes(self, problem: Problem) -> int: ...

    def launches(self, work: Work, workspace: Workspace) -> list[Launch]: ...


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
            and keeps_limit(route, self.scored, self.problem.workspace_limit)
        )


def keeps_limit(route: Route, problem: Problem, limit: int) -> bool:
    surely = not route.divides_k and most_bytes(problem) <= limit
    return surely or route.workspace_bytes(problem) <= limit


def most_bytes(problem: Problem) -> int:
    """A bound on the workspace of any route that keeps K whole. It is quicker than a layout."""
    (m, n, k), (in_a, in_b), (down, across) = problem.extents, problem.distinct, problem.grid
    parts = 2 * (in_a * m + in_b * n) * pitch_of(k, 2)
    panels = (in_a * down + in_b * across) * (STATS_BYTES * k + _PANEL_BYTES)
    return parts + panels + _TILE_BYTES * problem.tile_count + _OTHER_BYTES


def is_large(problem: Problem) -> bool:
    return min(problem.m, problem.n, problem.k) >= LARGE_SIDE and problem.tile_count > 0


def uses_casts(options: Options, real: str, engines: tuple[Engine, ...]) -> bool:
    """False if every tile goes to one engine, which reads the operands as they are."""
    if not options.recovers_all:
        return True
    return not options.may_use_fp64(real) and any(x.on_fp16_parts for x in engines)
