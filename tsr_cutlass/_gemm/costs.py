"""The cost model: every measured rate and launch cost, and each kernel's seconds.

Rates were measured in one SM of an H100. `Target` scales them by another GPU's peaks. Alignment is
guessed from the shape alone, so that no layout or address changes the route, and with it the bits.
"""

from typing import NamedTuple

from .._runtime import dtypes
from .._runtime.layout import VECTOR_BYTES, ceil_div
from .._runtime.target import Target
from .bound import SHORT_K, TILE
from .first_pass.first_pass import Config
from .mainloops.in_place import DEPTH
from .mainloops.split_k import SplitK, divided, undivided
from .problem import Problem


class Estimate(NamedTuple):
    seconds: float  # with any split-K reduction, but without the call's first launch
    split_k: SplitK


# ---- Memory, in bytes/s

MEMORY_RATE = 20e9
TMA_RATE = 22e9
_L2_RATE = 78e9
_STORE_RATE = 31e9  # of a block's result, into L2
_MEMORY_LOSS = 1.1  # while blocks multiply, memory is not always busy
_LATENCY = 1e-6  # of a load that misses L2
_VECTOR = VECTOR_BYTES // 4  # float32 values

# ---- Launches, in seconds

_SMALL_LAUNCH = 2e-6  # of a copy, an epilogue or a split-K reduction, apart from its bytes
# Beyond one bare launch: the cast's start, the first load of the kernel that multiplies, and the
# kernels that find nothing to do.
_FIRST_PASS_LAUNCHES, _SPLIT_LAUNCHES, _FUSED_DIRECT_LAUNCHES = 16e-6, 11e-6, 10e-6
_FUSED_PASS_START = 3e-6  # a short operand cannot fill the GPU while it is cast

# Fused conversion suits fewer kinds of data, so it must be this much faster than the plain route.
LEAST_FUSED_GAIN = 1.1

# ---- Whole calls from PyTorch, for the hand-back. Fitted to single calls of random shapes.

DIRECT_CALL, CAST_CALL = 26e-6, 62e-6  # seconds beyond those of a call to cuBLAS
CUBLAS_FP32_SHARE = 0.64  # of the GPU's peak
CUBLAS_READING = 1.35  # how much longer than a copy it takes to read two matrices
WAVE_EFFICIENCY = 0.854  # of SPLIT_RATE, on average, for a model that does not count waves
DIRECT_PRODUCTS = 9  # FP16 products that take as long as one product on the direct route
MISALIGNED_READING, MISALIGNED_WRITING = 1.5, 3.5  # our slowdown on rows that TMA cannot take

# ---- Casts and copies

CAST_BYTES, SPLIT_CAST_BYTES = 4 + 2, 4 + 4  # per entry: float32 in, one or two FP16 parts out
_WIDENED_BYTES = 2 + 4
_SAMPLED_BYTES = 400  # per row, to guess its scale
_ONLY_SAMPLED_BYTES = 800  # per row that is only sampled, so that no cast hides the latency


def widening(problem: Problem, target: Target, in_place: frozenset[str] = frozenset()) -> float:
    """Float32 copies of the narrow operands, except those of a type that is read in place."""
    if problem.types == ("float32", "float32"):  # the usual case, asked once for each block shape
        return 0.0
    of_a, of_b = (x in dtypes.NARROW and x not in in_place for x in problem.types)
    (m, n, k), (in_a, in_b) = problem.extents, problem.distinct
    rows, copies = of_a * in_a * m + of_b * in_b * n, of_a + of_b
    return copies * _SMALL_LAUNCH + _WIDENED_BYTES * rows * k / target.bandwidth(MEMORY_RATE)


def finishing(problem: Problem, target: Target, has_epilogue: bool) -> float:
    """The separate kernel that a direct route needs for an epilogue or a narrow result."""
    if not has_epilogue and problem.result not in dtypes.NARROW:
        return 0.0
    nbytes = 2 * dtypes.SIZES[problem.real] * problem.count * problem.m * problem.n
    return _SMALL_LAUNCH + nbytes / target.bandwidth(MEMORY_RATE)


def with_casts(problem: Problem, target: Target, multiplying: float, in_parts: bool) -> float:
    """A whole route that casts both operands, to FP16 or `in_parts`, and then multiplies."""
    (m, n, k), (in_a, in_b) = problem.extents, problem.distinct
    rows, bandwidth = in_a * m + in_b * n, target.bandwidth(MEMORY_RATE)
    launches = _SPLIT_LAUNCHES if in_parts else _FIRST_PASS_LAUNCHES
    per_entry = SPLIT_CAST_BYTES if in_parts else CAST_BYTES
    casting = (in_a * m if problem.prepared else rows) * (k * per_entry + _SAMPLED_BYTES)
    moving = rows * k * (per_entry - 4) + 4 * problem.count * m * n
    return launches + casting / bandwidth + max(multiplying, _MEMORY_LOSS * moving / bandwidth)


def _adding(slices: int, nbytes: int) -> float:
    """A split-K reduction inside a kernel: each block stores its sums, and one loads them all."""
    return (slices + 1) * (nbytes / _L2_RATE) + 2 * _LATENCY if slices > 1 else 0.0


# ---- The first pass

_FP16_RATE = {"sm90": 6.9e12, "sm80": 4.1e12}  # FLOP/s
_IDLE_COLUMNS = 32  # a stage's overhead, as extra columns. It makes narrow blocks less efficient


class FirstPassBlock(NamedTuple):
    per_sm: int
    depth: int  # of a stage
    working: float  # a stage's seconds, bound by the Tensor Cores or by L2
    waiting: float  # its least seconds, bound by the depth of the pipeline
    storing: float
    slot_bytes: int  # of its partial sums

    @classmethod
    def of(cls, target: Target, config: Config, width: int, slot_bytes: int) -> "FirstPassBlock":
        rate, depth = min(_FP16_RATE[target.family], target.fp16_limit), config.depth(target)
        fetching = 2 * depth * (TILE / config.cluster[1] + width / config.cluster[0]) / _L2_RATE
        working = max(2 * TILE * (width + _IDLE_COLUMNS) * depth / rate, fetching)
        storing = 4 * TILE * (width + _IDLE_COLUMNS) / _STORE_RATE
        waiting = _LATENCY / (config.stages - 1)
        return cls(config.blocks_per_sm(target), depth, working, waiting, storing, slot_bytes)

    def seconds(self, sms: int, blocks: int, k: int, slices: int) -> float:
        per_sm, depth, working, waiting, storing, slot_bytes = self
        together = min(per_sm, ceil_div(blocks * slices, sms))
        waves, stages = ceil_div(blocks * slices, sms * together), ceil_div(k, slices * depth)
        seconds = waves * (stages * max(together * working, waiting) + storing)
        return seconds + _adding(slices, slot_bytes)


# ---- The first pass with fused conversion. The tables are by the width of a block.

_FUSED_STAGE = {256: 0.66e-6, 128: 0.53e-6}
_FUSED_ITEM = {256: 6e-6, 128: 3.5e-6}
_FUSED_ADDING = {256: 2, 128: 1}  # a wide block has few registers left to load partial sums
_FUSED_MISALIGNED_STAGE = 1.5e-6
_FUSED_EXPOSED = 0.12  # of the arithmetic or the traffic, whichever should hide behind the other


def _least_stage(target: Target, height: int, width: int, products: int) -> float:
    return 2 * products * height * width * DEPTH / target.fp16_limit


def fused_pass_item(target: Target, k: int, width: int, stages: float) -> float:
    """One block's seconds for that many stages."""
    stage = max(_FUSED_STAGE[width], _least_stage(target, TILE, width, 1))
    if k % _VECTOR:
        stage = max(stage, _FUSED_MISALIGNED_STAGE)
    return stages * stage + _FUSED_ITEM[width]


def fused_pass_adding(width: int, slices: int, nbytes: int) -> float:
    return _FUSED_ADDING[width] * _adding(slices, nbytes)


def fused_pass(problem: Problem, target: Target, working: float, long: int, short: int) -> float:
    """The whole route, if its blocks work for that long on operands of that many rows."""
    moved = problem.k * (4 * long + 2 * short) + 4 * problem.count * problem.m * problem.n
    moving, cast = moved / target.bandwidth(TMA_RATE), 0 if problem.prepared else short
    nbytes = cast * (problem.k * CAST_BYTES + _SAMPLED_BYTES) + long * _ONLY_SAMPLED_BYTES
    casting = _FIRST_PASS_LAUNCHES + nbytes / target.bandwidth(MEMORY_RATE)
    multiplying = max(working, moving) + _FUSED_EXPOSED * min(working, moving)
    return _FUSED_PASS_START + casting + multiplying


# ---- The split engine

SPLIT_RATE = {"sm90": 5.7e12, "sm80": 2.7e12}  # FP16 FLOP/s
SPLIT_PRODUCTS = 3
_DIVIDED_TILE = {1: 1.0, 2: 0.7, 4: 0.5}  # a tile's relative time, if so many blocks share it


def split_engine(problem: Problem, target: Target, slices: int, slot_bytes: int) -> float:
    """On every tile. On Hopper it divides the tiles of the last wave: see split_sm90.cuh."""
    whole, rest = divmod(problem.tile_count * slices, target.sms)
    parts = 1
    if rest and target.family == "sm90" and not (whole and slices > 1):
        parts = max(x for x in _DIVIDED_TILE if x * rest <= target.sms)
    flops = SPLIT_PRODUCTS * 2 * TILE * TILE * problem.extents[2] / slices
    waves = whole + bool(rest) * _DIVIDED_TILE[parts]
    rate = min(SPLIT_RATE[target.family], target.fp16_limit)
    return waves * (flops / rate + slot_bytes / _STORE_RATE) + _adding(slices, slot_bytes // parts)


# ---- The direct routes. Each kernel's `estimate` also chooses its split of K. It gives None for a
# product that the kernel does not take, and may do so for one that would take longer than `limit`.

BF16_PRODUCTS = 6
_EXPOSED = 0.05  # as _FUSED_EXPOSED
_LEAST_ITEM = 1.8e-6  # for the producer warp to find it
_SCATTERED = 6  # misaligned rows of a result are stored value by value, at this further cost
_SLICE_BYTES = 16  # a partial sum is written and read in FP64
LEAST_PIPELINED_SLICE = 256  # shallower sums have too few spare bits for the drift's correction


class Pipelined(NamedTuple):
    """A Tensor Core kernel that converts its operands on chip. Times are in seconds."""

    height: int
    width: int
    stage: float
    item: float  # a block's start and its stores
    line: float = 0.0  # to copy one of a stage's lines that TMA cannot read
    products: int = BF16_PRODUCTS

    def estimate(
        self, transposed: bool, problem: Problem, target: Target, limit: float
    ) -> Estimate | None:
        """A `transposed` block computes Bᵀ·Aᵀ."""
        (m, n, k), (in_a, in_b) = problem.extents, problem.distinct
        height, width, stage, item, line, products = self
        if not problem.tile_count or (width < height and (m < n) != transposed):
            return None
        rows, columns = (n, m) if transposed else (m, n)
        blocks = problem.count * ceil_div(rows, height) * ceil_div(columns, width)
        if blocks * (k / DEPTH * stage + item) > limit * target.sms:
            return None
        stage = max(stage, _least_stage(target, height, width, products))
        if k % _VECTOR or (transposed and rows % _VECTOR):
            stage = max(stage, (height + width) * line)
        bandwidth, entries = target.bandwidth(TMA_RATE), problem.count * m * n
        scattered = _SCATTERED if n % _VECTOR and n > TILE else 0
        moving = 4 * (k * (in_a * m + in_b * n) + (1 + scattered) * entries) / bandwidth

        def seconds(slices: int, depth: int) -> float:
            waves = ceil_div(blocks * slices, target.sms)
            working = waves * max(depth // DEPTH * stage + item, _LEAST_ITEM)
            return working + _EXPOSED * moving if working > moving else moving + _EXPOSED * working

        best, least = undivided(problem), LEAST_PIPELINED_SLICE
        fastest, deep_enough = seconds(*best), k // least + (k > 4 * least)  # depths are rounded up
        if (most := min(target.sms // blocks, deep_enough)) > 1:
            split_k = divided(problem, most)
            reducing = _SMALL_LAUNCH + _SLICE_BYTES * split_k.slices * entries / bandwidth
            if (sliced := seconds(*split_k) + reducing) < fastest:
                return Estimate(sliced, split_k)
        return Estimate(fastest, best) if fastest < limit else None


BF16 = {
    "sm90": (
        Pipelined(128, 128, 1.42e-6, 1.5e-6, 13e-9),
        Pipelined(128, 64, 0.92e-6, 0.75e-6, 10e-9),
        Pipelined(128, 32, 0.635e-6, 0.5e-6, 10e-9),
        Pipelined(64, 64, 0.64e-6, 0.75e-6, 10e-9),
        Pipelined(64, 32, 0.42e-6, 0.5e-6, 10e-9),
    ),
    "sm80": (
        Pipelined(128, 128, 2.75e-6, 7e-6),
        Pipelined(128, 64, 1.9e-6, 5e-6),
        Pipelined(128, 32, 1.5e-6, 4e-6),
    ),
}
FUSED_SPLIT = Pipelined(128, 128, 0.8e-6, 2.6e-6, 6.5e-9, SPLIT_PRODUCTS)


def fused_direct_cast(target: Target, entries: int) -> float:
    """The cast of the short operand, and the route's further launches."""
    return _FUSED_DIRECT_LAUNCHES + SPLIT_CAST_BYTES * entries / target.bandwidth(TMA_RATE)


_LEAST_TILED_SLICE = 128
_TILED_LATENCY = 2e-6  # such a block keeps few loads in flight


class Tiled(NamedTuple):
    """An FP32 or FP64 kernel, bound by its arithmetic or by memory."""

    rows: int
    columns: int
    per_sm: int  # blocks, which split-K tries to reach
    rate: float  # FLOP/s
    setup: float = 0.0  # seconds for each wave of blocks
    is_fp64: bool = False

    def estimate(self, problem: Problem, target: Target, limit: float) -> Estimate | None:
        (m, n, k), count, sms = problem.extents, problem.count, target.sms
        rate = self.rate * (target.speed.fp64 if self.is_fp64 else target.speed.fp32)
        blocks = count * ceil_div(m, self.rows) * ceil_div(n, self.columns)
        if _TILED_LATENCY + 2 * blocks * self.rows * self.columns * k / (sms * rate) > limit:
            return None

        def seconds(slices: int, depth: int) -> float:
            working = ceil_div(blocks * slices, sms) * 2 * self.rows * self.columns * depth / rate
            results = 1 if slices == 1 else 4 * slices  # partial sums are written and read in FP64
            moving = 4 * count * (m * k + n * k + m * n * results) / target.bandwidth(MEMORY_RATE)
            setup = self.setup * ceil_div(blocks, sms) + (_SMALL_LAUNCH if slices > 1 else 0)
            return _TILED_LATENCY + max(working, _MEMORY_LOSS * moving) + setup

        best = undivided(problem)
        if blocks and (most := min(sms * self.per_sm // blocks, k // _LEAST_TILED_SLICE)) > 1:
            best = min(best, divided(problem, most), key=lambda x: seconds(*x))
        return Estimate(seconds(*best), best)


_FP32_RATE = 0.3e12
# An SM runs one of these at a time, but two slices of K for each SM even out the waves.
FP32_GROUPED = Tiled(TILE, TILE, per_sm=2, rate=_FP32_RATE, setup=3e-6)
FP32_SQUARE = Tiled(64, 64, per_sm=4, rate=0.7 * _FP32_RATE)
FP32_WIDE = Tiled(16, 128, per_sm=4, rate=0.6 * _FP32_RATE)
FP32_TALL = Tiled(128, 16, per_sm=4, rate=0.6 * _FP32_RATE)
FP64 = Tiled(64, 64, per_sm=2, rate=0.33e12, is_fp64=True)

TINY_DEPTH = 16  # of a step along K
_TINY_LATENCY = 0.3e-6  # of a step, whose loads wait for the step before
_TINY_MEMORY_RATE = 19e9


class Tiny(NamedTuple):
    """An FP32 kernel for batches of tiny matrices, and for shallow products."""

    rows: int
    columns: int
    per_sm: int
    setup: float  # an SM's seconds for each block
    step: float  # and for each of its steps

    def estimate(self, problem: Problem, target: Target, limit: float) -> Estimate | None:
        m, n, k = problem.extents
        if not problem.tile_count or (k > SHORT_K and min(m, n) > 2 * self.rows):
            return None
        blocks = problem.count * ceil_div(m, self.rows) * ceil_div(n, self.columns)
        steps = ceil_div(k, TINY_DEPTH)
        block = self.setup + steps * (self.step / target.speed.fp32)
        working = ceil_div(blocks, target.sms) * block
        moving = 4 * problem.count * (k * (m + n) + m * n) / target.bandwidth(_TINY_MEMORY_RATE)
        return Estimate(steps * _TINY_LATENCY + max(working, moving), undivided(problem))


FP32_TINY = Tiny(32, 32, 10, 0.215e-6, 0.155e-6), Tiny(16, 16, 24, 0.1e-6, 0.066e-6)

_VECTOR_MEMORY_RATE = 23e9
_VECTOR_PRODUCT_RATE = 33e9  # products/s, from L2
_VECTOR_ENTRY = 0.85e-9  # seconds to add up the lanes' sums for one entry, and write it
_VECTOR_START = 0.28e-6  # for each vector of a block, however little it reads


def matrix_vector(problem: Problem, target: Target, is_sliced: bool) -> float:
    m, n, k = problem.extents
    vectors, lines = problem.count * min(m, n), max(m, n)
    nbytes = 4 * problem.count * (k * (m + n) + m * n)
    moving = nbytes / (_VECTOR_MEMORY_RATE * target.speed.memory)
    working = vectors * (lines * (k / _VECTOR_PRODUCT_RATE + _VECTOR_ENTRY) + _VECTOR_START)
    return is_sliced * _SMALL_LAUNCH + max(moving, working) / target.sms
