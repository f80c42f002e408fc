"""Turns a traced graph into C++: a visitor graph for an epilogue, a function for a score."""

import re
import struct
from typing import NamedTuple

import numpy as np

from .._model import dtypes
from ..epilogues._graph import COLUMN, EVEN, ODD, ROW, Function, Graph, Output, Step, TileStats
from .arguments import CONSTANT_WORDS

_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include.*$", re.MULTILINE)
_WORD_BYTES = 4


class Lowered(NamedTuple):
    declarations: str
    files: tuple[tuple[str, str], ...]  # users' sources, each a file so that errors name its lines
    steps: tuple[tuple[str, tuple[int, ...]], ...] = ()  # a visitor's C++ type, and its inputs


def _bits(x: float) -> str:
    return f"{struct.unpack('Q', struct.pack('d', x))[0]:#x}ull"


def _functions(graph: Graph) -> tuple[dict[Function, str], Lowered]:
    """Each function's C++ name. A user's source has a namespace of its own, so names may repeat."""
    names: dict[Function, str] = {}
    text, files = "", list[tuple[str, str]]()
    for function, *_ in graph.steps:
        if not isinstance(function, Function) or function in names:
            continue
        space = f"user_{len(files)}" if function.source else "tsr::operations"
        names[function] = f"{space}::{function.name}"
        if function.source:
            files.append((f"{space}_{function.name}.cuh", _INCLUDE.sub("", function.source) + "\n"))
            text += "".join(f"{line}\n" for line in _INCLUDE.findall(function.source))
            text += f'namespace {space} {{\n#include "{files[-1][0]}"\n}}\n'
    return names, Lowered(text, tuple(files))


def _constants(graph: Graph, real: str) -> dict[int, float]:
    """By step, those that the kernel's argument has room for. Any others are compiled in."""
    found = [(i, step.what) for i, step in enumerate(graph.steps) if isinstance(step.what, float)]
    return dict(found[: CONSTANT_WORDS * _WORD_BYTES // dtypes.SIZES[real]])


def constant_words(graph: Graph, real: str) -> tuple[int, ...]:
    """For `Call.constants`."""
    with np.errstate(over="ignore"):
        values = np.array(list(_constants(graph, real).values()), real)
    return tuple(values.view(np.uint32).tolist())


def unpaired_operands(graph: Graph) -> int:
    """A bit for each one that is as wide as the product."""
    unpaired = graph.arrays(paired=False)
    return sum(1 << i for i, name in enumerate(graph.operands) if name in unpaired)


def _is_scalar(step: Step) -> bool:
    """Whether it needs nothing but one entry of each input."""
    what = step.what
    if isinstance(what, Function):
        return not what.is_visitor and what not in (ROW, COLUMN, EVEN, ODD)
    return isinstance(what, float)


def _nodes(graph: Graph) -> set[int]:
    """The steps that get a visitor node. The others are computed inside their users, since
    CUTLASS's visitor graph is nested templates, and nvcc takes long to expand each."""
    roots = graph.result, *(output.step for output in graph.outputs)
    nodes = {root for root in roots if root is not None}
    for number, step in enumerate(graph.steps):
        if not _is_scalar(step):
            nodes.update((number, *step.inputs))
    return nodes


def _functor(
    graph: Graph, last: int, nodes: set[int], names: dict[Function, str], constants: list[int]
) -> tuple[str, list[int]]:
    """The function that computes step `last`, and the nodes whose values it takes."""
    lines, sources, needed = list[str](), list[int](), {last}
    for number in range(last, -1, -1):
        what, inputs, _ = graph.steps[number]
        if number not in needed:
            continue
        if number in nodes and number != last:
            sources.insert(0, number)
        elif isinstance(what, Function):
            lines.append(f"x{number} = {names[what]}({', '.join(f'x{i}' for i in inputs)})")
            needed.update(inputs)
        elif number in constants:
            lines.append(f"x{number} = tsr::constant<{constants.index(number)}>(call)")
        else:
            lines.append(f"x{number} = __longlong_as_double({_bits(what)})")
    parameters = ", ".join(["tsr::Call const& call", *(f"tsr::Real x{i}" for i in sources)])
    body = "".join(f"  tsr::Real const {line};\n" for line in reversed(lines))
    return f"static TSR_DEVICE auto of({parameters}) {{\n{body}  return x{last};\n}}", sources


def _cpp(flag: bool) -> str:
    return str(flag).lower()


def _output_node(index: int, output: Output) -> str:
    if output.per == "entry":
        return f"tsr::Store<{index}, {_cpp(output.paired)}>"
    reduction = f"tsr::reductions::{output.reduction.capitalize()}"
    per = f"tsr::Per::k{output.per.capitalize()}"
    return f"tsr::Reduce<{index}, {_cpp(output.paired)}, {reduction}, {per}>"


def epilogue(graph: Graph, real: str, on_tensor_cores: bool) -> Lowered:
    names, (text, files, _) = _functions(graph)
    steps: list[tuple[str, tuple[int, ...]]] = []

    def add(callbacks: str, *inputs: int) -> int:
        distinct: list[int] = []
        for source in inputs:  # CUTLASS's graph has at most one edge between two nodes
            distinct.append(add("tsr::Pass", source) if source in distinct else source)
        steps.append((f"tsr::Node<{callbacks}>", tuple(distinct)))
        return len(steps) - 1

    if on_tensor_cores:
        first = add("tsr::TileNorm", add("tsr::Linear"))
    else:  # Pass pads the identity's graph to the three nodes that CUTLASS needs
        first = add("tsr::Pass", add("tsr::Finished"))
    places, nodes, constants = dict[int, int](), _nodes(graph), list(_constants(graph, real))
    for number in sorted(nodes):
        what, inputs, paired = step = graph.steps[number]
        if _is_scalar(step):
            function, sources = _functor(graph, number, nodes, names, constants)
            text += f"struct Chain{number} {{ {function} }};\n"
            place = add(f"tsr::Compute<Chain{number}>", *(places[i] for i in sources))
        elif not isinstance(what, Function):
            place = add(f"tsr::LoadOperand<{what - 1}, {_cpp(paired)}>") if what else first
        elif what in (ROW, COLUMN):
            place = add(f"tsr::Position<{_cpp(paired)}, {_cpp(what == ROW)}>")
        elif what == EVEN:
            place = places[inputs[0]]
        else:
            place = add("tsr::Odd" if what == ODD else names[what], *(places[i] for i in inputs))
        places[number] = place

    for index, output in enumerate(graph.outputs):
        add(_output_node(index, output), places[output.step])
    # The graph must end in one node, which waits for everything that has no user.
    stored = [] if graph.result is None else [places[graph.result]]
    used = set(stored).union(*(inputs for _, inputs in steps))
    loose = [i for i in range(len(steps)) if i not in used]
    store = "tsr::Store<>" if graph.stores_whole else "tsr::Store<-1, true>"
    add(store if stored else "tsr::Pass", *stored, *loose)
    return Lowered(text, files, tuple(steps))


def score(graph: Graph) -> Lowered:
    """Defines `Judge`, for score.cuh."""
    names, (text, files, _) = _functions(graph)
    text += (
        "struct Judge {\n  static TSR_DEVICE tsr::scoring::Verdict judge(\n"
        "      tsr::ScoreJob const& call, tsr::scoring::TileStats const& tile) {\n"
    )
    for number, (what, inputs, _) in enumerate(graph.steps):
        if isinstance(what, float):
            value = f"__longlong_as_double({_bits(what)})"
        elif isinstance(what, int):
            value = f"tile.{TileStats._fields[what]}"
        else:
            value = f"{names[what]}({', '.join(f'x{i}' for i in inputs)})"
        text += f"    double const x{number} = {value};\n"
    result = f"x{graph.result}"
    text += f"    return {{{result}, {result} <= call.tolerance.tau}};\n  }}\n}};\n"
    return Lowered(text, files)
