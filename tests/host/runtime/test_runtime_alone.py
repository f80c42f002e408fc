"""An operation that is not a GEMM builds, caches, binds and launches with the runtime alone."""

import struct
from typing import NamedTuple

import fake_driver
import pytest
from fake_driver import Seen

from tsr_cutlass._runtime import abi, driver, eviction
from tsr_cutlass._runtime.executable import Executable
from tsr_cutlass._runtime.jit import build, cache
from tsr_cutlass._runtime.jit.source import Source, build_of
from tsr_cutlass._runtime.program import Kernel, Launch, Program, TiledMap
from tsr_cutlass._runtime.target import Target
from tsr_cutlass._runtime.workspace import Workspace, symbol

STREAM, X, WORKSPACE = 77, 1 << 40, 1 << 41
FLOAT32, SWIZZLE_128B = 7, 3  # as cuda.h numbers them
BODY = """extern "C" __global__ void scale(tsr::Scale p) {
  int i = blockIdx.x * tsr::kThreads + threadIdx.x;
  if (i < p.n) p.to[i] = p.factor * p.source[i];
}"""


class Scale(NamedTuple):
    source: abi.Floats
    to: abi.Floats
    factor: abi.Number
    n: abi.Int


SOURCE = Source(["abi.cuh"], [Scale], {"THREADS": 128})
KERNEL = Kernel(build_of("scale", Target.of(90, "auto"), SOURCE, BODY), "scale", 128, 1024)


def scale_twice(n):
    """Its slots are x, the workspace and the factor."""
    x, workspace, factor = symbol(0), Workspace(symbol(1)), symbol(2)
    workspace.take("unused", 4)
    copy = workspace.take("copy", 4 * n)
    tiled = TiledMap(x + 16, "float32", (n, 3), (4096,), (32, 1))
    launches = (
        Launch(KERNEL, (n // 128, 1), Scale(x, copy, factor, n), (tiled, None)),
        Launch(KERNEL, (n // 128, 2), Scale(copy, x - 8, factor, n), (None, None), cluster=2),
    )
    return Executable(driver.gpu(0), Program(launches, (), workspace.size), addresses=2, numbers=1)


@pytest.fixture
def noted(monkeypatch):
    return fake_driver.install(monkeypatch)


@pytest.mark.nvcc
def test_its_kernel_compiles(tmp_path, monkeypatch):
    monkeypatch.setenv("TSR_CUTLASS_CACHE", str(tmp_path))
    (folder,) = build.ensure([KERNEL.build]).values()
    assert b"scale" in (folder / cache.BINARY).read_bytes()


def test_each_call_binds_its_own_addresses_and_scalars(noted):
    executables = {n: scale_twice(n) for n in (256, 1024)}
    for n, x, factor in (256, X, 0.5), (1024, X + 512, -3.0), (256, X + 64, 2.0):
        noted.launches.clear()
        executables[n].run((x, WORKSPACE, factor), STREAM)
        first, second = (
            struct.pack("QQdi4x", *addresses, factor, n)
            for addresses in ((x, WORKSPACE + 256), (WORKSPACE + 256, x - 8))
        )
        maps = [[x + 16, n, 3, 4096, 32, 1, FLOAT32, SWIZZLE_128B], []]
        assert noted.launches == [
            Seen(KERNEL, (n // 128, 1, 1), 128, 1024, STREAM, False, 1, first, maps),
            Seen(KERNEL, (n // 128, 2, 1), 128, 1024, STREAM, True, 2, second, [[], []]),
        ]


def test_a_tensor_map_is_encoded_once_and_changed_only_when_its_array_moves(noted):
    own, other = scale_twice(256), scale_twice(512)

    def driver_calls(executable, x):
        noted.encoded = noted.replaced = 0
        executable.run((x, WORKSPACE, 1.0), STREAM)
        return noted.encoded, noted.replaced

    assert driver_calls(own, X) == driver_calls(other, X + 32) == (1, 0)
    assert driver_calls(own, X) == (0, 0)
    assert driver_calls(own, X + 16) == driver_calls(own, X) == (0, 1)


def test_a_cycle_of_shapes_that_does_not_fit_the_cache_loses_only_some(monkeypatch):
    monkeypatch.setattr(eviction, "MOST_KEPT", 50)
    kept = eviction.RandomCache()
    for _ in range(3):
        hits = 0
        for n in range(60):
            hits += kept.get(n) is not None
            assert kept.setdefault(n, str(n)) == str(n)
        assert len(kept) == 50
    assert hits >= 30
