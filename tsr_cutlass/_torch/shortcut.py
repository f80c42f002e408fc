"""Builds and drives shortcut.cpp, which hands calls back to PyTorch without entering Python.

A dispatcher kernel in Python adds over half to a small call's host time, even if it does nothing.
So for products and convolutions, a C++ kernel runs first, and calls the Python one only if the
library might take the call. It changes no result, and no count of a valid call. If it cannot be
built, the Python kernels see every call.
"""

import ctypes
import functools
import hashlib
import itertools
import platform
import shutil
import subprocess
import sys
from collections.abc import Container
from pathlib import Path
from typing import Any

import torch

from .._runtime.jit import cache
from ..errors import BuildError
from . import convolution, hand_back, internals, products, summary
from .policy import Policy

SOURCE = Path(__file__).with_suffix(".cpp")
_BINARY = "shortcut.so"
# _KINDS and _REASONS are in the order of the enums in shortcut.cpp.
_KINDS = {"products": products.FORMS, "convolution": convolution.OPERATORS}
OPERATORS = {operator for own in _KINDS.values() for operator in own}
_TYPES = torch.float64, torch.float16, torch.bfloat16
_LASTING = summary.SOONER, summary.NO_GAIN, summary.NOT_HOPPER  # the same whenever a call repeats
_REASONS = *_LASTING, convolution.GROUPED, convolution.IN_TF32, *map(summary.of_type, _TYPES)


def _hash(policy: Policy) -> ctypes.c_size_t:
    plan = policy.plan
    return ctypes.c_size_t(hash((policy.hands_back, plan.tau, plan.atol, plan.recovery)))


class Shortcut:
    def __init__(self, path: Path) -> None:
        self._native = ctypes.PyDLL(str(path))

    def cover(self, library: torch.library.Library, operators: Container[Any]) -> None:
        """Register the C++ kernel over the library's own, until the library is unregistered."""
        for kind, own in enumerate(_KINDS.values()):
            for operator in (x for x in own if x in operators):
                self._native.cover(kind, *map(str.encode, internals.name_and_overload(operator)))
        internals.when_unregistered(library, self._native.uncover)

    def follow(self, policy: Policy | None) -> None:
        key = policy.dispatch_key if policy else "Undefined"
        size = hand_back.LEAST_SIZE if policy and policy.hands_back else 0
        self._native.configure(key.encode(), policy and _hash(policy), ctypes.c_double(size))

    def remember(self, policy: Policy, reason: str) -> None:
        """Called by a Python kernel as it hands a call back, so that C++ does so next time."""
        if reason in _LASTING and policy.current_plan() is policy.plan:
            self._native.remember(_hash(policy), _LASTING.index(reason))

    def move_counts(self, policy: Policy) -> None:
        """Add the calls that went back since the last time to the policy's counts."""
        found = (ctypes.c_double * 2)()
        for (i, kind), (j, reason) in itertools.product(enumerate(_KINDS), enumerate(_REASONS)):
            self._native.take_counts(i, j, found)
            if any(found):
                policy.count(kind, reason, *found)


def _compile(entry: Path, folder: Path) -> None:
    """A failure is kept, or every process would wait for it again."""
    version = subprocess.run(["g++", "-dumpfullversion"], capture_output=True, text=True).stdout
    log = Path(f"{entry}-g++{version.strip()}.log")
    if not log.exists():
        print(f"tsr_cutlass: building shortcut for PyTorch {torch.__version__}", file=sys.stderr)
        home = Path(torch.__file__).parent
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"
        command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", abi, f"-I{home}/include"]
        command += [str(SOURCE), "-o", _BINARY, f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
        if not (done := subprocess.run(command, cwd=folder, capture_output=True)).returncode:
            return
        log.write_bytes(done.stderr)
    raise BuildError(f"g++ failed. Its errors are in {log}: delete that to try again")


@functools.cache
def load() -> Shortcut | None:
    """From the kernel cache. `cpp_extension.load` would need a compiler in every process."""
    inputs = SOURCE.read_bytes(), torch.version.git_version, platform.machine()
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]
    entry = cache.root() / "torch" / f"shortcut-{torch.__version__}-{digest}"
    try:
        if not cache.is_whole(entry):
            if not shutil.which("g++"):
                return None
            cache.fill(entry, functools.partial(_compile, entry))
        return Shortcut(entry / _BINARY)
    except (BuildError, OSError) as error:
        print(f"tsr_cutlass: small calls will take more host time: {error}", file=sys.stderr)
        return None
