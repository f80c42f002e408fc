"""One call, as the stages and engines see it while they plan their launches."""

from dataclasses import dataclass
from typing import NamedTuple

from .._runtime.program import Launch
from .._runtime.target import Target
from .._runtime.workspace import Matrices, slot_of, symbol
from .arguments import Call, Gemm, Product
from .builds import Epilogue
from .options import Options
from .problem import Problem


class Sides(NamedTuple):
    """Both operands as stacks of rows of length K, with contiguous rows or columns."""

    a: Matrices
    b: Matrices  # transposed


@dataclass(slots=True)
class Work:
    target: Target
    options: Options
    problem: Problem
    epilogue: Epilogue
    product: Product  # the base of `gemm`, which is the base of `call`
    gemm: Gemm
    call: Call
    sources: Sides  # the operands in float32, or in a narrow type that the engine reads in place
    exact: Sides  # the same, but in float64 if the arithmetic is
    raw: Matrices  # where an engine that runs no epilogue puts alpha*A*B + beta*C. See is_banded
    prepared: int  # the address of the cast that follows prepared weights
    originals: Sides  # what the cast reads, in any real type
    widening: list[Launch]  # copy `originals` to `sources` and `exact`, if a tile is flagged
    stacked_rows: int  # of each matrix, if `problem` has short ones stacked. Or else zero
    wants_report: bool

    @property
    def is_banded(self) -> bool:
        """Whether `raw` has no address, and bands.py must give each of its parts one."""
        return not self.raw.address


def is_misaligned(address: int, problem: Problem) -> bool:
    """Whether the address is in the caller's A or B, and that array is misaligned."""
    return False in problem.aligned and any(
        not aligned and slot_of(address) == slot_of(symbol(slot))
        for slot, aligned in enumerate(problem.aligned)
    )
