"""Unmodified PyTorch programs. Each is built in float32, or in float64 to give the reference.

A builder takes that type, and makes its data in float32 on the default device, so both builds get
the same values. None uses dropout, which would differ between them.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

Program = Callable[[], list[Tensor]]  # returns what is compared with float64


def training(model: nn.Module, losses: Callable[[], Iterable[Tensor]]) -> Program:
    """A step of AdamW on the sum of the losses. Returns all of the gradients."""
    # At a rate of zero it does all its work, and every step has the same gradients.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def step() -> list[Tensor]:
        optimizer.zero_grad()
        for loss in losses():
            loss.backward()
        optimizer.step()
        return [x.grad for x in model.parameters() if x.grad is not None]

    return step
