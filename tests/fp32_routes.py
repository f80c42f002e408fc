"""Every way in which Tensor Cores give a product FP32 grade, and how a test forces each."""

from typing import NamedTuple

import pytest
from planning import H100

from tsr_cutlass._gemm import costs
from tsr_cutlass._gemm.mainloops.slicing import divided
from tsr_cutlass._gemm.recovery import bf16
from tsr_cutlass._gemm.routes import direct_choice
from tsr_cutlass._gemm.routes.direct import Direct
from tsr_cutlass._gemm.routes.streamed import Streamed


class Route(NamedTuple):
    kind: str
    slices: int = 1
    streamed: Streamed | None = None
    tau: float = 0


ROUTES = {
    "split": Route("scored"),
    "split_sliced": Route("scored", 3),
    "recovered": Route("scored", tau=1e-12),
    "streamed": Route("direct", 1, Streamed(False)),
    "streamed_b_sliced": Route("direct", 3, Streamed(True)),
    "bf16": Route("direct"),
    "bf16_sliced": Route("direct", 3),
}
ON_PARTS = pytest.mark.parametrize(
    "fp32_route", [name for name in ROUTES if not name.startswith("bf16")], indirect=True
)


def take(route, backend, force, monkeypatch):
    """Returns the plan's settings. No route is a short path, so reports name the engines."""
    if route.streamed and backend == "sm80":
        pytest.skip("only Hopper streams")
    if route.kind == "scored":
        if route.slices > 1 and backend == "numpy":
            pytest.skip("NumPy's split engine has no slices")
        force(route="scored")
        monkeypatch.setattr(costs, "best_split_slices", lambda *_: route.slices)
    else:

        def candidates(problem, options, target):
            slicing = divided(problem, route.slices)
            return [(0, Direct(bf16.ENGINE, bf16.WHOLE_TILE, slicing, False, route.streamed))]

        force(route="direct", routed_for=H100)
        monkeypatch.setattr(direct_choice, "candidates", candidates)
    return {"backend": backend, "tau": route.tau}
