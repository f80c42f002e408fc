"""Build the kernels ahead of their first use, and show their registers. Needs no GPU."""

import argparse
import dataclasses
import itertools
from pathlib import Path

from .._runtime import dtypes
from .._runtime.jit import build, cache
from .._runtime.target import Target
from ..epilogues import _ready
from ..epilogues._graph import MAX_OUTPUTS
from ..errors import BuildError
from ..plan import Plan
from .common import add_backend, print_table

_REALS = tuple(dtypes.COMPLEX_OF)
_TYPES = tuple(dict.fromkeys(_REALS + dtypes.OUT_DTYPES))
_EPILOGUES = {
    name: function
    for name, function in vars(_ready).items()
    if getattr(function, "__module__", None) == _ready.__name__
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        nargs="+",
        action="extend",
        help="such as sm_90 or sm_86 (default: the first GPU's, or sm_90 without one)",
    )
    add_backend(parser, numpy=False)
    parser.add_argument(
        "--epilogue",
        nargs="+",
        action="extend",
        choices=[*_EPILOGUES, "all"],
        metavar="NAME",
        help=f"ready-made epilogues to build as well: {', '.join(_EPILOGUES)} or all",
    )
    parser.add_argument(
        "--dtype",
        nargs="+",
        action="extend",
        choices=_TYPES,
        help="build only for float32 and these types of operand and out_dtype "
        "(default: all, but no out_dtype with an epilogue)",
    )
    parser.add_argument(
        "--export", type=Path, metavar="FOLDER", help="copy these kernels into a cache of their own"
    )
    parser.add_argument(
        "--fail-on-spill", action="store_true", help="fail if any kernel spills registers"
    )


def _builds(
    target: Target, epilogues: list[str], named_types: list[str] | None
) -> dict[build.Build, str]:
    """Each build once, with what sets it apart from the default plan's for float32."""
    from .._attention import kernels as attention
    from .._convolution import kernels as convolution
    from .._gemm import catalog
    from .._linalg import substitute
    from .._nearest import kernels as nearest

    types = tuple(x for x in _TYPES if not named_types or x in ("float32", *named_types))
    reals = [x for x in _REALS if x in types]
    stored = [None, *(x for x in dtypes.OUT_DTYPES if x in types)]
    plans = {("", x): Plan(out_dtype=x)._options for x in stored}
    plans["instability", None] = Plan(1, score="instability")._options
    for name in epilogues:
        function = _EPILOGUES[name]
        plans[name, None] = options = Plan(epilogue=function)._options
        graph = options.epilogue
        if named_types and graph.result is not None:
            plans |= {(name, x): Plan(epilogue=function, out_dtype=x)._options for x in stored}
        if len(graph.outputs) < MAX_OUTPUTS:  # there is room to keep the product
            training = dataclasses.replace(options, epilogue=graph.keeping_product())
            plans[f"{name} with gradients", None] = training

    variants: dict[build.Build, str] = {}
    for ((name, out_dtype), options), real in itertools.product(plans.items(), reals):
        words = name, real != "float32" and real, out_dtype and f"to {out_dtype}"
        for one in catalog.builds(target, options, (real,)):
            variants.setdefault(one, " ".join(word for word in words if word))
    for one in catalog.vector_builds(target, types):
        variants.setdefault(one, "16-bit operands")
    variants[substitute.kernel(target).build] = ""
    for operation in attention, convolution, nearest:
        variants |= dict.fromkeys(operation.builds(target), "")
    return variants


def execute(arguments: argparse.Namespace) -> None:
    from .._gemm.backends import inspection

    targets = [inspection.target_for(arch, arguments.backend) for arch in arguments.arch or [None]]
    named = arguments.epilogue or []
    variants: dict[build.Build, str] = {}
    for target in targets:
        variants |= _builds(target, list(_EPILOGUES) if "all" in named else named, arguments.dtype)
    folders = build.ensure(variants, this_compiler=True)
    rows, spilled = [["arch", "build", "variant", "registers", "spilled bytes"]], []
    for one, folder in folders.items():
        info = inspection.describe(folder)
        rows.append([one.arch, one.name, variants[one], str(info.registers), str(info.spill_bytes)])
        if info.spill_bytes:
            spilled.append(" ".join(rows[-1][:3]).strip())
    print_table(rows, labels=3)
    if spilled and arguments.fail_on_spill:
        raise BuildError(f"registers spill in {', '.join(spilled)}")
    if arguments.export:
        folders = {one: cache.export(path, arguments.export) for one, path in folders.items()}
    places = " and ".join(sorted({str(path.parents[1]) for path in folders.values()}))
    # With no compiler that will do, they are whichever were already built.
    compilers = " and ".join(sorted(set(map(cache.compiler_of, folders.values()))))
    print(f"\n{len(variants)} builds are ready in {places}, from nvcc {compilers}")
