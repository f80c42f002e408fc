"""The direct route: one engine takes every tile, with no cast and no scores."""

from typing import NamedTuple

from .. import _engines
from .._engines import Engine
from .._engines.engine import Block, Share
from .._engines.slicing import Slicing
from .._model.problem import Layout, Problem
from .._program.arguments import TileList
from .._program.memory import Matrices, Workspace
from .._program.steps import Step
from .._program.work import Work
from .._scoring import audit, score
from .._stages import cast, finish, gather


class Direct(NamedTuple):
    engine: Engine
    block: Block
    slicing: Slicing
    is_short: bool  # it was chosen for its speed, and not because the plan allows nothing else

    @property
    def label(self) -> str:
        """What a report calls its tiles."""
        return "short" if self.is_short and self.engine.sums == "float32" else self.engine.name

    def workspace_bytes(self, problem: Problem) -> int:
        if self.slicing.slices == 1:
            return 0
        m, n, _ = problem.extents
        return Layout.dense((self.slicing.slices, problem.count, m, n), "float64").nbytes

    def steps(self, work: Work, workspace: Workspace, wants_report: bool) -> list[Step]:
        to, gathering = work.raw, []
        if self.slicing.slices > 1:
            address = workspace.take("slices", self.workspace_bytes(work.problem))
            to = Matrices(address, Layout.dense(work.raw.layout.shape, "float64"))
            gathering = [gather.step(work, to, self.slicing.slices)]
        steps = [
            self.engine.step(work, Share(TileList(), to, self.slicing, self.block)),
            *gathering,
        ]
        if wants_report:
            judged = score.Judged(work.gemm, score.tolerance(work), cast.ABSENT, cast.ABSENT)
            steps += audit.steps(work, judged, workspace, _engines.code_of(self.engine))
        return steps + finish.steps(work, [TileList()])
