"""A product in einsum's notation, and its mapping onto a batched GEMM."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._runtime.layout import Layout, Shape, dense_strides

Names = tuple[int, ...]  # one for each axis of an array
Sizes = Mapping[int, int]


class Axes(NamedTuple):
    """Every name is in at least two of these. One that `out` lacks is summed over."""

    a: Names
    b: Names
    out: Names

    def sizes(self, a: Shape, b: Shape) -> Sizes:
        return dict(zip(self.a + self.b, a + b, strict=True))


def of_matmul(a: Shape, b: Shape) -> tuple[Axes, Shape, Shape]:
    """The Axes of a matmul, and each operand's broadcast axes, which the caller must squeeze."""
    rank = max(len(a), len(b), 2) - 2
    batch, (m, n, k) = tuple(range(rank)), range(rank, rank + 3)
    in_a = (*batch, m, k)[-len(a) :]
    in_b = (*batch, k, n)[-len(b) :] if len(b) > 1 else (k,)
    out = tuple(x for x in (*batch, m, n) if x in in_a + in_b)
    sizes_a, sizes_b = dict(zip(in_a, a, strict=True)), dict(zip(in_b, b, strict=True))
    unused_a = tuple(i for i, x in enumerate(in_a) if a[i] == 1 != sizes_b.get(x, 1))
    unused_b = tuple(i for i, x in enumerate(in_b) if b[i] == 1 != sizes_a.get(x, 1))
    in_a = tuple(x for i, x in enumerate(in_a) if i not in unused_a)
    in_b = tuple(x for i, x in enumerate(in_b) if i not in unused_b)
    return Axes(in_a, in_b, out), unused_a, unused_b


def _as_tuple(given: Any) -> Names:
    """JAX takes a lone axis in place of a list."""
    return tuple(map(int, np.atleast_1d(given)))


def of_dot_general(rank_a: int, rank_b: int, numbers: Sequence[Sequence[Any]]) -> Axes:
    (summed_a, summed_b), (batch_a, batch_b) = (map(_as_tuple, pair) for pair in numbers)
    shared = dict(zip(summed_b + batch_b, summed_a + batch_a, strict=True))
    a, b = tuple(range(rank_a)), tuple(shared.get(i, rank_a + i) for i in range(rank_b))
    return Axes(a, b, batch_a + tuple(x for x in a + b if (x in a) != (x in b)))


class Groups(NamedTuple):
    """A product of (*batch, rows, contracted) and (*batch, contracted, columns)."""

    batch: Names
    rows: Names
    columns: Names
    contracted: Names


def _last_run(out: Names, own: Names, other: Names) -> Names:
    """The last run of adjacent axes in `out` that are in `own` but not in `other`."""
    runs = itertools.groupby(out, lambda x: x in own and x not in other)
    return [(), *(tuple(run) for is_own, run in runs if is_own)][-1]


def _are_adjacent(group: Names, names: Names) -> bool:
    return all(names.index(x) + 1 == names.index(y) for x, y in itertools.pairwise(group))


def _adjacent_suffix(group: Names, names: Names) -> Names:
    return next(group[i:] for i in itertools.count() if _are_adjacent(group[i:], names))


def gemm_groups(axes: Axes) -> Groups:
    """Group the axes into the largest matrices that `out` allows. None may have length one."""
    a, b, out = axes
    rows, columns = _last_run(out, a, b), _last_run(out, b, a)
    if not rows or not columns:  # copying a matrix costs more than multiplying it by a vector
        rows, columns = _adjacent_suffix(rows, a), _adjacent_suffix(columns, b)
    batch = tuple(x for x in out if x not in rows + columns)
    return Groups(batch, rows, columns, tuple(x for x in a if x not in out))


def is_in_place(names: Names, down: Names, across: Names) -> bool:
    """Whether a dense array with these axes holds matrices whose rows or columns are contiguous."""
    merges = _are_adjacent(down, names) and _are_adjacent(across, names)
    return merges and (not down + across or names[-1] in down + across)


def layout(names: Names, sizes: Sizes, groups: Iterable[Names], dtype: str) -> Layout:
    """A dense array's layout with each group merged into one axis, of length 1 if it is absent."""
    steps = dict(zip(names, dense_strides(tuple(sizes[x] for x in names)), strict=True))
    own = [[x for x in group if x in names] for group in groups]
    shape = tuple(math.prod(sizes[x] for x in group) for group in own)
    return Layout(shape, tuple(steps[group[-1]] if group else 1 for group in own), dtype)
