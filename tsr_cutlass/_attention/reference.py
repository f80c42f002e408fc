"""The kernels' algorithm in NumPy, a head at a time, without the Tensor Cores' truncation."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .constants import (
    DOMINANT,
    LARGEST_LOG_SUM,
    LARGEST_LOGIT,
    LEAST_SHARE,
    LEAST_UNIT,
    LIFT,
    MOST_SMALL,
    SMALL,
    TILE,
)
from .programs import Settings, least_kept

_F32 = np.float32
_UNLIFT = _F32(2.0 ** (-2 * LIFT))
_quiet = np.errstate(all="ignore")


class Scores(NamedTuple):
    """What is done to Q·Kᵀ. The arrays are (query, key)."""

    scale: float
    bias: np.ndarray | float = 0.0  # -inf where a mask hides a key
    dropout: np.ndarray | float = 1.0  # zero, or one over the share that is kept


def _sizes(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), abs(x), 0)


def _tiles(length: int) -> Iterator[slice]:
    return (slice(i, i + TILE) for i in range(0, length, TILE))


def _has_wide_range(tile: np.ndarray) -> bool:
    sizes = _sizes(tile)
    sizes = sizes[sizes.any(1)]
    if not sizes.size:
        return False
    kept, columns = sizes > SMALL * sizes.max(1, keepdims=True), sizes.max(0)
    weak = (LEAST_SHARE * kept.sum(0) < len(kept)) | (columns <= SMALL * columns.max())
    weak |= (~kept & (sizes > 0)).sum(0) > MOST_SMALL
    return bool((LEAST_SHARE * kept.sum(1) < len(columns)).any() or weak[columns > 0].any())


def needs_bf16(scale: float, q: np.ndarray, k: np.ndarray, *others: np.ndarray) -> bool:
    if float(_sizes(q).max()) * float(_sizes(k).max()) * abs(scale) > LARGEST_LOGIT:
        return True
    return any(_has_wide_range(x[tile]) for x in (q, k, *others) for tile in _tiles(len(x)))


def _to_bf16(x: np.ndarray) -> np.ndarray:
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(256 * fraction) / 256, exponent)


class _Split(NamedTuple):
    units: np.ndarray  # of the rows
    parts: list[np.ndarray]

    @classmethod
    def of(cls, x: np.ndarray, in_bf16: bool) -> "_Split":
        largest = np.maximum(_sizes(x).max(1), _F32(LEAST_UNIT))
        units = np.ldexp(_F32(0.5), np.frexp(largest)[1])
        rest, parts = x * (_F32(2**LIFT) / units[:, None]), []
        for _ in range(3 if in_bf16 else 2):
            part = _to_bf16(rest) if in_bf16 else rest.astype(np.float16)
            parts.append(part.astype(np.float64))
            rest = rest - part
        return cls(units, parts)


def _multiply(a: Sequence[np.ndarray], b: Sequence[np.ndarray]) -> np.ndarray:
    terms = [x @ y for i, x in enumerate(a) for y in b[: len(a) - i]]
    return np.sum(terms, 0).astype(_F32)


def _row_products(a: _Split, b: _Split, factor: float = 1.0) -> np.ndarray:
    sums = _multiply(a.parts, [x.T for x in b.parts])
    return sums * (a.units * _UNLIFT)[:, None] * (b.units * _F32(factor))


def _weighted(weights: np.ndarray, rows: _Split, tile: slice) -> np.ndarray:
    """One step's share of weights·rows."""
    own = _Split.of(weights * rows.units[tile], in_bf16=len(rows.parts) == 3)
    return _multiply(own.parts, [x[tile] for x in rows.parts]) * (own.units * _UNLIFT)[:, None]


def _weighted_sum(weights: np.ndarray, rows: _Split) -> np.ndarray:
    steps = (_weighted(weights[:, tile], rows, tile) for tile in _tiles(len(rows.units)))
    return functools.reduce(np.add, steps)


def _inverse(sums: np.ndarray) -> np.ndarray:
    return np.where(sums == 0, 0, 1 / sums)


def _splitter(scale: float, *operands: np.ndarray) -> Callable[[np.ndarray], _Split]:
    return functools.partial(_Split.of, in_bf16=needs_bf16(scale, *operands))


@_quiet
def forward(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, scores: Scores
) -> tuple[np.ndarray, np.ndarray]:
    """The result, and the log of each softmax's sum."""
    split = _splitter(scores.scale, q, k, v)
    s, values = _row_products(split(q), split(k), scores.scale) + scores.bias, split(v)
    dropout = np.broadcast_to(np.asarray(scores.dropout, _F32), s.shape)
    tops, sums = np.full((len(q), 1), -np.inf, _F32), np.zeros((len(q), 1), _F32)
    totals = np.zeros((len(q), v.shape[1]), _F32)
    for tile in _tiles(len(k)):
        higher = np.fmax(tops, np.fmax.reduce(s[:, tile], 1, keepdims=True))
        offsets = np.where(higher == -np.inf, 0, higher)
        p, decays, tops = np.exp(s[:, tile] - offsets), np.exp(tops - offsets), higher
        sums = sums * decays + p.sum(1, keepdims=True)
        totals = totals * decays + _weighted(p * dropout[:, tile], values, tile)
    return totals * _inverse(sums), np.where(sums == 0, 0, tops + np.log(sums))[:, 0]


@_quiet
def backward(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    scores: Scores,
    out: np.ndarray,
    log_sums: np.ndarray,
    d_out: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """The gradients of q, k, v and the bias."""
    split, scale = _splitter(scores.scale, q, k, v, d_out), _F32(scores.scale)
    queries, keys, values, gradients = map(split, (q, k, v, d_out))
    p = np.exp(_row_products(queries, keys, scores.scale) + scores.bias - log_sums[:, None])
    is_dominant = (p > DOMINANT) & (abs(log_sums) < LARGEST_LOG_SUM)[:, None]
    p *= _inverse(p.sum(1, keepdims=True))
    deltas = (d_out * out).sum(1, keepdims=True)
    d_s = p * (_row_products(gradients, values) * scores.dropout - deltas)
    others = d_s * ~is_dominant
    dominant_slopes = -others.sum(1, keepdims=True)
    d_s, d_q = np.where(is_dominant, dominant_slopes, d_s), _weighted_sum(others, keys)
    rows, dominant_keys = is_dominant.nonzero()
    d_q[rows] += dominant_slopes[rows] * k[dominant_keys]
    d_k = _weighted_sum(d_s.T, queries)
    return d_q * scale, d_k * scale, _weighted_sum((p * scores.dropout).T, gradients), d_s


def philox(seed: int, counters: np.ndarray) -> np.ndarray:
    """Philox4x32-10's four words for each 64-bit counter."""
    low = 2**32 - 1
    x, keys = [counters & low, counters >> 32, 0 * counters, 0 * counters], [seed & low, seed >> 32]
    for _ in range(10):
        first, second = x[0] * 0xD2511F53, x[2] * 0xCD9E8D57
        x = [second >> 32 ^ x[1] ^ keys[0], second & low, first >> 32 ^ x[3] ^ keys[1], first & low]
        keys = [keys[0] + 0x9E3779B9 & low, keys[1] + 0xBB67AE85 & low]
    return np.stack(x, -1)


def dropout_factors(share: float, seed: int, offset: int, count: int) -> np.ndarray:
    """For that many scores, as dropout.cuh chooses them."""
    counters = np.arange(offset // 4, (offset + count + 3) // 4, dtype=np.uint64)
    words = philox(seed, counters).ravel()[offset % 4 :][:count]
    return (words >= least_kept(share)) * _F32(1 / (1 - share))


def run(arrays: Mapping[str, np.ndarray], settings: Settings, seed: int, offset: int) -> None:
    """Does what the program for these arrays does: see programs.py."""
    *heads, queries, _ = arrays["q"].shape
    keys = arrays["k"].shape[2]
    for number, head in enumerate(np.ndindex(*heads)):
        own = {name: x[head] for name, x in arrays.items()}
        scores = Scores(settings.scale, own.get("bias", 0.0))
        if settings.is_causal:
            seen = np.tri(queries, keys, dtype=bool)
            scores = scores._replace(bias=np.where(seen, scores.bias, _F32(-np.inf)))
        if settings.dropout:
            first = offset + number * queries * keys
            factors = dropout_factors(settings.dropout, seed, first, queries * keys)
            scores = scores._replace(dropout=factors.reshape(queries, keys))
        inputs, log_sums = (own["q"], own["k"], own["v"], scores), own["log_sums"]
        if "d_out" in own:
            gradients = backward(*inputs, own["out"], log_sums[:queries], own["d_out"])
            for name, x in zip(("d_q", "d_k", "d_v", "d_bias"), gradients, strict=True):
                own.get(name, x)[:] = x
        else:
            own["out"][:], found = forward(*inputs)
            log_sums[:queries], log_sums[queries:] = found[: len(log_sums)], np.inf
