"""The split route, for tau=0: both operands are cast to two FP16 parts for the split engine.

Nothing is scored. One other engine recomputes the tiles that fail the underflow check.
"""

from dataclasses import dataclass

from ..._runtime.layout import ceil_div
from ..._runtime.program import Launch
from ..._runtime.structs import Flags
from ..._runtime.target import Target
from ..._runtime.workspace import Workspace
from .. import costs, recovery
from ..arguments import NORM_BYTES, Lists, TileList
from ..cast import cast, convert, parts
from ..mainloops.split_k import SplitK, room_beside_casts, slice_counts
from ..problem import Problem
from ..recovery import Engine, split
from ..recovery.engine import EVERY_HAZARD
from ..scoring import score
from ..summation import even_depth
from ..work import Work
from . import recovering
from .query import Offer, Query

Storages = tuple[parts.Storage, parts.Storage]


def _is_prepared(problem: Problem) -> bool:
    return problem.prepared == "split" and not problem.is_complex


def _lay_out(
    problem: Problem, slices: int, workspace: Workspace, weights: Workspace
) -> tuple[recovering.Buffers, Flags, Storages, int]:
    """The last is the address of the norms that the visitor tree takes."""
    (m, n, k), (in_a, in_b), tiles = problem.extents, problem.distinct, problem.tile_count
    start, codes = workspace.mark, len(recovery.TABLE) + 1
    lengths = workspace.take("flags", 4 * (codes + tiles + split.counters(tiles, slices)))
    strips, counters = lengths + 4 * codes, lengths + 4 * (codes + tiles)
    engines = workspace.take("engines", tiles + 3)  # zero for a tile that the split engine keeps
    flags = Flags(lengths, (engines - lengths + tiles + 3) // 4)
    lists = Lists(workspace.take("lists", 4 * len(recovery.TABLE) * tiles), lengths)
    spent = workspace.mark

    a = b = parts.place(workspace, "A", in_a, m, k)
    if not problem.halved:  # or else B is A
        b = parts.place(weights if _is_prepared(problem) else workspace, "B", in_b, n, k)
    slots = workspace.take("partial sums", tiles * slices * split.SLOT_BYTES) if slices > 1 else 0
    buffers = recovering.Buffers(
        lists, engines, strips, counters, slots, a.data, spent, spent - start
    )
    return buffers, flags, (a, b), workspace.take("norms", NORM_BYTES * tiles)


@dataclass(frozen=True)
class Split:
    split_k: SplitK
    engines: tuple[Engine, ...]  # cheapest first

    @property
    def divides_k(self) -> bool:
        return self.split_k.slices > 1

    def workspace_bytes(self, problem: Problem) -> int:
        _lay_out(problem, self.split_k.slices, workspace := Workspace(0), Workspace(0))
        return workspace.size

    def launches(self, work: Work, workspace: Workspace, wants_report: bool) -> list[Launch]:
        problem, product, target = work.problem, work.product, work.target
        weights, split_k = Workspace(work.prepared), self.split_k
        buffers, flags, storages, norms = _lay_out(problem, split_k.slices, workspace, weights)
        work = work._replace(call=work.call._replace(norms=norms))
        a, b = map(parts.side, work.originals, storages)
        to_cast = [a] if problem.halved or _is_prepared(problem) else [a, b]
        fallback = next(x for x in self.engines if x.copes_with == EVERY_HAZARD)
        code = recovery.code_of(fallback)
        judged = score.Judged(work.gemm, score.tolerance(work), cast.ABSENT, cast.ABSENT)
        return [
            parts.launch(target, parts.params(target, product.batch, product.k, to_cast, flags)),
            recovering.split_launch(work, buffers, TileList(), split_k, (a, b), fallback=code),
            *convert.when(buffers.lists.of(code, product.tiles).length, work.widening),
            *recovering.raw_launches(work, buffers, workspace, [fallback], judged, 0),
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
    depth = even_depth(k := problem.extents[2], slices)
    return SplitK(ceil_div(k, depth), depth)


def seconds(problem: Problem, target: Target, slices: int) -> float:
    multiplying = costs.split_engine(problem, target, slices, split.SLOT_BYTES)
    return costs.with_casts(problem, target, multiplying, in_parts=True)


def offer(query: Query, limit: float) -> Offer | None:
    if not (query.may_cast and query.options.recovers_all):
        return None
    problem, target = query.stacked, query.target
    if query.must_cast:  # then no other route applies
        return Offer(0.0, Split(split_k_of(problem, best_slices(problem, target)), query.engines))
    if costs.with_casts(problem, target, 0.0, in_parts=True) >= limit:
        return None
    slices = best_slices(problem, target)
    own, route = seconds(problem, target, slices), Split(split_k_of(problem, slices), query.engines)
    return Offer(own, route) if own < limit and query.fits(route) else None
