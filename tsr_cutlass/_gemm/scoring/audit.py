"""For a report: which recovered tiles are not sure to meet the tolerance."""

from typing import NamedTuple

from ..._runtime.abi import Bytes, Int
from ..._runtime.layout import ceil_div
from ..._runtime.program import Kernel, Launch
from ..._runtime.structs import Matrix
from ..._runtime.target import Target
from ..._runtime.workspace import Workspace
from .. import builds
from ..arguments import UTILITY_THREADS
from ..bands import Band, Part
from ..bound import TILE
from ..cast.cast import ABSENT
from ..recovery import ACCEPTED
from ..work import Work
from . import score


class AuditParams(NamedTuple):
    base: score.Judged
    exact_a: Matrix
    exact_b: Matrix
    band: Band  # the tiles that it takes
    raw: Matrix  # the band's. If null, it skips the tiles that it would have to read there
    unmet: Bytes  # per tile
    sole_engine: Int  # where no tile is scored
    stacked_rows: Int  # as Work has it
    raw_only: Int  # it skips all others


@builds.cached
def kernel(target: Target) -> Kernel:
    build = builds.plain("audit", target, score.source(["audit.cuh"], AuditParams, {}))
    return Kernel(build, "audit", UTILITY_THREADS)


def _tiles(work: Work, band: Band) -> int:
    """The report's that reach into the band. It has a tile for each stacked matrix."""
    height, product = work.stacked_rows or TILE, band.base
    down = ceil_div(band.first_row + product.m, height) - band.first_row // height
    return product.batch.size * down * product.tiles_across


def nbytes(work: Work) -> int:
    return _tiles(work, Band(work.product))


def place(work: Work, workspace: Workspace) -> int:
    """Room for its verdicts. Null if there is no report, or no tolerance to meet."""
    wanted = work.wants_report and work.options.has_tolerance
    return workspace.take("unmet", nbytes(work)) if wanted else 0


def launches(
    work: Work, part: Part, unmet: int, judged: score.Judged | None, sole_engine: int = ACCEPTED
) -> list[Launch]:
    """`unmet` is what `place` gave. `judged` is None if no tile is scored."""
    if not unmet:
        return []
    judged = judged or score.Judged(work.gemm, score.tolerance(work), ABSENT, ABSENT)
    a, b, raw = (x.struct() for x in (*work.exact, part.work.raw))
    is_band = part.work is not work
    params = AuditParams(
        judged, a, b, part.band, raw, unmet, sole_engine, work.stacked_rows, is_band
    )
    return [Launch(kernel(work.target), (_tiles(work, part.band), 1), params)]
