"""Show the versions, the compilers, the GPUs, and where kernels and tuning are kept."""

import argparse
import collections
import importlib.metadata
import platform
import shutil
from collections.abc import Iterator

from .. import __version__
from .._gemm import tuning
from .._runtime.jit import cache, toolchain
from .._runtime.target import Target
from ..errors import BuildError, DeviceError
from .common import print_table

_PACKAGES = ("numpy", "nvidia-cutlass", "cuda-bindings", "cuda-core")
_NEEDS_HOST_COMPILER = "to build kernels, install a g++ that nvcc supports"


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments."""


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _compilers() -> Iterator[tuple[str, str]]:
    try:
        found = toolchain.find()
    except BuildError as error:
        yield "compiler", f"none: {error}"
        yield "host compiler", shutil.which("g++") or f"none: {_NEEDS_HOST_COMPILER}"
        return
    yield "compiler", f"nvcc {found.version}, {found.nvcc}"
    reason = toolchain.why_no_host_compiler(found.nvcc)
    yield (
        "host compiler",
        f"none ({reason}): {_NEEDS_HOST_COMPILER}" if reason else "works with nvcc",
    )


def _gpus() -> Iterator[tuple[str, str]]:
    from .._runtime import driver

    if reason := driver.why_no_gpu():
        yield "GPU", f"none ({reason}): host arrays use the numpy backend"
        return
    yield "driver", f"CUDA {driver.version()}"
    for number in range(driver.device_count()):
        try:
            gpu = driver.gpu(number)
            target = Target.of(gpu.capability, "auto", gpu.sms, gpu.name)
        except DeviceError as error:
            yield f"GPU {number}", f"unusable: {error}"
            continue
        yield (
            f"GPU {number}",
            f"{gpu.name}, sm_{gpu.capability}, {gpu.sms} SMs: {target.family} backend",
        )
        path = tuning.path_for(target)
        yield "", f"tuned in {path.name}" if path.is_file() else "not tuned"


def execute(arguments: argparse.Namespace) -> None:
    rows = [("tsr-cutlass", __version__), ("Python", platform.python_version())]
    rows += [(package, _version(package)) for package in _PACKAGES]
    rows.extend(_compilers())
    try:
        rows.extend(_gpus())
    except (DeviceError, ImportError) as error:
        rows.append(("GPU", f"unusable: {error}"))
    for (arch, nvcc), count in sorted(collections.Counter(cache.packaged()).items()):
        usable = "" if toolchain.suits_driver(nvcc) else ", which needs a newer driver"
        rows.append(("packaged", f"{count} builds for {arch}, from nvcc {nvcc}{usable}"))
    rows += [("kernel cache", str(cache.root())), ("tuning", str(tuning.root()))]
    print_table(rows, labels=2)
