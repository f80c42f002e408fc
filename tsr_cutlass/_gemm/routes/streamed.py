"""With no scoring, the split engine can take a product with only its short operand cast.

It streams the long one past that. The BF16 engine follows, for the strips that it gave up.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._runtime.dtypes import SPLIT_CAST_BYTES
from ..._runtime.program import Launch
from ..._runtime.structs import Flags
from ..._runtime.target import Target
from ..._runtime.workspace import Workspace
from .. import recovery
from ..arguments import Lists
from ..bound import TILE
from ..cast import parts
from ..mainloops import ring
from ..options import Options
from ..problem import Problem
from ..recovery import bf16, split, split_streamed, underflow
from ..recovery.engine import Estimate, Share, raw_job, transposed
from ..reference.tiles import per_tile
from ..work import Sides, Work

_LEAST_SIDE = TILE // 4 + 1  # narrower products keep up with memory on the BF16 engine
_LEAST_K = 2 * ring.DEPTH  # the underflow check compares the sums of two parts of K
_LEAST_PRODUCTS = 2**29  # fewer cannot repay the cast's launches
_LAUNCHES = 10e-6  # seconds for those, and for the BF16 engine's
_SPEED = ring.Speed(stage=0.8e-6, item=2.6e-6, line=6.5e-9)


class _Buffers(NamedTuple):
    storage: parts.Storage
    flags: Flags  # the strips that are given up, and the lists' lengths
    given_up: underflow.GivenUp


class Streamed(NamedTuple):
    transposed: bool  # the long operand is B

    def lay_out(self, problem: Problem, workspace: Workspace) -> _Buffers:
        (m, n, k), (in_a, in_b), tiles = problem.extents, problem.distinct, problem.tile_count
        name, matrices, rows = ("A", in_a, m) if self.transposed else ("B", in_b, n)
        code = recovery.code_of(bf16.ENGINE)
        flags = Flags(workspace.take("strips", 4 * (tiles + code + 1)), tiles + code + 1)
        lists = Lists(workspace.take("lists", 4 * code * tiles), flags.words + 4 * tiles)
        given_up = underflow.GivenUp(lists, flags.words, code)
        return _Buffers(parts.place(workspace, name, matrices, rows, k), flags, given_up)

    def launches(self, work: Work, workspace: Workspace, share: Share) -> list[Launch]:
        storage, flags, given_up = self.lay_out(work.problem, workspace)
        job, sides, product = raw_job(work, share, work.sources), work.sources, work.product
        if self.transposed:
            job, sides = transposed(job), Sides(sides.b, sides.a)
        short = parts.side(sides.b, storage)
        casting = parts.job(work.target, product.batch, product.k, [short], flags, lifted=True)
        listed = job._replace(list=given_up.lists.of(given_up.fallback, product.tiles))
        return [
            parts.launch(work.target, casting),
            split_streamed.launch(work, job, sides, short, given_up),
            bf16.launch_for(work, listed, sides, ring.Form(TILE, TILE), given_up.strips),
        ]

    def codes(self, strips: np.ndarray) -> np.ndarray:
        """Of the tiles' engines. `strips` is that buffer, in the shape of the result's tiles."""
        if self.transposed:
            strips = strips.reshape(strips.mT.shape).mT
        return _codes(strips != 0)

    def twin(
        self, a: np.ndarray, b: np.ndarray, slices: Sequence[slice], context: underflow.Context
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.transposed:
            product, codes = Streamed(False).twin(b, a, slices, context)
            return product.mT, codes.mT
        product, kept = split_streamed.twin(a, b, slices, context)
        if not kept.all():
            product = np.where(kept, product, bf16.ENGINE.twin(a, b))
        return product, _codes(per_tile(np.logical_or, ~kept))


def _codes(given_up: np.ndarray) -> np.ndarray:
    return np.where(given_up, recovery.code_of(bf16.ENGINE), recovery.code_of(split.ENGINE))


def is_possible(problem: Problem, options: Options, target: Target) -> bool:
    splits = options.recovery == "auto" and problem.arithmetic == "float32"
    splits = splits and options.epilogue.stores_whole
    return splits and target.family == "sm90" and not problem.halved and problem.k >= _LEAST_K


def is_promising(problem: Problem) -> bool:
    m, n, k = problem.extents
    return min(m, n) >= _LEAST_SIDE and problem.count * m * n * k >= _LEAST_PRODUCTS


def estimate(problem: Problem, target: Target) -> tuple[Estimate, Streamed]:
    (m, n, k), (in_a, in_b) = problem.extents, problem.distinct
    streamed = Streamed(transposed=in_a * m < in_b * n)
    seconds, slicing = ring.estimate(
        problem, target, ring.Form(TILE, TILE, streamed.transposed), _SPEED, split.PRODUCTS
    )
    casting = SPLIT_CAST_BYTES * k * min(in_a * m, in_b * n) / target.bandwidth(ring.MEMORY_RATE)
    return Estimate(_LAUNCHES + casting + seconds, slicing), streamed
