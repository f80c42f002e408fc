"""The direct route: one engine takes every tile, with no first pass and no scores."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..._runtime import dtypes
from ..._runtime.layout import Layout, ceil_div
from ..._runtime.program import Launch
from ..._runtime.workspace import Matrices, Workspace
from .. import bands, recovery
from ..arguments import TileList
from ..cast import cast
from ..finish import finish, gather
from ..mainloops.slicing import Slicing
from ..problem import Problem
from ..recovery import Engine, fp32, underflow
from ..recovery.engine import Block, Share
from ..scoring import audit, score
from ..work import Work
from .streamed import Streamed


class Direct(NamedTuple):
    engine: Engine
    block: Block
    slicing: Slicing
    is_short: bool  # it was chosen for its speed, and not because the plan allows nothing else
    streamed: Streamed | None = None  # if so, `engine` takes only what that gives up

    @property
    def label(self) -> str:
        """What a report calls its tiles."""
        return "short" if self.is_short and self.engine.sums == "float32" else self.engine.name

    @property
    def divides_k(self) -> bool:
        return self.slicing.slices > 1

    def _lay_out(self, problem: Problem, workspace: Workspace) -> int:
        """The address of the slices' sums."""
        (m, n, _), slices = problem.extents, self.slicing.slices
        nbytes = slices * problem.count * m * n * dtypes.SIZES["float64"]
        return workspace.take("slices", nbytes) if slices > 1 else 0

    def workspace_bytes(self, problem: Problem) -> int:
        self._lay_out(problem, workspace := Workspace(0))
        if self.streamed:
            self.streamed.lay_out(problem, workspace)
        return workspace.size

    def twin(
        self, a: np.ndarray, b: np.ndarray, context: underflow.Context
    ) -> tuple[np.ndarray, np.ndarray | int]:
        """Rows of A by rows of B transposed, in NumPy, and the codes of the tiles' engines."""
        count, depth = self.slicing
        slices = [slice(i * depth, (i + 1) * depth) for i in range(count)]
        if self.streamed:
            return self.streamed.twin(a, b, slices, context)
        parts = (self.engine.twin(a[..., k], b[..., k]) for k in slices)
        return sum(parts, np.zeros(())), recovery.code_of(self.engine)

    def _multiply(self, work: Work, workspace: Workspace) -> list[Launch]:
        to, address = work.raw, self._lay_out(work.problem, workspace)
        if address:
            to = Matrices(address, Layout.dense(work.raw.layout.shape, "float64"))
        share = Share(TileList(), to, self.slicing, self.block)
        if self.streamed:
            launches = self.streamed.launches(work, workspace, share)
        else:
            launches = [self.engine.launch(work, share)]
        if address:
            launches.append(gather.launch(work, to, self.slicing.slices))
        return launches

    def _parts(self, work: Work, workspace: Workspace) -> Iterable[bands.Part]:
        if not work.is_banded:
            return [bands.Part.whole(work)]
        entries = work.problem.count * work.problem.m * work.problem.n
        own = ceil_div(self.workspace_bytes(work.problem), entries)
        return bands.parts(work, bands.cut(work, audit.nbytes(work), own), workspace)

    def launches(self, work: Work, workspace: Workspace, wants_report: bool) -> list[Launch]:
        launches, unmet = [], audit.place(work, workspace, wants_report)
        is_shallow = fp32.is_one_chain(self.block, work.product.k)
        if is_shallow and finish.has_shallow(work.epilogue) and not unmet:
            return [finish.shallow_launch(work)]
        for part in self._parts(work, workspace):
            launches += self._multiply(part.work, workspace)
            if unmet:
                judged = score.Judged(work.gemm, score.tolerance(work), cast.ABSENT, cast.ABSENT)
                launches += audit.launches(work, part, judged, unmet, recovery.code_of(self.engine))
            launches += finish.launches(work, part, [TileList()])
        return launches
