"""A stand-in for the CUDA driver, which notes what each launch is given."""

import ctypes
import functools
import struct
from types import SimpleNamespace
from typing import NamedTuple

from cuda.bindings import driver as cu

from tsr_cutlass._runtime import abi, driver, executable, launch
from tsr_cutlass._runtime.program import MAP_BYTES

SUCCESS = (cu.CUresult.CUDA_SUCCESS,)
PDL = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION


class Gpu:
    number, name, capability, sms = 0, "stand-in", 90, 132

    def is_current(self):
        return True

    def is_ordinary(self, stream):
        return True


class Seen(NamedTuple):
    kernel: object
    grid: tuple
    threads: int
    shared_bytes: int
    stream: int
    pdl: bool
    cluster: int
    parameters: bytes
    maps: list  # each one's address, dimensions, strides, box, and codes of type and swizzle


def _attributes(config):
    """The bindings list only those that were set through them. The numbers are cuda.h's."""
    start = ctypes.c_uint64.from_address(config.getPtr() + 40).value
    return [cu.CUlaunchAttribute(_ptr=start + 72 * i) for i in range(config.numAttrs)]


def install(monkeypatch):
    """The result has the `launches`, and counts the tensor maps `encoded` and `replaced`."""
    noted = SimpleNamespace(launches=[], encoded=0, replaced=0)
    kernels, sizes, gpu = [], {}, Gpu()

    def encode(dtype, rank, address, dims, strides, box, steps, interleave, swizzle, to_l2, fill):
        assert int(rank) == len(dims) and address and not address % 16
        assert [*map(int, steps)] == [1] * len(dims) and not (interleave or fill)
        numbers = [address, *map(int, (*dims, *strides, *box, dtype, swizzle))]
        made = cu.CUtensorMap()
        data = struct.pack(f"{len(numbers)}Q", *numbers).ljust(MAP_BYTES, b"\0")
        ctypes.memmove(made.getPtr(), data, MAP_BYTES)
        noted.encoded += 1
        return *SUCCESS, made

    def replace_address(tensor_map, address):
        assert address and not (address % 16 or tensor_map.getPtr() % 64)
        ctypes.c_uint64.from_address(tensor_map.getPtr()).value = address
        noted.replaced += 1
        return SUCCESS

    def function(_, kernel):
        kernels.append(kernel)
        return cu.CUfunction(len(kernels))

    def launcher(gpu, addresses, numbers, forms):
        sizes.update(
            {kernel: (abi.shape_of(params).size, maps) for kernel, params, maps, _ in forms}
        )
        return executable._Launcher(gpu, addresses, numbers, forms)

    def launch_kernel(config, handle, arguments, extra):
        kernel, attributes = kernels[int(handle) - 1], _attributes(config)
        (size, count), (params, maps) = sizes[kernel], (ctypes.c_uint64 * 2).from_address(arguments)
        words = struct.iter_unpack("16Q", ctypes.string_at(maps, MAP_BYTES * count))
        seen = Seen(
            kernel,
            (config.gridDimX, config.gridDimY, config.gridDimZ),
            config.blockDimX * config.blockDimY * config.blockDimZ,
            config.sharedMemBytes,
            int(config.hStream),
            any(x.value.programmaticStreamSerializationAllowed for x in attributes if x.id == PDL),
            next((x.value.clusterDim.x for x in attributes if x.id != PDL), 1),
            ctypes.string_at(params, size),
            [[x for x in own if x] for own in words],
        )
        noted.launches.append(seen)
        return SUCCESS

    monkeypatch.setattr(driver, "gpu", lambda _: gpu)
    monkeypatch.setattr(driver, "capture_of", lambda _: None)
    monkeypatch.setattr(launch, "load", lambda _: None)
    monkeypatch.setattr(launch, "function", function)
    monkeypatch.setattr(executable, "_launcher", functools.cache(launcher))
    monkeypatch.setattr(cu, "cuTensorMapEncodeTiled", encode)
    monkeypatch.setattr(cu, "cuTensorMapReplaceAddress", replace_address)
    monkeypatch.setattr(cu, "cuOccupancyMaxPotentialClusterSize", lambda *_: (*SUCCESS, 8))
    monkeypatch.setattr(cu, "cuLaunchKernelEx", launch_kernel)
    return noted
