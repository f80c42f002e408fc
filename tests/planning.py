"""Plans a GPU call on the host, and forces the planner's hand."""

import dataclasses
import math
from typing import NamedTuple

import gpu_models

from tsr_cutlass._gemm import assembly, routes, stacking, tuning
from tsr_cutlass._gemm.mainloops.split_k import SplitK
from tsr_cutlass._gemm.problem import analyse
from tsr_cutlass._gemm.reference import backend, planner
from tsr_cutlass._gemm.routes import direct, first_pass, split
from tsr_cutlass._runtime.layout import Layout
from tsr_cutlass._runtime.target import Target
from tsr_cutlass.plan import _cached_plan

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


class Buffer(NamedTuple):
    name: str
    offset: int
    nbytes: int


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
    buffers = [Buffer(*x) for x in program.buffers]
    return Planned(problem, route, program._replace(buffers=buffers))


def tuned_to(target, *shape):
    """What tuning has stored for this M, N, K and batch."""
    return tuning.winners(target).get(shape)


def launches(program):
    return [x.kernel.name for x in program.launches]


def _only(kind):
    """A planner that knows only those routes, wherever the product allows them."""

    def fastest(query):
        if not (query.may_cast or query.is_shallow):
            whole = SplitK(1, query.problem.extents[2])
            return dataclasses.replace(direct.whole_tiles(query), split_k=whole)
        if not query.may_cast or (kind == "direct" and not query.options.always_scores):
            return direct.offer(query._replace(must_cast=False), math.inf).route
        route = split if query.options.recovers_all else first_pass
        return route.offer(query._replace(must_cast=True), math.inf).route

    return fastest


def _planning_for(target):
    return lambda problem, options: routes.choose(problem, options, target)


_FASTEST, _ON_NUMPY = routes.fastest, planner.choose


class Forcing:
    """Patches the planners. Each call changes one or both of these, and keeps the other.

    route: "auto", "direct", "scored" (which casts both operands), or a function of a Query.
    routed_for: a target, whose route the NumPy backend then follows.
    """

    def __init__(self, monkeypatch):
        self._patch, self._route, self._target = monkeypatch.setattr, "auto", None

    def __call__(self, route=None, routed_for=None):
        route = self._route = route or self._route
        self._target = routed_for or self._target
        named = {"auto": _FASTEST, "direct": _only("direct"), "scored": _only("scored")}
        self._patch(routes, "fastest", named.get(route, route))
        target = self._target or (None if route in ("auto", "scored") else H100)
        self._patch(planner, "choose", _planning_for(target) if target else _ON_NUMPY)
        self._patch(backend, "follow", gpu_models.follow)
        _cached_plan.cache_clear()
