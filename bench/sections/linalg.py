"""complex64 products, Cholesky factors and triangular solves under `enable`, in wall time."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..timing import Candidate, Row
from .programs import against_fp32

_CHECKED = 256  # columns of a result
_LARGEST_RESIDUAL = 1e-5  # far above FP32's, and below TF32's


def _checked(residual: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Callable[[Tensor], float]:
    """`residual` gives two arrays in double precision that should be equal."""

    def check(result: Tensor) -> float:
        found, wanted = residual(result)
        if not (error := float((found - wanted).norm() / wanted.norm())) <= _LARGEST_RESIDUAL:
            raise AssertionError(f"a timed result has a residual of {error:.1e}")
        return error

    return check


def _kernel_matrix(n: int) -> Tensor:
    x = torch.rand(n, 8, device="cuda")
    matrix = torch.cdist(x, x).square_().neg_().exp_()
    matrix.diagonal().add_(0.1)
    return matrix


def complex_product(n: int) -> Candidate:
    a, b = torch.randn(2, n, n, dtype=torch.complex64, device="cuda")
    exact = a.cdouble() @ b[:, :_CHECKED].cdouble()
    return Candidate(lambda: a @ b, _checked(lambda d: (d[:, :_CHECKED], exact)))


def cholesky(n: int) -> Candidate:
    a = _kernel_matrix(n)

    def residual(factor: Tensor) -> tuple[Tensor, Tensor]:
        rows = factor[-_CHECKED:].double()
        return rows @ rows.T, a[-_CHECKED:, -_CHECKED:].double()

    return Candidate(lambda: torch.linalg.cholesky(a), _checked(residual))


def solve(n: int, sides: int | None = None) -> Candidate:
    a = torch.linalg.cholesky(_kernel_matrix(n))
    b = torch.randn(n, sides or n, device="cuda")
    run = functools.partial(torch.linalg.solve_triangular, a, b, upper=False)
    wanted = b[:, :_CHECKED].double()
    return Candidate(run, _checked(lambda x: (a.double() @ x[:, :_CHECKED].double(), wanted)))


_CASES = (
    ("complex64 product", complex_product, {4096: 3.2}),
    ("Cholesky", cholesky, {8192: 1.1, 16384: 1.5, 32768: 2.2}),
    ("triangular solve, n right-hand sides", solve, {8192: 1.7, 16384: 2.4}),
)


def speed() -> Iterator[Row]:
    torch.manual_seed(0)
    for name, build, targets in _CASES:
        for n, least in targets.items():
            yield {"operation": name, "size": n, **against_fp32(build(n), least)}
