"""What XLA calls, with its own buffers and stream, each time that it runs a product."""

import contextlib
import ctypes
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from .._arrays import Framework, View, host
from .._arrays.base import Glance
from .._gemm.backends.request import Request
from .._runtime.layout import HOST, Layout, Shape
from ..plan import Plan, _cached_plan

_GAP = 1 << 48  # bytes between stand-in addresses, so that no arrays seem to overlap
_FENV_BYTES = 64  # at least sizeof(fenv_t)
_DEFAULT_FENV = ctypes.c_void_p(-1)  # FE_DFL_ENV

_libm = ctypes.CDLL("libm.so.6")


class Settings(NamedTuple):
    tau: float
    atol: float
    recovery: str
    backend: str

    def plan(self) -> Plan:
        return _cached_plan(*self)

    def of_derivatives(self) -> "Settings":
        return self._replace(atol=0.0)  # atol is in the result's units, not a derivative's


Layouts = tuple[Layout, Layout, Layout]  # of A, B and the result
# The shape is that of the result's buffer. Only the layouts say what lies where in the buffers.
Multiply = Callable[[jax.Array, jax.Array, Shape, Layouts, Settings], jax.Array]


@contextlib.contextmanager
def _keeping_subnormals() -> Iterator[None]:
    """XLA's threads flush them to zero, which the bound does not allow for."""
    _libm.fegetenv(own := ctypes.create_string_buffer(_FENV_BYTES))
    _libm.fesetenv(_DEFAULT_FENV)
    try:
        yield
    finally:
        _libm.fesetenv(own)


def on_cpu(
    a: jax.Array, b: jax.Array, shape: Shape, layouts: Layouts, settings: Settings
) -> jax.Array:
    if settings.backend not in ("auto", "numpy"):
        raise ValueError(
            f'backend="{settings.backend}" needs a GPU, but JAX is compiling for the CPU: put the '
            'arrays on a GPU, or use backend="auto"'
        )
    plan = settings._replace(backend="numpy").plan()

    def callback(_: Any, out: Any, a: Any, b: Any) -> None:
        buffers = [np.asarray(x) for x in (a, b, out)]
        a, b, out = (
            host.memory(View(x.ctypes.data, HOST, layout, x)).view(x.dtype)
            for x, layout in zip(buffers, layouts, strict=True)
        )
        with _keeping_subnormals():
            plan.run(a, b, out=out)

    return buffer_callback(callback, jax.ShapeDtypeStruct(shape, layouts[2].dtype))(a, b)


class _Xla(Framework):
    """One callback's stream and workspace. XLA has already allocated the result."""

    def __init__(self, stream: int = 0, address: int = 0, nbytes: int = 0) -> None:
        self._stream, self._address, self._nbytes = stream, address, nbytes

    def empty(self, shape: Shape, dtype: str, like: View, stream: int | None) -> tuple[Any, int]:
        """Only the workspace is asked for."""
        if (nbytes := Layout.dense(shape, dtype).nbytes) > self._nbytes:
            raise RuntimeError(
                f"GPU {like.device} needs a workspace of {nbytes} bytes, but this function was "
                f"compiled with {self._nbytes}: compile it in the process that runs it"
            )
        return None, self._address

    def pools_for_capture(self, capture: int, like: View, stream: int) -> bool:
        return True

    def glance(self, arrays: Iterable[View]) -> Glance:
        a, b, out = arrays
        addresses = [a.pointer, b.pointer, out.pointer]
        return a.device, self._stream, [*a.layout, *b.layout, *out.layout], addresses

    def allocate(
        self, results: Iterable[Layout], workspace_bytes: int, addresses: list[int]
    ) -> list[Any] | None:
        addresses.append(self._address)
        return [None] if workspace_bytes <= self._nbytes else None

    def request(self, views: dict[str, View]) -> Request:
        a, b = views["A"], views["B"]
        symmetric = a.pointer == b.pointer and b.layout.is_transpose_of(a.layout)
        return Request(self, views, 1.0, 0.0, {}, self._stream, None, False, symmetric)


def _views(device: int, addresses: Sequence[int], layouts: Layouts) -> dict[str, View]:
    arrays = zip(("A", "B", "out"), addresses, layouts, strict=True)
    return {name: View(address, device, layout, None) for name, address, layout in arrays}


def _address(buffer: Any) -> int:
    return buffer.__cuda_array_interface__["data"][0]


def _describable(x: jax.Array) -> jax.Array:
    """The CUDA array interface has no name for FP8."""
    return jax.lax.bitcast_convert_type(x, "int8") if x.dtype.itemsize == 1 else x


def on_gpu(
    a: jax.Array, b: jax.Array, shape: Shape, layouts: Layouts, settings: Settings
) -> jax.Array:
    """Builds the kernels during lowering, so that the callback only launches them."""
    if settings.backend == "numpy":
        raise ValueError(
            'backend="numpy" takes host arrays, but JAX is compiling for a GPU: put the arrays on '
            'the CPU, or use backend="auto"'
        )
    cuda = settings.plan()._cuda()

    # XLA has yet to choose the device, and whether an A and a B of one size are one buffer.
    devices = [device.local_hardware_id for device in jax.local_devices(backend="cuda")]
    places = [(_GAP, 2 * _GAP, 3 * _GAP)]
    if layouts[1].is_transpose_of(layouts[0]):
        places.append((_GAP, _GAP, 3 * _GAP))
    nbytes = max(
        cuda.workspace_bytes(_Xla().request(_views(device, addresses, layouts)))
        for device, addresses in itertools.product(devices, places)
    )

    def callback(context: Any, outputs: Any, a: Any, b: Any) -> None:
        out, workspace = outputs
        xla = _Xla(context.stream, _address(workspace), nbytes)
        views = _views(a.__dlpack_device__()[1], [_address(x) for x in (a, b, out)], layouts)
        if cuda.repeat(xla, views, 1.0, 0.0, {}) is None:
            cuda.run(xla.request(views))

    outputs = (
        jax.ShapeDtypeStruct(shape, layouts[2].dtype),
        jax.ShapeDtypeStruct((nbytes,), "uint8"),
    )
    return buffer_callback(callback, outputs)(_describable(a), _describable(b))[0]
