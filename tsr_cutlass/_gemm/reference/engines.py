"""The engines in NumPy. Each multiplies rows of A by rows of B transposed."""

import itertools

import numpy as np

from ..bound import TILE
from ..recovery import Engine, bf16, fp32, split
from . import parts
from .cast import spacing_of


def _split(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The kernels' compensated sum is as good as the FP64 one here."""
    a, b = a.astype(np.float32), b.astype(np.float32)
    scale_a, scale_b = parts.scales(a), parts.scales(b)
    high_a, low_a = parts.split(parts.scaled(a, scale_a))
    high_b, low_b = parts.split(parts.scaled(b, scale_b))
    total = np.zeros((len(a), len(b)))
    for row, start in itertools.product(range(0, len(a), TILE), range(0, a.shape[1], split.STEP)):
        rows, k = slice(row, row + TILE), slice(start, start + split.STEP)
        stage = low_a[rows, k] @ high_b[:, k].T
        stage += high_a[rows, k] @ low_b[:, k].T
        total[rows] += stage + high_a[rows, k].astype(float) @ high_b[:, k].T
    return total.astype(np.float32) * scale_a * scale_b.T


def _bf16_parts(rows: np.ndarray) -> list[np.ndarray]:
    """High, middle and low, in FP64."""
    rest, parts = rows.astype(np.float64), []
    for _ in range(bf16.PARTS):
        step = spacing_of(rest, 8, 2.0**-1000)
        parts.append(np.rint(rest / step) * step)
        rest = rest - parts[-1]
    return parts


def _bf16(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The kernel's sums are nearly as good as these in FP64. Its inf and NaN are those of FP32."""
    (high_a, middle_a, low_a), (high_b, middle_b, low_b) = _bf16_parts(a), _bf16_parts(b)
    total = high_a @ (high_b + middle_b + low_b).mT + middle_a @ (high_b + middle_b).mT
    total += low_a @ high_b.mT
    finite = np.isfinite(total.astype(np.float32))
    return total if finite.all() else np.where(finite, total, _fp32(a, b))


def _fp32(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The kernels' compensated total is as good as the FP64 one here."""
    total = np.asarray(a[..., : fp32.CHAIN] @ b[..., : fp32.CHAIN].mT, np.float64)
    for k in range(fp32.CHAIN, a.shape[-1], fp32.CHAIN):
        total += a[..., k : k + fp32.CHAIN] @ b[..., k : k + fp32.CHAIN].mT
    return total


def _fp64(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a.astype(np.float64) @ b.astype(np.float64).mT


BY_NAME = {"split": _split, "bf16": _bf16, "fp32": _fp32, "fp64": _fp64}


def multiply(engine: Engine, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return BY_NAME[engine.name](a, b)
