"""How much too large results are on the whole, which a long iteration would add up."""

from collections.abc import Iterator

from torch import Tensor

from tsr_cutlass import Plan

from ..candidates import engines
from ..families import FAMILIES, NOT_FINITE, PLAIN, drawn
from ..inputs import Reference
from ..timing import Row

MOST_SLOPE = 2e-8  # in size, on Gaussian and uniform data
# On an H100 these take the split engine, its form with fused conversion, and the BF16 engine.
SHAPES = (2048, 2048, 2048), (256, 16384, 2048), (32, 2048, 2048)


def slope(d: Tensor, exact: Tensor) -> float:
    """Of the error against the exact product, by least squares."""
    return float(((d - exact) * exact).sum() / exact.square().sum())


def slopes() -> Iterator[Row]:
    plan = Plan(0)
    for name in (x for x in FAMILIES if x not in NOT_FINITE):
        for shape in SHAPES:
            reference = Reference(*drawn(name, *shape))
            d, report = plan.run_with_report(reference.a, reference.b)
            reference.check(d, 0)
            ours = slope(d, reference.exact)
            yield {
                "data": name,
                "M×N×K": "×".join(map(str, shape)),
                "tiles": engines(report),
                "slope": ours,
                "SGEMM's slope": slope(reference.a @ reference.b, reference.exact),
                "size at most": MOST_SLOPE if name in PLAIN else None,
                "met": abs(ours) <= MOST_SLOPE if name in PLAIN else None,
            }
