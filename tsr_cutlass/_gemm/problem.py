"""What a call computes: its shapes and types, checked before anything runs."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from .._runtime import dtypes
from .._runtime.layout import Layout, Shape, ceil_div
from ..epilogues._graph import COLUMN, IDENTITY, ROW, Graph, Output
from ..errors import EpilogueError
from .bound import TILE

MAX_EXTENT = 2**31 - 2**12  # of M, N and K: kernels index a row or column with an int
MAX_TILES = 2**26  # of a result, and of each operand, over the whole batch
_LAST_EXACT = 2**24  # float32 holds every whole number up to this
# With M and N this large, K alone decides the order of a sum. So a row's bits do not depend on M.
UNSLICED_SIDE = 1024


@dataclass(slots=True)
class Problem:
    """Nothing changes it once `Request.problem` has made it. Freezing it would slow each call."""

    m: int
    batch: Shape
    n: int
    k: int
    vector_a: bool  # A is 1-D, so the result has no M axis
    vector_b: bool
    real: str  # float32 or float64: the type of alpha*A*B + beta*C and of the epilogue
    is_complex: bool
    result: str
    arithmetic: str  # `real`, or float64 where a complex factor is folded into its matrix
    distinct: tuple[int, int]  # how many matrices A and B hold: a broadcast one counts once
    paired: frozenset[str]  # the arrays that have one column for each pair of these
    all_float32: bool  # A and B as they lie in memory, and C if there is one
    types: tuple[str, str]  # of A and B
    prepared: str | None = None  # the kind of cast that B brings
    symmetric: bool = False  # B is A transposed, and the result is mirrored
    aligned: tuple[bool, bool] = (True, True)  # A's and B's addresses, to VECTOR_BYTES
    stack: int = 1  # how many short matrices in turn could be computed as one: see stacking.py

    # These follow from the others.
    count: int = field(init=False)  # of matrices in the batch
    # M, N and K as computed. A complex product is a real one of twice the width and depth.
    extents: tuple[int, int, int] = field(init=False)
    grid: tuple[int, int] = field(init=False)  # the tiles down and across that real product
    tile_count: int = field(init=False)

    def __post_init__(self) -> None:
        self.count, doubled = math.prod(self.batch), 2 if self.is_complex else 1
        self.extents = m, n, _ = self.m, self.n * doubled, self.k * doubled
        self.grid = down, across = ceil_div(m, TILE), ceil_div(n, TILE)
        self.tile_count = self.count * down * across

    @property
    def halved(self) -> bool:
        """Whether the tiles above the diagonal are left out, as they are for real products."""
        return self.symmetric and not self.is_complex

    @property
    def workspace_limit(self) -> int:
        """The bytes that docs/reference/limits.md promises for float32 operands."""
        (m, n, k), (in_a, in_b) = self.extents, self.distinct
        return 44 * k * (in_a * m + in_b * n) // 10 + 256 * self.tile_count + (1 << 20)

    @property
    def shape(self) -> Shape:
        return self.shape_of(paired=False)

    def width(self, paired: bool) -> int:
        return self.n // 2 if paired else self.n

    def shape_of(self, paired: bool) -> Shape:
        """The product's, or that with one column for each pair."""
        rows = () if self.vector_a else (self.m,)
        return self.batch + rows + (() if self.vector_b else (self.width(paired),))

    @property
    def out(self) -> Layout:
        """Of a new result."""
        return Layout.dense(self.shape_of("out" in self.paired), self.result)

    def layout_of(self, output: Output) -> Layout:
        """Of an epilogue's extra output."""
        entries = self.shape_of(output.paired)[len(self.batch) :]
        split = 0 if self.vector_a else 1
        own = {
            "entry": entries,
            "tile": self.grid,
            "row": entries[:split],
            "column": entries[split:],
        }
        dtype = dtypes.INDEX if output.is_index else self.real
        return Layout.dense((*self.batch, *own[output.per]), dtype)

    def as_matrices(self, layout: Layout, paired: bool = False) -> Layout:
        """An array that broadcasts to the result, as (*batch, m, n), or half as wide."""
        layout = layout.broadcast(self.shape_of(paired))
        layout = layout.with_axis(-1) if self.vector_b else layout
        return layout.with_axis(-2) if self.vector_a else layout


def broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(n == 1 or n == wanted for n, wanted in pairs)


def _broadcast_batches(a: Shape, b: Shape) -> Shape:
    if not b:
        return a
    pairs = itertools.zip_longest(a[::-1], b[::-1], fillvalue=1)
    batch = tuple(y if x == 1 else x for x, y in pairs)[::-1]
    if not broadcasts(b, batch):
        raise ValueError(f"the batches of A {a} and B {b} do not broadcast")
    return batch


def _check_limits(problem: Problem) -> None:
    m, n, k = problem.extents
    if (extent := max(m, n, k)) > MAX_EXTENT:
        name = "MNK"[problem.extents.index(extent)]
        raise ValueError(f"{name} is {extent}, past the limit of {MAX_EXTENT}: work in pieces")
    (down, across), deep, (in_a, in_b) = problem.grid, ceil_div(k, TILE), problem.distinct
    tiles = max(problem.tile_count, in_a * down * deep, in_b * across * deep)
    if tiles > MAX_TILES:
        raise ValueError(
            f"an array of this product has {tiles} tiles of {TILE}x{TILE}, past the limit of "
            f"{MAX_TILES}: work in pieces"
        )


def _check_out(out: Layout, problem: Problem) -> None:
    if out.shape != (shape := problem.out.shape):
        raise ValueError(f"out has shape {out.shape} but the result has shape {shape}")
    if out.dtype != problem.result:
        narrows = out.dtype in dtypes.OUT_DTYPES and not problem.is_complex
        cure = f", or use Plan(out_dtype={out.dtype!r})" if narrows else ""
        raise TypeError(
            f"out has dtype {out.dtype} but the result is {problem.result}: pass a "
            f"{problem.result} out{cure}"
        )
    reach = 0
    for step, n in sorted(zip(map(abs, out.strides), out.shape, strict=True)):
        if n > 1 and step <= reach and 0 not in out.shape:
            raise ValueError("out may overlap itself, as a broadcast view does: pass a dense array")
        reach += (n - 1) * step


def _check_epilogue(epilogue: Graph, problem: Problem, has_out: bool) -> None:
    if has_out and epilogue.result is None:
        raise EpilogueError("the epilogue stores no result, so out would not be written: drop out=")
    if epilogue.has_pairs and (problem.vector_b or problem.n % 2):
        found = "B is a vector" if problem.vector_b else f"B has {problem.n} columns"
        raise EpilogueError(f"the epilogue pairs columns, but {found}: it needs an even number")
    for function, name, extent in (ROW, "M", problem.m), (COLUMN, "N", problem.n):
        if function in epilogue.functions and problem.real == "float32" and extent > _LAST_EXACT:
            raise EpilogueError(
                f"the epilogue uses epilogues.{function.name}, which float32 counts exactly only "
                f"up to {_LAST_EXACT}, but {name} is {extent}: use float64, or work in pieces"
            )
    for output in epilogue.outputs:
        if output.is_index and not (problem.n if output.per == "row" else problem.m):
            raise EpilogueError(
                f"the extra output {output.name} is the {output.reduction} of each {output.per}, "
                f"but the {output.per}s are empty"
            )


def _check_operand(name: str, operand: Layout, epilogue: Graph, problem: Problem) -> None:
    for paired in [x for x in (False, True) if name in epilogue.arrays(x)] or [False]:
        if not broadcasts(operand.shape, shape := problem.shape_of(paired)):
            whose = "the paired columns'" if paired else "the result's"
            whose = "the product's" if epilogue.has_pairs and not paired else whose
            raise EpilogueError(
                f"{name} has shape {operand.shape}, which does not broadcast to {whose} {shape}"
            )
    if operand.dtype in dtypes.REAL_OF:
        raise EpilogueError(f"{name} is complex, but epilogues are real: pass its real part")


def analyse(
    arrays: Mapping[str, Layout], out_dtype: str | None, epilogue: Graph = IDENTITY
) -> Problem:
    """Check a call's arrays against each other: A, B, and any of C, out and epilogue operands."""
    for name, layout in arrays.items():
        if name != "out":
            dtypes.require_supported(name, layout.dtype, name in epilogue.operands)
    of_a, of_b = arrays["A"], arrays["B"]
    a, b = of_a.shape, of_b.shape
    if not (a and b):
        name = "B" if a else "A"
        raise ValueError(f"{name} is a scalar: pass a vector or a matrix, and scale with alpha")
    m, k = (1, *a)[-2:]
    rows, n = b[-2:] if len(b) > 1 else (b[0], 1)
    if rows != k:
        raise ValueError(f"B has {rows} rows but A has {k} columns (shapes {a} and {b})")
    batch = _broadcast_batches(a[:-2], b[:-2])
    present = {of_a.dtype, of_b.dtype, arrays.get("C", of_a).dtype}
    real = "float64" if present & {"float64", "complex128"} else "float32"
    is_complex = not present.isdisjoint(dtypes.REAL_OF)
    if is_complex and out_dtype:
        raise TypeError(f"a complex product cannot be stored as {out_dtype}: drop out_dtype")
    result = dtypes.COMPLEX_OF[real] if is_complex else out_dtype or real
    vectors, distinct = (len(a) == 1, len(b) == 1), (of_a.matrices, of_b.matrices)
    paired = frozenset() if epilogue.is_identity else epilogue.arrays(paired=True)
    types = present == {"float32"}, (of_a.dtype, of_b.dtype)
    problem = Problem(
        m, batch, n, k, *vectors, real, is_complex, result, real, distinct, paired, *types
    )
    _check_limits(problem)
    if not epilogue.is_identity:
        _check_epilogue(epilogue, problem, "out" in arrays)

    for name, layout in arrays.items():
        if name == "out":
            _check_out(layout, problem)
        elif name == "C" and not broadcasts(layout.shape, problem.shape):
            raise ValueError(
                f"C has shape {layout.shape}, which does not broadcast to the result's "
                f"{problem.shape}"
            )
        elif name not in ("A", "B", "C"):
            _check_operand(name, layout, epilogue, problem)
    return problem
