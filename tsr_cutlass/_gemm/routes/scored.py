"""What the two routes with a first pass share: their buffers, the cast, scoring and recovery."""

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, NamedTuple, Self, TypeVar

from ..._runtime.layout import ceil_div, round_up
from ..._runtime.program import Launch
from ..._runtime.structs import Flags
from ..._runtime.workspace import ALIGNMENT, Workspace
from .. import bound, recovery
from ..arguments import NORM_BYTES, Lists
from ..cast import cast, convert, parts, pilot
from ..first_pass import fused_pass, sums
from ..first_pass.first_pass import Schedule
from ..problem import Problem
from ..recovery import Engine, split
from ..recovery.engine import SplitK
from ..scoring import audit, score, underflow_check
from ..summation import even_depth
from ..work import Work
from . import recovering
from .query import Query

AnySchedule = Schedule | fused_pass.Schedule
S = TypeVar("S", bound=AnySchedule)

_NO_PARTS = parts.Storage(0, 0, 0, 0)


class _Side(NamedTuple):
    """One operand's buffers."""

    first: cast.Storage  # what the cast writes
    parts: parts.Storage  # where the high and low parts are, once they have been made
    redo: int  # per panel: a guessed scale was wrong
    needed: int  # per panel: the split engine reads its parts
    prepared: bool = False


class _Counters(NamedTuple):
    """One word each. The kernels' parameters describe them."""

    skip_pass: int
    finished: int
    flagged: int


class _Buffers(NamedTuple):
    a: _Side
    b: _Side
    recovery: recovering.Buffers
    flags: Flags  # the scoring's progress and the cast's, and then marks, counts and counters
    counters: _Counters
    first_pass_counters: int
    first_pass_slots: int
    norms: int
    sums: sums.TileSums
    scores: int
    fallbacks: int
    cleared: int
    needs_check: int
    missed: int  # per pilot


@dataclass(frozen=True)
class Scored(ABC, Generic[S]):
    cast_mode: str
    first_pass: S
    engine_split_k: SplitK
    piloted: bool
    engines: tuple[Engine, ...]  # cheapest first
    recovers: bool
    checks_accepted: bool  # accepted tiles get the underflow check
    insists: bool  # a tile goes to the first engine that meets the tolerance, not only copes

    @classmethod
    def of(cls, query: Query, schedule: S, split_k: SplitK, piloted: bool = False) -> Self:
        options, real = query.options, query.problem.arithmetic
        # tau=inf accepts every tile, except one whose float64 values float32 cannot hold.
        recovers, insists = not options.accepts_all or real == "float64", options.may_use_fp64(real)
        # A wrong guess by the pilots must cost little.
        piloted = piloted and recovers and not insists and split.ENGINE in query.engines
        settings = query.engines, recovers, options.checks_accepted, insists
        return cls(options.cast_mode, schedule, split_k, piloted, *settings)

    @abstractmethod
    def multiply(
        self,
        work: Work,
        params: cast.CastParams,
        summing: sums.SumsParams,
        cleared: int,
        slots: int,
        counters: int,
    ) -> tuple[cast.CastParams, Launch]:
        """The cast's parameters, and the first pass's launch. The last two are for split-K."""

    @property
    def makes_parts(self) -> bool:
        return self.recovers and split.ENGINE in self.engines

    @property
    def fused(self) -> fused_pass.Schedule | None:
        """The schedule, if the first pass converts its long operand on chip."""
        return self.first_pass if isinstance(self.first_pass, fused_pass.Schedule) else None

    @property
    def divides_k(self) -> bool:
        return self.first_pass.summation.pieces > 1 or self.engine_split_k.slices > 1

    @property
    def need_per_tiny(self) -> float:
        return underflow_check.need_per_tiny(self.first_pass.summation)

    def workspace_bytes(self, problem: Problem) -> int:
        _lay_out(self, problem, workspace := Workspace(0), Workspace(0))
        return workspace.size

    def launches(self, work: Work, workspace: Workspace, wants_report: bool) -> list[Launch]:
        unmet = audit.place(work, workspace, wants_report)
        buffers = _lay_out(self, work.problem, workspace, Workspace(work.prepared))
        work = work._replace(call=work.call._replace(norms=buffers.norms))
        return _launches(self, work, buffers, workspace, wants_report, unmet)


def _storage(
    route: Scored, name: str, sizes: tuple[int, int, int], workspace: Workspace, home: Workspace
) -> tuple[cast.Storage, parts.Storage]:
    """The cast goes into `home`. The parts overwrite it, unless it belongs to prepared weights."""
    overwrites = route.makes_parts and home is workspace
    first = cast.place(home, name, *sizes, room_for_parts=overwrites)
    if overwrites:
        profiles = parts.take_profiles(workspace, name, *sizes[:2])
        return first, parts.Storage(first.data, first.roots, profiles, first.units)
    if route.makes_parts:
        return first, parts.place(workspace, name, *sizes)._replace(units=first.units)
    return first, _NO_PARTS


def _fused(side: _Side) -> _Side:
    """The first pass converts it, so it has no statistics."""
    return side._replace(first=side.first._replace(stats=0), prepared=True)


def _slots(
    route: Scored, problem: Problem, a: _Side, b: _Side, workspace: Workspace
) -> tuple[int, int]:
    """The addresses of the first pass's partial sums, and of the split engine's."""
    slices, room = route.engine_split_k.slices, recovering.room_of_low_parts(problem)
    of_split = problem.tile_count * slices * split.SLOT_BYTES if slices > 1 else 0
    of_pass = route.first_pass.slot_bytes
    borrows = route.fused or (route.makes_parts and of_pass <= room - ALIGNMENT)
    nbytes = of_split if borrows else max(of_pass, of_split)
    own = workspace.take("partial sums", nbytes) if nbytes else 0
    if route.fused:  # which leaves one cast unwritten
        return (b if route.fused.transposed else a).first.data, own
    return a.first.data + round_up(room, ALIGNMENT) if borrows else own, own


def _lay_out(route: Scored, problem: Problem, workspace: Workspace, weights: Workspace) -> _Buffers:
    (m, n, k), (in_a, in_b), tiles = problem.extents, problem.distinct, problem.tile_count
    panels_a, panels_b = in_a * ceil_div(m, bound.TILE), in_b * ceil_div(n, bound.TILE)
    lengths = [2 * cast.PROGRESS_WORDS, panels_a, panels_a, panels_b, panels_b, tiles]
    lengths += [
        route.first_pass.counters,
        split.counters(tiles, route.engine_split_k.slices),
        len(recovery.TABLE) + 1,
    ]
    lengths += [tiles] + [1] * len(_Counters._fields)
    start = workspace.mark
    flags = Flags(workspace.take("flags", 4 * sum(lengths)), sum(lengths))
    starts = [flags.words + 4 * words for words in itertools.accumulate(lengths[:-1])]
    redo_a, needed_a, redo_b, needed_b, strips, *starts = starts
    first_pass_counters, split_counters, listed, cleared, *counters = starts
    lists = Lists(workspace.take("lists", 4 * len(recovery.TABLE) * tiles), listed)
    scores, engines = workspace.take("scores", 8 * tiles), workspace.take("engines", tiles)
    spent = workspace.mark

    a = _Side(*_storage(route, "A", (in_a, m, k), workspace, workspace), redo_a, needed_a)
    if problem.halved:  # B is A, which is cast once
        b = a._replace(redo=redo_b, prepared=True)
    else:
        prepared = problem.prepared == route.cast_mode and not problem.is_complex
        home = weights if prepared else workspace
        b = _Side(*_storage(route, "B", (in_b, n, k), workspace, home), redo_b, needed_b, prepared)
    if route.fused:
        a, b = (a, _fused(b)) if route.fused.transposed else (_fused(a), b)
    first_pass_slots, split_slots = _slots(route, problem, a, b, workspace)
    chunks = fused_pass.CHUNKS if route.fused else 0
    summarised = panels_a + panels_b if route.checks_accepted else 0
    return _Buffers(
        a,
        b,
        recovering.Buffers(
            lists, engines, strips, split_counters, split_slots, a.first.data, spent, spent - start
        ),
        flags,
        _Counters(*counters),
        first_pass_counters,
        first_pass_slots,
        workspace.take("norms", NORM_BYTES * tiles),
        sums.place(workspace, problem, summarised, chunks),
        scores,
        workspace.take("fallbacks", tiles),
        cleared if route.checks_accepted else 0,
        workspace.take("needs_check", tiles) if route.checks_accepted else 0,
        workspace.take("missed", pilot.COUNT) if route.piloted else 0,
    )


def _first_launches(
    route: Scored,
    work: Work,
    buffers: _Buffers,
    casts: tuple[cast.Operand, cast.Operand],
    scores: bool,
) -> list[Launch]:
    """The cast and the first pass."""
    pilots, counters, options = pilot.Pilots(), buffers.counters, work.options
    if route.piloted:
        tolerance = options.tau, options.atol_for(work.problem)
        truncation = pilot.Truncation.of(route.first_pass.summation)
        pilots = pilot.Pilots(
            pilot.COUNT, counters.skip_pass, buffers.missed, *tolerance, truncation
        )
    padded_k, progress = (
        cast.pitch_of(work.product.k, 1),
        buffers.flags.words + 4 * cast.PROGRESS_WORDS,
    )
    params = cast.CastParams(
        work.gemm, *casts, padded_k, progress, buffers.flags, pilots, work.stacked_rows
    )
    summing = sums.SumsParams(
        work.product,
        *casts,
        buffers.sums if scores else sums.TileSums(),
        sums.squares(work.problem),
        even_depth(work.product.k, buffers.sums.chunks),
        route.need_per_tiny,
    )
    waiting = buffers.first_pass_slots, buffers.first_pass_counters
    params, multiplying = route.multiply(work, params, summing, buffers.cleared, *waiting)
    originals = None if work.originals == work.sources else work.originals
    return [*cast.launches(work.target, route.cast_mode, params, originals), multiplying]


def _score_launches(
    route: Scored,
    work: Work,
    buffers: _Buffers,
    judged: score.Judged,
    to_split: list[parts.PartsSide],
) -> list[Launch]:
    counters, order, product = buffers.counters, route.first_pass.summation, work.product
    params = score.ScoreParams(
        judged,
        score.EngineSet.of(route.engines, route.insists),
        buffers.sums,
        buffers.scores,
        buffers.fallbacks,
        counters.skip_pass if route.piloted else 0,
        buffers.cleared,
        buffers.needs_check,
        counters.flagged,
        buffers.flags.words,
        counters.finished,
        buffers.recovery.lists,
        parts.params(work.target, product.batch, product.k, to_split, Flags()),
        order.loss,
        order.drift,
        order.pieces,
        underflow_check.may_accept(work.options, order),
        route.need_per_tiny,
        underflow_check.most_stages(work.problem, work.target),
        work.problem.is_complex,
        work.stacked_rows,
        route.recovers,
    )
    if not (route.recovers and work.widening):
        return [score.launch(work, params)]
    # What follows the scores reads float32, and its copies are made only if some tile is flagged.
    return [
        score.launch(work, params._replace(recovers=False)),
        *convert.when(counters.flagged, work.widening),
        score.launch(work, params._replace(progress=0)),
    ]


def _launches(
    route: Scored,
    work: Work,
    buffers: _Buffers,
    workspace: Workspace,
    wants_report: bool,
    unmet: int,
) -> list[Launch]:
    sides = (work.sources.a, buffers.a), (work.sources.b, buffers.b)
    a, b = [cast.operand(x, own.first, own.redo, own.prepared) for x, own in sides]
    launches = _first_launches(route, work, buffers, (a, b), route.recovers or wants_report)
    if not (route.recovers or wants_report):
        return launches

    a, b, own = (
        a._replace(marks=buffers.a.needed),
        b._replace(marks=buffers.b.needed),
        buffers.recovery,
    )
    judged = score.Judged(work.gemm, score.tolerance(work), a, b, buffers.norms, own.engines)
    of_a, of_b = [parts.side(x, side.parts, side.needed) for x, side in sides]
    to_split = [] if not route.makes_parts else [of_a] if work.problem.halved else [of_a, of_b]
    launches += _score_launches(route, work, buffers, judged, to_split)
    if route.makes_parts:
        tiles = own.lists.of(recovery.code_of(split.ENGINE), work.product.tiles)
        launches.append(
            recovering.split_launch(
                work, own, tiles, route.engine_split_k, (of_a, of_b), fallbacks=buffers.fallbacks
            )
        )
    engines = route.engines if route.recovers else ()
    return launches + recovering.raw_launches(work, own, workspace, engines, judged, unmet)
