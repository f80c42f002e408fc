"""The engines' launches on the routes that cast both operands, once each tile has an engine."""

from collections.abc import Sequence

from ..._runtime.layout import Layout, ceil_div
from ..._runtime.program import Launch
from ..._runtime.structs import Flags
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
from ..work import Work

_LEAST_SLICED_K = 16384  # from this K on, split-K's extra launch costs little
_LEAST_SLICED_FEW_K = 4096  # or from this K on, if the tiles are too few to fill the GPU
_LEAST_SLICE = 1024
# Up to so many tiles for each SM, one flagged tile's whole K takes about as long as the first pass.
_MOST_SLICED_WAVES = 8
_CHEAP_SLICE = 4096  # its sums cost a few percent of its products, even if every tile is flagged


class Buffers:
    """The addresses that recovery needs. Each route has a subclass, which lays them out."""

    lists: Lists
    engines: int  # per tile
    strips: int  # per tile: the split engine has rejected it
    split_counters: int
    split_slots: int
    spent_cast: int  # A's, which the engines with no visitor tree may overwrite
    spent: int  # the workspace's mark, past which only the split engine needs anything
    held_bytes: int  # before that
    norms: int  # that the visitor tree takes
    flags: Flags
    fallbacks = 0  # per tile, if they differ: see Rejected

    def split_launch(
        self,
        work: Work,
        tiles: TileList,
        split_k: SplitK,
        sides: Sequence[PartsSide],
        fallback: int = 0,
    ) -> Launch:
        rejected = Rejected(self.lists, self.strips, fallback, self.fallbacks, self.engines)
        to = Matrices(self.split_slots, work.raw.layout)
        share = Share(tiles, to, split_k, None, sides, self.split_counters, rejected)
        return split.ENGINE.launch(work, share)


def room_of_low_parts(problem: Problem) -> int:
    """The bytes that A's buffer reserves for low parts. The first pass may borrow them."""
    (m, _, k), (matrices, _) = problem.extents, problem.distinct
    return 2 * matrices * m * cast.pitch_of(k, 1)


def _banded_launches(
    work: Work,
    buffers: Buffers,
    workspace: Workspace,
    lists: dict[Engine, TileList],
    judged: score.Judged | None,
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
        launches += audit.launches(work, part, unmet, judged) + finish.launches(work, part, own)
    return launches


def _split_k(problem: Problem, sms: int) -> SplitK:
    """For an engine that reads the operands as they are. A few deep tiles would leave most SMs
    idle, so it uses split-K, with the partial sums in A's FP16 buffer, which is free by then."""
    (m, n, k), tiles = problem.extents, problem.tile_count
    least_k = _LEAST_SLICED_FEW_K if 4 * tiles <= sms else _LEAST_SLICED_K
    if k < least_k or tiles > _MOST_SLICED_WAVES * sms or min(m, problem.n) >= UNSLICED_SIDE:
        return SplitK(1, k)
    waves = ceil_div(k // _CHEAP_SLICE * tiles, sms)
    most = (waves if waves > 2 else 1) * sms // tiles
    fitting = room_of_low_parts(problem) // (8 * problem.count * m * n)  # as large as the cast
    split_k = SplitK.of(k, min(most, k // _LEAST_SLICE, fitting))
    return split_k if split_k.slices > 1 else SplitK(1, k)


def raw_launches(
    work: Work,
    buffers: Buffers,
    workspace: Workspace,
    engines: Sequence[Engine],
    judged: score.Judged | None = None,
    unmet: int = 0,
) -> list[Launch]:
    """All that follows the split engine: those that read the operands as they are, the report's
    audit and the finishing kernel."""
    lists = {
        x: buffers.lists.of(recovery.code_of(x), work.product.tiles)
        for x in engines
        if not x.on_fp16_parts
    }
    whole = bands.Part.whole(work)
    auditing = audit.launches(work, whole, unmet, judged)
    if work.is_banded and lists:
        return auditing + _banded_launches(work, buffers, workspace, lists, judged, unmet)
    launches, to, split_k = [], work.raw, _split_k(work.problem, work.target.sms)
    if split_k.slices > 1:
        to = Matrices(buffers.spent_cast, Layout.dense(to.layout.shape, "float64"))
    for engine, tiles in lists.items():
        launches.append(engine.launch(work, Share(tiles, to, split_k)))
        if split_k.slices > 1:
            own = reduce_split_k.Flagged(buffers.engines, recovery.code_of(engine), tiles.length)
            launches.append(reduce_split_k.launch(work, to, split_k.slices, own))
    return launches + auditing + finish.launches(work, whole, [*lists.values()])
