"""Which products cuBLAS would finish sooner in true FP32, the host's time included.

This is asked of every product, so it is a roofline of a few lines and not the planner's model,
which takes longer to evaluate than a small product takes to run.
"""

import functools
import math
from typing import NamedTuple

from .._model.bound import SHORT_K, TILE
from .._model.dtypes import CAST_BYTES, SPLIT_CAST_BYTES
from .._model.problem import HOST, VECTOR_BYTES, Shape, ceil_div
from ..plan import Plan

# Peak FLOPs of one SM in one cycle, in FP32 and in FP16, by compute capability. Where GeForce cards
# have half the others' Tensor Core rate, it is theirs. Blackwell runs the kernels of Ampere.
_PEAKS = {(8, 0): (128, 2048), (9, 0): (256, 4096), (10, 0): (256, 2048), (10, 3): (256, 2048)}
_OTHER_PEAKS = 256, 512
_OLDEST = 8, 0  # that the kernels run on
_KHZ = 1e3

# These were fitted on an H100, to single calls of random shapes and layouts, each timed to its end.
_FP32_SHARE, _FP16_SHARE, _MEMORY_SHARE = 0.64, 0.6, 0.86  # of the peaks
_DIRECT_SECONDS, _SCORED_SECONDS = 26e-6, 62e-6  # beyond the fixed time of a product handed back
_DIRECT_PRODUCTS, _SPLIT_PRODUCTS = 9, 3  # FP16 products that take as long as one of each engine's
_CUBLAS_READING = 1.35  # how much longer than a copy it takes over a matrix by a matrix
_MISALIGNED_READING, _MISALIGNED_WRITING = 1.5, 3.5  # and we, over rows that TMA cannot take
_THIN_BLOCK, _WIDE_BLOCK, _STEP = 32, 64, 32  # what a product is padded to, and its K

# Below this, A's entries times B's are too few for any gain. Most products stop at this quick test.
LEAST_SIZE = 2**34

# A program whose shapes keep changing would spend more on planning them than it gains. So after so
# many, a new shape must repay its planning in one call.
_FREE_SHAPES, _PLANNING_SECONDS = 256, 400e-6
_REMEMBERED_SHAPES = 8192


class Rates(NamedTuple):
    """What a GPU sustains, in FLOP/s and bytes/s."""

    fp32: float  # in cuBLAS
    fp16: float  # on Tensor Cores, with FP32 sums
    memory: float

    @classmethod
    def of(cls, capability: tuple[int, int], sms: int, clock: float, bandwidth: float) -> "Rates":
        fp32, fp16 = (sms * clock * x for x in _PEAKS.get(capability, _OTHER_PEAKS))
        return cls(_FP32_SHARE * fp32, _FP16_SHARE * fp16, _MEMORY_SHARE * bandwidth)


@functools.cache
def rates_of(device: int) -> Rates | None:
    """None if the kernels do not run on it."""
    if device == HOST:  # beside an operand on a GPU, which PyTorch will refuse
        return None
    from cuda.core import Device  # PyTorch has only lately begun to give the clocks

    gpu = Device(device).properties
    capability = gpu.compute_capability_major, gpu.compute_capability_minor
    if capability < _OLDEST:
        return None
    transfers = 2 * _KHZ * gpu.memory_clock_rate  # on both edges of the clock
    bandwidth = transfers * gpu.global_memory_bus_width / 8
    return Rates.of(capability, gpu.multiprocessor_count, _KHZ * gpu.clock_rate, bandwidth)


def _padded(size: int, block: int) -> int:
    return ceil_div(size, block) * block


def _gain(rates: Rates, scores: bool, count: int, m: int, n: int, k: int, aligned: bool) -> float:
    """cuBLAS's seconds less ours. A plan that `scores` is taken to accept its tiles."""
    short, long = sorted((m, n))
    entries = count * (m + n) * k
    reading, writing = 4 * entries / rates.memory, 4 * count * m * n / rates.memory
    theirs = reading + writing
    if short > 1:
        flops = 2 * count * _padded(m, _THIN_BLOCK) * _padded(n, _THIN_BLOCK) * k
        theirs = max(_CUBLAS_READING * reading + writing, flops / rates.fp32)

    moving = reading + writing * (_MISALIGNED_WRITING if 4 * n % VECTOR_BYTES else 1)
    flops = 2 * count * _padded(short, _THIN_BLOCK) * _padded(long, _WIDE_BLOCK) * _padded(k, _STEP)
    direct = max(moving, _DIRECT_PRODUCTS * flops / rates.fp16)
    direct = _DIRECT_SECONDS + direct * (1 if aligned else _MISALIGNED_READING)
    if k <= SHORT_K:
        return theirs - direct

    products, cast_bytes = (1, CAST_BYTES) if scores else (_SPLIT_PRODUCTS, SPLIT_CAST_BYTES)
    flops = 2 * count * _padded(m, TILE) * _padded(n, TILE) * k
    casting = cast_bytes * entries / rates.memory
    scored = _SCORED_SECONDS + casting + max(moving, products * flops / rates.fp16)
    return theirs - min(direct, scored)


class Chooser:
    """One plan's choices. It keeps them, so that a product's bits repeat."""

    def __init__(self, plan: Plan) -> None:
        self._scores = bool(plan.tau or plan.atol)
        # Every tile would go to an engine that is slower than cuBLAS.
        self._is_hopeless = not self._scores and plan.recovery != "auto"
        self._shapes_taken = 0
        self.hands_back = functools.lru_cache(_REMEMBERED_SHAPES)(self._hands_back)

    def _hands_back(self, device: int, a: Shape, b: Shape, a_steps: Shape, b_steps: Shape) -> bool:
        """For operands of these shapes and strides, even if they cannot be multiplied."""
        if self._is_hopeless or not (a and b and all(a) and all(b)):
            return True
        if (rates := rates_of(device)) is None:
            return True
        (m, k), n = (1, *a)[-2:], b[-1] if b[1:] else 1
        aligned = all(step == 1 or not 4 * step % VECTOR_BYTES for step in (*a_steps, *b_steps))
        gain = _gain(rates, self._scores, math.prod(a[:-2]), m, n, k, aligned)
        if gain <= (_PLANNING_SECONDS if self._shapes_taken >= _FREE_SHAPES else 0):
            return True
        self._shapes_taken += 1
        return False


chooser_of = functools.lru_cache(maxsize=64)(Chooser)
