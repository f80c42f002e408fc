"""The scores of any product, for a report.

A plan scores tiles only where it runs a first pass. That leaves out small products, tau=0 and
products whose sampled tiles all fail, which are often those that low precision would spoil.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from .._gemm.bound import SHORT_K
from ..plan import Plan

_LEAST_K = SHORT_K + 1  # a shallower product is never scored


@functools.cache
def _first_pass_alone(backend: str) -> Plan:
    return Plan(math.inf, backend=backend)._with_options(always_scores=True)


def scores(
    plan: Plan, A: Tensor, B: Tensor, C: Tensor | None, alpha: float, beta: float
) -> np.ndarray:
    """Each tile's bound on the relative error of FP16. It is inf where nothing can be said."""
    try:
        if (missing := _LEAST_K - A.shape[-1]) > 0:  # zeros add nothing to the sums or their errors
            A = torch.nn.functional.pad(A, (0, missing))
            B = torch.nn.functional.pad(B, (0, missing) if B.ndim == 1 else (0, 0, 0, missing))
        _, report = _first_pass_alone(plan.backend).run_with_report(A, B, C, alpha=alpha, beta=beta)
    except (MemoryError, torch.OutOfMemoryError):
        return np.array(math.inf)
    return np.where(np.isnan(report.scores), math.inf, report.scores)
