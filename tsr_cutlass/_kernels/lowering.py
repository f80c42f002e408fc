"""Turns a traced graph into C++: a visitor graph for an epilogue, a function for a score."""

import re
import struct
from typing import NamedTuple

from ..epilogues._graph import Function, Graph, TileStats

_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include.*$", re.MULTILINE)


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
    for function, _ in graph.steps:
        if not isinstance(function, Function) or function in names:
            continue
        space = f"user_{len(files)}" if function.source else "tsr::operations"
        names[function] = f"{space}::{function.name}"
        if function.source:
            files.append((f"{space}_{function.name}.cuh", _INCLUDE.sub("", function.source) + "\n"))
            text += "".join(f"{line}\n" for line in _INCLUDE.findall(function.source))
            text += f'namespace {space} {{\n#include "{files[-1][0]}"\n}}\n'
    return names, Lowered(text, tuple(files))


def epilogue(graph: Graph, on_tensor_cores: bool) -> Lowered:
    names, (text, files, _) = _functions(graph)
    steps: list[tuple[str, tuple[int, ...]]] = []

    def add(cpp: str, *inputs: int) -> int:
        distinct: list[int] = []
        for source in inputs:  # CUTLASS's graph has at most one edge between two nodes
            distinct.append(add("tsr::Node<tsr::Repeat>", source) if source in distinct else source)
        steps.append((cpp, tuple(distinct)))
        return len(steps) - 1

    if on_tensor_cores:
        first = add("tsr::Node<tsr::TileNorm>", add("tsr::Node<tsr::Linear>"))
    else:  # Repeat pads the identity's graph to the three nodes that CUTLASS needs
        first = add("tsr::Node<tsr::Repeat>", add("tsr::Node<tsr::Finished>"))
    places: list[int] = []
    for number, (what, inputs) in enumerate(graph.steps):
        if isinstance(what, float):
            places.append(add(f"tsr::Node<tsr::Constant<{_bits(what)}>>"))
        elif isinstance(what, int):
            places.append(add(f"tsr::Node<tsr::LoadOperand<{what - 1}>>") if what else first)
        elif what.is_visitor:
            places.append(add(f"tsr::Node<{names[what]}>", *(places[i] for i in inputs)))
        else:
            functor = f"Call{number}_{what.name}"
            text += (
                f"struct {functor} {{ template <class... T> TSR_DEVICE auto operator()(T... x) "
                f"const {{ return {names[what]}(x...); }} }};\n"
            )
            places.append(add(f"tsr::Compute<{functor}>", *(places[i] for i in inputs)))

    for index, output in enumerate(graph.outputs):
        flags = output.reduction == "max", output.per != "row", output.per != "column"
        reduce = f"Reduce<{index}, {', '.join(str(flag).lower() for flag in flags)}>"
        node = f"Store<{index}>" if output.per == "entry" else reduce
        add(f"tsr::Node<tsr::{node}>", places[output.step])
    # The graph must end in one node, so the last store waits for everything that has no user.
    used = {places[graph.result]}.union(*(inputs for _, inputs in steps))
    loose = [i for i in range(len(steps)) if i not in used]
    add("tsr::Node<tsr::Store<>>", places[graph.result], *loose)
    return Lowered(text, files, tuple(steps))


def score(graph: Graph) -> Lowered:
    """Defines `Judge`, for score.cuh."""
    names, (text, files, _) = _functions(graph)
    text += (
        "struct Judge {\n  static TSR_DEVICE tsr::scoring::Verdict judge(\n"
        "      tsr::Call const& call, tsr::scoring::TileStats const& tile) {\n"
    )
    for number, (what, inputs) in enumerate(graph.steps):
        if isinstance(what, float):
            value = f"__longlong_as_double({_bits(what)})"
        elif isinstance(what, int):
            value = f"tile.{TileStats._fields[what]}"
        else:
            value = f"{names[what]}({', '.join(f'x{i}' for i in inputs)})"
        text += f"    double const x{number} = {value};\n"
    return Lowered(
        f"{text}    return {{x{graph.result}, x{graph.result} <= call.tau}};\n  }}\n}};\n", files
    )
