"""How often chance breaks the promise, on tiles that one entry dominates.

Such a tile's error is a single draw, so it is the likeliest to pass the bound. The other entries
are 2^-20 of that one or less, and are left out of the reference, which is then nearly free.
"""

import collections
from collections.abc import Callable

import numpy as np
import torch

from tsr_cutlass import Plan

from .draw import device_for
from .families import TILE

_SHAPES = {"cuda": (16384, 1024), "cpu": (1024, 128)}  # M = N, and K
_QUIET = 2.0**-20
_LOOSEST = 0.1  # a tile whose entry cancels so far that it needs a larger tau is left out


def least_taus(scores: np.ndarray) -> np.ndarray:
    """The tau at which each tile only just passes: it is accepted if score·(1 + tau) ≤ tau."""
    return np.where(scores < 1, scores / (1 - scores), np.inf)


def measure(seed: int, backend: str, is_done: Callable[[int], bool]) -> str:
    """`is_done` is given the number of tiles so far."""
    device, plan = device_for(backend), Plan(np.inf, backend=backend)
    side, k = _SHAPES[device]
    torch.manual_seed(seed)
    a, b = _QUIET * torch.randn(2, side, k, device=device)
    d = torch.empty(side, side, device=device)
    tiles, worst, median = 0, 0.0, 0.0
    accepted: collections.Counter[str] = collections.Counter()
    broken: collections.Counter[str] = collections.Counter()
    while not is_done(tiles):
        loud_a, loud_b = a[::TILE].normal_(), b[::TILE].normal_()
        report = plan.run_with_report(a, b.T, out=d)[1]
        exact = loud_a.double() @ loud_b.double().T
        errors = (d[::TILE, ::TILE] / exact - 1).abs().cpu().numpy()
        least = least_taus(report.scores)
        median = median or float(np.median(least))
        taus = {
            "each tile's own least tau": np.minimum(least, _LOOSEST),
            f"tau={median:.3g}, where half pass": median,
            "tau=2e-3": 2e-3,
        }
        for name, tau in taus.items():
            passes = least <= tau
            accepted[name] += int(passes.sum())
            broken[name] += int((passes & ~(errors <= tau)).sum())
        worst = max(worst, float((errors / least)[least <= _LOOSEST].max(initial=0)))
        tiles += errors.size
    lines = [f"{tiles} tiles at K={k}, whose worst error is {worst:.3g} times its bound"]
    for name, total in accepted.items():
        rate = broken[name] / max(total, 1)
        lines.append(f"  at {name}: {broken[name]} broken of {total} accepted ({rate:.2g})")
    return "\n".join(lines)
