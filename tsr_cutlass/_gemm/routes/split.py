"""The split route, for tau=0: both operands are cast to two FP16 parts for the split engine.

Nothing is scored. One other engine recomputes the tiles that fail the underflow check.
"""

from dataclasses import dataclass

from ..._runtime.program import Launch
from ..._runtime.structs import Flags
from ..._runtime.target import Target
from ..._runtime.workspace import Workspace
from .. import costs, recovery
from ..arguments import NORM_BYTES, Lists, TileList
from ..cast import convert, parts
from ..mainloops.split_k import SplitK, room_beside_casts, slice_counts
from ..problem import Problem
from ..recovery import Engine, split
from ..recovery.engine import EVERY_HAZARD
from ..work import Work
from . import recovering
from .query import Offer, Query


class _Buffers(recovering.Buffers):
    def __init__(self, problem: Problem, slices: int, workspace: Workspace, weights: int) -> None:
        (m, n, k), (in_a, in_b), tiles = problem.extents, problem.distinct, problem.tile_count
        start, codes, take = workspace.mark, len(recovery.TABLE) + 1, workspace.take
        lengths = take("flags", 4 * (codes + tiles + split.counters(tiles, slices)))
        self.strips, self.split_counters = lengths + 4 * codes, lengths + 4 * (codes + tiles)
        self.engines = take("engines", tiles + 3)  # zero for a tile that the split engine keeps
        self.flags = Flags(lengths, (self.engines - lengths + tiles + 3) // 4)
        self.lists = Lists(take("lists", 4 * len(recovery.TABLE) * tiles), lengths)
        self.spent, self.held_bytes = workspace.mark, workspace.mark - start

        self.prepared = problem.prepared == "split" and not problem.is_complex
        self.a = self.b = parts.place(workspace, "A", in_a, m, k)
        if not problem.halved:  # or else B is A
            home = Workspace(weights) if self.prepared else workspace
            self.b = parts.place(home, "B", in_b, n, k)
        self.spent_cast, nbytes = self.a.data, tiles * slices * split.SLOT_BYTES
        self.split_slots = take("partial sums", nbytes) if slices > 1 else 0
        self.norms = take("norms", NORM_BYTES * tiles)


@dataclass
class Split:
    split_k: SplitK
    engines: tuple[Engine, ...]  # cheapest first

    @property
    def divides_k(self) -> bool:
        return self.split_k.slices > 1

    def workspace_bytes(self, problem: Problem) -> int:
        _Buffers(problem, self.split_k.slices, workspace := Workspace(0), 0)
        return workspace.size

    def launches(self, work: Work, workspace: Workspace) -> list[Launch]:
        problem, product, target = work.problem, work.product, work.target
        own = _Buffers(problem, self.split_k.slices, workspace, work.prepared)
        work.call = work.call._replace(norms=own.norms)
        sides = parts.side(work.originals.a, own.a), parts.side(work.originals.b, own.b)
        to_cast = sides[:1] if problem.halved or own.prepared else sides
        casting = parts.params(target, product.batch, product.k, to_cast, own.flags)
        fallback = next(x for x in self.engines if x.copes_with == EVERY_HAZARD)
        code = recovery.code_of(fallback)
        return [
            parts.launch(target, casting),
            own.split_launch(work, TileList(), self.split_k, sides, code),
            *convert.when(own.lists.of(code, product.tiles).length, work.widening),
            *recovering.raw_launches(work, own, workspace, [fallback]),
        ]


def best_slices(problem: Problem, target: Target) -> int:
    """The split engine's fastest split of K, if it takes every tile."""
    if problem.tile_count > target.sms or not (room := room_beside_casts(problem)):
        return 1
    counts = slice_counts(
        target.sms, problem.tile_count, problem.extents[2], room, split.SLOT_BYTES
    )
    return min(counts, key=lambda x: costs.split_engine(problem, target, x, split.SLOT_BYTES))


def split_k_of(problem: Problem, slices: int) -> SplitK:
    return SplitK.of(problem.extents[2], slices)


def seconds(problem: Problem, target: Target, slices: int) -> float:
    multiplying = costs.split_engine(problem, target, slices, split.SLOT_BYTES)
    return costs.with_casts(problem, target, multiplying, in_parts=True)


def offer(query: Query, limit: float) -> Offer | None:
    if not (query.may_cast and query.options.recovers_all):
        return None
    problem, target = query.stacked, query.target
    slices = best_slices(problem, target)
    own = 0.0 if query.must_cast else seconds(problem, target, slices)  # then no other applies
    route = Split(split_k_of(problem, slices), query.engines)
    return Offer(own, route) if own < limit and query.fits(route) else None
