"""A result against FP64, worked out on its own device and fetched in one transfer."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .draw import Case
from .families import TILE


class Measured(NamedTuple):
    """Per tile. The norms leave out inf and NaN."""

    error: np.ndarray
    norm: np.ndarray
    floor: np.ndarray
    entries: np.ndarray
    entry_excess: np.ndarray  # the worst entry's error, over what it is allowed
    misplaced: np.ndarray  # this and the rest say whether any entry is so
    unrepeated: np.ndarray
    asymmetric: np.ndarray
    unlike_its_copy: np.ndarray


def _tiled(x: Tensor) -> Tensor:
    """Axes -3 and -1 run inside a tile."""
    if x.shape[-1] % TILE or x.shape[-2] % TILE:
        # A lone partial tile stays as it is: padding a thin result would multiply its size.
        rows, columns = (-n % TILE if n > TILE else 0 for n in x.shape[-2:])
        x = torch.nn.functional.pad(x, (0, columns, 0, rows))
    m, n = x.shape[-2:]
    return x.unflatten(-1, (-1, min(n, TILE))).unflatten(-3, (-1, min(m, TILE)))


def _largest(x: Tensor) -> Tensor:
    return _tiled(x).amax((-3, -1)).double()


def _differ(x: Tensor, y: Tensor) -> Tensor:
    return (x != y) & ~(x.isnan() & y.isnan())


def _gemm(case: Case, convert: Callable[[Tensor], Tensor], alpha: float, beta: float) -> Tensor:
    product = alpha * (convert(case.a) @ convert(case.b))
    return product if case.c is None else product + beta * convert(case.c)


def _entry_floors(case: Case, d: Tensor, size: Tensor, recovered: Tensor) -> Tensor:
    k, limits = case.a.shape[-1], torch.finfo(d.dtype)
    error_bound = torch.where(recovered, 2.0**-15 * max(1, k / 32768), 2.0**-8)
    steps = (k * max(abs(case.alpha), 1) + 1) * (2 if d.is_complex() else 1)
    underflow = steps * limits.smallest_normal * limits.eps
    return (error_bound * size + underflow).clamp(min=case.settings.get("atol", 0))


def _unlike_copies(d: Tensor, period: int, recovered: Tensor) -> Tensor:
    """Entries that differ from the one a period above them, though both tiles were accepted."""
    unlike = torch.zeros_like(recovered)
    if period:
        lower, upper = np.s_[..., period:, :], np.s_[..., :-period, :]
        unlike[lower] = _differ(d[lower], d[upper]) & ~recovered[lower] & ~recovered[upper]
    return unlike


def measure(case: Case, d: Tensor, again: Tensor, recovered_tiles: np.ndarray) -> Measured:
    """`again` is the result of the same call, repeated."""
    (m, n), k = d.shape[-2:], case.a.shape[-1]
    rows, columns = (torch.arange(x, device=d.device) // TILE for x in (m, n))
    recovered = torch.from_numpy(recovered_tiles).to(d.device)[..., rows, :][..., columns]
    wide = torch.complex128 if d.is_complex() else torch.float64
    exact = _gemm(case, lambda x: x.to(wide), case.alpha, case.beta)
    size = _gemm(case, lambda x: x.to(wide).abs(), abs(case.alpha), abs(case.beta))

    special, finite = ~exact.isfinite(), d.isfinite()
    # Whether a sum overflows on its way depends on its order, so that may go either way. Inf and
    # NaN among the terms are left out, or they would excuse every NaN in their row.
    finite_size = _gemm(
        case, lambda x: x.to(wide).abs().nan_to_num(0, 0), abs(case.alpha), abs(case.beta)
    )
    may_overflow = finite_size >= 0.999 * torch.finfo(d.dtype).max * min(abs(case.alpha), 1)
    wrong_special = _differ(d, exact) & ~(d.isnan() & may_overflow)
    misplaced = torch.where(special, wrong_special, ~finite & ~may_overflow)
    counted = ~special & finite

    def norms(x: Tensor) -> Tensor:
        return _tiled(torch.where(counted, x.abs(), 0)).square().sum((-3, -1)).sqrt()

    if d.dtype == wide:  # the reference is no better than the result, so this floor is looser
        floor = max(2.0**-46, k * 2.0**-53) * norms(size)
    else:
        plain = _gemm(case, lambda x: x.to(d.dtype), case.alpha, case.beta)
        plain = torch.where(plain.isfinite(), plain, exact.to(d.dtype))
        plain_error = torch.where(plain.isfinite(), plain - exact, 0)
        floor = torch.maximum(2.0**-20 * norms(size), 2 * norms(plain_error))

    error = (d - exact).abs()
    excess = torch.where(counted & (error > 0), error / _entry_floors(case, d, size, recovered), 0)
    faults = (
        misplaced,
        _differ(d, again),
        _differ(d, d.mT) if case.symmetric else torch.zeros_like(finite),
        _unlike_copies(d, case.period, recovered),
    )
    entries = torch.outer(
        *(_tiled(torch.ones_like(x)[None]).sum(-1).flatten() for x in (rows, columns))
    )
    per_tile = (
        norms(error),
        norms(exact),
        floor,
        entries.double().expand_as(floor),
        _largest(excess),
    )
    stacked = torch.stack([*per_tile, *(_largest(x.to(torch.uint8)) for x in faults)])
    return Measured(*stacked.cpu().numpy())
