"""The blocked algorithms. They work in place, on any arrays that have NumPy's slicing and `mT`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._runtime.layout import round_up
from . import substitute

CHOLESKY_LEAF = 2048  # rows


class Kernels(NamedTuple):
    subtract: Callable[[Any, Any, Any], None]  # (C, A, B): C -= A·B
    solve: Callable[[Any, Any, bool, bool], None]  # as `solve`, for a leaf
    factor: Callable[[Any], Any]  # as `cholesky`, for a leaf. It clears the upper triangle


def solve(kernels: Kernels, a: Any, b: Any, upper: bool, is_unit: bool = False) -> None:
    """Overwrite b with the x of a·x = b. Only one triangle of a is read."""
    n = a.shape[-1]
    if n <= substitute.LEAF:
        kernels.solve(a, b, upper, is_unit)
        return
    half = round_up(n // 2, substitute.LEAF)
    first, second = (slice(half), slice(half, n))[:: -1 if upper else 1]
    known, rest = b[..., first, :], b[..., second, :]
    solve(kernels, a[..., first, first], known, upper, is_unit)
    kernels.subtract(rest, a[..., second, first], known)
    solve(kernels, a[..., second, second], rest, upper, is_unit)


def cholesky(kernels: Kernels, a: Any) -> Any:
    """Overwrite a lower triangle, which has zeros above it, with its factor.

    Returns LAPACK's info: the order of the first minor that is not positive definite, or zero.

    Each block of columns is updated once, by all those to its left. So an entry's terms form one
    long sum, which is rounded once, and little is computed above the diagonal.
    """
    n, info = a.shape[-1], None
    for start in range(0, n, CHOLESKY_LEAF):
        end = start + CHOLESKY_LEAF
        if start:
            done = a[..., start:, :start]
            kernels.subtract(a[..., start:, start:end], done, done[..., :CHOLESKY_LEAF, :].mT)
        corner = a[..., start:end, start:end]
        own = kernels.factor(corner)
        info = own if info is None else info + (info == 0) * (own != 0) * (own + start)
        if end < n:
            solve(kernels, corner, a[..., end:, start:end].mT, upper=False)
    return info
