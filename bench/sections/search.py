"""Whole calls of `nearest`, against `addmm` with `topk` or `argmin`, in wall time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tsr_cutlass import nearest
from tsr_cutlass._torch.flags import allowing_tf32

from .. import search_data
from ..timing import Candidate, Row, against_peers, race

# Queries, points, width and k.
SEARCHES = (
    (4096, 204_800, 768, 10),
    (8192, 1_048_576, 128, 10),
    (1_048_576, 1024, 128, 1),
    (262_144, 16_384, 256, 1),
)
_HARD = (2048, 65_536, 256, 10)
_HARD_FAMILIES = search_data.FAMILIES[1:7]
_CHECKED = 128  # queries
_AT_ONCE = 2**30  # distances that the peers store
_PROMISE = 2.0**-20


def candidates(queries: Tensor, points: Tensor, k: int) -> dict[str, Candidate]:
    """A check gives the share of the neighbours that are farther than the true k-th."""
    step = len(queries) // _CHECKED
    exact = torch.cdist(
        queries[::step].double(), points.double(), compute_mode="donot_use_mm_for_euclid_dist"
    )
    limits = exact.topk(k, largest=False).values[:, -1:] * (1 + _PROMISE)

    def wrong(indices: Tensor) -> float:
        return float((exact.gather(1, indices[::step].view(-1, k)) > limits).float().mean())

    def check(found: tuple[Tensor, Tensor]) -> float:
        true = exact.gather(1, found[1][::step])
        if wrong(found[1]) or not ((found[0][::step] - true).abs() <= _PROMISE * true).all():
            raise AssertionError("a timed search broke its promise")
        return 0.0

    def plain(allows_tf32: bool) -> Tensor:
        halves, found = points.square().sum(1) / 2, []
        with allowing_tf32(allows_tf32):
            for part in queries.split(_AT_ONCE // len(points)):
                scores = torch.addmm(halves, part, points.T, alpha=-1)
                found.append(scores.topk(k, largest=False).indices if k > 1 else scores.argmin(1))
        return torch.cat(found)

    return {
        "ours": Candidate(lambda: nearest(queries, points, k), check),
        "FP32": Candidate(lambda: plain(False), wrong),
        "TF32": Candidate(lambda: plain(True), wrong),
    }


def _row(data: str, queries: Tensor, points: Tensor, k: int) -> Row:
    ours, strict, loose = race(candidates(queries, points, k), 3).values()
    return {
        "shape": f"{len(queries):,} × {len(points):,} × {points.shape[1]}, k={k}",
        "data": data,
        **against_peers("nearest", ours, strict, loose),
        "FP32's wrong neighbours": strict.error,
        "TF32's wrong neighbours": loose.error,
    }


def speed() -> Iterator[Row]:
    torch.manual_seed(0)
    for count, points, width, k in SEARCHES:
        x = torch.randn(count + points, width, device="cuda") + 1
        yield _row("Gaussian", x[:count], x[count:], k)
    for family in _HARD_FAMILIES:
        arrays = [torch.from_numpy(x).cuda() for x in search_data.drawn(family, *_HARD[:3])]
        yield _row(family, arrays[0], arrays[1], _HARD[3])
