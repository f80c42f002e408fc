"""The scores of any product, for a report.

A plan scores only where it runs a first pass. That leaves out the short paths, tau=0 and what the
pilots give up on, which are often the very products that low precision would spoil.
"""

import dataclasses
import functools
import math

import numpy as np
import torch
from torch import Tensor

from .._gemm.bound import SHORT_K
from ..plan import Plan

_LEAST_K = SHORT_K + 1  # that any route scores


@functools.cache
def _first_pass_alone(backend: str) -> Plan:
    plan = Plan(math.inf, backend=backend)
    plan._options = dataclasses.replace(plan._options, route="scored")
    return plan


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
