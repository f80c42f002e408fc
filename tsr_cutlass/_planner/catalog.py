"""Every build that a plan can need."""

from .. import _engines
from .._engines import split_streamed
from .._jit.build import Build
from .._model.options import Options
from .._model.target import Target
from .._program.builds import Epilogue
from .._program.steps import Kernel
from .._scoring import audit, guard, score
from .._stages import cast, convert, finish, first_pass, fold, gather, mirror


def first_passes(target: Target, epilogue: Epilogue) -> list[Kernel]:
    configs = first_pass.shipped(target, first_pass.needs_narrow(epilogue))
    return [first_pass.kernel(target, epilogue, config) for config in configs]


def builds(target: Target, options: Options, reals: tuple[str, ...] = ("float32",)) -> list[Build]:
    """For results of these types, short of tuned configurations."""
    kernels = [score.kernel(target, options.score)]
    kernels += [stage.kernel(target) for stage in (convert, guard, gather, fold, mirror, audit)]
    for real in reals:
        epilogue = Epilogue.of(options, real)
        kernels += [*first_passes(target, epilogue), finish.kernel(target, epilogue)]
        for engine in _engines.by_cost():
            kernels += engine.kernels(target, epilogue)
    if target.family == "sm90":
        kernels.append(split_streamed.kernel(target))
    casts = [
        cast.build(target, mode, any_type) for mode in cast.MODES for any_type in (False, True)
    ]
    return list(dict.fromkeys([*casts, *(kernel.build for kernel in kernels)]))
