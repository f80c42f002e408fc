"""Which calls PyTorch would finish sooner in true FP32, the host's time included.

This is asked of every product, and the planner's search takes longer than a small product does. So
it is a roofline of a few lines, on the rates of the planner's cost model.
"""

import functools
import math
import warnings
from typing import NamedTuple

from .. import _gpus
from .._gemm import costs
from .._gemm.bound import SHORT_K, TILE
from .._gemm.options import FP16_TAU
from .._runtime.layout import HOST, VECTOR_BYTES, Shape, round_up
from .._runtime.target import AMPERE
from ..plan import Plan
from .summary import NO_GAIN, ODD, SOONER

_KHZ = 1e3

# The cost model's rates, as shares of an H100's peaks.
_FP16_SHARE = costs.WAVE_EFFICIENCY * costs.SPLIT_RATE["sm90"] / (_gpus.CLOCK * _gpus.H100.fp16)
_MEMORY_SHARE = costs.TMA_RATE / (_gpus.CLOCK * _gpus.H100.memory)
_THIN_BLOCK, _WIDE_BLOCK, _STEP = 32, 64, 32  # what a product is padded to, and its K

# Below this, A's entries times B's are too few for any gain. Most products stop at this quick test.
LEAST_SIZE = 2**34

_LEAST_TAU = 1e-3  # what ordinary data scores: below it, the first pass accepts next to nothing
_REMEMBERED_SHAPES = 8192

# A complex product first copies A, and writes B as a real matrix of twice the size.
_COMPLEX_CALL, _COMPLEX_A_BYTES, _COMPLEX_B_BYTES = 40e-6, 16, 24

# A solve gains if cuBLAS needs longer than this many seconds for the arithmetic of each row.
_SOLVE_ROW = 0.15e-6
_LEAST_SIDES = 256  # with fewer right-hand sides, memory bounds a solve
_LEAST_CHOLESKY = 6144  # below this order, the leaves take nearly all of the time


class Rates(NamedTuple):
    """What a GPU sustains, in FLOP/s and bytes/s."""

    fp32: float  # in cuBLAS
    fp16: float  # on Tensor Cores, with FP32 sums
    memory: float

    @classmethod
    def of(
        cls, capability: tuple[int, int], sms: int, clock: float, bandwidth: float, name: str = ""
    ) -> "Rates":
        """A clock or a bandwidth of zero is one that the driver does not know."""
        peaks = _gpus.peaks_of(10 * capability[0] + capability[1], name)
        cycles = sms * (clock or _gpus.CLOCK)
        return cls(
            costs.CUBLAS_FP32_SHARE * cycles * peaks.fp32,
            _FP16_SHARE * cycles * peaks.fp16,
            _MEMORY_SHARE * (bandwidth or cycles * peaks.memory),
        )


@functools.cache
def _warn_once(device: int, reason: str) -> None:
    message = f"enable() gains no speed on GPU {device}, so its products stay with cuBLAS: {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)


@functools.cache
def rates_of(device: int) -> Rates | None:
    """None if the kernels do not run on it."""
    if device == HOST:  # beside an operand on a GPU, which PyTorch will refuse
        return None
    from cuda.core import Device  # PyTorch has only lately begun to give the clocks

    gpu = Device(device)
    facts = gpu.properties
    capability = facts.compute_capability_major, facts.compute_capability_minor
    if capability < divmod(AMPERE, 10):
        _warn_once(device, f"the {gpu.name} is older than Ampere")
        return None
    transfers = 2 * _KHZ * facts.memory_clock_rate  # on both edges of the clock
    bandwidth = transfers * facts.global_memory_bus_width / 8
    clock = _KHZ * facts.clock_rate
    return Rates.of(capability, facts.multiprocessor_count, clock, bandwidth, gpu.name)


def _gain(rates: Rates, scores: bool, count: int, m: int, n: int, k: int, aligned: bool) -> float:
    """cuBLAS's seconds less ours. A plan that `scores` is taken to accept its tiles."""
    short, long = sorted((m, n))
    entries = count * (m + n) * k
    reading, writing = 4 * entries / rates.memory, 4 * count * m * n / rates.memory
    theirs = reading + writing
    if short > 1:
        flops = 2 * count * round_up(m, _THIN_BLOCK) * round_up(n, _THIN_BLOCK) * k
        theirs = max(costs.CUBLAS_READING * reading + writing, flops / rates.fp32)

    moving = reading + writing * (costs.MISALIGNED_WRITING if 4 * n % VECTOR_BYTES else 1)
    area = round_up(short, _THIN_BLOCK) * round_up(long, _WIDE_BLOCK)
    flops = 2 * count * area * round_up(k, _STEP)
    direct = max(moving, costs.DIRECT_PRODUCTS * flops / rates.fp16)
    direct = costs.DIRECT_CALL + direct * (1 if aligned else costs.MISALIGNED_READING)
    if k <= SHORT_K:
        return theirs - direct

    products = 1 if scores else costs.SPLIT_PRODUCTS
    cast_bytes = costs.CAST_BYTES if scores else costs.SPLIT_CAST_BYTES
    flops = 2 * count * round_up(m, TILE) * round_up(n, TILE) * k
    casting = cast_bytes * entries / rates.memory
    scored = costs.CAST_CALL + casting + max(moving, products * flops / rates.fp16)
    return theirs - min(direct, scored)


def _accepts_tiles(plan: Plan) -> bool:
    return plan.tau >= _LEAST_TAU or plan.atol > 0


def _why_no_gain(plan: Plan, rates: Rates) -> str:
    """Empty unless every tile would go to an engine that is slower than cuBLAS."""
    if not (plan.tau or plan.atol) and plan.recovery != "auto":
        return (
            f'recovery="{plan.recovery}" is slower than cuBLAS at tau=0. Use recovery="auto", or '
            "hand_back=False for that engine's accuracy"
        )
    if not _accepts_tiles(plan) and rates.fp16 / costs.SPLIT_PRODUCTS <= rates.fp32:
        return (
            f"its Tensor Cores are too slow to beat FP32 at tau={plan.tau:g}. Only the FP16 pass "
            f"gains there: use tau={FP16_TAU:g} if that is accurate enough"
        )
    return ""


def _rates_if_gaining(plan: Plan, device: int) -> Rates | None:
    if (rates := rates_of(device)) and (reason := _why_no_gain(plan, rates)):
        _warn_once(device, reason)
        return None
    return rates


@functools.lru_cache(_REMEMBERED_SHAPES)
def of_product(
    plan: Plan, device: int, a: Shape, b: Shape, steps: Shape, is_complex: bool = False
) -> str:
    """Why operands of these shapes and strides go back, even if they cannot be multiplied.
    Empty if they do not."""
    if not (a and b and all(a) and all(b)):
        return ODD
    if (rates := _rates_if_gaining(plan, device)) is None:
        return NO_GAIN
    count, (m, k), n = math.prod(a[:-2]), (1, *a)[-2:], b[-1] if b[1:] else 1
    if is_complex:
        copied = count * k * (_COMPLEX_A_BYTES * m + _COMPLEX_B_BYTES * n)
        gain = _gain(rates, _accepts_tiles(plan), count, m, 2 * n, 2 * k, True)
        gain -= _COMPLEX_CALL + 2 * copied / rates.memory
    else:
        aligned = all(step == 1 or not 4 * step % VECTOR_BYTES for step in steps)
        gain = _gain(rates, _accepts_tiles(plan), count, m, n, k, aligned)
    return "" if gain > 0 else SOONER


def of_linalg(plan: Plan, device: int, is_cholesky: bool, count: int, n: int, sides: int) -> str:
    """Likewise for `count` matrices of order n, each with that many right-hand sides."""
    rates = rates_of(device)
    if rates is None or _why_no_gain(plan, rates):
        return NO_GAIN
    if is_cholesky:
        return "" if n >= _LEAST_CHOLESKY else SOONER
    is_long = count * n * sides / rates.fp32 > _SOLVE_ROW
    return "" if is_long and sides >= _LEAST_SIDES else SOONER
