"""Kernel arguments, defined once.

A struct is a NamedTuple whose fields have the types below. This module packs it into bytes, and
writes it as C++ with every size and offset asserted. A first field named `base` becomes a C++ base.
"""

import functools
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

from .layout import round_up


class Scalar(NamedTuple):
    cpp: str
    code: str  # for the struct module
    is_late: bool = False  # holds a symbol, which each call replaces: see workspace.py
    points_to: Any = None  # a struct


class Length(NamedTuple):
    """Marks a tuple as a C++ array. Missing elements are zero."""

    elements: int


def pointer(to: Any) -> Scalar:
    """To a struct, or to a C++ type of that name."""
    if isinstance(to, str):
        return Scalar(f"{to}*", "Q", is_late=True)
    return Scalar(f"{to.__name__}*", "Q", is_late=True, points_to=to)


Byte = Annotated[int, Scalar("uint8_t", "B")]
Short = Annotated[int, Scalar("uint16_t", "H")]
Int = Annotated[int, Scalar("int", "i")]
Unsigned = Annotated[int, Scalar("unsigned", "I")]
Float = Annotated[float, Scalar("float", "f")]
Long = Annotated[int, Scalar("int64_t", "q")]
Double = Annotated[float, Scalar("double", "d")]
Number = Annotated[int, Scalar("double", "Q", is_late=True)]  # a double that each call supplies
Word = Annotated[int, Scalar("uint64_t", "Q", is_late=True)]  # likewise
Memory = Annotated[int, pointer("void")]
Bytes = Annotated[int, pointer("uint8_t")]
Ints = Annotated[int, pointer("int")]
Floats = Annotated[int, pointer("float")]
Doubles = Annotated[int, pointer("double")]


class Shape(NamedTuple):
    """How a value of some type lies in memory."""

    cpp: str
    size: int
    alignment: int
    scalars: tuple[tuple[int, Scalar], ...]  # all that it comes down to, with their offsets
    length: int = 0  # of an array
    element: Any = None  # an array's type of element
    structs: tuple[Any, ...] = ()  # that it is made of, each after its own members
    members: tuple[tuple[str, int, "Shape"], ...] = ()  # a struct's, with their offsets

    @property
    def late(self) -> tuple[int, ...]:
        """The offsets of its symbols."""
        return tuple(offset for offset, scalar in self.scalars if scalar.is_late)


def _array(kind: Any, length: int) -> Shape:
    element = shape_of(kind)
    size = length * element.size
    scalars = tuple((i + at, x) for i in range(0, size, element.size) for at, x in element.scalars)
    return Shape(element.cpp, size, element.alignment, scalars, length, kind, element.structs)


def _struct(kind: Any) -> Shape:
    members, size = [], 0
    hints = get_type_hints(kind, include_extras=True)
    for name in kind._fields:
        member = shape_of(hints[name])
        offset = round_up(size, member.alignment)
        members.append((name, offset, member))
        size = offset + member.size
    alignment = max(member.alignment for *_, member in members)
    scalars = tuple((offset + at, x) for _, offset, member in members for at, x in member.scalars)
    structs = (*(inner for *_, member in members for inner in member.structs), kind)
    size = round_up(size, alignment)
    return Shape(kind.__name__, size, alignment, scalars, 0, None, structs, tuple(members))


@functools.cache
def shape_of(kind: Any) -> Shape:
    if hasattr(kind, "_fields"):
        return _struct(kind)
    if get_origin(kind) is not Annotated:
        raise TypeError(f"{kind} has no C++ type: use one of those in abi.py")
    inner, mark = get_args(kind)
    if isinstance(mark, Length):
        return _array(get_args(inner)[0], mark.elements)
    size = struct.calcsize(f"={mark.code}")
    structs = shape_of(mark.points_to).structs if mark.points_to else ()
    return Shape(mark.cpp, size, size, ((0, mark),), structs=structs)


def _pack_array(shape: Shape) -> Callable[[Sequence[Any]], bytes]:
    """It leaves out the missing elements."""
    is_struct, code = hasattr(shape.element, "_fields"), shape.scalars[0][1].code
    pack_one = packer(shape.element) if is_struct else struct.Struct(f"={code}").pack

    def pack_all(values: Sequence[Any]) -> bytes:
        if len(values) > shape.length:
            raise TypeError(f"{len(values)} values do not fit in {shape.cpp}[{shape.length}]")
        return b"".join(map(pack_one, values))

    return pack_all


def _mistaken(value: Any, kind: Any) -> TypeError:
    return TypeError(f"a {type(value).__name__} was given for a {kind.__name__}")


@functools.cache
def packer(kind: Any) -> Callable[[Any], bytes]:
    """A function that unpacks the nested tuples and makes one call of `struct.pack`.

    It is written from the struct's definition, as dataclasses write `__init__`. Walking the fields
    in each call would take three times as long.
    """
    lines, arguments, codes = ["def pack(x):"], list[str](), "="
    scope: dict[str, Any] = {"mistaken": _mistaken}

    def visit(shape: Shape, name: str, offset: int) -> None:
        nonlocal codes
        codes += "x" * (offset - struct.calcsize(codes))
        if shape.members:
            scope[f"type_{name}"] = shape.structs[-1]
            names = [f"{name}_{i}" for i in range(len(shape.members))]
            lines.append(f"if type({name}) is not type_{name}: raise mistaken({name}, type_{name})")
            lines.append(f"{', '.join(names)}, = {name}")
            for own, (_, at, member) in zip(names, shape.members, strict=True):
                visit(member, own, offset + at)
        elif shape.length:
            scope[f"pack_{name}"] = _pack_array(shape)
            arguments.append(f"pack_{name}({name}) if {name} else b''")
            codes += f"{shape.size}s"  # which pads with zeros
        else:
            arguments.append(name)
            codes += shape.scalars[0][1].code

    visit(whole := shape_of(kind), "x", 0)
    scope["pack_all"] = struct.Struct(codes + "x" * (whole.size - struct.calcsize(codes))).pack
    exec("\n ".join([*lines, f"return pack_all({', '.join(arguments)})"]), scope)
    return scope["pack"]


def pack(value: Any) -> bytes:
    return packer(value.__class__)(value)


def _declare_struct(kind: Any) -> str:
    shape, head, body, checks = shape_of(kind), kind.__name__, "", ""
    for name, offset, member in shape.members:
        if name == "base" and offset == 0:
            head += f" : {member.cpp}"
            continue
        body += f"  {member.cpp} {name}{f'[{member.length}]' if member.length else ''};\n"
        checks += (
            f"static_assert(offsetof({shape.cpp}, {name}) == {offset} && "
            f"sizeof({shape.cpp}::{name}) == {member.size});\n"
        )
    checks += f"static_assert(sizeof({shape.cpp}) == {shape.size});\n"
    return f"struct {head} {{\n{body}}};\n{checks}\n"


def cpp_name(name: str) -> str:
    """CAST_DEPTH becomes kCastDepth."""
    return "k" + "".join(map(str.capitalize, name.split("_")))


def _declare_constant(name: str, x: float) -> str:
    if isinstance(x, float):
        return f"constexpr double {cpp_name(name)} = {x.hex()};\n"
    if not -(2**31) <= x < 2**32:  # nvcc would cut it short, with a warning at most
        raise ValueError(f"the constant {name} is {x}, which does not fit 32 bits")
    return f"constexpr {'int' if x < 2**24 else 'unsigned'} {cpp_name(name)} = {x};\n"


def constants_of(names: Mapping[str, Any]) -> dict[str, float]:
    """The public upper-case numbers among a module's `vars` or `globals`."""
    return {
        name: x
        for name, x in names.items()
        if name.isupper() and not name.startswith("_") and isinstance(x, int | float)
    }


def header(constants: Mapping[str, float], structs: Iterable[Any]) -> str:
    in_order = dict.fromkeys(inner for kind in structs for inner in shape_of(kind).structs)
    return (
        "// Written by abi.py, from the Python definitions of the same names.\n"
        "#pragma once\n#include <cstddef>\n#include <cstdint>\n"
        '#pragma GCC diagnostic ignored "-Winvalid-offsetof"\n'
        "#pragma nv_diag_suppress 1427  // offsetof in a struct that has a base\n"
        "namespace tsr {\n"
        + "".join(_declare_constant(name, x) for name, x in constants.items())
        + "".join(map(_declare_struct, in_order))
        + "}\n"
    )
