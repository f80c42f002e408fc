"""Python and C++ cannot disagree about a kernel's arguments."""

import re
import struct
from typing import Annotated, NamedTuple

import pytest

from tsr_cutlass._runtime import abi
from tsr_cutlass._runtime.jit import build
from tsr_cutlass.errors import BuildError


class Inner(NamedTuple):
    address: abi.Floats
    small: abi.Int


class Outer(NamedTuple):
    base: Inner
    extra: abi.Int = 7
    inners: Annotated[tuple[Inner, ...], abi.Length(2)] = ()
    number: abi.Number = 0


def compiled(header):
    source = '#include "abi.cuh"\nextern "C" __global__ void kernel(tsr::Outer) {}\n'
    return build.ensure(
        [build.Build("abi", "sm_80", ((build.MAIN, source), ("abi.cuh", header)), ())]
    )


def test_fields_are_packed_at_their_offsets():
    value = Outer(Inner(1, 2), inners=(Inner(3, 4),), number=5)
    assert abi.pack(value) == struct.pack("=Qi4xi4xQi4x16xQ", 1, 2, 7, 3, 4, 5)
    assert abi.shape_of(Outer).late == (0, 24, 40, 56)


def test_what_has_no_layout_is_refused():
    class Loose(NamedTuple):
        extra: int = 0

    with pytest.raises(TypeError, match=r"no C\+\+ type"):
        abi.header({}, [Loose])
    with pytest.raises(TypeError, match="do not fit"):
        abi.pack(Outer(Inner(1, 2), inners=(Inner(3, 4),) * 3))
    with pytest.raises(TypeError, match="Outer was given for a Inner"):
        abi.pack(Outer(Outer(Inner(1, 2))))


def test_every_field_is_declared_and_asserted():
    header = abi.header({}, [Outer])
    asserted = re.findall(r"offsetof\((\w+), (\w+)\)", header)
    expected = [(x.__name__, name) for x in (Inner, Outer) for name in x._fields if name != "base"]
    assert asserted == expected
    assert "struct Outer : Inner {\n  int extra;" in header


@pytest.mark.nvcc
@pytest.mark.parametrize(
    "drift", [("int extra;", "int first = 0;\nint extra;"), ("int small;", "short small;")]
)
def test_the_compiler_refuses_another_layout(drift, tmp_path, monkeypatch):
    monkeypatch.setenv("TSR_CUTLASS_CACHE", str(tmp_path))
    header = abi.header({}, [Outer])
    assert compiled(header)
    with pytest.raises(BuildError, match="static assertion"):
        compiled(header.replace(*drift))


@pytest.mark.parametrize(("last", "beyond"), [(2**32 - 1, 2**32), (-(2**31), -(2**31) - 1)])
def test_a_constant_that_does_not_fit_is_refused(last, beyond):
    assert f"kBig = {last};" in abi.header({"BIG": last}, [])
    with pytest.raises(ValueError, match=r"BIG .* does not fit 32 bits"):
        abi.header({"BIG": beyond}, [])
