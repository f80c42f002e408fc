"""The engines' launches on the routes that cast both operands, once each tile has an engine."""

from collections.abc import Sequence
from typing import NamedTuple

from ..._runtime.layout import Layout, ceil_div
from ..._runtime.program import Launch
from ..._runtime.workspace import Matrices, Workspace
from .. import bands, recovery
from ..arguments import Lists, TileList
from ..cast import cast
from ..cast.parts import PartsSide
from ..finish import finish, reduce_split_k
from ..problem import UNSLICED_SIDE, Problem
from ..recovery import Engine, split
from ..recovery.engine import Rejected, Share, SplitK
from ..scoring import audit, score
from ..summation import even_depth
from ..work import Work

_LEAST_SLICED_K = 16384  # from this K on, split-K's extra launch costs little
_LEAST_SLICED_FEW_K = 4096  # or from this K on, if the tiles are too few to fill the GPU
_LEAST_SLICE = 1024
# Up to so many tiles for each SM, one flagged tile's whole K takes about as long as the first pass.
_MOST_SLICED_WAVES = 8
_CHEAP_SLICE = 4096  # its sums cost a few percent of its products, even if every tile is flagged


class Buffers(NamedTuple):
    lists: Lists
    engines: int  # per tile
    strips: int  # per tile: the split engine has rejected it
    split_counters: int
    split_slots: int
    spent_cast: int  # A's, which the engines with no visitor tree may overwrite
    spent: int  # the workspace's mark, past which only the split engine needs anything
    held_bytes: int  # before that


def room_of_low_parts(problem: Problem) -> int:
    """The bytes that A's buffer reserves for low parts. The first pass may borrow them."""
    (m, _, k), (matrices, _) = problem.extents, problem.distinct
    return 2 * matrices * m * cast.pitch_of(k, 1)


def split_launch(
    work: Work,
    buffers: Buffers,
    tiles: TileList,
    split_k: SplitK,
    parts: tuple[PartsSide, PartsSide],
    fallback: int = 0,
    fallbacks: int = 0,
) -> Launch:
    """See Rejected for the last two."""
    rejected = Rejected(buffers.lists, buffers.strips, fallback, fallbacks, buffers.engines)
    to = Matrices(buffers.split_slots, work.raw.layout)
    share = Share(tiles, to, split_k, None, parts, buffers.split_counters, rejected)
    return split.ENGINE.launch(work, share)


def _banded_launches(
    work: Work,
    buffers: Buffers,
    workspace: Workspace,
    lists: dict[Engine, TileList],
    judged: score.Judged,
    unmet: int,
) -> list[Launch]:
    """The engines that run no epilogue, and the finishing kernel, band by band in reused memory."""
    workspace.rewind(buffers.spent)
    cut, launches, divided = bands.cut(work, buffers.held_bytes + audit.nbytes(work)), [], []
    for engine, tiles in lists.items():
        code = recovery.code_of(engine)
        dividing, by_band = finish.divide(work, cut, tiles, buffers.engines, code, workspace)
        launches += dividing
        divided.append(by_band)
    for part, *own in zip(bands.parts(work, cut, workspace), *divided, strict=True):
        for engine, tiles in zip(lists, own, strict=True):
            share = Share(tiles, part.work.raw, SplitK(1, work.product.k))
            launches.append(engine.launch(part.work, share))
        launches += audit.launches(work, part, judged, unmet) + finish.launches(work, part, own)
    return launches


def _engine_launches(work: Work, buffers: Buffers, engine: Engine, share: Share) -> list[Launch]:
    """For an engine that reads the operands as they are. A few deep tiles would leave most SMs
    idle, so it uses split-K, with the partial sums in A's FP16 buffer, which is free by then."""
    problem, k, sms = work.problem, work.product.k, work.target.sms
    has_many = problem.tile_count > _MOST_SLICED_WAVES * sms
    least_k = _LEAST_SLICED_FEW_K if 4 * problem.tile_count <= sms else _LEAST_SLICED_K
    if k < least_k or has_many or min(problem.m, problem.n) >= UNSLICED_SIDE:
        return [engine.launch(work, share)]
    waves = ceil_div(k // _CHEAP_SLICE * problem.tile_count, sms)
    most = max(waves * sms // problem.tile_count if waves > 2 else sms // problem.tile_count, 1)
    to = Matrices(buffers.spent_cast, Layout.dense(work.raw.layout.shape, "float64"))
    fitting = room_of_low_parts(problem) // to.layout.nbytes  # as large as the cast itself
    depth = even_depth(k, max(min(most, k // _LEAST_SLICE, fitting), 1))
    if (slices := ceil_div(k, depth)) == 1:
        return [engine.launch(work, share)]
    flagged = reduce_split_k.Flagged(buffers.engines, recovery.code_of(engine), share.tiles.length)
    return [
        engine.launch(work, share._replace(to=to, split_k=SplitK(slices, depth))),
        reduce_split_k.launch(work, to, slices, flagged),
    ]


def raw_launches(
    work: Work,
    buffers: Buffers,
    workspace: Workspace,
    engines: Sequence[Engine],
    judged: score.Judged,
    unmet: int,
) -> list[Launch]:
    """All that follows the split engine: those that read the operands as they are, the report's
    audit and the finishing kernel."""
    lists = {
        x: buffers.lists.of(recovery.code_of(x), work.product.tiles)
        for x in engines
        if not x.on_fp16_parts
    }
    launches, whole = [], bands.Part.whole(work)
    for engine, tiles in () if work.is_banded else lists.items():
        launches += _engine_launches(
            work, buffers, engine, Share(tiles, work.raw, SplitK(1, work.product.k))
        )
    launches += audit.launches(work, whole, judged, unmet)
    if work.is_banded and lists:
        return launches + _banded_launches(work, buffers, workspace, lists, judged, unmet)
    return launches + finish.launches(work, whole, [*lists.values()])
