"""Describes a kernel as a build: a short stub around its header, and a recipe for the emitter."""

import functools
import importlib.metadata
import importlib.util
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._runtime import abi, dtypes, program, structs
from .._runtime.jit.build import MAIN, Build
from .._runtime.target import Target
from ..epilogues._graph import Graph
from ..errors import BuildError
from . import arguments, bound
from .finish import lowering
from .options import Options

CUTLASS_VERSION = "4.2.0.0"
_HERE = Path(__file__).parent
_FOLDERS = tuple(
    dict.fromkeys(
        path.parent
        for folder in (_HERE.parent / "_device", _HERE, _HERE.parent / "epilogues")
        for path in sorted(folder.rglob("*.cuh"))
    )
)
_NOTHING = lowering.Lowered("", ())
_CPP = {"float32": "float", "float64": "double", "float16": "__half", "bfloat16": "__nv_bfloat16"}

Recipe = dict[str, Any]  # one kernel, for emitter.py

cached = functools.lru_cache(maxsize=256)


class Source(NamedTuple):
    """A kernel's headers, and the structs and constants that they take from Python."""

    headers: Sequence[str]
    structs: Sequence[Any] = ()
    constants: Mapping[str, float] = {}
    files: tuple[tuple[str, str], ...] = ()  # further generated headers: (name, text)
    uses_cutlass: bool = False  # its headers, even with nothing emitted


# Users' C++ may call CUTLASS's activations and nodes without including them.
_FOR_USERS = "cutlass/epilogue/fusion/sm90_visitor_compute_tma_warpspecialized.hpp"


class Epilogue(NamedTuple):
    """All that the kernels which end in the visitor tree are built from."""

    graph: Graph
    real: str  # the type of its arithmetic
    stored: str

    @classmethod
    def of(cls, options: Options, real: str = "float32") -> "Epilogue":
        return cls(options.epilogue, real, options.out_dtype or real)


@functools.cache
def _cutlass() -> tuple[str, Path]:
    spec = importlib.util.find_spec("cutlass_library")
    found = importlib.metadata.version("nvidia-cutlass") if spec else "none"
    if not spec or not spec.origin or found != CUTLASS_VERSION:
        raise BuildError(
            f"pip install nvidia-cutlass=={CUTLASS_VERSION}: the one installed is {found}"
        )
    return found, Path(spec.origin).parent / "source" / "include"


def entry(name: str, bounds: str, job: Any, call: str, more: str = "") -> str:
    """A kernel that takes `job`, and `more` arguments."""
    return (
        f"TSR_KERNEL({name}, {bounds})(TSR_ARGUMENT(tsr::{job.__name__}) job{more}) {{ {call}; }}\n"
    )


def fits(kernel: str, shared_bytes: int) -> str:
    return (
        f'static_assert(sizeof({kernel}::SharedStorage) <= {shared_bytes}, "launch with more");\n'
    )


def plain(
    name: str,
    target: Target,
    source: Source,
    body: str = "",
    lowered: lowering.Lowered = _NOTHING,
    recipes: Sequence[Recipe] = (),
    real: str = "float32",
    prelude: str = "",
) -> Build:
    """With `recipes`, the CUTLASS Python interface emits those kernels ahead of `body`."""
    codes = {name: dtypes.CODES[name] for name in dtypes.IN_PRODUCTS}
    constants = abi.constants_of(bound) | abi.constants_of(arguments) | codes
    constants |= abi.constants_of(structs) | abi.constants_of(program)
    shared = abi.header({**constants, **source.constants}, (*arguments.SHARED, *source.structs))
    stub = prelude + "".join(f'#include "{x}"\n' for x in source.headers) + lowered.declarations
    files = (("abi.cuh", shared), *source.files, *lowered.files)
    if not recipes:
        libraries = (_cutlass(),) if source.uses_cutlass else ()
        return Build(name, target.arch, ((MAIN, stub + body), *files), _FOLDERS, libraries)
    recipe = json.dumps({"real": real, "steps": lowered.steps, "kernels": recipes})
    files = ((MAIN, f'{stub}#include "emitted.cuh"\n{body}'), ("recipe.json", recipe), *files)
    return Build(name, target.arch, files, _FOLDERS, (_cutlass(),), _HERE / "mainloops/emitter.py")


def fused(
    name: str,
    target: Target,
    source: Source,
    body: str,
    epilogue: Epilogue,
    recipes: Sequence[Recipe],
) -> Build:
    """A kernel that ends in the epilogue's visitor tree."""
    unpaired = lowering.unpaired_operands(epilogue.graph, epilogue.real)
    prelude = (
        "#include <cuda_bf16.h>\n#include <cuda_fp16.h>\n"
        f"namespace tsr {{\nusing Real = {_CPP[epilogue.real]};\n"
        f"using Stored = {_CPP[epilogue.stored]};\n"
        f"constexpr int kUnpairedOperands = {unpaired};\n}}\n"
    )
    source = source._replace(headers=[*source.headers, "nodes.cuh", "tile_norm.cuh"])
    on_tensor_cores = recipes[0]["family"] != "finish"
    lowered = lowering.epilogue(epilogue.graph, epilogue.real, on_tensor_cores)
    if lowered.files:
        source = source._replace(headers=[*source.headers, _FOR_USERS])
    return plain(name, target, source, body, lowered, recipes, epilogue.real, prelude)
