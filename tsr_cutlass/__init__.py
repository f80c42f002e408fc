"""FP32 matrix multiplication on Tensor Cores, with an error budget: `Plan(tau).run(A, B)`."""

from . import epilogues, errors, testing
from ._prepared import Prepared
from .plan import Plan, matmul
from .report import Report
from .search import Index, nearest

__all__ = [
    "Index",
    "Plan",
    "Prepared",
    "Report",
    "epilogues",
    "errors",
    "matmul",
    "nearest",
    "testing",
]
__version__ = "0.2.0"
