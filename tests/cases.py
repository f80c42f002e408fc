"""Inputs that the library must get right, and the check that defines "right".

Each case takes a NumPy generator and returns float32 (A, B). See docs/reference/accuracy.md.
"""

from collections.abc import Callable

import numpy as np

TILE = 128
Pair = tuple[np.ndarray, np.ndarray]
CASES: dict[str, Callable[..., Pair]] = {}


def tile_norms(x: np.ndarray) -> np.ndarray:
    """Frobenius norm of each tile, in FP64; edge tiles are partial."""
    x = np.pad(x.astype(np.float64), [(0, -size % TILE) for size in x.shape])
    return np.sqrt(np.square(x).reshape(len(x) // TILE, TILE, -1, TILE).sum((1, 3)))


def tile_errors(d: np.ndarray, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, ...]:
    """Per tile: the error of d, the norm of the exact product, and the FP32 accuracy floor."""
    a64, b64 = a.astype(np.float64), b.astype(np.float64)
    exact = a64 @ b64
    floor = np.maximum(
        2.0**-20 * tile_norms(np.abs(a64) @ np.abs(b64)), 2 * tile_norms(a @ b - exact)
    )
    return tile_norms(d - exact), tile_norms(exact), floor


def broken_tiles(d: np.ndarray, a: np.ndarray, b: np.ndarray, tau: float) -> np.ndarray:
    """Mask of the tiles that break the promise. A NaN error counts as broken."""
    error, norm, floor = tile_errors(d, a, b)
    return ~(error <= np.maximum(tau * norm, floor))


def broken_entries(
    d: np.ndarray, a: np.ndarray, b: np.ndarray, recovered: np.ndarray
) -> np.ndarray:
    """Mask of the finite entries that exceed their bound. `recovered` is the report's."""
    a64, b64, k = a.astype(np.float64), b.astype(np.float64), a.shape[1]
    error_bound = np.where(recovered, 2.0**-15 * max(1, k / 32768), 2.0**-8)
    error_bound = error_bound.repeat(TILE, 0).repeat(TILE, 1)[: len(d), : d.shape[1]]
    return ~(np.abs(d - a64 @ b64) <= error_bound * (np.abs(a64) @ np.abs(b64)) + k * 2.0**-149)


def case(build: Callable[..., Pair]) -> Callable[..., Pair]:
    def as_float32(*args: object, **kwargs: object) -> Pair:
        a, b = build(*args, **kwargs)
        return np.ascontiguousarray(a, np.float32), np.ascontiguousarray(b, np.float32)

    CASES[build.__name__] = as_float32
    return as_float32


def orthogonal(rng, n):
    return np.linalg.qr(rng.standard_normal((n, n)))[0]


def bumps(rng, n):
    """One smooth bump per column."""
    x = np.linspace(0, 1, n)[:, None]
    return np.exp(-(((x - rng.uniform(0.3, 0.7, n)) / rng.uniform(0.02, 0.2, n)) ** 2))


# FP16 is good enough: at the default tau, at most 2% of the tiles may be recovered.
BENIGN = (
    "gaussian",
    "positive",
    "graded_rows",
    "graded_k",
    "outlier_channels",
    "triangular",
    "small_integers",
    "huge_times_tiny",
    "tiny",
    "constant",
)


@case
def gaussian(rng, n=1024):
    return rng.standard_normal((n, n)), rng.standard_normal((n, n))


@case
def positive(rng, n=1024):
    return rng.random((n, n)), rng.random((n, n))


@case
def graded_rows(rng, n=1024):
    a, b = gaussian(rng, n)
    return a * np.logspace(-30, 30, n)[:, None], b


@case
def graded_k(rng, n=1024, decades=2):
    a, b = gaussian(rng, n)
    scale = np.logspace(-decades, decades, n)
    return a * scale, b / scale[:, None]


@case
def outlier_channels(rng, n=1024):
    a, b = gaussian(rng, n)
    a[:, rng.choice(n, 6, replace=False)] *= 100
    return a, b


@case
def triangular(rng, n=1024):
    a, b = gaussian(rng, n)
    return np.tril(a), np.tril(b)


@case
def small_integers(rng, n=1024):
    return rng.integers(-100, 101, (n, n)), rng.integers(-100, 101, (n, n))


@case
def huge_times_tiny(rng, n=1024):
    a, b = gaussian(rng, n)
    return a * 1e30, b * 1e-30


@case
def tiny(rng, n=1024):
    a, b = gaussian(rng, n)
    return a * 1e-9, b


@case
def constant(rng, n=1024):
    return np.full((n, n), 0.1), np.full((n, n), 0.7)


# Hostile: plain FP16 or TF32 breaks the promise on some or all tiles.
@case
def planted(rng, n=1024, share=0.125):
    """A `share` of the tiles in each column of tiles cancels 100-fold; the rest are ordinary."""
    a, b = gaussian(rng, n)
    panels = a.reshape(-1, TILE, n)
    for start in range(0, n, TILE):
        chosen = rng.choice(len(panels), round(share * len(panels)), replace=False)
        q = np.linalg.qr(panels[chosen].reshape(-1, n).T.astype(np.float64))[0]
        b[:, start : start + TILE] -= 0.99 * q @ (q.T @ b[:, start : start + TILE])
    return a, b


@case
def orthogonality_check(rng, n=1024):
    q = orthogonal(rng, n)
    return q.T, q


@case
def times_inverse(rng, n=1024, condition=1e4):
    u, v, s = orthogonal(rng, n), orthogonal(rng, n), np.geomspace(1, 1 / condition, n)
    return (u * s) @ v.T, (v / s) @ u.T


@case
def projection_residual(rng, n=1024):
    q = orthogonal(rng, n)[:, : n // 4]
    x = q @ rng.standard_normal((n // 4, n)) + rng.standard_normal((n, n)) * np.logspace(-4, 0, n)
    return np.eye(n) - q @ q.T, x


@case
def covariance_with_offset(rng, n=1024):
    x = 100 + rng.standard_normal((n, n))
    return (x - x.mean(0)).T, x


@case
def second_difference(rng, n=1024):
    return (np.eye(n, k=1) + np.eye(n, k=-1) - 2 * np.eye(n)) / 0.09, bumps(rng, n)


@case
def coherent_cancellation(rng, n=1024):
    """Equal values round the same way, so errors add up while the signal cancels."""
    x, y = (np.repeat(rng.uniform(1, 2, n // TILE), TILE) for _ in range(2))
    return np.outer(x, np.where(np.arange(n) < n // 2, 1, -0.95)), np.outer(np.ones(n), y)


@case
def one_dominant_entry(rng, n=1024):
    a, b = gaussian(rng, n)
    a[::TILE] *= 1e3
    b[:, ::TILE] *= 1e3
    return a, b


@case
def rise_and_fall(rng, n=256, k=32768):
    """Exact in FP16. Partial sums climb and then cancel: all the error is accumulation."""
    a, b = rng.random((n, k)).astype(np.float16), rng.random((k, n)).astype(np.float16)
    b[k // 2 :] *= -1
    return a, b


@case
def range_along_k(rng, n=1024):
    """No row scale fits this into two FP16 numbers: it needs FP32's range."""
    return graded_k(rng, n, decades=8)


# Every tile keeps its norm, yet the small entries are lost: they miss the bound per entry.
SMALL_ENTRIES = (
    "opposed_decays",
    "small_column_selected",
    "transition_tails",
    "rounded_up_from_nothing",
)


@case
def opposed_decays(rng, n=1024):
    """Row i and column j meet with weight exp(rate·(j − i)). Users keep only j ≤ i."""
    a, b = gaussian(rng, n)
    decay = np.exp(-np.outer(np.arange(n) % TILE, rng.uniform(0, 0.3, n)))
    return a * decay, b / decay.T


@case
def small_column_selected(rng, n=1024):
    """A table whose columns have very different units, permuted by a product."""
    return rng.standard_normal((n, n)) * np.logspace(-9, 9, n), np.eye(n)[rng.permutation(n)]


@case
def transition_tails(rng, n=1024):
    """Two steps of a Markov chain. The tails are what a log-likelihood reads."""
    p = np.exp(-np.abs(np.subtract.outer(np.arange(n), np.arange(n))) / 2)
    p[p < 1e-17] = 0
    return p / p.sum(1, keepdims=True), p / p.sum(1, keepdims=True)


@case
def rounded_up_from_nothing(rng, n=1024):
    """The dither sometimes rounds the third entry up to FP16's least step, far above it."""
    a, b = np.zeros((2, n, n))
    a[:, :3], b[0, ::2], b[1, 1::2], b[2, 1::2] = (1, 2.0**-28, 2.0**-53), 1, 2.0**-14, 1
    return a * rng.uniform(1, 2, (n, 1)), b


# Thin products from users' bug reports against other libraries: FP32 accuracy at every finite tau.
THIN = ("rotary_positions", "far_from_origin", "index_arithmetic")


@case
def rotary_positions(rng):
    return (5e5 ** -np.linspace(0, 1, 64))[:, None], np.arange(32768)[None]


@case
def far_from_origin(rng):
    cos, sin, origin = np.cos(0.4), np.sin(0.4), np.array([4e4, 2e4, 50])
    rotation = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    points = np.c_[origin + rng.standard_normal((1000, 3)), np.ones(1000)]
    return points, np.r_[rotation, [-origin @ rotation]]


@case
def index_arithmetic(rng):
    """The result must equal 1280 * row + column exactly."""
    return rng.integers(0, [9000, 1280], (512, 2)), np.array([[1280], [1]])
