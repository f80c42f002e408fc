"""Convolution's kernels and their argument."""

import functools
from pathlib import Path
from typing import Annotated, NamedTuple

from .._gemm import builds as gemm_builds
from .._gemm.bound import TILE
from .._gemm.cast import parts
from .._gemm.mainloops import pipeline
from .._gemm.recovery import bf16
from .._gemm.recovery.split import fused
from .._runtime.abi import Floats, Int, Length, Memory
from .._runtime.jit.build import Build
from .._runtime.jit.source import Source, entry, fits
from .._runtime.program import MAPS_PER_KERNEL, Kernel
from .._runtime.structs import Flags
from .._runtime.target import Target
from .geometry import GROUP, Phase, Strided, Windows
from .loading import Loading

WIDTHS = TILE // 2, TILE  # of a block. The narrow one is for a product with no more columns
MOST_PHASES = MAPS_PER_KERNEL  # in one launch
REDUCE_THREADS = 256
_CAST_THREADS = 256
COPY_SIDE = 64  # the pixels and channels that a block transposes
_SHARED_BYTES = 195 << 10  # which leaves L1 enough for the windows' overlap
_FOLDERS = (Path(__file__).parent,)


class ConvolutionParams(NamedTuple):
    """The GEMM's batch counts the phases, or the slices of the only phase."""

    base: fused.FusedSplitParams
    windows: Windows
    phases: Annotated[tuple[Phase, ...], Length(MOST_PHASES)]
    bias: Floats
    partials: Floats
    flags: Flags
    log_sharers: Int  # see `reduce`
    loading: Int
    copy: Strided  # of the source, if the loading needs one
    records: Memory  # of a presplit copy's lines
    cast_blocks: Int  # the grid's further blocks make that copy


def _entry(name: str, bounds: str, has_maps: bool = False) -> str:
    call = f"tsr::convolution::{name}(params{', maps' * has_maps})"
    maps = ", TSR_ARGUMENT(tsr::convolution::PhaseMaps) maps" * has_maps
    return entry(name, bounds, ConvolutionParams, call, maps)


@functools.cache
def kernels(target: Target, width: int) -> dict[str, Kernel]:
    """By name: cast, multiply, multiply_presplit, recompute and reduce."""
    threads = pipeline.THREADS
    constants = fused.constants_for(width, _SHARED_BYTES) | parts.CONSTANTS
    constants |= {"GROUP": GROUP, "CAST_THREADS": _CAST_THREADS, "COPY_SIDE": COPY_SIDE}
    constants |= {x.name: x.value for x in Loading}
    structs = ConvolutionParams, parts.PartsParams
    source = Source(
        ["cast_operand.cuh", "on_split_engine.cuh"], structs, constants, uses_cutlass=True
    )
    body = fits("tsr::split_fused", _SHARED_BYTES) + _entry("multiply", f"{threads}, 1", True)
    body += _entry("multiply_presplit", f"{threads}, 1", True)
    body += f"static_assert(sizeof(tsr::convolution::PresplitStorage) <= {target.shared_bytes});\n"
    body += _entry("cast", f"{_CAST_THREADS}, 3") + _entry("reduce", str(REDUCE_THREADS))
    build = gemm_builds.plain(f"convolution_{width}", target, source, body, folders=_FOLDERS)
    return {
        "cast": Kernel(build, "cast", _CAST_THREADS, pdl_when_first=True),
        "multiply": Kernel(build, "multiply", threads, _SHARED_BYTES),
        "multiply_presplit": Kernel(build, "multiply_presplit", threads, target.shared_bytes),
        "recompute": Kernel(_fallback(target), "recompute", threads, target.shared_bytes),
        "reduce": Kernel(build, "reduce", REDUCE_THREADS),
    }


def _fallback(target: Target) -> Build:
    source = bf16.source(target, ConvolutionParams)
    constants = {**source.constants, "GROUP": GROUP, "FALLBACK_SLOTS": bf16.slots_for(target, TILE)}
    source = source._replace(headers=["on_bf16_engine.cuh"], constants=constants)
    body = fits("tsr::convolution::Fallback", target.shared_bytes)
    body += _entry("recompute", f"{pipeline.THREADS}, 1")
    return gemm_builds.plain("convolution_bf16", target, source, body, folders=_FOLDERS)


def builds(target: Target) -> list[Build]:
    widths = WIDTHS if target.family == "sm90" else ()
    return list(dict.fromkeys(x.build for width in widths for x in kernels(target, width).values()))
