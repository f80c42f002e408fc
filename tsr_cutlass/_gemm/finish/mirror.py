"""Makes X·Xᵀ exactly symmetric, from its lower triangle."""

from typing import NamedTuple

from ..._runtime import dtypes
from ..._runtime.abi import Int
from ..._runtime.jit.source import Source
from ..._runtime.layout import ceil_div
from ..._runtime.program import Kernel, Launch
from ..._runtime.structs import Batch, Matrix
from ..._runtime.target import Target
from ..._runtime.workspace import Matrices, batch_struct
from .. import builds
from ..arguments import UTILITY_THREADS

_SIDE = 64  # of the square that a block transposes
_MOST_BLOCKS = 2**20


class MirrorParams(NamedTuple):
    batch: Batch
    out: Matrix  # whose strides count real elements
    side: Int
    bytes: Int  # of one of those


@builds.cached
def kernel(target: Target) -> Kernel:
    source = Source(["mirror.cuh"], [MirrorParams], {"MIRROR_SIDE": _SIDE})
    return Kernel(builds.plain("mirror", target, source), "mirror", UTILITY_THREADS)


def launch(target: Target, out: Matrices) -> Launch:
    (*_, side), strides, dtype = out.layout
    parts = 2 if dtype in dtypes.REAL_OF else 1
    in_parts = out._replace(layout=out.layout._replace(strides=tuple(parts * x for x in strides)))
    params = MirrorParams(batch_struct(out.batch), in_parts.struct(), side, dtypes.part_size(dtype))
    blocks = params.batch.size * ceil_div(side, _SIDE) ** 2
    return Launch(kernel(target), (min(blocks, _MOST_BLOCKS), parts), params)
