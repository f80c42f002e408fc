"""k-means on data far from the origin, with float64's labels at every step.

The usual way to find the nearest centre is the least |c|²/2 - x·c. In FP32 that cancels on such
data. `nearest` measures the differences themselves wherever FP16 leaves a doubt.
"""

import torch
from _tf32 import DEVICE

import tsr_cutlass

POINTS, CENTRES, WIDTH = (1_000_000, 1024, 128) if DEVICE == "cuda" else (20_000, 64, 32)
OFFSET, STEPS = 300.0, 10
TIE = 2.0**-20


def wrong_labels(x: torch.Tensor, centres: torch.Tensor, labels: torch.Tensor) -> int:
    """Those that differ from float64's by more than a tie."""
    count, centres = 0, centres.double() - OFFSET
    for part, own in zip(x.split(65536), labels.split(65536), strict=True):
        distances = torch.cdist(part.double() - OFFSET, centres)
        count += int(
            (distances.gather(1, own[:, None])[:, 0] > (1 + TIE) * distances.amin(1)).sum()
        )
    return count


def main() -> None:
    torch.manual_seed(0)
    x = OFFSET + torch.randn(POINTS, WIDTH, device=DEVICE)
    centres = x[:CENTRES].clone()
    print(f"k-means of {POINTS} points into {CENTRES} clusters, on {DEVICE}")
    print("step  mean distance  wrong labels: nearest     FP32")
    for step in range(STEPS):
        distances, labels = (y[:, 0] for y in tsr_cutlass.nearest(x, centres, k=1))
        plain = torch.addmm(centres.square().sum(1) / 2, x, centres.T, alpha=-1).argmin(1)
        ours, theirs = (wrong_labels(x, centres, y) for y in (labels, plain))
        print(f"{step:4} {float(distances.mean()):14.4f} {ours:22} {theirs:8}")
        sums = torch.zeros_like(centres).index_add_(0, labels, x - OFFSET)
        centres = OFFSET + sums / torch.bincount(labels, minlength=CENTRES).clamp(min=1)[:, None]


if __name__ == "__main__":
    main()
