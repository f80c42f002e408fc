"""Builds of the GEMM's kernels, with the structs that they share and the epilogue's C++."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._runtime import abi
from .._runtime.jit.build import Build
from .._runtime.jit.source import Source, build_of
from .._runtime.target import Target
from ..epilogues._graph import Graph
from . import arguments, bound
from .finish import lowering
from .options import Options

_HERE = Path(__file__).parent
_FOLDERS = tuple(
    dict.fromkeys(
        path.parent
        for folder in (_HERE, _HERE.parent / "epilogues")
        for path in sorted(folder.rglob("*.cuh"))
    )
)
_NOTHING = lowering.Lowered("", ())
_CPP = {"float32": "float", "float64": "double", "float16": "__half", "bfloat16": "__nv_bfloat16"}

Recipe = dict[str, Any]  # one kernel, for emitter.py

cached = functools.lru_cache(maxsize=256)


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


def plain(
    name: str,
    target: Target,
    source: Source,
    body: str = "",
    lowered: lowering.Lowered = _NOTHING,
    recipes: Sequence[Recipe] = (),
    real: str = "float32",
    prelude: str = "",
    folders: Sequence[Path] = (),
) -> Build:
    """With `recipes`, the CUTLASS Python interface emits those kernels ahead of `body`.

    `folders` have the headers of another operation that builds on the GEMM's.
    """
    constants = {
        **abi.constants_of(vars(bound)),
        **abi.constants_of(vars(arguments)),
        **source.constants,
    }
    files, generator = (*source.files, *lowered.files), None
    if recipes:
        recipe = json.dumps({"real": real, "steps": lowered.steps, "kernels": recipes})
        files, generator = (("recipe.json", recipe), *files), _HERE / "mainloops/emitter.py"
        body = f'#include "emitted.cuh"\n{body}'
    structs, uses_cutlass = (
        (*arguments.SHARED, *source.structs),
        source.uses_cutlass or bool(recipes),
    )
    source = Source(source.headers, structs, constants, files, uses_cutlass)
    body, folders = lowered.declarations + body, (*_FOLDERS, *folders)
    return build_of(name, target, source, body, folders, prelude, generator)


def with_epilogue(
    name: str,
    target: Target,
    source: Source,
    body: str,
    epilogue: Epilogue,
    recipes: Sequence[Recipe],
    folders: Sequence[Path] = (),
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
    return plain(name, target, source, body, lowered, recipes, epilogue.real, prelude, folders)
