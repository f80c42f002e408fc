"""The direct route with fused conversion, on Hopper: only the short operand is cast.

The split engine converts the long operand on chip. The BF16 engine then recomputes any strips
that failed the underflow check.
"""

from dataclasses import dataclass

import numpy as np

from ..._runtime.program import Launch
from ..._runtime.structs import Flags
from ..._runtime.workspace import Workspace
from .. import costs, recovery
from ..arguments import Lists
from ..bound import TILE
from ..cast import parts
from ..mainloops import pipeline
from ..problem import Problem
from ..recovery import bf16, split
from ..recovery.engine import Rejected, Share, oriented
from ..recovery.split import fused as split_fused
from ..work import Work
from .direct import Direct
from .query import Offer, Query, keeps_limit

_LEAST_SIDE = TILE // 4 + 1  # narrower products keep up with memory on the BF16 engine
_LEAST_K = 2 * pipeline.DEPTH  # the underflow check compares the sums of two parts of K
_LEAST_PRODUCTS = 2**29  # fewer cannot repay the cast's launches


@dataclass
class FusedDirect(Direct):
    """Its `engine` is the fallback."""

    transposed: bool  # the long operand is B

    def _lay_out_cast(
        self, problem: Problem, workspace: Workspace
    ) -> tuple[parts.Storage, Flags, Rejected]:
        """The flags are the strips that are rejected, and the lists' lengths."""
        (m, n, k), (in_a, in_b), tiles = problem.extents, problem.distinct, problem.tile_count
        name, matrices, rows = ("A", in_a, m) if self.transposed else ("B", in_b, n)
        code = recovery.code_of(bf16.ENGINE)
        flags = Flags(workspace.take("strips", 4 * (tiles + code + 1)), tiles + code + 1)
        lists = Lists(workspace.take("lists", 4 * code * tiles), flags.words + 4 * tiles)
        storage = parts.place(workspace, name, matrices, rows, k)
        return storage, flags, Rejected(lists, flags.words, code)

    def workspace_bytes(self, problem: Problem) -> int:
        self._lay_out(problem, workspace := Workspace(0))
        self._lay_out_cast(problem, workspace)
        return workspace.size

    def _engine_launches(self, work: Work, workspace: Workspace, share: Share) -> list[Launch]:
        storage, flags, rejected = self._lay_out_cast(work.problem, workspace)
        (params, sides), product = oriented(work, share, self.transposed), work.product
        short = parts.side(sides.b, storage)
        casting = parts.params(work.target, product.batch, product.k, [short], flags, lifted=True)
        listed = params._replace(list=rejected.lists.of(rejected.fallback, product.tiles))
        return [
            parts.launch(work.target, casting),
            split_fused.launch(work, params, sides, short, rejected),
            bf16.launch_for(work, listed, sides, TILE, TILE, rejected.strips),
        ]

    def codes(self, strips: np.ndarray) -> np.ndarray:
        """Each tile's engine. `strips` is that buffer, in the shape of the result's tiles."""
        if self.transposed:
            strips = strips.reshape(strips.mT.shape).mT
        return engine_codes(strips != 0)


def engine_codes(rejected: np.ndarray) -> np.ndarray:
    return np.where(rejected, recovery.code_of(bf16.ENGINE), recovery.code_of(split.ENGINE))


def _applies(query: Query) -> bool:
    problem, options = query.stacked, query.options
    m, n, k = problem.extents
    return (
        query.target.family == "sm90"
        and query.may_cast
        and not query.must_cast
        and min(m, n) >= _LEAST_SIDE
        and problem.count * m * n * k >= _LEAST_PRODUCTS
        and problem.k >= _LEAST_K
        and problem.arithmetic == "float32"
        and not problem.halved
        and options.recovery == "auto"
        and options.epilogue.stores_whole
    )


def offer(query: Query, limit: float) -> Offer | None:
    """`limit` is the plain direct route's time."""
    if not _applies(query):
        return None
    problem, target = query.stacked, query.target
    (m, n, k), (in_a, in_b) = problem.extents, problem.distinct
    long_is_b = in_a * m < in_b * n
    if not (found := costs.FUSED_SPLIT.estimate(long_is_b, problem, target, limit)):
        return None
    casting = costs.fused_direct_cast(target, k * min(in_a * m, in_b * n))
    seconds = casting + found.seconds + costs.widening(problem, target)
    finishing = costs.finishing(problem, target, not query.options.epilogue.is_identity)
    if seconds * costs.LEAST_FUSED_GAIN + finishing >= limit:
        return None
    route = FusedDirect(bf16.ENGINE, bf16.WHOLE_TILE, found.split_k, True, long_is_b)
    fits = keeps_limit(route, problem, problem.workspace_limit)
    return Offer(seconds + finishing, route) if fits else None
