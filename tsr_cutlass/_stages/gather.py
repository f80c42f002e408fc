"""Adds up the slices of K that an engine wrote."""

from typing import NamedTuple

from .._model.problem import ceil_div
from .._model.target import Target
from .._program import builds
from .._program.abi import Int
from .._program.arguments import Gemm, Matrix
from .._program.memory import Matrices
from .._program.steps import Kernel, Step
from .._program.work import Work

THREADS = 128
SECONDS = 3e-6  # of its launch, apart from the bytes that it moves


class GatherJob(NamedTuple):
    base: Gemm
    parts: Matrix  # dense, slice after slice
    raw: Matrix
    slices: Int
    entries: Int  # in each: K is sliced only when the result is small


@builds.cached
def kernel(target: Target) -> Kernel:
    source = builds.Source(["gather.cuh"], [GatherJob], {"GATHER_THREADS": THREADS})
    return Kernel(builds.plain("gather", target, source), "gather", THREADS)


def step(work: Work, parts: Matrices, slices: int) -> Step:
    entries = work.product.batch.size * work.product.m * work.product.n
    job = GatherJob(work.gemm, parts.struct(), work.raw.struct(), slices, entries)
    return Step(kernel(work.target), (ceil_div(entries, THREADS), 1), job)
