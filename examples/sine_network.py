"""Trains a network of sine layers (a SIREN) to fit a picture of ripples.

Each layer is sin(30 (x Wᵀ + b)), with the bias and the sine fused into the product's kernels. The
same network is trained in plain PyTorch, from the same weights, and ends with the same error.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from _tf32 import DEVICE
from torch import Tensor, nn

import tsr_cutlass.torch
from tsr_cutlass import epilogues

SIDE, WIDTH, STEPS = (256, 256, 200) if DEVICE == "cuda" else (32, 64, 100)
FREQUENCY = 30

Layer = Callable[[Tensor, nn.Linear], Tensor]


def sine(acc: Any) -> Any:
    return epilogues.sin(FREQUENCY * acc)


def fused(x: Tensor, layer: nn.Linear) -> Tensor:
    return tsr_cutlass.torch.linear(x, layer.weight, layer.bias, epilogue=sine)


def plain(x: Tensor, layer: nn.Linear) -> Tensor:
    return torch.sin(FREQUENCY * layer(x))


def network() -> list[nn.Linear]:
    """The weights are scaled so that each later layer's angles have a variance of about 1."""
    torch.manual_seed(0)
    sizes = 2, WIDTH, WIDTH, WIDTH, 1
    layers = [nn.Linear(*pair, device=DEVICE) for pair in itertools.pairwise(sizes)]
    for layer in layers:
        limit = 1 / 2 if layer is layers[0] else (6 / WIDTH) ** 0.5 / FREQUENCY
        nn.init.uniform_(layer.weight, -limit, limit)
    return layers


def error_after(steps: int, apply: Layer) -> float:
    axis = torch.linspace(-1, 1, SIDE, device=DEVICE)
    points = torch.cartesian_prod(axis, axis)
    picture = torch.cos(20 * points.square().sum(1, keepdim=True))
    layers = network()
    optimizer = torch.optim.Adam(nn.ModuleList(layers).parameters(), lr=0.025 / WIDTH)

    def loss() -> Tensor:
        x = points
        for layer in layers[:-1]:
            x = apply(x, layer)
        return nn.functional.mse_loss(layers[-1](x), picture)

    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    return loss().item()


def main() -> None:
    print(f"Mean squared error on {SIDE}×{SIDE} pixels after {STEPS} steps, on {DEVICE}")
    for name, steps, apply in (
        ("untrained", 0, plain),
        ("PyTorch", STEPS, plain),
        ("fused", STEPS, fused),
    ):
        print(f"  {name:12}{error_after(steps, apply):.2e}")


if __name__ == "__main__":
    main()
