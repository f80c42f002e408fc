"""The split engine's cast: any real type to a high and a low FP16 part, with each row's profile."""

import enum
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from ..._runtime import abi, dtypes
from ..._runtime.abi import Float, Int, Ints, Length, Short, Unsigned, pointer
from ..._runtime.jit.source import Source, entry
from ..._runtime.layout import ceil_div, round_up
from ..._runtime.program import Kernel, Launch
from ..._runtime.structs import Batch, Flags, Matrix
from ..._runtime.target import HOPPER, Target
from ..._runtime.workspace import Matrices, Workspace
from .. import bound, builds
from ..arguments import Panels
from ..bound import TILE
from . import cast

THREADS = 256
SAMPLED_RUNS = 32  # of eight values. With so many, ordinary rows need little room above the guess
LIFT = 2.0**11  # of lifted low parts, which then have the range of the high ones
_BLOCKS_PER_SM = 2
_STRETCHES = 32
ROWS, _RUN = 4, 8  # of one thread

# How the rows are divided among blocks. A block's setup costs more than one of its steps, so it
# takes several. Where K is not the contiguous axis, more rows mean longer reads.
_STEP = THREADS * ROWS * _RUN  # values
_USUAL_ROWS, _LEAST_STEPS = 32, 2
_ENOUGH_STEPS = 4  # for contiguous rows, whose smaller blocks even out the last wave
_DEEP, _DEEP_ROWS = 4096, 16  # from this K on, strided rows stay that many, and clusters share them
_ENOUGH_BLOCKS = 0.9  # for each SM
_ENOUGH_CLUSTERED = 0.7


class Trait(enum.IntFlag):
    """Of a row that is not all zero."""

    FEW_BITS = 1  # no value has more than 16 significant bits, so its sums may be exact
    INEXACT = 2  # its parts may not add up to its values
    SELECTS = 4  # its only non-zero value is a power of two
    WHOLE = 8  # it has only whole numbers, some of them below 2^24
    WHOLE_INEXACT = 16  # it is WHOLE and INEXACT
    WHOLE_WIDE = 32  # it is WHOLE and has low parts, whose products with each other are left out
    NON_FINITE = 64
    UNEVEN = 128  # its large values do not outnumber the others by as many as are tiny


class RowProfile(NamedTuple):
    """Of a row's scaled values. Only the kernels fill it in. Its numbers are BF16."""

    occupied: Unsigned  # a bit for each stretch of K where its four rows are not all zero
    top: Short  # the largest magnitude
    sum: Short  # of the magnitudes
    tiny: Short
    tinier: Short
    large: Short
    traits: Short


Profiles = Annotated[int, pointer(RowProfile)]  # per row, padded to whole panels


class PartsSide(NamedTuple):
    """A, or B transposed."""

    base: Panels
    source: Matrix
    profiles: Profiles
    marks: Ints = 0  # per panel: it is wanted. Null for all
    log_groups: Int = 0  # a block takes 4 << log_groups rows
    items: Int = 0  # of that many rows


class PartsParams(NamedTuple):
    batch: Batch
    sides: Annotated[tuple[PartsSide, ...], Length(2)]
    flags: Flags
    k: Int
    log_stretch: Int
    lift: Float
    tiny: Float  # the magnitudes below which values count as such
    tinier: Float

    @property
    def items(self) -> int:
        return sum([x.items for x in self.sides])


class Storage(NamedTuple):
    """The addresses of one operand's parts."""

    data: int
    roots: int
    profiles: int
    # The visitor tree takes its norms in the first pass's units. With no first pass nothing reads
    # those norms, so any numbers will do.
    units: int


TRAITS = {str(x.name): x.value for x in Trait}
CONSTANTS = {"PARTS_THREADS": THREADS, "SAMPLED_RUNS": SAMPLED_RUNS, **TRAITS}


def take_profiles(workspace: Workspace, name: str, matrices: int, rows: int) -> int:
    nbytes = abi.shape_of(RowProfile).size * matrices * round_up(rows, TILE)
    return workspace.take(f"{name}'s profiles", nbytes)


def place(workspace: Workspace, name: str, matrices: int, rows: int, k: int) -> Storage:
    data = workspace.take(f"{name}'s parts", 2 * matrices * rows * cast.pitch_of(k, 2))
    roots = cast.take_rows(workspace, f"{name}'s parts' roots", matrices, rows)
    return Storage(data, roots, take_profiles(workspace, name, matrices, rows), roots)


def side(source: Matrices, storage: Storage, marks: int = 0) -> PartsSide:
    panels = cast.panels_of(source, storage.data, storage.roots, storage.units, 2)
    return PartsSide(panels, source.struct(), storage.profiles, marks)


def log_stretch(k: int) -> int:
    """Of the depth that each bit of `occupied` stands for."""
    return max(((k - 1) // _STRETCHES).bit_length(), _RUN.bit_length() - 1)


def thresholds(lifted: bool) -> tuple[float, float]:
    """Of tiny and of tinier values. With lifted low parts, the high part is what runs out."""
    return (bound.SPLIT_TINY / LIFT,) * 2 if lifted else (bound.SPLIT_TINY, bound.SPLIT_TINIER)


def _divided(target: Target, x: PartsSide, k: int, all_rows: int, may_cluster: bool) -> PartsSide:
    rows, least = _USUAL_ROWS, ROWS
    while rows < TILE and rows * k < _LEAST_STEPS * _STEP:
        rows *= 2
    if x.source.column_stride == 1:
        while rows > 2 * ROWS and rows * k > _ENOUGH_STEPS * _STEP:
            rows //= 2
    elif may_cluster and k >= _DEEP:
        least = _DEEP_ROWS
    while rows > least and rows * k > _STEP and all_rows < _ENOUGH_BLOCKS * target.sms * rows:
        rows //= 2
    items = x.base.matrices * x.base.panels * (TILE // rows)
    return PartsSide(x.base, x.source, x.profiles, x.marks, (rows // ROWS).bit_length() - 1, items)


def params(
    target: Target,
    batch: Batch,
    k: int,
    sides: Sequence[PartsSide],
    flags: Flags,
    lifted: bool = False,
) -> PartsParams:
    rows = sum([x.base.matrices * x.base.rows for x in sides])
    # The scoring kernel, which makes the parts that are marked, has no clusters.
    divided = [
        _divided(target, x, k, rows, target.capability == HOPPER and not x.marks) for x in sides
    ]
    if divided and divided[0].log_groups < divided[-1].log_groups:  # the longer blocks first
        divided.reverse()
    return PartsParams(
        batch, tuple(divided), flags, k, log_stretch(k), LIFT if lifted else 1, *thresholds(lifted)
    )


@builds.cached
def kernel(target: Target, any_type: bool) -> Kernel:
    """Operands that are not float32 need a larger one."""
    per_sm = 1 if any_type else _BLOCKS_PER_SM  # which would leave it too few registers
    body = entry("parts", f"{THREADS}, {per_sm}", PartsParams, "tsr::splitting::split_all(params)")
    source = Source(["parts.cuh"], [PartsParams], {**CONSTANTS, "ANY_TYPE": int(any_type)})
    build = builds.plain(f"parts{'_any_type' * any_type}", target, source, body)
    return Kernel(build, "parts", THREADS)


def _cluster(target: Target, own: PartsParams) -> int:
    size, steps = 1, own.k * (ROWS << own.sides[0].log_groups) // _STEP
    busy = sum([x.base.matrices * ceil_div(x.base.rows, ROWS << x.log_groups) for x in own.sides])
    most = min(cast.LARGEST_CLUSTER if target.capability == HOPPER else 1, steps // _LEAST_STEPS)
    while 2 * size <= most and busy * size < _ENOUGH_CLUSTERED * target.sms:
        size *= 2
    return size


def launch(target: Target, own: PartsParams) -> Launch:
    types = own.sides[0].source.dtype, own.sides[-1].source.dtype
    any_type = types != (dtypes.CODES["float32"],) * 2
    cluster = _cluster(target, own)
    return Launch(kernel(target, any_type), (own.items * cluster, 1), own, (), cluster)
