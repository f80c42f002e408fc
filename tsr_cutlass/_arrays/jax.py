"""JAX arrays, outside jit. JAX shares no stream, so a call waits for operands and result."""

from typing import Any

import jax

from .._runtime import driver
from .._runtime.layout import HOST, Layout, Shape
from .base import Framework, Launched, View


def _layout(name: str, array: Any) -> Layout:
    """XLA may keep the axes in any order, and in tiles."""
    kept = array.format.layout
    if kept is None or kept.tiling:
        raise ValueError(
            f"{name} has the layout {kept}: copy it with jax.numpy.array(numpy.asarray({name}))"
        )
    order = kept.major_to_minor
    strides = Layout.dense(tuple(array.shape[axis] for axis in order), array.dtype.name).strides
    return Layout(
        array.shape, tuple(strides[order.index(i)] for i in range(array.ndim)), array.dtype.name
    )


class Jax(Framework):
    always_settles, pools_by_stream = True, False

    def view(self, name: str, array: Any, stream: int | None) -> View:
        if isinstance(array, jax.core.Tracer):
            raise TypeError(
                f"{name} is being traced by JAX: use tsr_cutlass.jax.matmul, or call plan.run "
                "outside jit, grad and vmap"
            )
        device, *others = array.devices()
        if others or device.platform not in ("cpu", "gpu"):
            raise ValueError(f"{name} is on {array.devices()}: put it on one CPU or GPU")
        layout = _layout(name, array)
        number = HOST if device.platform == "cpu" else device.local_hardware_id
        return View(array.block_until_ready().unsafe_buffer_pointer(), number, layout, array, False)

    def empty(self, shape: Shape, dtype: str, like: View, stream: int | None) -> tuple[Any, int]:
        if jax.dtypes.canonicalize_dtype(dtype).name != dtype:
            raise TypeError(f"an output is {dtype}, which JAX holds only with jax_enable_x64")
        try:  # nothing else refers to a new array, so it is safe to fill
            array = jax.numpy.zeros(shape, dtype, device=like.owner.device)
            view = self.view("the result", array, stream)
        except (RuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise MemoryError(str(error)) from None
        if (
            view.layout.broadcast(shape) != Layout.dense(shape, dtype).broadcast(shape)
            and array.size
        ):
            raise ValueError(
                f"JAX gave the result the strides {view.layout.strides}, not row-major"
            )
        return array, view.pointer

    def index_type(self) -> str:
        return jax.dtypes.canonicalize_dtype(super().index_type()).name

    def settle(self, view: View, launched: Launched) -> None:
        driver.synchronize(launched.stream)


FRAMEWORK = Jax()
