"""The scored route with no first pass: the cast, the split engine, and one engine for the rest."""

from collections.abc import Sequence

from ..._runtime.program import Launch
from ..._runtime.structs import Flags
from ..._runtime.workspace import Workspace
from .. import recovery
from ..arguments import NORM_BYTES, Lists, TileList
from ..cast import cast, convert, parts
from ..problem import Problem
from ..recovery import Engine, split
from ..recovery.engine import EVERY_HAZARD, Slicing
from ..scoring import score
from ..work import Work
from . import recovering

Storages = tuple[parts.Storage, parts.Storage]


def _is_prepared(problem: Problem) -> bool:
    return problem.prepared == "split" and not problem.is_complex


def lay_out(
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


def launches(
    work: Work, workspace: Workspace, slicing: Slicing, engines: Sequence[Engine]
) -> list[Launch]:
    problem, product, target = work.problem, work.product, work.target
    weights = Workspace(work.prepared)
    buffers, flags, storages, norms = lay_out(problem, slicing.slices, workspace, weights)
    work = work._replace(call=work.call._replace(norms=norms))
    a, b = map(parts.side, work.originals, storages)
    to_cast = [a] if problem.halved or _is_prepared(problem) else [a, b]
    fallback = next(x for x in engines if x.copes_with == EVERY_HAZARD)
    code = recovery.code_of(fallback)
    judged = score.Judged(work.gemm, score.tolerance(work), cast.ABSENT, cast.ABSENT)
    return [
        parts.launch(target, parts.job(target, product.batch, product.k, to_cast, flags)),
        recovering.split_launch(work, buffers, TileList(), slicing, (a, b), fallback=code),
        *convert.when(buffers.lists.of(code, product.tiles).length, work.widening),
        *recovering.raw_launches(work, buffers, workspace, [fallback], judged, 0),
    ]
