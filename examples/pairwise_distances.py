"""Nearest neighbours from |x|² + |y|² - 2x·y, where TF32 picks the wrong ones.

Within a tight cluster the three terms cancel, and TF32's rounding is larger than the gaps between
distances. The library sees the cancellation, and recovers only the tiles that have it.
"""

import torch
from _tf32 import DEVICE, TF32, tf32

import tsr_cutlass.torch

CLUSTERS, POINTS_EACH, DIMENSIONS, SPREAD = 8, 256, 1024, 0.02


def squared_distances(x: torch.Tensor) -> torch.Tensor:
    squares = x.square().sum(1)
    # The library can only score cancellation that happens inside the call, so addmm and not `@`.
    return torch.addmm(squares[:, None] + squares, x, x.T, alpha=-2)


def nearest(x: torch.Tensor) -> torch.Tensor:
    return squared_distances(x).fill_diagonal_(torch.inf).argmin(1)


def main() -> None:
    torch.manual_seed(0)
    centres = torch.randn(CLUSTERS, DIMENSIONS).repeat_interleave(POINTS_EACH, 0)
    x = (centres + SPREAD * torch.randn_like(centres)).to(DEVICE)

    exact = nearest(x.double())
    results = {"FP32": nearest(x)}
    with tf32():
        results[TF32] = nearest(x)
    with tsr_cutlass.torch.intercept(tau=2e-3, report="site", quiet=True) as log:
        results["tsr_cutlass"] = nearest(x)

    print(f"Wrong nearest neighbours among {len(x)} points, against FP64, on {DEVICE}")
    for name, found in results.items():
        print(f"  {name:30}{(found != exact).double().mean():7.1%}")
    (tally,) = log.values()
    print(f"Tiles recovered: {tally.recovered_fraction:.1%}")


if __name__ == "__main__":
    main()
