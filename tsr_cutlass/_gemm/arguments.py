"""The structs and constants that all of the GEMM's kernels may use."""

from typing import Annotated, NamedTuple

from .._runtime.abi import Floats, Int, Ints, Length, Memory, Number, Unsigned, pointer
from .._runtime.layout import Shape
from .._runtime.structs import MAX_BATCH_RANK, Batch, Matrix
from .._runtime.workspace import batch_struct
from ..epilogues._graph import MAX_OPERANDS, MAX_OUTPUTS
from .bound import TILE
from .problem import Problem

UTILITY_THREADS = 256
LIST_BAND = 12  # rows of tiles that recovery walks together: a wave is then nearly square
STRIP_ROWS = 16  # the geometry of the visitor tree: see visitor.cuh
STEP_COLUMNS = 32
STEPS_ACROSS = TILE // STEP_COLUMNS
STEPS_IN_TILE = TILE // STRIP_ROWS * STEPS_ACROSS
CONSTANT_WORDS = 64  # of 32 bits, for an epilogue's constants

# Per tile and step: the squares of the result, and of the checkpoints.
NormSlots = Annotated[int, pointer("float2")]
NORM_BYTES = 8 * STEPS_IN_TILE


class Product(NamedTuple):
    """The sizes of a batch of real products."""

    batch: Batch
    m: Int
    n: Int
    k: Int
    tiles_down: Int
    tiles_across: Int
    tiles: Int  # in the whole batch
    halved: Int = False  # the tiles above the diagonal are not computed, but mirrored

    @classmethod
    def of(cls, problem: Problem, batch: Shape, halved: bool = False) -> "Product":
        return cls(batch_struct(batch), *problem.extents, *problem.grid, problem.tile_count, halved)


class Gemm(NamedTuple):
    """alpha*A*B + beta*C."""

    base: Product
    alpha: Number = 0
    beta: Number = 0
    c: Matrix = Matrix()  # null when beta is zero


class Call(NamedTuple):
    """What an epilogue's visitors see, as `strip.call`."""

    base: Gemm
    out: Matrix
    operands: Annotated[tuple[Matrix, ...], Length(MAX_OPERANDS)]
    outputs: Annotated[tuple[Matrix, ...], Length(MAX_OUTPUTS)]  # a reduction's partial results
    norms: NormSlots = 0
    constants: Annotated[tuple[Unsigned, ...], Length(CONSTANT_WORDS)] = ()  # their bits


class Panels(NamedTuple):
    """A, or B transposed, as scaled FP16. Arrays that are per row are padded to whole panels."""

    data: Memory  # [matrix][row][pitch]. The split engine's has runs of 16 high, then 16 low parts
    roots: Floats  # per row, the square root of its scale; zero for a zero row
    units: Floats  # per panel, its largest root: statistics are in units of that scale
    index_strides: Annotated[tuple[Int, ...], Length(MAX_BATCH_RANK)]  # to a distinct matrix
    matrices: Int
    rows: Int
    panels: Int  # in each matrix
    pitch: Int


class TileList(NamedTuple):
    """The tiles that scoring gave to one engine. Both are null when it takes every tile."""

    indices: Ints = 0
    length: Ints = 0


class Lists(NamedTuple):
    """For each engine, by its code: room for every tile, and how many it has."""

    indices: Ints
    lengths: Ints

    def of(self, code: int, tiles: int) -> TileList:
        return TileList(self.indices + 4 * (code - 1) * tiles, self.lengths + 4 * code)


SHARED = (Call, Panels, TileList)
