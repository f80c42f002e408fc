"""Checks a product, from this library or any other, against the documented error bound."""

from typing import Any

import numpy as np

from ._arrays import framework_of
from ._gemm import bound
from ._gemm.bound import FP64_BOUND, TILE, USUAL_BOUND
from ._gemm.options import FP16_TAU, check_addend, tolerance
from ._gemm.problem import Problem, analyse
from ._gemm.reference import tiles
from ._gemm.reference.tiles import per_tile, tile_entries
from ._runtime.layout import Layout
from .report import Report

__all__ = ["assert_close"]


def _on_host(name: str, array: Any) -> np.ndarray:
    """Uses the framework's own conversion, so that a bug in `Plan.run`'s cannot hide itself."""
    return framework_of(array).to_numpy(name, array)


def _norms(x: np.ndarray) -> np.ndarray:
    """Each tile's Frobenius norm, with no overflow or underflow in the squares."""
    x = np.abs(x)
    top = per_tile(np.maximum, x)
    top = np.where(np.isfinite(top) & (top > 0), top, 1)
    unit = tiles.per_entry(top, *x.shape[-2:])
    return top * np.sqrt(per_tile(np.add, np.square(x / unit)))


def _entry_bounds(per_entry: bool | Report, problem: Problem, recovers_all: bool) -> np.ndarray:
    """Each tile's error bound per entry, as a share of |alpha|*|A|*|B| + |beta*C|."""
    shape = (*problem.batch, *tile_entries(problem.m, problem.n).shape)
    recovered = (
        per_entry.recovered if isinstance(per_entry, Report) else np.full(shape, recovers_all)
    )
    if recovered.shape != shape:
        raise ValueError(
            f"per_entry reports tiles of shape {recovered.shape} but the product's have shape "
            f"{shape}: pass the report of the call that made D"
        )
    growth = max(1, problem.k / bound.ENTRY_BOUND_DEPTH)
    return np.where(recovered, bound.RECOVERED_ENTRY_BOUND * growth, bound.ACCEPTED_ENTRY_BOUND)


def _assert_entries(
    d: np.ndarray, exact: np.ndarray, allowed: np.ndarray, where: np.ndarray
) -> None:
    error = np.abs(d - exact)
    if (broken := where & ~(error <= allowed)).any():
        worst = np.unravel_index(np.where(broken, error / allowed, 0).argmax(), error.shape)
        *matrix, row, column = at = tuple(map(int, worst))
        raise AssertionError(
            f"{broken.sum()} of {broken.size} entries exceed their error bound. The worst is entry "
            f"{at}, in tile {(*matrix, row // TILE, column // TILE)}: it is {d[at]:.9g} for "
            f"{exact[at]:.9g}, an error of {error[at]:.3g} where {allowed[at]:.3g} is allowed"
        )


def assert_close(
    D: Any,
    A: Any,
    B: Any,
    C: Any = None,
    *,
    tau: float = FP16_TAU,
    atol: float = 0.0,
    alpha: complex = 1.0,
    beta: complex | None = None,
    floor_factor: float = 1.0,
    per_entry: bool | Report = False,
) -> None:
    """Raise AssertionError, naming the worst tile, unless D keeps the promise.

    Each 128x128 tile of D must be within max(tau*|R| + atol*sqrt(entries), floor_factor*floor) of
    R = alpha*A@B + beta*C, which is computed on the host in FP64. Inf and NaN must be where a plain
    GEMM puts them. The floor is FP32's error bound, or FP64's when D is float64 or complex128.

    `per_entry` also holds each entry to a share of its own |alpha|*|A|@|B| + |beta*C|, and names
    the worst entry. The share is 2^-8 in an accepted tile, and 2^-15*max(1, K/32768) in any other.
    Pass the call's Report to say which is which. True takes every tile as recovered if tau and
    atol are both 0, and otherwise as accepted. Errors within atol or within the arithmetic's own
    underflow are exempt, and so is tau=inf. `floor_factor` does not apply to entries.
    """
    if not isinstance(per_entry, bool | np.bool_ | Report):
        raise TypeError(
            f"per_entry is a {type(per_entry).__name__}: pass True, False or the call's Report"
        )
    if isinstance(D, tuple) and len(D) == 2 and isinstance(D[1], Report | dict):
        raise TypeError("D is a result together with its report or extra outputs: pass D[0]")
    tau, atol = tolerance("tau", tau), tolerance("atol", atol)
    beta = float(C is not None) if beta is None else beta
    check_addend(C, beta)
    given = {"A": A, "B": B, "C": C} if beta else {"A": A, "B": B}
    arrays = {name: _on_host(name, x) for name, x in given.items()}
    problem = analyse(
        {name: Layout.dense(x.shape, x.dtype.name) for name, x in arrays.items()}, None
    )
    d = _on_host("D", D)
    if d.shape != problem.shape:
        raise AssertionError(f"D has shape {d.shape} but the product has shape {problem.shape}")
    if not d.size:
        return
    entry_bounds = _entry_bounds(per_entry, problem, recovers_all=tau == atol == 0)
    wide = d.dtype in (np.float64, np.complex128)
    exact_type = np.complex128 if problem.is_complex else np.float64
    plain_type = exact_type if wide else np.complex64 if problem.is_complex else np.float32

    def gemm(convert: Any) -> np.ndarray:
        r = convert(alpha) * (convert(arrays["A"]) @ convert(arrays["B"]))
        r = r + convert(beta) * convert(arrays["C"]) if beta else r
        return np.reshape(r, (*problem.batch, problem.m, problem.n))

    with np.errstate(all="ignore"):
        exact = gemm(lambda x: np.asarray(x, exact_type))
        plain = gemm(lambda x: np.asarray(x, plain_type))
        size = gemm(lambda x: np.abs(np.asarray(x, exact_type)))
        d = d.reshape(exact.shape)
        special = ~np.isfinite(size) & ~np.isfinite(exact)
        # Whether a sum overflows on its way depends on its order, so that may go either way.
        overflows = ~special & ~np.isfinite(plain) & ~np.isfinite(d)
        if not problem.is_complex:  # but only terms of one sign can make that sign's infinity
            limit = float(np.finfo(plain_type).max) * min(abs(alpha), 1)
            rises, falls = (size + sign * exact > limit for sign in (1, -1))
            overflows &= (rises | (d < 0)) & (falls | (d > 0))
        same = (d == exact) | (np.isnan(d) & np.isnan(exact))
        same = ~np.isfinite(d) if problem.is_complex else same
        if (misplaced := np.where(special, ~same, ~np.isfinite(d) & ~overflows)).any():
            at = tuple(map(int, np.argwhere(misplaced)[0]))
            raise AssertionError(
                f"inf or NaN is misplaced in {misplaced.sum()} entries. The first is {at}, in tile "
                f"{(*at[:-2], at[-2] // TILE, at[-1] // TILE)}: {d[at]} where {plain[at]} belongs"
            )

        def norms(x: np.ndarray) -> np.ndarray:
            return _norms(np.where(special | overflows, 0, x))

        error_bound = FP64_BOUND if wide else USUAL_BOUND
        plain_error = np.where(np.isfinite(plain), plain - exact, 0)
        floor = floor_factor * np.maximum(error_bound * norms(size), 2 * norms(plain_error))
        error, norm = norms(d - exact), norms(exact)
        relative = np.inf if np.isinf(tau) else tau * norm
        allowed = np.maximum(relative + atol * np.sqrt(tile_entries(problem.m, problem.n)), floor)
        if (broken := ~(error <= allowed)).any():
            worst = np.unravel_index(np.where(broken, error / allowed, 0).argmax(), error.shape)
            *_, row, column = tile = tuple(map(int, worst))
            raise AssertionError(
                f"{broken.sum()} of {broken.size} tiles break the promise at tau={tau:g}, "
                f"atol={atol:g}. The worst is tile {tile}, from row {row * TILE} and column "
                f"{column * TILE}: its error is {error[worst]:.3g} where {allowed[worst]:.3g} is "
                f"allowed (its norm is {norm[worst]:.3g}, and its floor {floor[worst]:.3g})"
            )

        if per_entry and not np.isinf(tau):
            # Each real product may round to a subnormal step before alpha scales it, and so may D.
            steps = (problem.k * max(abs(alpha), 1) + 1) * (2 if problem.is_complex else 1)
            underflow = steps * float(np.finfo(plain_type).smallest_subnormal)
            bounds = tiles.per_entry(entry_bounds, problem.m, problem.n) * size + underflow
            _assert_entries(d, exact, np.maximum(bounds, atol), ~special & ~overflows)
