"""Multiplies views of tensors, without making the views each time.

A layer's product is of a transposed weight and of flattened rows, and its result is reshaped. Those
views take the host about as long as the launch. But their layouts follow from the tensors' own, so
they are made once, and later calls hand the backend those layouts with the tensors' addresses.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._arrays.base import Glance
from .._arrays.torch import FRAMEWORK, PyTorch
from .._runtime import dtypes
from .._runtime.layout import Layout
from ..plan import Plan
from . import internals

# From some hashable details and the tensors, the operands of A @ B + C and the result's shape. That
# is None if it is the product's own.
Operands = tuple[Tensor, Tensor, Tensor | None, Sequence[int] | None]
Arrange = Callable[..., Operands]

_MOST_KEPT = 8192


class _Arranged(NamedTuple):
    layouts: list[Any]  # as in a glance
    results: tuple[Layout]


_kept: dict[tuple[Any, ...], _Arranged] = {}


class _Seen(PyTorch):
    """Shows the backend one call's tensors as their views would be."""

    __slots__ = ("_glance", "_results")

    def __init__(self, glance: Glance, results: tuple[Layout]) -> None:
        self._glance, self._results = glance, results

    def glance(self, arrays: Iterable[Any]) -> Glance:
        return self._glance

    def allocate(
        self, results: Iterable[Layout], workspace_bytes: int, addresses: list[int]
    ) -> list[Any] | None:
        return FRAMEWORK.allocate(self._results, workspace_bytes, addresses)


@internals.never_compiled
def multiply(
    plan: Plan, arrange: Arrange, details: Any, A: Tensor, B: Tensor, C: Tensor | None = None
) -> Tensor:
    """The product of what `arrange` makes of the tensors. Nothing may be recording gradients."""
    arrays = {"A": A, "B": B} if C is None else {"A": A, "B": B, "C": C}
    if not (glance := FRAMEWORK.glance(arrays.values())):
        return _run(plan, *_tall(*arrange(details, A, B, C)))
    device, stream, layouts, addresses = glance
    key = arrange, details, *layouts
    if (known := _kept.get(key)) and (backend := plan._cuda_backend):
        seen = _Seen((device, stream, known.layouts, addresses), known.results)
        if made := backend.repeat(seen, arrays, 1.0, 0.0 if C is None else 1.0, {}):
            return made[0]
    operands = _tall(*arrange(details, A, B, C))
    result = _run(plan, *operands)
    viewed = None if known else FRAMEWORK.glance(operands[: len(arrays)])
    if viewed and viewed[3] == addresses:  # or else one of them is a copy
        if len(_kept) >= _MOST_KEPT:
            _kept.clear()
        layout = Layout.dense(tuple(result.shape), dtypes.name_of(result.dtype))
        _kept[key] = _Arranged(viewed[2], (layout,))
    return result


def _tall(A: Tensor, B: Tensor, C: Tensor | None, shape: Sequence[int] | None) -> Operands:
    """One tall product has fewer partial tiles than a batch."""
    if not A.ndim > 2 >= B.ndim:
        return A, B, C, shape
    whole, last = (*A.shape[:-1], *B.shape[1:]), A.ndim - 2
    if C is not None and C.ndim >= B.ndim:  # it reaches into the flattened dimensions
        C = C.expand(whole).flatten(0, last)
    return A.flatten(0, last), B, C, whole if shape is None else shape


def _run(plan: Plan, A: Tensor, B: Tensor, C: Tensor | None, shape: Sequence[int] | None) -> Tensor:
    result: Tensor = plan.run(A, B, C)
    # Autograd would forbid changing a view in place.
    return result if shape is None else result.resize_(shape)
