"""A traced function as data, which every backend evaluates or compiles."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

MAX_OPERANDS = 8  # the kernels' argument block has room for this many
MAX_OUTPUTS = 4
PRODUCT = "the kept product"  # the extra output that `keeping_product` adds


class TileStats(NamedTuple):
    """What a custom score knows about a tile. Norms are Frobenius norms."""

    norm: Any  # of the first pass's alpha*A*B + beta*C on this tile
    a_norm: Any  # of its 128 rows of A
    b_norm: Any  # of its 128 columns of B
    error: Any  # the bound on the norm of its error: from the next seven
    rounding: Any  # from rounding the operands to FP16
    dominant: Any  # the margin for a tile that one entry dominates
    drift: Any  # from truncating the running sums
    products: Any  # from truncating them between two checkpoints
    underflow: Any  # from values too small for the dither to round up
    narrowing: Any  # from rounding float64 operands to FP32
    output: Any  # from forming alpha*A*B + beta*C
    entries: Any  # fewer than 128*128 at the edges
    row: Any  # its position, counted in tiles
    column: Any
    batch: Any  # its matrix, counted through the flattened batch


@dataclass(frozen=True)
class Function:
    """A C++ function or visitor node, and its NumPy reference. Built-in ones have no source."""

    name: str
    reference: Callable[..., Any]
    source: str = ""
    is_visitor: bool = False

    def __eq__(self, other: object) -> bool:
        """It tests identity first, since PyTorch 2.11's compiler cannot compare two ufuncs."""
        if self is other or not isinstance(other, Function) or self.name != other.name:
            return self is other
        return vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.name, self.source))  # a callable need not be hashable


def _indices(x: Any, axis: int) -> np.ndarray:
    """Each entry's index along an axis, in the shape of x. A vector counts as one row."""
    shape = np.atleast_2d(x).shape
    indices: np.ndarray = np.broadcast_to(np.indices(shape, sparse=True)[axis], shape)
    return indices[0] if np.ndim(x) == 1 else indices


# These four depend on where an entry lies, so each has a visitor node of its own.
ROW = Function("row", lambda x: _indices(x, -2))
COLUMN = Function("column", lambda x: _indices(x, -1))
EVEN = Function("even", lambda x: x[..., 0::2])
ODD = Function("odd", lambda x: x[..., 1::2])


class Step(NamedTuple):
    """`what` is a function of earlier steps, a constant (float) or an argument's position (int)."""

    what: Function | float | int
    inputs: tuple[int, ...] = ()
    paired: bool = False  # it has one column for each pair of the product's


class Output(NamedTuple):
    name: str
    step: int
    per: str  # entry, tile, row or column
    reduction: str  # a key of REDUCTIONS; empty per entry
    paired: bool = False

    @property
    def is_index(self) -> bool:
        return self.reduction.startswith("arg")


@dataclass(frozen=True, eq=False)  # by identity: the steps 1 and 1.0, or 0.0 and -0.0, differ
class Graph:
    steps: tuple[Step, ...]
    result: int | None  # None if nothing but the extra outputs is stored
    operands: tuple[str, ...]  # the names of the arguments after the first
    defaults: Mapping[str, float]
    outputs: tuple[Output, ...]
    # Of one call: an array's dtype, or a number's Python type. Without them, all count as floats.
    operand_types: tuple[str | type, ...] = ()

    @functools.cached_property
    def is_identity(self) -> bool:
        what = None if self.result is None else self.steps[self.result].what
        return isinstance(what, int) and what == 0 and not self.outputs

    @functools.cached_property
    def sees_rows(self) -> bool:
        """Whether merging a batch's matrices into one tall matrix could change its result."""
        return any(function.is_visitor or function == ROW for function in self.functions)

    # torch.compile runs these two, and before Python 3.12 a cached_property's lock would stop it.
    @property
    def functions(self) -> frozenset[Function]:
        return frozenset(step.what for step in self.steps if isinstance(step.what, Function))

    @property
    def has_pairs(self) -> bool:
        return any(step.paired for step in self.steps)

    @property
    def stores_whole(self) -> bool:
        """Whether the result has an entry for each of the product's."""
        return self.result is not None and not self.steps[self.result].paired

    def arrays(self, paired: bool) -> frozenset[str]:
        """The arrays with N/2 columns if `paired`, or else N: operands, and the result as "out"."""
        names = {
            self.operands[step.what - 1]
            for step in self.steps
            if isinstance(step.what, int) and step.what and step.paired == paired
        }
        stored = self.result is not None and self.steps[self.result].paired == paired
        return frozenset(names | {"out"} if stored else names)

    def keeping_product(self) -> "Graph":
        """This epilogue, with its input as a last extra output for the backward pass."""
        kept = Output(PRODUCT, len(self.steps), "entry", "")
        return replace(self, steps=(*self.steps, Step(0)), outputs=(*self.outputs, kept))

    def up_to(self, last: int) -> "Graph":
        """The steps that `last` depends on, with that as the result and no extra outputs."""
        needed = {last}
        for number in range(last, -1, -1):
            if number in needed:
                needed.update(self.steps[number].inputs)
        places = {number: place for place, number in enumerate(sorted(needed))}
        kept = [self.steps[number] for number in places]
        steps = [Step(x.what, tuple([places[i] for i in x.inputs]), x.paired) for x in kept]
        return Graph(tuple(steps), places[last], self.operands, self.defaults, ())


@functools.lru_cache(maxsize=256)  # builds are cached by a graph's identity
def with_operand_types(graph: Graph, types: tuple[str | type, ...]) -> Graph:
    return replace(graph, operand_types=types)


IDENTITY = Graph((Step(0),), 0, (), {}, ())
