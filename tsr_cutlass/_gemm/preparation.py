"""Plans `Plan.prepare` on the GPU: B is copied, and its cast follows the copy if that fits."""

from typing import NamedTuple

from .._runtime import dtypes
from .._runtime.layout import VECTOR_BYTES, Layout, round_up
from .._runtime.program import Launch, Program
from .._runtime.structs import Flags
from .._runtime.target import Target
from .._runtime.workspace import ALIGNMENT, Matrices, Workspace, batch_struct, in_slots, symbol
from . import bound, recovery
from .arguments import Gemm, Product
from .cast import cast, parts
from .cast.convert import Copier
from .options import Options
from .routes.query import uses_casts

MOST_MEMORY = 2.5  # times B's own


class Preparation(NamedTuple):
    program: Program  # whose slots are B, the prepared memory and the workspace
    layout: Layout  # of the copy
    nbytes: int
    cast: str | None  # the mode of the cast, if there is one


def _is_ever_cast(target: Target, options: Options, b: Layout, k: int) -> bool:
    real = "float64" if b.dtype == "float64" else "float32"
    casts = uses_casts(options, real, recovery.serving(options, real, target.peaks))
    return casts and k > bound.SHORT_K and b.dtype not in dtypes.REAL_OF and b.nbytes > 0


def _is_kept_along_k(b: Layout) -> bool:
    """As it lies, unless it is narrow and TMA could read it only the other way round."""
    odd_k, odd_n = (x * dtypes.SIZES[b.dtype] % VECTOR_BYTES != 0 for x in b.shape[-2:])
    if b.dtype in dtypes.NARROW and odd_k != odd_n:
        return odd_n
    return 0 < abs(b.strides[-2]) < abs(b.strides[-1])


def _cast_launches(
    target: Target,
    mode: str,
    rows: Matrices,
    storage: cast.Storage | parts.Storage,
    workspace: Workspace,
) -> list[Launch]:
    (n, k), batch = rows.layout.shape[-2:], batch_struct(rows.batch)
    if isinstance(storage, parts.Storage):
        sides = [parts.side(rows, storage)]
        return [parts.launch(target, parts.params(target, batch, k, sides, Flags()))]
    operand = cast.operand(rows, storage, 0)
    words = cast.PROGRESS_WORDS + operand.all_panels  # the last are the marks
    flags = Flags(workspace.take("flags", 4 * words), words)
    gemm = Gemm(Product(batch, 0, n, k, 0, 0, 0))
    operand = operand._replace(marks=flags.words + 4 * cast.PROGRESS_WORDS)
    params = cast.CastParams(gemm, cast.ABSENT, operand, cast.pitch_of(k, 1), flags.words, flags)
    return cast.launches(target, mode, params)


def plan(target: Target, options: Options, b: Layout) -> Preparation:
    layout = Layout.dense(b.shape, b.dtype)
    if len(b.shape) > 1 and _is_kept_along_k(b):
        layout = layout._replace(strides=(*layout.strides[:-2], 1, b.shape[-2]))
    both = [x if len(x.shape) > 1 else x.with_axis(-1) for x in (b, layout)]
    source, copy = in_slots(b.shape[:-2], both)
    workspace = Workspace(symbol(2))
    copier = Copier(target, workspace)
    copier.convert(source, copy)

    (k, n), mode, start = copy.layout.shape[-2:], options.cast_mode, round_up(b.nbytes, ALIGNMENT)
    behind = Workspace(copy.address + start)
    place = parts.place if options.recovers_all else cast.place
    storage = place(behind, "B", copy.layout.matrices, n, k)
    if not _is_ever_cast(target, options, b, k) or start + behind.size > MOST_MEMORY * b.nbytes:
        return Preparation(Program(copier.launches, (), 0), layout, b.nbytes, None)

    rows = copier.readable("B", copy.transposed(), b.dtype)
    launches = copier.launches + _cast_launches(target, mode, rows, storage, workspace)
    program = Program(launches, workspace.buffers, workspace.size)
    return Preparation(program, layout, start + behind.size, mode)
