"""Multiplies views of tensors, without creating the views on every call.

A linear layer transposes its weight, flattens its input and reshapes its result. Creating those
views takes the host about as long as the launch. Their layouts depend only on the tensors' layouts,
so the first call caches them, and later calls pass them to the backend with the new addresses.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from .._arrays.base import Glance
from .._arrays.torch import FRAMEWORK, PyTorch
from .._runtime import dtypes
from .._runtime.layout import Layout
from ..plan import Plan
from . import internals

# A, B and C of A @ B + C, and the shape to give the result, or None to leave it as it is.
Operands = tuple[Tensor, Tensor, Tensor | None, Sequence[int] | None]
Arrange = Callable[..., Operands]  # takes some hashable details, and the three tensors

_CACHE_SIZE = 8192
# The views' layouts, as `Framework.glance` gives them, and the result's layout.
_cache: dict[tuple[Any, ...], tuple[list[Any], Layout]] = {}


class _Viewed(PyTorch):
    """Presents one call's tensors to the backend with their views' layouts."""

    __slots__ = ("_glance", "_result")

    def __init__(self, glance: Glance, result: Layout) -> None:
        self._glance, self._result = glance, result

    def glance(self, arrays: Iterable[Any]) -> Glance:
        return self._glance

    def allocate(
        self, results: Iterable[Layout], workspace_bytes: int, addresses: list[int]
    ) -> list[Any] | None:
        return FRAMEWORK.allocate((self._result,), workspace_bytes, addresses)


@internals.never_compiled
def multiply(
    plan: Plan, arrange: Arrange, details: Any, A: Tensor, B: Tensor, C: Tensor | None = None
) -> Tensor:
    """Multiply the operands that `arrange` returns. Autograd must not be recording."""
    arrays = {"A": A, "B": B} if C is None else {"A": A, "B": B, "C": C}
    if not (glance := FRAMEWORK.glance(arrays.values())):
        return _run(plan, *_flatten_batch(*arrange(details, A, B, C)))
    device, stream, layouts, addresses = glance
    key = arrange, details, *layouts
    if (known := _cache.get(key)) and (backend := plan._cuda_backend):
        framework = _Viewed((device, stream, known[0], addresses), known[1])
        if made := backend.repeat(framework, arrays, 1.0, 0.0 if C is None else 1.0, {}):
            return made[0]
    operands = _flatten_batch(*arrange(details, A, B, C))
    result = _run(plan, *operands)
    viewed = None if known else FRAMEWORK.glance(operands[: len(arrays)])
    if viewed and viewed[3] == addresses:  # or else one of them is a copy
        if len(_cache) >= _CACHE_SIZE:
            _cache.clear()
        layout = Layout.dense(tuple(result.shape), dtypes.name_of(result.dtype))
        _cache[key] = viewed[2], layout
    return result


def _flatten_batch(A: Tensor, B: Tensor, C: Tensor | None, shape: Sequence[int] | None) -> Operands:
    """If B has no batch, merge A's into its rows: one tall product has fewer partial tiles."""
    if not A.ndim > 2 >= B.ndim:
        return A, B, C, shape
    whole, last = (*A.shape[:-1], *B.shape[1:]), A.ndim - 2
    if C is not None and C.ndim >= B.ndim:  # C varies along the flattened dimensions
        C = C.expand(whole).flatten(0, last)
    return A.flatten(0, last), B, C, whole if shape is None else shape


def _run(plan: Plan, A: Tensor, B: Tensor, C: Tensor | None, shape: Sequence[int] | None) -> Tensor:
    result: Tensor = plan.run(A, B, C)
    # Autograd would forbid changing a view in place.
    return result if shape is None else result.resize_(shape)
