"""Any operation can include a header of _device/, with nothing but the runtime's abi.cuh."""

from pathlib import Path

import pytest

import tsr_cutlass
from tsr_cutlass._runtime.jit import build, cache
from tsr_cutlass._runtime.jit.source import Source, build_of
from tsr_cutlass._runtime.target import Target

HEADERS = sorted((Path(tsr_cutlass.__file__).parent / "_device").glob("*.cuh"))


@pytest.mark.nvcc
@pytest.mark.parametrize("header", [x.name for x in HEADERS])
def test_it_compiles_alone(header):
    body = "TSR_KERNEL(nothing, 32)() { tsr::begin_kernel(); }\n"
    alone = build_of("alone", Target.of(90, "auto"), Source([header], uses_cutlass=True), body)
    (folder,) = build.ensure([alone]).values()
    assert b"nothing" in (folder / cache.BINARY).read_bytes()
