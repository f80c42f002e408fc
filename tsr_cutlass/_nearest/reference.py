"""The search in NumPy, with the kernels' cast, first pass and threshold."""

from typing import NamedTuple

import numpy as np

from .._gemm.bound import TRUNCATION
from . import bound
from .bound import Metric

_TILE = 256
_AT_ONCE = 1 << 22  # entries of the largest temporary array
_NO_KEY = np.uint64(2**64 - 1)
_quiet = np.errstate(all="ignore")


class Cast(NamedTuple):
    halves: np.ndarray  # rounded to FP16
    squares: np.ndarray  # of the norms before that
    slacks: np.ndarray


class Points(NamedTuple):
    values: np.ndarray
    metric: Metric
    factors: np.ndarray
    centre: np.ndarray
    scale: float
    halves: np.ndarray
    biases: np.ndarray


def _factors(x: np.ndarray, metric: Metric) -> np.ndarray:
    """NaN for a vector that ranks last. For the cosine, each gives its vector a norm of one."""
    squares = np.einsum("ij,ij->i", x, x, dtype=np.float64)
    factors = squares**-0.5 if metric is Metric.COSINE else np.ones(len(x))
    return np.where(np.isfinite(squares) & np.isfinite(factors), factors, np.nan)


def _median(x: np.ndarray) -> np.ndarray:
    """Down the rows, without the NaN, or zero."""
    middle = (x == x).sum(0, keepdims=True) // 2
    return np.nan_to_num(np.take_along_axis(np.sort(x, 0), middle, 0)[0])


def _cast(x: np.ndarray) -> Cast:
    halves = np.nan_to_num(x).clip(-bound.HALF_MAX, bound.HALF_MAX).astype(np.float16)
    squares, errors = np.square(x).sum(1), np.square(x - halves).sum(1)
    bounded = (1 + bound.BALANCE) * squares + (1 + 1 / bound.BALANCE) * errors
    # NumPy's float32 sums round at each term, where a Tensor Core truncates at every sixteenth.
    slacks = bound.growth(x.shape[1], 2 * TRUNCATION) * bounded + errors / (2 * bound.BALANCE)
    return Cast(halves.astype(np.float32), squares, slacks * bound.SURPLUS + bound.LEAST_SLACK)


@_quiet
def prepare(x: np.ndarray, metric: Metric) -> Points:
    factors = _factors(x, metric)
    rows = (2 * np.arange(bound.SAMPLES) + 1) * len(x) // (2 * bound.SAMPLES)
    centre = _median(sample := x[rows] * factors[rows, None])
    norms = np.linalg.norm(sample - centre, axis=1)
    usual = float(_median(np.where(norms > 0, norms, np.nan)))
    scale = bound.USUAL_NORM / usual if usual else 1.0
    halves, biases = np.empty(x.shape, np.float32), np.empty(len(x), np.float32)
    for own in _bands(len(x), x.shape[1]):
        cast = _cast((x[own] * factors[own, None] - centre) * scale)
        bias = cast.squares / 2 * (metric is not Metric.INNER_PRODUCT) - cast.slacks
        bias = bias.clip(-bound.LARGEST_SCORE, bound.LARGEST_SCORE)
        halves[own], biases[own] = cast.halves, np.where(np.isnan(factors[own]), bound.LAST, bias)
    return Points(x, metric, factors, centre, scale, halves, biases)


def _bands(rows: int, entries_in_each: int) -> list[slice]:
    step = max(_AT_ONCE // entries_in_each, 1)
    return [slice(i, i + step) for i in range(0, rows, step)]


def _first_pass(points: Points, queries: Cast, k: int) -> tuple[np.ndarray, ...]:
    """The points of each group, and each query's best point, least score and second in each."""
    count, in_tile = len(points.values), bound.groups_in_tile(len(points.values), k, _TILE)
    columns = np.arange(count + -count % _TILE).reshape(-1, _TILE // 2 // in_tile, in_tile, 2)
    groups = columns.swapaxes(1, 2).reshape(-1, _TILE // in_tile)
    scores = np.full((len(queries.halves), columns.size), bound.LAST, np.float32)
    scores[:, :count] = points.biases - queries.halves @ points.halves.T
    grouped = scores[:, groups]
    best = groups[np.arange(len(groups)), grouped.argmin(2)]
    grouped.partition(1, axis=2)
    return groups, best, grouped[..., 0], grouped[..., 1]


def _measure(points: Points, q: np.ndarray, wanted: np.ndarray, keys: np.ndarray) -> None:
    """Fills in the wanted keys. A key is a distance's bits, made to sort, and then the index."""
    all_rows, all_columns = (wanted[:, : keys.shape[1]] & (keys == _NO_KEY)).nonzero()
    for own in _bands(len(all_rows), q.shape[1]):
        rows, columns = all_rows[own], all_columns[own]
        x = points.values[columns] * points.factors[columns, None]
        if points.metric is Metric.EUCLIDEAN:
            found = np.sqrt(np.square(q[rows] - x).sum(1))
        else:
            found = -(q[rows] * x).sum(1)
        if points.metric is Metric.COSINE:
            found = np.where(1 + found < bound.DOT_ROUNDING, 0, 1 + found)
        bits = (found.astype(np.float32) + np.float32(0)).view(np.uint32)
        bits = np.where(np.isnan(found), 2**32 - 1, np.where(bits >> 31, ~bits, bits | 1 << 31))
        keys[rows, columns] = bits.astype(np.uint64) << 32 | columns.astype(np.uint64)


def _values(keys: np.ndarray) -> np.ndarray:
    bits = (keys >> 32).astype(np.uint32)
    return np.where(bits >> 31, bits ^ 1 << 31, ~bits).view(np.float32)


def _search_band(points: Points, x: np.ndarray, k: int) -> np.ndarray:
    """Each query's k least keys."""
    q, metric = x * _factors(x, points.metric)[:, None], points.metric
    if metric is Metric.INNER_PRODUCT:
        scales = np.nan_to_num(bound.USUAL_NORM / np.linalg.norm(q, axis=1), posinf=0)
        queries, slopes, terms = (
            _cast(q * scales[:, None]),
            scales * points.scale,
            q * points.centre,
        )
        offsets = queries.slacks + slopes * (terms + bound.DOT_ROUNDING * abs(terms)).sum(1)
    else:
        queries, slopes = _cast((q - points.centre) * points.scale), points.scale**2
        offsets = queries.slacks - queries.squares / 2
    groups, best, least, second = _first_pass(points, queries, k)

    rows, wanted = np.arange(len(q))[:, None], np.zeros((len(q), groups.size), bool)
    keys = np.full((len(q), len(points.values)), _NO_KEY)
    wanted[rows, best[rows, least.argsort(1)[:, :k]]] = True
    _measure(points, q, wanted, keys)
    worst = _values(np.partition(keys, k - 1)[:, k - 1]).astype(np.float64)
    least_step = 2 * bound.DOT_ROUNDING if metric is Metric.COSINE else bound.LEAST_KEY
    worst += abs(worst) * bound.KEY_ROUNDING + least_step
    scores = slopes * (worst**2 / 2 if metric is Metric.EUCLIDEAN else worst) + offsets
    scores = scores.clip(-bound.LARGEST_SCORE / 2)  # a clipped slack leaves its point in doubt
    thresholds = np.where(scores < bound.LARGEST_SCORE, scores, np.inf)[:, None]

    wanted[:, groups] = (second <= thresholds)[..., None]
    wanted[rows, best] |= least <= thresholds
    _measure(points, q, wanted, keys)
    return np.sort(np.partition(keys, k - 1)[:, :k])


@_quiet
def search(points: Points, queries: np.ndarray, distances: np.ndarray, indices: np.ndarray) -> None:
    for own in _bands(len(queries), len(points.values) + _TILE + queries.shape[1]):
        keys = _search_band(points, queries[own], indices.shape[1])
        values = _values(keys)
        distances[own] = 0 - values if points.metric is Metric.INNER_PRODUCT else values
        indices[own] = keys & 2**32 - 1
