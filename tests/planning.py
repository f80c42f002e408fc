"""Plans a GPU call on the host."""

import dataclasses
from typing import NamedTuple

from tsr_cutlass._gemm import assembly, stacking, tuning
from tsr_cutlass._gemm.problem import analyse
from tsr_cutlass._gemm.routes import choice as routes
from tsr_cutlass._runtime.layout import Layout
from tsr_cutlass._runtime.target import Target

H100 = Target.of(90, "auto")
GEFORCE = Target.of(89, "auto", 128, "NVIDIA GeForce RTX 4090")
L40S = Target.of(89, "auto", 142, "NVIDIA L40S")
TARGETS = [
    H100,
    Target.of(90, "auto", sms=16),  # the smallest MIG slice
    Target.of(90, "sm80"),
    GEFORCE,
    *(
        Target.of(x, "auto", sms)
        for x, sms in ((80, 108), (86, 20), (87, 4), (89, 142), (100, 148), (120, 1))
    ),
]


class Planned(NamedTuple):
    problem: object
    route: object
    program: object


def planned(
    plan,
    target,
    m,
    n,
    k,
    batch=(),
    dtype="float32",
    b_dtype=None,
    cast=None,
    symmetric=False,
    tuned=None,
    **traits,
):
    options = plan._options
    layouts = {
        "A": Layout.dense((*batch, m, k), dtype),
        "B": Layout.dense((k, n), b_dtype or dtype),
    }
    problem = dataclasses.replace(
        analyse(layouts, options.out_dtype, options.epilogue), prepared=cast, symmetric=symmetric
    )
    problem = dataclasses.replace(problem, stack=stacking.height(problem, options, layouts))
    if options.epilogue.result is not None:
        layouts["out"] = problem.out
    route = routes.choose(problem, options, target, tuned)
    program = assembly.assemble(route, problem, options, target, layouts, assembly.Traits(**traits))
    return Planned(problem, route, program)


def tuned_to(target, *shape):
    """What tuning has stored for this M, N, K and batch."""
    return tuning.winners(target).get(shape)


def launches(program):
    return [step.kernel.name for step in program.launches]
