"""Every build that a plan can need."""

import itertools

from .._runtime.jit.build import Build
from .._runtime.program import Kernel
from .._runtime.target import Target
from . import recovery, tuning
from .builds import Epilogue
from .cast import cast, convert, parts
from .finish import final_reduction, finish, mirror, reduce_split_k
from .first_pass import first_pass, fused_pass
from .options import Options
from .recovery.fp32 import vector as fp32_vector
from .recovery.split import fused as split_fused
from .scoring import audit, score


def first_passes(target: Target, epilogue: Epilogue) -> list[Kernel]:
    configs = list(first_pass.shipped(target, first_pass.needs_narrow(epilogue)))
    if tuning.covers(epilogue):
        configs += tuning.winners(target).values()
    return [first_pass.kernel(target, epilogue, config) for config in configs]


def vector_builds(target: Target, types: tuple[str, ...]) -> list[Build]:
    """The matrix-vector kernel has a build for each pair of the types that it reads."""
    pairs = itertools.product([x for x in fp32_vector.TYPES if x in types], repeat=2)
    kernels = (x for pair in pairs for x in fp32_vector.kernels(target, *pair).values())
    return list(dict.fromkeys(kernel.build for kernel in kernels))


def builds(target: Target, options: Options, reals: tuple[str, ...] = ("float32",)) -> list[Build]:
    """For arithmetic in these types. Narrow operands may need `vector_builds` too."""
    kernels = [score.kernel(target, options.score)]
    kernels += [
        stage.kernel(target) for stage in (convert, reduce_split_k, final_reduction, mirror, audit)
    ]
    kernels += [parts.kernel(target, any_type) for any_type in (False, True)]
    for real in reals:
        epilogue = Epilogue.of(options, real)
        kernels += [*first_passes(target, epilogue), finish.kernel(target, epilogue)]
        for engine in recovery.TABLE:
            kernels += engine.kernels(target, epilogue)
    if target.family == "sm90":
        kernels += [split_fused.kernel(target), *fused_pass.kernels(target).values()]
    casts = [
        cast.build(target, mode, any_type) for mode in cast.MODES for any_type in (False, True)
    ]
    return list(dict.fromkeys([*casts, *(kernel.build for kernel in kernels)]))
