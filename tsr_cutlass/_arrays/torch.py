"""PyTorch tensors, on the host or a GPU."""

from typing import Any

import torch

from .. import _dtypes
from .._problem import HOST, Layout, Shape
from .base import Framework, View

_TYPES = {name: getattr(torch, name) for name in _dtypes.SIZES}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}


class PyTorch(Framework):
    def view(self, name: str, array: Any, stream: int | None) -> View:
        if array.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} needs a gradient, which plan.run does not record: use "
                f"tsr_cutlass.torch.matmul, or pass {name}.detach()"
            )
        if array.layout is not torch.strided or not (array.is_cuda or array.is_cpu):
            raise TypeError(
                f"{name} is a {array.layout} tensor on {array.device}: pass a dense tensor on the "
                "CPU or a CUDA device"
            )
        x = array
        if x.is_conj() or x.is_neg():  # the memory does not hold the values
            with torch.cuda.stream(self._other_stream(x.get_device(), stream)):
                x = x.resolve_conj().resolve_neg()
        layout = Layout(tuple(x.shape), x.stride(), _NAMES.get(x.dtype) or _dtypes.name_of(x.dtype))
        return View(x.data_ptr(), x.get_device(), layout, x, x is array)

    def current_stream(self, device: int) -> int:
        return torch._C._cuda_getCurrentRawStream(device)  # the public call takes 3 us

    def _other_stream(self, device: int, stream: int | None) -> Any:
        if stream is None or device == HOST or stream == self.current_stream(device):
            return None
        if stream == 0:
            return torch.cuda.default_stream(device)
        return torch.cuda.ExternalStream(stream, device)

    def empty(self, shape: Shape, dtype: str, like: View, stream: int | None) -> tuple[Any, int]:
        device: Any = "cpu" if like.device == HOST else like.device
        try:
            if (other := self._other_stream(like.device, stream)) is None:
                array = torch.empty(shape, dtype=_TYPES[dtype], device=device)
            else:
                with torch.cuda.stream(other):  # the pool reuses a block in its stream's order
                    array = torch.empty(shape, dtype=_TYPES[dtype], device=device)
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from None
        return array, array.data_ptr()

    def overwritten(self, array: Any) -> None:
        if not array.is_inference():
            torch.autograd.graph.increment_version(array)


FRAMEWORK = PyTorch()
