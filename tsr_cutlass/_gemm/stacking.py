"""Short matrices that share one B are computed as one tall matrix.

The promise and the report keep the tiles of each matrix. An engine keeps its bound over any part of
a tile, so only a first pass has to tell the matrices apart.
"""

import dataclasses
from collections.abc import Mapping

import numpy as np

from .._runtime.layout import Layout
from .._runtime.workspace import Matrices
from ..epilogues._graph import Graph
from .arguments import STRIP_ROWS
from .bound import TILE
from .options import Options
from .problem import MAX_EXTENT, Problem


def as_stacks(problem: Problem, layouts: Mapping[str, Layout]) -> dict[str, Layout]:
    """Every array as a stack of matrices, over the whole batch."""
    a, b, batch = layouts["A"], layouts["B"], problem.batch
    stacks = {
        "A": (a.with_axis(-2) if problem.vector_a else a).broadcast((*batch, problem.m, problem.k)),
        "B": (b.with_axis(-1) if problem.vector_b else b).broadcast((*batch, problem.k, problem.n)),
    }
    for name, layout in layouts.items():
        if name not in stacks:
            stacks[name] = problem.as_matrices(layout, name in problem.paired)
    return stacks


def _tells_matrices_apart(epilogue: Graph, rows: int) -> bool:
    """A user's visitor sees its row, as do `row` and an index down a column. Any other reduction
    down a matrix takes whole strips."""
    down = [output for output in epilogue.outputs if output.per in ("tile", "column")]
    return epilogue.sees_rows or any(output.is_index or rows % STRIP_ROWS != 0 for output in down)


def height(problem: Problem, options: Options, layouts: Mapping[str, Layout]) -> int:
    """How many matrices in turn share a B, and have evenly spaced rows in every other array."""
    m = problem.m
    if not problem.batch or m >= TILE or not problem.tile_count or problem.count == 1:
        return 1
    axes = [axis for axis, n in enumerate(problem.batch) if n > 1]
    stacks, inner = as_stacks(problem, layouts), axes.pop()
    count, b = problem.batch[inner], stacks.pop("B")
    shares_b = not b.strides[inner] and stacks["A"].strides[inner]
    even = m == 1 or all(x.strides[inner] == m * x.strides[-2] for x in stacks.values())
    if not (shares_b and even) or _tells_matrices_apart(options.epilogue, m):
        return 1
    for axis in reversed(axes):  # as far as `in_slots` would go
        if any(x.strides[axis] != count * x.strides[inner] for x in (b, *stacks.values())):
            break
        count *= problem.batch[axis]
    return count if count * m <= MAX_EXTENT else 1


def stacked(problem: Problem) -> Problem:
    """As a route with no first pass computes it."""
    if problem.stack == 1:
        return problem
    in_a, in_b = problem.distinct
    return dataclasses.replace(
        problem,
        batch=(problem.count // problem.stack,),
        m=problem.stack * problem.m,
        vector_a=False,
        distinct=(in_a // problem.stack, in_b),
        stack=1,
    )


def for_scoring(problem: Problem, options: Options) -> Problem:
    """As a route with a first pass computes it.

    The first pass records norms by strips, and a tile's verdict must cover whole matrices. Only the
    error bound can be taken over the worst of them.
    """
    if problem.stack == 1:
        return problem
    m = problem.m
    bounded = options.score == "error" and not options.may_use_fp64(problem.arithmetic)
    fits_strips = m % STRIP_ROWS == 0 and TILE % m == 0
    return stacked(problem) if options.recovers_all or (bounded and fits_strips) else problem


def tall(x: Matrices) -> Matrices:
    """The innermost batch dimension as further rows."""
    (*shape, count, m, columns), (*strides, apart, down, across), dtype = x.layout
    down = apart if m == 1 else down
    return x._replace(layout=Layout((*shape, count * m, columns), (*strides, down, across), dtype))


def shared(b: Matrices) -> Matrices:
    """Without the innermost batch dimension, along which it is broadcast."""
    shape, strides, dtype = b.layout
    return b._replace(layout=Layout(shape[:-3] + shape[-2:], strides[:-3] + strides[-2:], dtype))


def per_matrix(tiles: np.ndarray, problem: Problem) -> np.ndarray:
    """From the tiles of the stacked problem to its own, each the worse of those that it lies in."""
    first = np.arange(problem.stack) * problem.m
    upper, lower = (tiles[:, row // TILE] for row in (first, first + problem.m - 1))
    return np.maximum(upper, lower).reshape(*problem.batch, *problem.grid)
