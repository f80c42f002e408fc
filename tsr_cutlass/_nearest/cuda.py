"""Runs the search's programs on any framework's arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from .._arrays import Framework, View, transfer
from .._arrays.allocation import allocate, needing
from .._runtime import driver, lifetimes
from .._runtime.executable import Executable
from .._runtime.layout import HOST, Layout
from .._runtime.program import Program
from .._runtime.target import Target
from . import programs
from .bound import Metric


@functools.lru_cache(256)
def _loaded(
    gpu: driver.Gpu, slots: int, planner: Callable[..., Program], *arguments: Any
) -> tuple[Executable, int]:
    program = planner(*arguments)
    return Executable(gpu, program, slots, numbers=0), program.workspace_bytes


def _run(
    framework: Framework,
    views: Sequence[View],
    results: Sequence[Layout],
    stream: int,
    *planning: Any,
) -> tuple[list[Any], list[int]]:
    """The new arrays and their addresses. The first view's GPU must be current."""
    gpu, capture = driver.gpu(views[0].device), driver.capture_of(stream)
    executable, size = _loaded(gpu, len(views) + len(results) + 1, *planning)
    made, workspace, addresses = allocate(gpu, framework, results, size, views[0], stream, capture)
    executable.run([*(x.pointer for x in views), *addresses], stream)
    if capture and not framework.pools_for_capture(capture.number, views[0], stream):
        lifetimes.hold([x.owner for x in views if not x.writable], stream)
    if workspace is not None and not framework.pools_by_stream:
        driver.synchronize(stream)
    return made, addresses


def _staged(view: View, gpu: driver.Gpu, stream: int) -> View:
    if view.device != HOST:
        return view
    if driver.is_capturing(stream):
        raise ValueError("a call on host arrays waits for the GPU, so it cannot be captured")
    with needing(gpu.number, 0, view.layout.nbytes):
        return transfer.to_device(view, gpu, stream)


def _gpu_of(view: View, backend: str) -> tuple[driver.Gpu, Target]:
    gpu = driver.gpu(driver.current_device() if view.device == HOST else view.device)
    return gpu, Target.of(gpu.capability, backend, gpu.sms, gpu.name)


def prepare(framework: Framework, points: View, metric: Metric, backend: str, stream: int) -> View:
    """An index's memory, as a view of the copy of the points with which it begins."""
    gpu, target = _gpu_of(points, backend)
    with gpu.current():
        staged = _staged(points, gpu, stream)
        room = Layout.dense((programs.kept_bytes(target, staged.layout, metric),), "int8")
        planning = programs.preparation, target, staged.layout, metric
        own = framework if staged is points else transfer.STAGED
        (owner,), (address, _) = _run(own, [staged], [room], stream, *planning)
        if staged is not points:
            driver.synchronize(stream)
    return View(address, gpu.number, Layout.dense(points.layout.shape, points.layout.dtype), owner)


def search(
    framework: Framework,
    queries: View,
    points: View,
    results: Sequence[Layout],
    stream: int,
    metric: Metric,
    backend: str,
    is_prepared: bool,
) -> list[Any]:
    """The distances and the indices. For queries on the host, they are views of GPU memory."""
    gpu, target = _gpu_of(points, backend)
    with gpu.current():
        views = [_staged(x, gpu, stream) for x in (queries, points)]
        arguments = *(x.layout for x in views), metric, results[1], is_prepared
        own = framework if views[0] is queries else transfer.STAGED
        return _run(own, views, results, stream, programs.search, target, *arguments)[0]
