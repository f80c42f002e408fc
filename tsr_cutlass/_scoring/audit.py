"""For a report: which recovered tiles are not sure to meet the tolerance."""

from typing import NamedTuple

from .._engines import ACCEPTED
from .._model.target import Target
from .._program import builds
from .._program.abi import Bytes, Int
from .._program.arguments import UTILITY_THREADS, Matrix
from .._program.memory import Workspace
from .._program.steps import Kernel, Step
from .._program.work import Work
from . import score


class AuditJob(NamedTuple):
    base: score.Judged
    exact_a: Matrix
    exact_b: Matrix
    raw: Matrix
    unmet: Bytes  # per tile
    sole_engine: Int  # where no tile is scored
    stacked_rows: Int  # as Work has it


@builds.cached
def kernel(target: Target) -> Kernel:
    build = builds.plain("audit", target, score.source(["audit.cuh"], AuditJob, {}))
    return Kernel(build, "audit", UTILITY_THREADS)


def steps(
    work: Work, judged: score.Judged, workspace: Workspace, sole_engine: int = ACCEPTED
) -> list[Step]:
    """None if there is no tolerance to meet."""
    if not work.options.has_tolerance:
        return []
    a, b, raw = (x.struct() for x in (*work.exact, work.raw))
    tiles, rows = work.product.tiles, work.stacked_rows
    if rows:  # the report has a tile for each matrix
        tiles = work.problem.count * (work.product.m // rows) * work.product.tiles_across
    job = AuditJob(judged, a, b, raw, workspace.take("unmet", tiles), sole_engine, rows)
    return [Step(kernel(work.target), (tiles, 1), job)]
