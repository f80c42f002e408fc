"""The direct route: one engine takes every tile, with no first pass and no scores."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from ..._runtime import dtypes
from ..._runtime.layout import Layout, ceil_div
from ..._runtime.program import Launch
from ..._runtime.target import Target
from ..._runtime.workspace import Matrices, Workspace
from .. import bands, costs, recovery
from ..arguments import TileList
from ..finish import finish, reduce_split_k
from ..mainloops.split_k import SplitK
from ..options import Options
from ..problem import UNSLICED_SIDE, Problem
from ..recovery import Engine, fp32
from ..recovery.engine import EVERY_HAZARD, Block, Share
from ..scoring import audit, score
from ..work import Work
from .query import Offer, Query, is_large

_THIN = 16  # the short side of the thinnest block


@dataclass
class Direct:
    engine: Engine
    block: Block
    split_k: SplitK
    is_short: bool  # it was chosen for its speed, and not because the plan allows nothing else

    @property
    def label(self) -> str:
        """What a report calls its tiles."""
        return "short" if self.is_short and self.engine.sums == "float32" else self.engine.name

    @property
    def divides_k(self) -> bool:
        return self.split_k.slices > 1

    def _lay_out(self, problem: Problem, workspace: Workspace) -> int:
        """The address of the split-K partial sums, or null."""
        (m, n, _), slices = problem.extents, self.split_k.slices
        nbytes = slices * problem.count * m * n * dtypes.SIZES["float64"]
        return workspace.take("slices", nbytes) if slices > 1 else 0

    def workspace_bytes(self, problem: Problem) -> int:
        self._lay_out(problem, workspace := Workspace(0))
        return workspace.size

    def _engine_launches(self, work: Work, workspace: Workspace, share: Share) -> list[Launch]:
        return [self.engine.launch(work, share)]

    def _multiply(self, work: Work, workspace: Workspace) -> list[Launch]:
        to, address = work.raw, self._lay_out(work.problem, workspace)
        if address:
            to = Matrices(address, Layout.dense(work.raw.layout.shape, "float64"))
        share = Share(TileList(), to, self.split_k, self.block)
        launches = self._engine_launches(work, workspace, share)
        if address:
            launches.append(reduce_split_k.launch(work, to, self.split_k.slices))
        return launches

    def _parts(self, work: Work, workspace: Workspace) -> Iterable[bands.Part]:
        if not work.is_banded:
            return [bands.Part.whole(work)]
        entries = work.problem.count * work.problem.m * work.problem.n
        own = ceil_div(self.workspace_bytes(work.problem), entries)
        return bands.parts(work, bands.cut(work, audit.nbytes(work), own), workspace)

    def launches(self, work: Work, workspace: Workspace) -> list[Launch]:
        launches, unmet = [], audit.place(work, workspace)
        is_shallow = fp32.is_one_chain(self.block, work.product.k)
        if is_shallow and finish.has_shallow(work.epilogue) and not unmet:
            return [finish.shallow_launch(work)]
        for part in self._parts(work, workspace):
            launches += self._multiply(part.work, workspace)
            launches += audit.launches(work, part, unmet, None, recovery.code_of(self.engine))
            launches += finish.launches(work, part, [TileList()])
        return launches


@functools.lru_cache(maxsize=256)
def _blocks(
    engines: tuple[Engine, ...], real: str, options: Options, target: Target
) -> list[tuple[Engine, Block]]:
    """Of those engines that are safe for tiles that nothing has scored."""
    recovering = recovery.serving(options, real, target.peaks)
    return [
        (engine, block)
        for engine in engines
        if engine.copes_with == EVERY_HAZARD
        if engine.sums == "float64" or not options.may_use_fp64(real)
        for block in engine.blocks(target, options, real)
        if not block.if_recovering or engine in recovering
    ]


def _keeps_whole_tiles(query: Query) -> bool:
    """Whether the plan's only engine takes the product, and no faster block shape is tried."""
    if query.may_cast or query.is_shallow:
        return False
    if query.options.may_use_fp64(query.problem.arithmetic):
        return True
    if query.options.recovery == "auto":
        return is_large(query.problem)
    return min(query.stacked.m, query.stacked.n) > _THIN  # or else its tiles are nearly empty


def whole_tiles(query: Query) -> Direct:
    """The most accurate engine's largest blocks, as it would take flagged tiles."""
    problem, options, target = query.stacked, query.options, query.target
    k, blocks = problem.extents[2], _blocks(query.engines, problem.arithmetic, options, target)
    engine = score.last_resort([x for x, _ in blocks])
    block = max((x for own, x in blocks if own is engine), key=lambda x: x.rows * x.columns)
    may_slice = min(problem.m, problem.n) < UNSLICED_SIDE and k >= block.least_k
    found = block.estimate(problem, target, math.inf) if may_slice else None
    return Direct(engine, block, found.split_k if found else SplitK(1, k), is_short=False)


def offer(query: Query, limit: float) -> Offer | None:
    if query.must_cast:
        return None
    if _keeps_whole_tiles(query):  # then no other route applies
        return Offer(0.0, whole_tiles(query))
    problem, options, target = query.stacked, query.options, query.target
    k, best = problem.extents[2], None
    for engine, block in _blocks(recovery.TABLE, problem.arithmetic, options, target):
        if k >= block.least_k and (found := block.estimate(problem, target, limit)):
            seconds = found.seconds + costs.widening(problem, target, block.types)
            if seconds < limit:
                limit, best = seconds, (engine, block, found.split_k)
    finishing = costs.finishing(problem, target, not options.epilogue.is_identity)
    return Offer(limit + finishing, Direct(*best, is_short=True)) if best else None
