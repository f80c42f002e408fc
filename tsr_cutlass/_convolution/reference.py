"""The kernels' indexing in NumPy. It stores the windows, and multiplies on the NumPy backend."""

from collections.abc import Mapping, Sequence

import numpy as np

from .._runtime.layout import Layout
from .._runtime.workspace import symbol
from ..plan import Plan
from . import programs
from .geometry import GROUP, Divisor, Phase, Settings, Strided, Windows


def _unravel(numbers: np.ndarray, extents: Sequence[Divisor]) -> tuple[np.ndarray, np.ndarray]:
    """The three coordinates, as the last axis, and what is left over."""
    coordinates = []
    for value, magic, shift in extents:
        rest = numbers * magic >> shift
        coordinates.append(numbers - rest * value)
        numbers = rest
    return np.stack(coordinates, -1), numbers


def _offsets(x: Strided, first: np.ndarray, second: np.ndarray, at: np.ndarray) -> np.ndarray:
    return first * x.first + second * x.second + at @ np.array(x.spatial)


def _run_phase(
    w: Windows, phase: Phase, n: int, memory: Mapping[int, np.ndarray], bias: np.ndarray | None
) -> None:
    pixels, images = _unravel(np.arange(phase.pixel_count)[:, None], phase.pixels)
    groups, within = np.divmod(np.arange(GROUP * phase.groups), GROUP)
    taps, runs = _unravel(groups >> w.log_run, phase.taps)
    channels = GROUP * ((runs << w.log_run) + groups % (1 << w.log_run)) + within
    taps, channels = taps[channels < w.channels], channels[channels < w.channels]

    at = np.array(phase.origin) + pixels * w.steps + taps * w.dilations
    inside = ((at >= 0) & (at < w.extents)).all(-1)
    in_source = _offsets(w.source, images, channels, at)
    windows = np.where(inside, memory[w.source.data][in_source * inside], 0)
    in_image = phase.image_offset + _offsets(w.image, images, np.arange(n), pixels)
    in_filter = phase.filter_offset + _offsets(w.filter, np.arange(n)[:, None], channels, taps).T
    image, filter, plan = memory[w.image.data], memory[w.filter.data], Plan(0, backend="numpy")
    if w.makes_filter:
        filter[in_filter] = plan.run(windows.T, image[in_image])
    else:
        image[in_image] = plan.run(windows, filter[in_filter], bias)


def run(
    layouts: Mapping[str, Layout], settings: Settings, arrays: Mapping[str, np.ndarray]
) -> None:
    """Does what the program for these layouts does. `arrays` has the flat memory that it uses."""
    memory = {symbol(slot): arrays[x] for slot, x in enumerate(layouts) if x in arrays}
    for windows, phases, columns, _ in programs.products(layouts, settings).values():
        for phase in phases:
            _run_phase(windows, phase, columns, memory, arrays.get("bias"))
