"""Checks a result against both parts of the promise: per tile, and per entry."""

import math
from typing import Any

import torch

from tsr_cutlass import Plan, Report

from .inputs import TILE, Reference, tile_norms
from .timing import Candidate


class EntryReference(Reference):
    """Also knows each entry's size. Inf and NaN are compared by position, and left out of norms."""

    def __init__(self, a: torch.Tensor, b: torch.Tensor) -> None:
        self.a, self.b, self.flops = a, b, 2 * math.prod(a.shape) * b.shape[-1]
        self.exact = a.double() @ b.double()
        self.special = ~self.exact.isfinite()
        self.sizes = (a.abs().double() @ b.abs().double()).masked_fill_(self.special, 0)
        self.may_overflow = self.sizes >= torch.finfo(torch.float32).max
        self.norms = tile_norms(self.exact.masked_fill(self.special, 0))
        self.floor = self._floor(tile_norms(self.sizes))

    def _errors(self, d: torch.Tensor) -> torch.Tensor:
        """Not finite where inf or NaN is misplaced. Either may stand where a sum can overflow."""
        same = (d == self.exact) | (d.isnan() & self.exact.isnan())
        same |= self.may_overflow & ~d.isfinite()
        return (d - self.exact).abs_().masked_fill_(same, 0)

    def tile_errors(self, d: Any) -> torch.Tensor:
        return tile_norms(self._errors(d))

    def check_entries(self, d: torch.Tensor, report: Report) -> None:
        (m, n), k = d.shape[-2:], self.a.shape[-1]
        recovered = torch.from_numpy(report.recovered).to(d.device)
        error_bound = torch.where(recovered, 2.0**-15 * max(1, k / 32768), 2.0**-8)
        error_bound = error_bound.repeat_interleave(TILE, -2).repeat_interleave(TILE, -1)[
            ..., :m, :n
        ]
        if broken := int((~(self._errors(d) <= error_bound * self.sizes + k * 2.0**-149)).sum()):
            raise AssertionError(f"{broken} entries of a timed result exceed their error bound")


def ours(reference: EntryReference, plan: Plan, report: Report) -> Candidate:
    def check(d: torch.Tensor) -> float:
        reference.check_entries(d, report)
        return reference.check(d, plan.tau)

    return Candidate(lambda: plan.run(reference.a, reference.b), check)
