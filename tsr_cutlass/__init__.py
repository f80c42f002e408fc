"""FP32 matrix multiplication on Tensor Cores, with an error budget: `Plan(tau).run(A, B)`."""

from . import epilogues, errors, testing
from ._prepared import Prepared
from .plan import Plan, matmul
from .report import Report

__all__ = ["Plan", "Prepared", "Report", "epilogues", "errors", "matmul", "testing"]
__version__ = "0.2.0.dev0"
