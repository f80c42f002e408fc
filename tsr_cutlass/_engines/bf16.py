"""The BF16 engine: three BF16 parts and six products on Tensor Cores, with FP32's range."""

import numpy as np

from .._model.bound import MMA_DEPTH, TILE
from .._model.options import Options
from .._model.target import HOPPER, Target
from .._program import builds
from .._program.steps import Kernel, Step
from .._program.work import Work, persistent
from .._stages import in_place
from . import fp32
from .engine import EVERY_HAZARD, Block, Engine, Grade, RawJob, Share, raw_job

PARTS = 3
LIFT = 2.0**23  # both operands are raised by this, which makes FP32's least value a normal BF16
SAFE = 2.0**24  # raised values below this cannot overflow in a sum of 2^31 products
INNER_RUNS = 4  # of `depth` each, after which plain FP32 sums join a compensated one
_HOPPER_THREADS = in_place.THREADS + 128  # one more warpgroup feeds them
_RATE = {"sm90": 0.58e12, "sm80": 0.32e12}  # FLOP/s in one SM of an H100


def depth(target: Target) -> int:
    """Of the large products that are summed inside the Tensor Core. Ampere and Ada lose twice as
    much to each."""
    return MMA_DEPTH if target.capability >= HOPPER else MMA_DEPTH // 2


@builds.cached
def kernel(target: Target) -> Kernel:
    name, threads, shared = f"bf16_{target.family}", in_place.THREADS, in_place.feed_bytes(PARTS)
    if target.family == "sm90":
        threads, shared = _HOPPER_THREADS, target.shared_bytes
    constants = {"LIFT": LIFT, "SAFE": SAFE, "RUN_DEPTH": depth(target)}
    constants["INNER_DEPTH"] = INNER_RUNS * depth(target)
    source = builds.Source([f"{name}.cuh"], [RawJob], constants, uses_cutlass=True)
    body = builds.fits("tsr::bf16::Kernel", shared)
    body += builds.entry("bf16", f"{threads}, 1", RawJob, "tsr::bf16::Kernel::run(job)")
    return Kernel(builds.plain(name, target, source, body), "bf16", threads, shared)


def _blocks(target: Target, options: Options, real: str) -> tuple[Block, ...]:
    if options.recovery != "auto" or target.family == "numpy":
        return ()
    return (Block(TILE, TILE, 1, _RATE[target.family], setup=3e-6, least_k=TILE + 1),)


def _step(work: Work, share: Share) -> Step:
    job = raw_job(work, share, work.sources)
    return persistent(work.target, kernel(work.target), work.product.tiles * job.slices, 1, job)


def _parts(rows: np.ndarray) -> list[np.ndarray]:
    """High, middle and low, in FP64."""
    rest, parts = rows.astype(np.float64), []
    for _ in range(PARTS):
        step = np.ldexp(1.0, np.frexp(rest)[1] - 8)
        parts.append(np.rint(rest / step) * step)
        rest = rest - parts[-1]
    return parts


def _twin(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The kernel's sums are nearly as good as these in FP64. Its inf and NaN are those of FP32."""
    (high_a, middle_a, low_a), (high_b, middle_b, low_b) = _parts(a), _parts(b)
    total = high_a @ (high_b + middle_b + low_b).mT + middle_a @ (high_b + middle_b).mT
    total += low_a @ high_b.mT
    finite = np.isfinite(total.astype(np.float32))
    return total if finite.all() else np.where(finite, total, fp32.ENGINE.twin(a, b))


ENGINE = Engine(
    name="bf16",
    grade=Grade(2.0**-19),
    cost=7,
    copes_with=EVERY_HAZARD,
    on_fp16_parts=False,
    sums="float32",
    serves=lambda options, real: options.recovery != "fp32" and real == "float32",
    blocks=_blocks,
    kernels=lambda target, epilogue: [kernel(target)],
    step=_step,
    twin=_twin,
)
