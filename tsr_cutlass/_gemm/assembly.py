"""Turns a route into a program, for arrays with these layouts.

A program's slots are, in order: the arrays of the call, the extra outputs, the workspace, alpha,
beta, and those of the epilogue's operands that are numbers.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .._runtime import dtypes
from .._runtime.layout import Layout, Shape, round_up
from .._runtime.program import Launch, Program
from .._runtime.structs import Matrix
from .._runtime.target import Target
from .._runtime.workspace import ALIGNMENT, Matrices, Workspace, in_slots, symbol
from ..epilogues._graph import Graph
from . import routes, stacking
from .arguments import Call, Gemm, Product
from .builds import Epilogue
from .cast import convert
from .cast.convert import Copier
from .finish import final_reduction, lowering, mirror
from .options import Options
from .problem import Problem
from .routes import Route
from .routes.direct import Direct
from .work import Sides, Work

Arrays = dict[str | int, Matrices]  # extra outputs go by their numbers
_NULL = Matrix()


class Traits(NamedTuple):
    """What a program depends on, besides its route and the arrays' layouts."""

    reads_c: bool = False
    wants_report: bool = False
    complex_alpha: complex = 1  # a factor that is not real goes into its matrix's copy
    complex_beta: complex = 1
    aliasing_out: frozenset[str] = frozenset()  # the inputs that alias the output


def _arrays(problem: Problem, options: Options, layouts: Mapping[str, Layout]) -> Arrays:
    """Every array as a stack of matrices, all with the same batch dimensions."""
    stacks: dict[Any, Layout] = stacking.as_stacks(problem, layouts)
    for number, output in enumerate(options.epilogue.outputs):
        per_entry = Layout.dense(problem.shape_of(output.paired), problem.real)
        stacks[number] = problem.as_matrices(per_entry, output.paired)
    return dict(zip(stacks, in_slots(problem.batch, stacks.values()), strict=True))


def _as_real(x: Matrices) -> Matrices:
    (*shape, n), (*strides, across), dtype = x.layout
    if n > 1 and across != 1:
        raise ValueError("a complex out must have contiguous rows: pass a dense array")
    layout = Layout((*shape, 2 * n), (*(2 * s for s in strides), 1), dtypes.REAL_OF[dtype])
    return Matrices(x.address, layout)


def _forms(
    name: str, x: Matrices, route: Route, problem: Problem, traits: Traits, copier: Copier
) -> tuple[Matrices, Matrices, Matrices]:
    """One operand as the cast reads it, in float32, and in the type of the arithmetic."""
    real, aliases_out = problem.arithmetic, name in traits.aliasing_out
    if name == "A" and x.along_rows and dtypes.REAL_OF.get(x.dtype) == real:
        x = _as_real(x)
    elif problem.is_complex:
        form, factor = (convert.PAIR, 1) if name == "A" else (convert.BLOCK, traits.complex_alpha)
        x, aliases_out = copier.copy(f"complex {name}", x, real, form, factor), False
    readable = None if aliases_out else x.with_unit_stride()
    if readable and x.dtype == real == "float32":
        return readable, readable, readable
    if isinstance(route, Direct):
        if not (readable and route.block.reads_in_place(problem, readable)):
            readable = copier.readable(name, x, real, aliases_out)
        return readable, readable, readable
    first = len(copier.launches)
    source = exact = copier.readable(name, x, real, aliases_out)
    if real == "float64":
        source = copier.readable(name, x, "float32", aliases_out)
    if readable:  # the cast reads it in place, so only flagged tiles need those copies
        copier.defer(first)
    return readable or source, source, exact


def _addend(problem: Problem, traits: Traits, arrays: Arrays, copier: Copier) -> Matrices | None:
    if not traits.reads_c:
        return None
    if problem.is_complex:
        return copier.copy("C", arrays["C"], problem.arithmetic, convert.PAIR, traits.complex_beta)
    return copier.elementwise("C", arrays["C"], problem.arithmetic, "C" in traits.aliasing_out)


def _operands(
    graph: Graph, real: str, traits: Traits, arrays: Arrays, copier: Copier, numbers: Iterator[int]
) -> Iterator[Matrix]:
    """The epilogue's operands."""
    for name in graph.operands:
        if name in arrays:
            dtype = lowering.unconverted_operands(graph, real).get(name, real)
            yield copier.elementwise(
                name, arrays[name], dtype, name in traits.aliasing_out
            ).struct()
        else:
            yield Matrix(value=next(numbers))


def _outputs(
    problem: Problem,
    computed: Problem,
    options: Options,
    target: Target,
    arrays: Arrays,
    workspace: Workspace,
) -> tuple[tuple[Matrix, ...], list[Launch]]:
    """Where the visitors write the extra outputs, and the launches that complete the reductions."""
    outputs, reductions = [], []
    for number, output in enumerate(options.epilogue.outputs):
        if output.per == "entry" or not math.prod(problem.layout_of(output).shape):
            outputs.append(arrays[number].struct())
        else:
            seen = computed if output.per == "row" else problem  # stacked rows lie side by side
            reductions.append(
                final_reduction.launch(target, seen, output, arrays[number].address, workspace)
            )
            outputs.append(Matrix(reductions[-1].params.partials))
    return tuple(outputs), reductions


def _raw(
    shape: Shape, real: str, out: Matrices | None, c_copy: Matrices | None, workspace: Workspace
) -> Matrices:
    """Where the engines write: `out` itself if they can, and null if not every entry is stored."""
    if not out:
        return Matrices(0, Layout.dense(shape, real))
    if out.dtype == real:
        return out
    if c_copy and c_copy.layout == Layout.dense(shape, real).broadcast(shape):
        return c_copy  # each entry of C is read just before it is replaced
    return workspace.matrices("raw result", shape, real, out.batch)


def assemble(
    route: Route,
    problem: Problem,
    options: Options,
    target: Target,
    layouts: Mapping[str, Layout],
    traits: Traits,
) -> Program:
    """`layouts` has A, B, and any of out, C and the epilogue's array operands."""
    arrays = _arrays(problem, options, layouts)
    slots = map(symbol, itertools.count(len(arrays)))
    workspace, alpha, beta = Workspace(next(slots)), next(slots), next(slots)
    stacks = (computed := routes.computed(route, problem, options)) is not problem
    if stacks:
        arrays = {x: (stacking.shared if x == "B" else stacking.tall)(y) for x, y in arrays.items()}
    outputs, launches = _outputs(problem, computed, options, target, arrays, workspace)
    problem, stacked_rows = computed, problem.m if stacks else 0
    if not problem.tile_count:
        return Program(launches, workspace.buffers, workspace.size)

    real, graph, copier = problem.arithmetic, options.epilogue, Copier(target, workspace)
    out = _as_real(arrays["out"]) if problem.is_complex else arrays.get("out")
    a = b = _forms("A", arrays["A"], route, problem, traits, copier)
    if not problem.halved:  # or else B is A
        b = _forms("B", arrays["B"].transposed(), route, problem, traits, copier)
    originals, sources, exact = map(Sides, a, b)
    operands = tuple(_operands(graph, real, traits, arrays, copier, slots))
    c, batch = _addend(problem, traits, arrays, copier), arrays["A"].batch
    whole_out, c_copy = out if graph.stores_whole else None, None if c is arrays.get("C") else c
    raw = _raw((*batch, *problem.extents[:2]), real, whole_out, c_copy, workspace)

    product = Product.of(problem, batch, problem.halved)
    gemm = Gemm(product, alpha, beta, c.struct() if c else _NULL)
    constants = lowering.constant_words(graph, real)
    work = Work(
        target,
        options,
        problem,
        Epilogue(graph, real, out.dtype if out else real),
        product,
        gemm,
        Call(gemm, out.struct() if out else _NULL, operands, outputs, 0, constants),
        sources,
        exact,
        raw,
        arrays["B"].address + round_up(layouts["B"].nbytes, ALIGNMENT) if problem.prepared else 0,
        originals,
        copier.deferred,
        stacked_rows,
        traits.wants_report,
    )
    launches = copier.launches + route.launches(work, workspace) + launches
    if problem.symmetric:
        launches.append(mirror.launch(target, arrays["out"]))
    return Program(launches, workspace.buffers, workspace.size)
