"""The rule by which attention and convolution are as accurate as PyTorch's float32."""

import math

from torch import Tensor

_LEAST_SIZE = 1e-33  # of an answer that float32 can hold to its last bit


def _errors(x: Tensor, exact: Tensor, axis: int | None) -> Tensor:
    sizes = exact.norm(dim=axis).flatten()
    errors = (x - exact).norm(dim=axis).flatten() / sizes
    return errors[sizes > _LEAST_SIZE].nan_to_num(math.inf)


def shortfalls(ours: Tensor, theirs: Tensor, exact: Tensor) -> list[str]:
    """The ways in which a stack of matrices is less accurate than promised. `exact` is float64."""
    found = []
    tests = ("all", None, 2, 5e-7), ("rows", -1, 4, 4e-6), ("columns", -2, 4, 4e-6)
    for name, axis, factor, floor in tests:
        own, peer = (_errors(x, exact, axis) for x in (ours, theirs))
        if not own.numel() or (axis and exact.shape[axis] == 1):  # a lone entry's error is luck
            continue
        high, peer_high = (float(x.kthvalue(math.ceil(0.99 * len(x))).values) for x in (own, peer))
        if not high <= max(factor * peer_high, floor):
            found.append(f"{name} err by {high:.1e}, and PyTorch's by {peer_high:.1e}")
        if spoiled := int(((own > 1e-3) & (peer < 1e-5)).sum()):
            found.append(f"{spoiled} {name} that PyTorch has right are off by over 1e-3")
    return found
