"""The engines, which each compute a tile at FP32's accuracy or better.

To add one, make a folder here with its launcher and its kernel, and add its row to TABLE. Its
rates go in costs.py, and its NumPy version in reference/engines.py.
"""

import functools

from ..._gpus import Peaks
from ..._runtime import abi
from ..options import Options
from . import bf16, fp32, fp64, split
from .engine import Engine, Hazard

__all__ = ["ACCEPTED", "TABLE", "Engine", "Hazard", "code_of", "header", "names", "serving"]

# Cheapest first, on an H100. A tile goes to the first engine that suits it.
TABLE = (split.ENGINE, bf16.ENGINE, fp32.ENGINE, fp64.ENGINE)
ACCEPTED = 0  # the code of a tile that the first pass keeps, which reports call "fp16"


@functools.cache
def _unbeaten(peaks: Peaks, *engines: Engine) -> tuple[Engine, ...]:
    return tuple(x for x in engines if not any(y.outdoes(x, peaks) for y in engines))


def serving(options: Options, real: str, peaks: Peaks) -> tuple[Engine, ...]:
    """The engines that take a plan's flagged tiles on a GPU with those peaks, cheapest first."""
    return _unbeaten(peaks, *[x for x in TABLE if x.serves(options, real)])


def names() -> list[str]:
    """By code."""
    return ["fp16", *(engine.name for engine in TABLE)]


def code_of(engine: Engine) -> int:
    return 1 + TABLE.index(engine)


def header() -> str:
    """The table in C++."""
    enumerators = [abi.cpp_name(f"{name}_engine") for name in names()]
    hazards = [f"{abi.cpp_name(str(x.name))} = {x.value}" for x in Hazard]
    rows = "".join(
        f"    case {enumerators[code_of(x)]}:\n"
        f"      return {{{x.error_bound.base.hex()}, {x.error_bound.growth.hex()}, "
        f"{x.error_bound.every}, {x.copes_with.value}, {str(x.on_fp16_parts).lower()}}};\n"
        for x in TABLE
    )
    return (
        "// Written from the table in recovery/__init__.py.\n"
        '#pragma once\n#include "gemm.cuh"\nnamespace tsr {\n'
        f"enum Engine {{ {', '.join(enumerators)}, kEngines }};\n"
        f"enum Hazard {{ {', '.join(hazards)} }};\n"
        "struct EngineRow {\n  double base, growth;\n  int every;\n  unsigned copes_with;\n"
        "  bool on_fp16_parts;\n};\n"
        f"TSR_DEVICE EngineRow row_of(int engine) {{\n  switch (engine) {{\n{rows}  }}\n"
        "  __trap();\n  __builtin_unreachable();\n}\n}\n"
    )
