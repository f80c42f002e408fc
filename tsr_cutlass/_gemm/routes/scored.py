"""What the two routes with a first pass share: their buffers, the cast, scoring and recovery."""

import itertools
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

from ..._runtime.layout import round_up
from ..._runtime.program import Launch
from ..._runtime.structs import Flags
from ..._runtime.workspace import ALIGNMENT, Workspace
from .. import recovery
from ..arguments import NORM_BYTES, Lists
from ..cast import cast, convert, parts, pilot
from ..first_pass import first_pass, fused_pass, sums
from ..first_pass.first_pass import Schedule
from ..mainloops.split_k import WARPS, SplitK, SplitKParams
from ..problem import Problem
from ..recovery import Engine, split
from ..scoring import audit, score, underflow_check
from ..summation import even_depth
from ..work import Work
from . import recovering
from .query import Query

AnySchedule = Schedule | fused_pass.Schedule
S = TypeVar("S", bound=AnySchedule)


@dataclass
class Scored(Generic[S]):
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
        _Buffers(self, problem, workspace := Workspace(0), 0)
        return workspace.size

    def launches(self, work: Work, workspace: Workspace, wants_report: bool) -> list[Launch]:
        unmet, scores = audit.place(work, workspace, wants_report), self.recovers or wants_report
        own = _Buffers(self, work.problem, workspace, work.prepared)
        work.call = work.call._replace(norms=own.norms)
        a = cast.operand(work.sources.a, own.a.cast, own.a.redo, own.a.prepared)
        b = cast.operand(work.sources.b, own.b.cast, own.b.redo, own.b.prepared)
        launches = _first_launches(self, work, own, a, b, scores)
        if not scores:
            return launches

        a, b = a._replace(marks=own.a.needed), b._replace(marks=own.b.needed)
        judged = score.Judged(work.gemm, score.tolerance(work), a, b, own.norms, own.engines)
        sides = [
            parts.side(x, side.parts, side.needed)
            for x, side in zip(work.sources, (own.a, own.b), strict=True)
            if side.parts
        ]
        launches += _score_launches(self, work, own, judged, sides)
        if sides:
            tiles = own.lists.of(recovery.code_of(split.ENGINE), work.product.tiles)
            launches.append(own.split_launch(work, tiles, self.engine_split_k, sides))
        engines = self.engines if self.recovers else ()
        return launches + recovering.raw_launches(work, own, workspace, engines, judged, unmet)


@dataclass(slots=True)
class _Side:
    """One operand's buffers."""

    cast: cast.Storage
    parts: parts.Storage | None  # where the high and low parts are, once they have been made
    redo: int  # per panel: a guessed scale was wrong
    needed: int  # per panel: the split engine reads its parts
    prepared: bool = False


def _storage(
    route: Scored, name: str, sizes: tuple[int, int, int], workspace: Workspace, home: Workspace
) -> tuple[cast.Storage, parts.Storage | None]:
    """The cast goes into `home`. The parts overwrite it, unless it belongs to prepared weights."""
    if not route.makes_parts:
        return cast.place(home, name, *sizes), None
    first = cast.place(home, name, *sizes, room_for_parts=home is workspace)
    if home is not workspace:
        return first, parts.place(workspace, name, *sizes)._replace(units=first.units)
    profiles = parts.take_profiles(workspace, name, *sizes[:2])
    return first, parts.Storage(first.data, first.roots, profiles, first.units)


class _Buffers(recovering.Buffers):
    """ScoreParams and the first pass's params describe these."""

    def __init__(self, route: Scored, problem: Problem, workspace: Workspace, weights: int) -> None:
        (m, n, k), (in_a, in_b), tiles = problem.extents, problem.distinct, problem.tile_count
        panels_a, panels_b = in_a * problem.grid[0], in_b * problem.grid[1]
        start, take, fused = workspace.mark, workspace.take, route.fused
        slices, checks = route.engine_split_k.slices, route.checks_accepted

        # The flags: the scoring's progress and the cast's, and then marks, counts and counters.
        arrivals = route.first_pass.blocks * WARPS  # see SplitKParams
        lengths = [2 * cast.PROGRESS_WORDS, panels_a, panels_a, panels_b, panels_b, tiles]
        lengths += (
            arrivals if route.first_pass.summation.slices > 1 else 0,
            split.counters(tiles, slices),
        )
        lengths += len(recovery.TABLE) + 1, tiles, 1, 1, 1
        self.flags = words, _ = Flags(take("flags", 4 * sum(lengths)), sum(lengths))
        starts = [words + 4 * end for end in itertools.accumulate(lengths)]
        redo_a, needed_a, redo_b, needed_b, self.strips, self.pass_counters = starts[:6]
        self.split_counters, listed, cleared, skip_pass, self.finished, self.flagged = starts[6:-1]
        self.cleared, self.skip_pass = cleared if checks else 0, skip_pass if route.piloted else 0
        self.lists = Lists(take("lists", 4 * len(recovery.TABLE) * tiles), listed)
        self.scores, self.engines = take("scores", 8 * tiles), take("engines", tiles)
        self.spent, self.held_bytes = workspace.mark, workspace.mark - start

        a = _Side(*_storage(route, "A", (in_a, m, k), workspace, workspace), redo_a, needed_a)
        if problem.halved:  # B is A, which is cast once
            b = _Side(a.cast, a.parts, redo_b, needed_a, prepared=True)
        else:
            prepared = problem.prepared == route.cast_mode and not problem.is_complex
            home = Workspace(weights) if prepared else workspace
            b = _Side(
                *_storage(route, "B", (in_b, n, k), workspace, home), redo_b, needed_b, prepared
            )
        self.a, self.b, self.spent_cast = a, b, a.cast.data

        # The first pass borrows room for its partial sums, or else shares the split engine's.
        of_pass, room = route.first_pass.slot_bytes, recovering.room_of_low_parts(problem)
        of_split, borrowed = tiles * slices * split.SLOT_BYTES if slices > 1 else 0, None
        if fused:  # it converts the long operand, whose cast stays unwritten and has no statistics
            long = b if fused.transposed else a
            long.cast, long.prepared, borrowed = long.cast._replace(stats=0), True, long.cast.data
        elif a.parts and of_pass <= room - ALIGNMENT:
            borrowed = a.cast.data + round_up(room, ALIGNMENT)
        nbytes = max(of_pass, of_split) if borrowed is None else of_split
        self.split_slots = take("partial sums", nbytes) if nbytes else 0
        self.pass_slots = self.split_slots if borrowed is None else borrowed

        self.norms = take("norms", NORM_BYTES * tiles)
        summarised, chunks = panels_a + panels_b if checks else 0, fused_pass.CHUNKS if fused else 0
        self.sums = sums.place(workspace, problem, summarised, chunks)
        self.fallbacks = take("fallbacks", tiles)
        self.needs_check = take("needs_check", tiles) if checks else 0
        self.missed = take("missed", pilot.COUNT) if route.piloted else 0


def _first_launches(
    route: Scored, work: Work, own: _Buffers, a: cast.Operand, b: cast.Operand, scores: bool
) -> list[Launch]:
    """The cast and the first pass."""
    options, schedule, k, pilots = work.options, route.first_pass, work.product.k, pilot.Pilots()
    if route.piloted:
        tolerance = options.tau, options.atol_for(work.problem)
        truncation = pilot.Truncation.of(schedule.summation)
        pilots = pilot.Pilots(pilot.COUNT, own.skip_pass, own.missed, *tolerance, truncation)
    progress = own.flags.words + 4 * cast.PROGRESS_WORDS
    params = cast.CastParams(
        work.gemm, a, b, cast.pitch_of(k, 1), progress, own.flags, pilots, work.stacked_rows
    )
    summed, squares = own.sums if scores else sums.TileSums(), sums.squares(work.problem)
    summing = sums.SumsParams(
        work.product, a, b, summed, squares, even_depth(k, own.sums.chunks), route.need_per_tiny
    )
    order = schedule.summation
    split_k = SplitKParams(order.slices, order.slice_depth, own.pass_slots, own.pass_counters)
    if route.fused:
        params = params._replace(fused=fused_pass.fused(schedule, summing))
        multiply = fused_pass.launch(work, schedule, summing, split_k)
    else:
        multiply = first_pass.launch(work, schedule, summing, split_k, own.skip_pass, own.cleared)
    originals = None if work.originals == work.sources else work.originals
    return [*cast.launches(work.target, route.cast_mode, params, originals), multiply]


def _score_launches(
    route: Scored, work: Work, own: _Buffers, judged: score.Judged, sides: list[parts.PartsSide]
) -> list[Launch]:
    order, product = route.first_pass.summation, work.product
    to_split = sides[:1] if product.halved else sides
    params = score.ScoreParams(
        judged,
        score.EngineSet.of(route.engines, route.insists),
        own.sums,
        own.scores,
        own.fallbacks,
        own.skip_pass,
        own.cleared,
        own.needs_check,
        own.flagged,
        own.flags.words,
        own.finished,
        own.lists,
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
        *convert.when(own.flagged, work.widening),
        score.launch(work, params._replace(progress=0)),
    ]
