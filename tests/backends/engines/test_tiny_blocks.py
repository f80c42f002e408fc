"""The FP32 engine's smallest blocks, which take batches of tiny matrices."""

import numpy as np
import pytest
from helpers import Reference, engines_of, normal
from planning import H100

from tsr_cutlass._gemm import routes
from tsr_cutlass._gemm.problem import analyse
from tsr_cutlass._runtime.layout import Layout


@pytest.mark.parametrize(
    ("m", "n", "k", "side"),
    [
        (3, 3, 3, 16),
        (15, 13, 70, 16),
        (32, 32, 32, 32),
        (30, 29, 45, 32),
    ],
)
@pytest.mark.release_for(place=["numpy-torch"])
def test_a_batch_of_tiny_matrices(place, force, m, n, k, side):
    force(route="auto", routed_for=H100)
    rng, plan, count = np.random.default_rng(0), place.plan(0), 1500
    a, b, c = (normal(rng, (count, *shape)) for shape in ((m, k), (k, n), (m, n)))
    problem = analyse(
        {name: Layout.dense(x.shape, "float32") for name, x in (("A", a), ("B", b))}, None
    )
    assert routes.choose(problem, plan._options, H100).block[:2] == (side, side)
    a[7, 1, 2] = np.inf
    for x, y, z in (a, b, c), (b.mT, a.mT, c.mT):
        d, report = plan.run_with_report(*place.put(x, y, z), alpha=-0.5, beta=3)
        Reference(x, y, z, alpha=-0.5, beta=3).check(place.get(d), report, tau=0)
        assert engines_of(report) == {"short"}
