"""The NumPy backend's routes. It has no GPU to fill, so it takes the plainest that applies."""

from ..._runtime.target import HOPPER, Target
from .. import bound, summation
from ..first_pass import first_pass
from ..mainloops.split_k import SplitK
from ..options import Options
from ..problem import Problem
from ..recovery import fp32, fp64
from ..routes import Route
from ..routes.direct import Direct
from ..routes.first_pass import FirstPass
from ..routes.query import Query
from ..routes.split import Split

TARGET = Target(HOPPER, "sm90")  # the GPU whose engines and error bound it follows


def choose(problem: Problem, options: Options) -> Route:
    query, k = Query.of(problem, options, TARGET), problem.extents[2]
    if not query.may_cast:
        wide = options.may_use_fp64(problem.arithmetic)
        engine, block = (fp64.ENGINE, fp64.BLOCK) if wide else (fp32.ENGINE, fp32.GROUPED)
        return Direct(engine, block, SplitK(1, k), query.is_shallow)
    if options.recovers_all:
        return Split(SplitK(1, k), query.engines)
    order = summation.choose(k, bound.truncation(TARGET))
    schedule = first_pass.Schedule(first_pass.shipped(TARGET)[0], bound.TILE, order, 0, 0)
    return FirstPass.of(query, schedule, SplitK(1, k))
