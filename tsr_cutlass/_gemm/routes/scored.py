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

    def workspace_bytes(self, problem: Problem) -> int:
        _Buffers(self, problem, workspace := Workspace(0), 0)
        return workspace.size

    def launches(self, work: Work, workspace: Workspace) -> list[Launch]:
        unmet, scores = audit.place(work, workspace), self.recovers or work.wants_report
        own = _Buffers(self, work.problem, workspace, work.prepared)
        work.call = work.call._replace(norms=own.norms)
        a = cast.operand(work.sources.a, own.a.cast, own.redo_a, own.a.prepared)
        b = cast.operand(work.sources.b, own.b.cast, own.redo_b, own.b.prepared or own.b is own.a)
        launches = _first_launches(self, work, own, a, b, scores)
        if not scores:
            return launches

        a, b = a._replace(marks=own.needed_a), b._replace(marks=own.needed_b)
        judged = score.Judged(work.gemm, score.tolerance(work), a, b, own.norms, own.engines)
        sides = []
        if own.a.parts and own.b.parts:
            sides.append(parts.side(work.sources.a, own.a.parts, own.needed_a))
            sides.append(parts.side(work.sources.b, own.b.parts, own.needed_b))
        launches += _score_launches(self, work, own, judged, sides)
        if sides:
            tiles = own.lists.of(recovery.code_of(split.ENGINE), work.product.tiles)
            launches.append(own.split_launch(work, tiles, self.engine_split_k, sides))
        engines = self.engines if self.recovers else ()
        return launches + recovering.raw_launches(work, own, workspace, engines, judged, unmet)


class _Side:
    """One operand's cast, and where its high and low parts go if they are ever made."""

    def __init__(
        self, route: Scored, name: str, sizes: tuple[int, int, int], own: Workspace, home: Workspace
    ) -> None:
        """The cast goes into `home`. The parts overwrite it, unless prepared weights own it."""
        self.prepared, self.parts = home is not own, None
        overwritten = route.makes_parts and not self.prepared
        self.cast = first = cast.place(home, name, *sizes, room_for_parts=overwritten)
        if overwritten:
            profiles = parts.take_profiles(own, name, *sizes[:2])
            self.parts = parts.Storage(first.data, first.roots, profiles, first.units)
        elif route.makes_parts:
            self.parts = parts.place(own, name, *sizes)._replace(units=first.units)


class _Buffers(recovering.Buffers):
    """ScoreParams and the first pass's params describe these."""

    def __init__(self, route: Scored, problem: Problem, workspace: Workspace, weights: int) -> None:
        (m, n, k), (in_a, in_b), tiles = problem.extents, problem.distinct, problem.tile_count
        panels_a, panels_b = in_a * problem.grid[0], in_b * problem.grid[1]
        start, take, fused = workspace.mark, workspace.take, route.fused
        slices, checks = route.engine_split_k.slices, route.checks_accepted

        # The flags: the scoring's progress and the cast's, and then marks, counts and counters.
        # A panel is marked `redo` if a guessed scale was wrong, and `needed` if its parts are.
        arrivals = WARPS * route.first_pass.blocks if route.first_pass.summation.slices > 1 else 0
        lengths = [2 * cast.PROGRESS_WORDS, panels_a, panels_a, panels_b, panels_b, tiles, arrivals]
        lengths += split.counters(tiles, slices), len(recovery.TABLE) + 1, tiles, 1, 1, 1
        self.flags = words, _ = Flags(take("flags", 4 * sum(lengths)), sum(lengths))
        starts = [words + 4 * end for end in itertools.accumulate(lengths)]
        self.redo_a, needed_a, self.redo_b, needed_b, self.strips, self.pass_counters = starts[:6]
        self.split_counters, listed, cleared, skip_pass, self.finished, self.flagged = starts[6:-1]
        self.needed_a, self.needed_b = needed_a, needed_a if problem.halved else needed_b
        self.cleared, self.skip_pass = cleared if checks else 0, skip_pass if route.piloted else 0
        self.lists = Lists(take("lists", 4 * len(recovery.TABLE) * tiles), listed)
        self.scores, self.engines = take("scores", 8 * tiles), take("engines", tiles)
        self.spent, self.held_bytes = workspace.mark, workspace.mark - start

        a = b = _Side(route, "A", (in_a, m, k), workspace, workspace)
        if not problem.halved:  # or else B is A, which is cast once
            prepared = problem.prepared == route.cast_mode and not problem.is_complex
            home = Workspace(weights) if prepared else workspace
            b = _Side(route, "B", (in_b, n, k), workspace, home)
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
    options, schedule, order = work.options, route.first_pass, route.first_pass.summation
    k, pilots = work.product.k, pilot.Pilots()
    if route.piloted:
        tolerance = options.tau, options.atol_for(work.problem)
        truncation = pilot.Truncation.of(order)
        pilots = pilot.Pilots(pilot.COUNT, own.skip_pass, own.missed, *tolerance, truncation)
    progress = own.flags.words + 4 * cast.PROGRESS_WORDS
    params = cast.CastParams(
        work.gemm, a, b, cast.pitch_of(k, 1), progress, own.flags, pilots, work.stacked_rows
    )
    summed, squares = own.sums if scores else sums.TileSums(), sums.squares(work.problem)
    depth, need = even_depth(k, own.sums.chunks), underflow_check.need_per_tiny(order)
    summing = sums.SumsParams(work.product, a, b, summed, squares, depth, need)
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
        underflow_check.need_per_tiny(order),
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
