"""Exact nearest neighbours."""

import numbers
from typing import Any, NoReturn

from ._arrays import Framework, Launched, View, framework_of, host, torch_tracing
from ._arrays.base import stream_handle
from ._gemm.options import BACKENDS
from ._gemm.problem import MAX_EXTENT
from ._nearest import reference
from ._nearest.bound import LARGEST_K, Metric
from ._runtime import dtypes
from ._runtime.layout import HOST, Layout
from .plan import _place, _uses_numpy

__all__ = ["Index", "nearest"]

_PER_THREAD_STREAM = 2  # the driver's handle, for calls on host arrays
_METRICS = {x.name.lower(): x for x in Metric}


class Index:
    """A private copy of the points, prepared once for many searches.

    points: one in each row, in float32 or a narrower type.
    metric: "euclidean", "cosine" (1 - cos) or "inner_product" (the largest first).
    backend, stream: as for `Plan` and its `run`.
    """

    _on_host: reference.Points | None = None
    _home: int | None = None  # the stream whose memory pool owns the copy

    @torch_tracing.breaks_graph
    def __init__(
        self, points: Any, metric: str = "euclidean", *, backend: str = "auto", stream: Any = None
    ) -> None:
        if torch_tracing.compiling():
            torch_tracing.uncompiled(Index.__init__)(
                self, points, metric, backend=backend, stream=stream
            )
            return
        framework, view, handle = self._take(points, metric, backend, stream)
        if _uses_numpy(backend, view.device):
            self._on_host = reference.prepare(host.values(view).copy(), self._metric)
            self._points = view._replace(pointer=0, owner=None)
            return
        from ._nearest import cuda

        self._is_prepared, self._home = True, handle if framework.pools_by_stream else None
        self._points = cuda.prepare(framework, view, self._metric, backend, handle)
        _settle(framework, view, handle, stream)

    def _take(
        self, points: Any, metric: str, backend: str, stream: Any
    ) -> tuple[Framework, View, int]:
        for name, value, known in ("metric", metric, _METRICS), ("backend", backend, BACKENDS):
            if not isinstance(value, str) or value not in known:
                raise ValueError(
                    f"{name} must be one of {', '.join(map(repr, known))}, not {value!r}"
                )
        framework, view, handle = _view("points", points, stream)
        if len(shape := view.layout.shape) != 2 or 0 in shape:
            raise ValueError(f"points has shape {shape}: pass a matrix with a point in each row")
        self._metric, self._backend, self._shape = _METRICS[metric], backend, shape
        self._points, self._device, self._is_prepared = view, view.device, False
        return framework, view, handle

    def __len__(self) -> int:
        return self._shape[0]

    def __repr__(self) -> str:
        count, width = self._shape
        return f"<Index of {count} points of width {width}, by {self._metric.name.lower()}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Index cannot be copied or pickled: keep its points, and build another")

    @torch_tracing.breaks_graph
    def search(self, queries: Any, k: int = 10, *, stream: Any = None) -> tuple[Any, Any]:
        """(distances, indices) of each query's k nearest points, in the queries' array type.

        Each row is sorted, and equal points come in the order of their indices.
        """
        if torch_tracing.compiling():
            return torch_tracing.uncompiled(self.search)(queries, k, stream=stream)
        framework, view, handle = _view("queries", queries, stream)
        shape = self._check(view, k)
        if len(shape) == 1:
            view = view._replace(layout=view.layout.with_axis(-2))
        layouts = [
            Layout.dense((*shape[:-1], int(k)), x) for x in ("float32", framework.index_type())
        ]
        if view.device == HOST or not shape[0]:
            made = [_empty(framework, x, view, handle) for x in layouts]
            if shape[0]:
                self._search_from_host(view, made, handle)
            results = [x.owner for x in made]
        else:
            results = self._search_on_gpu(framework, view, layouts, handle)
            _settle(framework, view, handle, stream)
        distances, indices = (framework.result(x, view, stream) for x in results)
        return distances, indices

    def _check(self, queries: View, k: int) -> tuple[int, ...]:
        shape, (count, width) = queries.layout.shape, self._shape
        if len(shape) not in (1, 2):
            raise ValueError(f"queries has shape {shape}: pass a vector, or a query in each row")
        if shape[-1] != width:
            raise ValueError(
                f"the queries have width {shape[-1]} but the points have width {width}"
            )
        if not isinstance(k, numbers.Integral) or isinstance(k, bool):
            raise TypeError(f"k must be an integer, not {k!r}")
        if not 1 <= k <= LARGEST_K:
            raise ValueError(f"k must be from 1 to {LARGEST_K}, not {k}")
        if k > count:
            raise ValueError(f"k is {k}, but there are only {count} points")
        if queries.device not in (self._device, self._points.device):
            raise ValueError(
                f"the queries are on {_place(queries.device)} but the points are on "
                f"{_place(self._device)}: move them to one device"
            )
        return shape

    def _search_from_host(self, queries: View, results: list[View], stream: int) -> None:
        if _uses_numpy(self._backend, self._points.device):
            points = self._on_host or reference.prepare(host.values(self._points), self._metric)
            arrays = (host.memory(x).reshape(-1, x.layout.shape[-1]) for x in results)
            reference.search(points, host.values(queries), *arrays)
            return
        from ._arrays import transfer
        from ._runtime import driver

        found = self._search_on_gpu(transfer.STAGED, queries, [x.layout for x in results], stream)
        with driver.gpu(found[0].device).current():
            for source, target in zip(found, results, strict=True):
                transfer.copy_back(source, target, stream)

    def _search_on_gpu(
        self, framework: Framework, queries: View, layouts: list[Layout], stream: int
    ) -> list[Any]:
        from ._nearest import cuda
        from ._runtime import driver, lifetimes

        settings = self._metric, self._backend, self._is_prepared
        found = cuda.search(framework, queries, self._points, layouts, stream, *settings)
        if self._is_prepared and stream != self._home:
            with driver.gpu(self._points.device).current():
                lifetimes.hold(self._points.owner, stream)
        return found


@torch_tracing.breaks_graph
def nearest(
    queries: Any,
    points: Any,
    k: int = 10,
    metric: str = "euclidean",
    *,
    backend: str = "auto",
    stream: Any = None,
) -> tuple[Any, Any]:
    """`Index(points, metric).search(queries, k)`, without the copy of the points."""
    if torch_tracing.compiling():
        return torch_tracing.uncompiled(nearest)(
            queries, points, k, metric, backend=backend, stream=stream
        )
    _, view, handle = _view("queries", queries, stream)
    index = Index.__new__(Index)
    framework, view, _ = index._take(
        points, metric, backend, None if view.device == HOST else handle
    )
    _uses_numpy(backend, view.device)  # which may refuse the device
    found = index.search(queries, k, stream=stream)
    _settle(framework, view, handle, stream)
    return found


def _view(name: str, array: Any, stream: Any) -> tuple[Framework, View, int]:
    """With the stream that the call runs in."""
    framework, handle = framework_of(array), None if stream is None else stream_handle(stream)
    view = framework.view(name, array, handle)
    dtypes.require_supported(name, dtype := view.layout.dtype)
    if dtype != "float32" and dtype not in dtypes.NARROW:
        raise TypeError(
            f"{name} has dtype {dtype}, but a search takes float32 or narrower: convert it"
        )
    if (extent := max(view.layout.shape, default=0)) > MAX_EXTENT:
        raise ValueError(f"{name} has an axis of {extent}, past the limit of {MAX_EXTENT}")
    if handle is None:
        handle = (
            _PER_THREAD_STREAM if view.device == HOST else framework.current_stream(view.device)
        )
    return framework, view, handle


def _empty(framework: Framework, layout: Layout, like: View, stream: int) -> View:
    array, address = framework.empty(
        layout.shape, layout.dtype, like, None if like.device == HOST else stream
    )
    return View(address, like.device, layout, array)


def _settle(framework: Framework, view: View, handle: int, given: Any) -> None:
    if view.device != HOST:
        from ._runtime import driver

        with driver.gpu(view.device).current():
            framework.settle(view, Launched(handle, given))
