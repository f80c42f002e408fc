"""Finds an nvcc that knows the GPU, and whose kernels the driver loads."""

import functools
import glob
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ...errors import BuildError

MINIMUM = (12, 8)


@dataclass(frozen=True)
class Toolchain:
    nvcc: Path
    version: str


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


@functools.cache
def driver_major() -> int | None:
    """The newest major release of CUDA that the driver runs, or None with no driver.

    Asking does not start CUDA, so the process may still fork.
    """
    from cuda.bindings import driver as cu

    try:
        status, number = cu.cuDriverGetVersion()
    except (RuntimeError, OSError):
        return None
    return None if status or not number else number // 1000


def suits_driver(version: str) -> bool:
    """A cubin loads on any driver of its own major release, or of a later one."""
    major = driver_major()
    return major is None or numbers(version)[0] <= major


def _cure() -> str:
    if driver_major() == MINIMUM[0]:  # NVIDIA's wheels for CUDA 12 hold no nvcc
        source = "12.9 (conda install -c conda-forge cuda-nvcc=12.9)"
    else:
        source = '13, or the nvcc extra (pip install ".[nvcc]" in a clone of tsr_cutlass)'
    if named():  # no compiler that is installed would be looked at
        return (
            "TSR_CUTLASS_NVCC names it, so unset that or set it to another nvcc. If you have none, "
            f"install the CUDA toolkit {source}"
        )
    return f"install the CUDA toolkit {source}, or set TSR_CUTLASS_NVCC to its nvcc"


def _candidates() -> Iterator[Path]:
    """The user's own choices come first. The pathfinder looks in the wheels and in conda."""
    from cuda.pathfinder import find_nvidia_binary_utility

    if home := os.environ.get("CUDA_HOME"):
        yield Path(home, "bin", "nvcc")
    if on_path := shutil.which("nvcc"):
        yield Path(on_path)
    if installed := find_nvidia_binary_utility("nvcc"):
        yield Path(installed)
    yield Path("/usr/local/cuda/bin/nvcc")
    yield from map(Path, sorted(glob.glob("/usr/local/cuda-*/bin/nvcc"), key=numbers, reverse=True))


class _UnfitError(Exception):
    """Why one compiler will not do."""


@functools.cache
def _ask(nvcc: Path, flag: str) -> str:
    try:
        return subprocess.run([nvcc, flag], capture_output=True, text=True).stdout
    except OSError as error:
        raise _UnfitError(f"cannot run the compiler {nvcc} ({error.strerror})") from None


def _probe(nvcc: Path, arch: str | None) -> Toolchain:
    if os.path.isdir(nvcc):  # running it would be said to lack permission
        raise _UnfitError(f"{nvcc} is a folder, not the program nvcc")
    if not (found := re.search(r"V(\d+\.\d+\.\d+)", _ask(nvcc, "--version"))):
        raise _UnfitError(f"{nvcc} does not report an nvcc version")
    version = found[1]
    if numbers(version) < MINIMUM:
        raise _UnfitError(f"{nvcc} is version {version}, older than {MINIMUM[0]}.{MINIMUM[1]}")
    if not suits_driver(version):
        raise _UnfitError(f"{nvcc} is version {version}, but the driver runs CUDA {driver_major()}")
    if arch and arch.removesuffix("a") not in _ask(nvcc, "--list-gpu-code").split():
        raise _UnfitError(f"{nvcc} is version {version}, which does not know {arch}")
    return Toolchain(nvcc, version)


def why_no_host_compiler(nvcc: Path) -> str:
    """Empty if nvcc finds a host compiler that it supports. Only nvcc knows which one it runs."""
    command = [str(nvcc), "-E", "-x", "cu", os.devnull]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    lines = done.stderr.splitlines() or [f"nvcc exited with status {done.returncode}"]
    return next((x for x in lines if "error" in x), lines[0]) if done.returncode else ""


def named() -> str | None:
    """The compiler that the user has named, which is then the only candidate."""
    return os.environ.get("TSR_CUTLASS_NVCC")


def find(arch: str | None = None) -> Toolchain:
    """The first compiler that will do, for `arch` if one is given."""
    if name := named():
        path = os.path.expanduser(name)
        candidates: Iterator[Path] = iter([Path(shutil.which(path) or path)])
    else:
        candidates = filter(Path.is_file, _candidates())
    reasons: dict[str, str] = {}  # by the file, which links may lead to several times
    for nvcc in candidates:
        try:
            return _probe(nvcc.absolute(), arch)
        except _UnfitError as error:
            reasons.setdefault(os.path.realpath(nvcc), str(error))
    raise BuildError(f"{'; '.join(reasons.values()) or 'nvcc was not found'}: {_cure()}")
