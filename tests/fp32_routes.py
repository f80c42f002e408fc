"""Every way in which Tensor Cores give a product FP32's accuracy, and how a test forces each."""

from typing import NamedTuple

import pytest

from tsr_cutlass._gemm.mainloops.split_k import divided
from tsr_cutlass._gemm.recovery import bf16
from tsr_cutlass._gemm.routes import split
from tsr_cutlass._gemm.routes.direct import Direct
from tsr_cutlass._gemm.routes.fused_direct import FusedDirect


class Route(NamedTuple):
    kind: str
    slices: int = 1
    transposed: bool = False
    tau: float = 0


ROUTES = {
    "split": Route("scored"),
    "split_sliced": Route("scored", 3),
    "recovered": Route("scored", tau=1e-12),
    "split_fused": Route("fused"),
    "split_fused_b_sliced": Route("fused", 3, transposed=True),
    "bf16": Route("direct"),
    "bf16_sliced": Route("direct", 3),
}
ON_PARTS = pytest.mark.parametrize(
    "fp32_route", [name for name in ROUTES if not name.startswith("bf16")], indirect=True
)


def on_whole_tiles(route):
    """A planner for a direct route. It is not a short path, so reports name the engines."""

    def fastest(query):
        own = bf16.ENGINE, bf16.WHOLE_TILE, divided(query.stacked, route.slices), False
        return FusedDirect(*own, route.transposed) if route.kind == "fused" else Direct(*own)

    return fastest


def take(route, backend, force, monkeypatch):
    """Returns the plan's settings."""
    if route.kind == "fused" and backend == "sm80":
        pytest.skip("only Hopper fuses the conversion")
    if route.kind == "scored":
        if route.slices > 1 and backend == "numpy":
            pytest.skip("NumPy's split engine has no slices")
        force(route="scored")
        monkeypatch.setattr(split, "best_slices", lambda *_: route.slices)
    else:
        force(route=on_whole_tiles(route))
    return {"backend": backend, "tau": route.tau}
