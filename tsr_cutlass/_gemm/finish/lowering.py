"""Turns a traced graph into C++: a visitor graph for an epilogue, a function for a score."""

import functools
import re
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..._runtime import dtypes
from ...epilogues._graph import COLUMN, EVEN, ODD, ROW, Function, Graph, Output, TileStats
from ...epilogues._types import Typed, infer
from ..arguments import CONSTANT_WORDS

_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include.*$", re.MULTILINE)
_WORD_BYTES = 4
_CPP = {"float32": "float", "float64": "double", "int32": "int32_t", "int64": "int64_t"}

# A node's value: a step, and which 32-bit word of it, if it is an unconverted operand.
_Source = tuple[int, int]


class Lowered(NamedTuple):
    declarations: str
    files: tuple[tuple[str, str], ...]  # users' sources, each a file so that errors name its lines
    steps: tuple[tuple[str, tuple[int, ...]], ...] = ()  # a visitor's C++ type, and its inputs


def _bits(x: float) -> str:
    return f"{struct.unpack('Q', struct.pack('d', x))[0]:#x}ull"


def _functions(steps: Sequence[Typed]) -> tuple[dict[Function, str], Lowered]:
    """Each function's C++ name. A user's source has a namespace of its own, so names may repeat."""
    names: dict[Function, str] = {}
    text, files = "", list[tuple[str, str]]()
    for function, *_ in steps:
        if not isinstance(function, Function) or function in names:
            continue
        space = f"user_{len(files)}" if function.source else "tsr::operations"
        names[function] = f"{space}::{function.name}"
        if function.source:
            files.append((f"{space}_{function.name}.cuh", _INCLUDE.sub("", function.source) + "\n"))
            text += "".join(f"{line}\n" for line in _INCLUDE.findall(function.source))
            text += f'namespace {space} {{\n#include "{files[-1][0]}"\n}}\n'
    return names, Lowered(text, tuple(files))


def _words(dtype: str) -> int:
    return dtypes.SIZES[dtype] // _WORD_BYTES


def _constants(steps: Sequence[Typed]) -> dict[int, int]:
    """By step, its first word in the kernel's argument. Those with no room are compiled in."""
    found, used = {}, 0
    for number, (what, _, dtype) in enumerate(steps):
        if isinstance(what, float) and used + _words(dtype) <= CONSTANT_WORDS:
            found[number], used = used, used + _words(dtype)
    return found


@functools.lru_cache(maxsize=256)
def constant_words(graph: Graph, real: str) -> tuple[int, ...]:
    """For `Call.constants`."""
    steps = infer(graph, real)
    with np.errstate(over="ignore"):
        values = [np.array(steps[i].what, steps[i].dtype).tobytes() for i in _constants(steps)]
    return tuple(np.frombuffer(b"".join(values), np.uint32).tolist())


@functools.lru_cache(maxsize=256)
def unconverted_operands(graph: Graph, real: str) -> Mapping[str, str]:
    """The arrays that the kernels read in their own types, because `real` would round them."""
    return {
        graph.operands[what - 1]: own
        for what, _, dtype in infer(graph, real)
        if isinstance(what, int) and dtype != real
        if isinstance(own := graph.operand_types[what - 1], str)
    }


def unpaired_operands(graph: Graph, real: str) -> int:
    """A bit for each one that is as wide as the product, and has its type."""
    unpaired = graph.arrays(paired=False) - set(unconverted_operands(graph, real))
    return sum(1 << i for i, name in enumerate(graph.operands) if name in unpaired)


def _application(name: str, number: int, graph: Graph, steps: Sequence[Typed]) -> str:
    pairs = zip(graph.steps[number].inputs, steps[number].takes, strict=True)
    inputs = (f"x{i}" if steps[i].dtype == dtype else f"{_CPP[dtype]}(x{i})" for i, dtype in pairs)
    return f"{name}({', '.join(inputs)})"


class _Chains:
    """Writes the scalar functions between the visitor nodes.

    Few steps get a node, since CUTLASS's visitor graph is nested templates, and nvcc takes long to
    expand each. A node's value has the type `real`, so each chain computes its own wider values.
    """

    def __init__(self, graph: Graph, real: str) -> None:
        self._graph, self._real, self.steps = graph, real, infer(graph, real)
        self.names, self.lowered = _functions(self.steps)
        self._constants = _constants(self.steps)
        own_types = unconverted_operands(graph, real)
        self.unconverted = {  # by step
            number: own_types[name]
            for number, (what, *_) in enumerate(self.steps)
            if isinstance(what, int) and what and (name := graph.operands[what - 1]) in own_types
        }
        roots = graph.result, *(output.step for output in graph.outputs)
        self.nodes = {root for root in roots if root is not None}
        for number, step in enumerate(graph.steps):
            if not self.is_scalar(number):
                self.nodes.update((number, *step.inputs))

    def is_scalar(self, number: int) -> bool:
        """Whether a chain can compute the step, for one entry at a time."""
        what, _, dtype = self.steps[number]
        if isinstance(what, float) or dtype != self._real or number in self.unconverted:
            return True
        if isinstance(what, int):
            return False
        return not what.is_visitor and what not in (ROW, COLUMN, EVEN, ODD)

    def function(self, last: int) -> tuple[str, list[_Source]]:
        """The function that computes step `last`, and the nodes whose values it takes."""
        lines, parameters, needed = list[str](), dict[_Source, str](), {last}
        for number in range(last, -1, -1):
            if number not in needed:
                continue
            what, _, dtype = self.steps[number]
            if own := self.unconverted.get(number):
                words = {(number, i): f"x{number}_{i}" for i in range(_words(own))}
                parameters = words | parameters
                value = f"tsr::from_words<{_CPP[own]}>({', '.join(words.values())})"
            elif number in self.nodes and number != last and dtype == self._real:
                parameters = {(number, -1): f"x{number}"} | parameters
                continue
            elif isinstance(what, Function):
                value = _application(self.names[what], number, self._graph, self.steps)
                needed.update(self._graph.steps[number].inputs)
            elif isinstance(what, int):
                value = f"call.operands[{what - 1}].value"
            elif number in self._constants:
                value = f"tsr::constant<{_CPP[dtype]}, {self._constants[number]}>(call)"
            else:
                value = f"__longlong_as_double({_bits(what)})"
            lines.append(f"  {_CPP[dtype]} const x{number} = {value};\n")
        declared = ["tsr::Call const& call", *(f"tsr::Real {x}" for x in parameters.values())]
        body = f"{''.join(reversed(lines))}  return x{last};\n"
        return f"static TSR_DEVICE tsr::Real of({', '.join(declared)}) {{\n{body}}}", [*parameters]


def _cpp(flag: bool) -> str:
    return str(flag).lower()


def _output_node(index: int, output: Output) -> str:
    if output.per == "entry":
        return f"tsr::Store<{index}, {_cpp(output.paired)}>"
    reduction = f"tsr::reductions::{output.reduction.capitalize()}"
    per = f"tsr::Per::k{output.per.capitalize()}"
    return f"tsr::Reduce<{index}, {_cpp(output.paired)}, {reduction}, {per}>"


def epilogue(graph: Graph, real: str, on_tensor_cores: bool) -> Lowered:
    chains = _Chains(graph, real)
    text, files, _ = chains.lowered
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
    places, words = dict[int, int](), dict[_Source, int]()
    for number, (what, inputs, paired) in enumerate(graph.steps):
        if isinstance(what, int) and (own := chains.unconverted.get(number)):
            load = f"tsr::LoadWord<{what - 1}, {_cpp(paired)}, {_CPP[own]}"
            words |= {(number, i): add(f"{load}, {i}>") for i in range(_words(own))}
        if number not in chains.nodes:
            continue
        if chains.is_scalar(number):
            function, sources = chains.function(number)
            text += f"struct Chain{number} {{ {function} }};\n"
            taken = (words[x] if x in words else places[x[0]] for x in sources)
            place = add(f"tsr::Compute<Chain{number}>", *taken)
        elif not isinstance(what, Function):
            place = add(f"tsr::LoadOperand<{what - 1}, {_cpp(paired)}>") if what else first
        elif what in (ROW, COLUMN):
            place = add(f"tsr::Position<{_cpp(paired)}, {_cpp(what == ROW)}>")
        elif what == EVEN:
            place = places[inputs[0]]
        else:
            name = "tsr::Odd" if what == ODD else chains.names[what]
            place = add(name, *(places[i] for i in inputs))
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
    steps = infer(graph, "float64")
    names, (text, files, _) = _functions(steps)
    text += (
        "struct Judge {\n  static TSR_DEVICE tsr::scoring::Verdict judge(\n"
        "      tsr::ScoreParams const& params, tsr::scoring::TileStats const& tile) {\n"
    )
    for number, (what, _, dtype) in enumerate(steps):
        if isinstance(what, float):
            value = f"__longlong_as_double({_bits(what)})"
        elif isinstance(what, int):
            value = f"tile.{TileStats._fields[what]}"
        else:
            value = _application(names[what], number, graph, steps)
        text += f"    {_CPP[dtype]} const x{number} = {value};\n"
    result = f"double(x{graph.result})"
    text += f"    return {{{result}, {result} <= params.tolerance.tau}};\n  }}\n}};\n"
    return Lowered(text, files)
