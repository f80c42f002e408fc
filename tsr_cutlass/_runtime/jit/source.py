"""Writes a kernel's translation unit: a short stub around its headers."""

import functools
import importlib.metadata
import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import BuildError
from .. import abi, dtypes, program, structs
from ..target import Target
from .build import MAIN, Build

CUTLASS_VERSION = "4.2.0.0"
_DEVICE_HEADERS = Path(__file__).parents[2] / "_device"
# Every abi.cuh has these, for the headers in _device/. A build that reads other types than float32
# sets ANY_TYPE.
_STRUCTS = structs.Batch, structs.Matrix, structs.Flags
_CONSTANTS = {
    **abi.constants_of(vars(structs)),
    **abi.constants_of(vars(program)),
    **dtypes.CODES,
    "ANY_TYPE": 0,
}


class Source(NamedTuple):
    """A kernel's headers, and the structs and constants that they take from Python."""

    headers: Sequence[str]
    structs: Sequence[Any] = ()
    constants: Mapping[str, float] = {}
    files: tuple[tuple[str, str], ...] = ()  # further generated headers: (name, text)
    uses_cutlass: bool = False  # put CUTLASS on the include path


@functools.cache
def _cutlass() -> tuple[str, Path]:
    spec = importlib.util.find_spec("cutlass_library")
    found = importlib.metadata.version("nvidia-cutlass") if spec else "none"
    if not spec or not spec.origin or found != CUTLASS_VERSION:
        raise BuildError(
            f"pip install nvidia-cutlass=={CUTLASS_VERSION}: the one installed is {found}"
        )
    return found, Path(spec.origin).parent / "source" / "include"


def entry(name: str, bounds: str, params: Any, call: str, more: str = "") -> str:
    """A kernel with those launch bounds, whose arguments are `params` and then `more`."""
    arguments = f"TSR_ARGUMENT(tsr::{params.__name__}) params{more}"
    return f"TSR_KERNEL({name}, {bounds})({arguments}) {{ {call}; }}\n"


def fits(kernel: str, shared_bytes: int) -> str:
    """A compile-time check that the launch gives the kernel enough shared memory."""
    return (
        f'static_assert(sizeof({kernel}::SharedStorage) <= {shared_bytes}, "launch with more");\n'
    )


def build_of(
    name: str,
    target: Target,
    source: Source,
    body: str = "",
    folders: Sequence[Path] = (),
    prelude: str = "",
    generator: Path | None = None,
) -> Build:
    """The stub is `prelude`, the headers and then `body`. `folders` hold the operation's headers.

    The structs and constants are declared in abi.cuh.
    """
    declarations = abi.header({**_CONSTANTS, **source.constants}, (*_STRUCTS, *source.structs))
    stub = prelude + "".join(f'#include "{x}"\n' for x in source.headers) + body
    files = (MAIN, stub), ("abi.cuh", declarations), *source.files
    libraries = (_cutlass(),) if source.uses_cutlass else ()
    return Build(name, target.arch, files, (_DEVICE_HEADERS, *folders), libraries, generator)
