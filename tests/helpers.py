"""What the core tests share: inputs, and an FP64 oracle for the promise.

The oracle is independent of `tsr_cutlass.testing`, which is itself under test.
"""

import gc

import ml_dtypes
import numpy as np
from cases import TILE

import tsr_cutlass
from tsr_cutlass._runtime import lifetimes

TAU = 2e-3
TERMS = ("rounding", "dominant", "drift", "products", "underflow", "narrowing", "output")
NARROW = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8")
DTYPES = ("float32", *NARROW, "float64", "complex64", "complex128")


def fp16_plan(tau=TAU, **settings):
    """A plan with a first pass, unless the settings name another tau."""
    return tsr_cutlass.Plan(tau, **settings)


def settled_memory(torch):
    """PyTorch's allocated bytes, from which its peak starts again.

    What earlier tests left is freed first, or it could be freed during the measurement.
    """
    gc.collect()
    lifetimes.sweep(thorough=True)
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


def bound_of(stats):
    """The error bound, from its terms."""
    rounding, dominant, drift, products, *rest = (stats[name] for name in TERMS)
    return np.hypot(rounding, drift + products) + dominant + sum(rest)


def after_a_spike(k, kind, side=16):
    """The worst for truncation: one product is 1, and the rest are near its last bit in FP32."""
    if kind == "equal":
        a, b = np.full((side, k), 2.0**-11 * (1 - 2.0**-8)), np.full((k, side), 2.0**-12)
    else:
        a, b = (
            np.random.default_rng(0).random(shape) * 2.0**-9 for shape in ((side, k), (k, side))
        )
    a[:, 0] = b[0] = 1
    return (x.astype(np.float16).astype(np.float32) for x in (a, b))


def dtype_of(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def normal(rng, shape, dtype="float32"):
    x = rng.standard_normal(shape)
    if dtype.startswith("complex"):
        x = x + 1j * rng.standard_normal(shape)
    if dtype == "int8":
        x = np.clip(50 * x, -128, 127)
    return np.array(x, dtype_of(dtype))


def operands(m=200, n=300, k=160, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    return normal(rng, (m, k), dtype), normal(rng, (k, n), dtype)


def partly_cancelling(m=200, n=300, k=320, dtype="float32", depth=1e-3):
    """Gaussian, except that tile (0, 0) cancels to `depth` of the others' size."""
    a, b = operands(m, n, k, "complex128" if dtype.startswith("complex") else "float64")
    q = np.linalg.qr(a[:TILE].conj().T)[0]
    b[:, :TILE] -= (1 - depth) * q @ (q.conj().T @ b[:, :TILE])
    return a.astype(dtype), b.astype(dtype)


def wide_range(m=200, n=300, k=160, dtype="float32"):
    """Every row spans 16 decades along k, which FP16's parts cannot hold, and every k counts."""
    a, b = operands(m, n, k, "complex128" if dtype.startswith("complex") else "float64")
    scale = np.logspace(-8, 8, k)
    return (a * scale).astype(dtype_of(dtype)), (b / scale[:, None]).astype(dtype_of(dtype))


def only_first_tile(report):
    return bool(report.recovered[0, 0]) and report.recovered.sum() == 1


def engines_of(report):
    return set(report.engine.flat)


def was_scored(report):
    """Whether a first pass ran. Its engines do not tell: a short path in FP64 says "fp64"."""
    return not np.isnan(report.scores).all()


def per_entry(tiles, shape):
    return tiles.repeat(TILE, -2).repeat(TILE, -1)[..., : shape[-2], : shape[-1]]


def tile_norms(x):
    """Like `cases.tile_norms`, for batches, empty shapes and complex values too."""
    x = np.square(np.abs(x), dtype=np.float64)
    for axis in -1, -2:
        x = np.add.reduceat(x, np.arange(0, x.shape[axis], TILE), axis)
    return np.sqrt(x)


class Reference:
    """alpha*A*B + beta*C in FP64, computed once to check any number of results."""

    def __init__(self, a, b, c=None, alpha=1.0, beta=1.0):
        names = {x.dtype.name for x in (a, b, c) if x is not None}
        self.wide = bool(names & {"float64", "complex128"})
        is_complex = bool(names & {"complex64", "complex128"})
        exact_type = np.complex128 if is_complex else np.float64
        self.dtype = exact_type if self.wide else np.complex64 if is_complex else np.float32

        self.k = a.shape[-1]
        steps = (self.k * max(abs(alpha), 1) + 1) * (2 if is_complex else 1)
        self.underflow = float(steps) * (2.0**-1074 if self.wide else 2.0**-149)

        def gemm(convert):
            r = convert(alpha) * (convert(a) @ convert(b))
            return r if c is None else r + convert(beta) * convert(c)

        with np.errstate(all="ignore"):
            exact = gemm(lambda x: np.asarray(x, exact_type))
            self.shape = exact.shape
            batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
            m, n = a.shape[-2] if a.ndim > 1 else 1, b.shape[-1] if b.ndim > 1 else 1
            self.exact = np.reshape(exact, (*batch, m, n))
            self.rounded = self.exact.astype(self.dtype)
            self.finite = np.isfinite(self.rounded)
            self.norm = self._norms(self.exact)
            sizes = gemm(lambda x: np.abs(np.asarray(x, exact_type)))
            self.sizes, self.size = np.reshape(sizes, self.exact.shape), self._norms(sizes)
            self.floor = (2.0**-46 if self.wide else 2.0**-20) * self.size
            if not self.wide:
                plain = gemm(lambda x: np.asarray(x, self.dtype))
                plain_error = np.where(np.isfinite(plain), plain - exact, 0)
                self.floor = np.maximum(self.floor, 2 * self._norms(plain_error))

    def _norms(self, x):
        return tile_norms(np.where(self.finite, np.reshape(x, self.exact.shape), 0))

    def errors(self, d):
        with np.errstate(invalid="ignore"):
            return self._norms(np.reshape(d, self.exact.shape) - self.exact)

    def check_entries(self, d, report, atol=0.0, accepted_too=True):
        """Assert the bound per entry."""
        d, recovered = (
            np.reshape(d, self.exact.shape),
            per_entry(report.recovered, self.exact.shape),
        )
        error_bound = np.where(recovered, 2.0**-15 * max(1, self.k / 32768), 2.0**-8)
        with np.errstate(all="ignore"):
            excess = np.abs(d - self.exact) / np.maximum(
                error_bound * self.sizes + self.underflow, atol
            )
        if (broken := self.finite & (recovered | accepted_too) & ~(excess <= 1)).any():
            at = tuple(map(int, np.unravel_index(np.where(broken, excess, 0).argmax(), d.shape)))
            raise AssertionError(
                f"{broken.sum()} entries exceed their error bound: {at}, made by "
                f"{per_entry(report.engine, d.shape)[at]}, is {d[at]} for {self.exact[at]}, which "
                f"is {excess[at]:.3g} times the error allowed\n{report}"
            )

    def check(self, d, report=None, tau=TAU, atol=0.0, score="error"):
        """Assert the promise. With a report, also the bound per entry and the report's claims."""
        assert (d.shape, d.dtype) == (self.shape, self.dtype)
        d = d.reshape(self.exact.shape)
        assert np.array_equal(np.isfinite(d), self.finite), "inf or NaN is misplaced"
        np.testing.assert_array_equal(d[~self.finite], self.rounded[~self.finite])

        error, floor = self.errors(d), self.floor
        tolerance = tau * self.norm + atol * tile_norms(np.ones(d.shape[-2:]))

        def require(claim, allowed, where=True):
            if (broken := where & ~(error <= allowed)).any():
                at = tuple(np.argwhere(broken)[0].tolist())
                raise AssertionError(
                    f"{broken.sum()} of {broken.size} tiles break {claim} at tau={tau}, "
                    f"atol={atol}: tile {at} errs by {error[at]:.3g}, not {allowed[at]:.3g}\n"
                    f"{report or ''}"
                )

        if report is not None:
            assert report.scores.shape == report.engine.shape == report.unmet.shape == error.shape
        require("the promise", np.maximum(tolerance, floor))
        if report is not None:
            assert not (report.unmet & ~report.recovered).any()
            require("a tolerance reported as met", tolerance, ~report.unmet)
            require("FP32 accuracy after recovery", floor, report.recovered & (not self.wide))
            if self.dtype == np.float64:  # a complex tile reports the worse engine of its halves
                require("FP64 accuracy after recovery", floor, report.engine == "fp64")
            self.check_entries(d, report, atol, accepted_too=score == "error" and tau < np.inf)


def run_checked(
    backend, a, b, c=None, *, engines=None, reference=None, alpha=1.0, beta=None, **settings
):
    """Multiply host arrays, assert the promise, and return the result and its report.

    `engines` is exactly the set that must have made the tiles.
    """
    plan = fp16_plan(backend=backend, **settings)
    d, report = plan.run_with_report(a, b, c, alpha=alpha, beta=beta)
    reference = reference or Reference(a, b, c, alpha, 1.0 if beta is None else beta)
    reference.check(d, report, plan.tau, plan.atol, plan.score)
    if engines is not None:
        assert engines_of(report) == engines, f"expected {engines}, but {report}"
    return d, report
