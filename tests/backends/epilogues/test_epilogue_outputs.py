"""Extra outputs at their edges. test_epilogues.py checks their values on every engine."""

import epilogue_cases as cases
import numpy as np
import pytest
from epilogue_cases import MIXED, M, N, layer, layer_operands, normal, placed, routes, run

from tsr_cutlass import Plan

pytestmark = pytest.mark.usefixtures("scored")


def test_they_hold_recovered_values_and_never_discarded_ones(backend):
    """The first pass's values on the recovered tiles are far off, and larger."""
    a, b = cases.mixed()
    discarded = Plan(np.inf, epilogue=placed, backend=backend).run(a, b, slope=0)[1]
    d, extras = run(MIXED, backend, placed, slope=0)
    cases.assert_reductions(extras, d)

    exact = a.astype(np.float64) @ b
    tiles, rows = cases.per_tile(np.maximum, exact), exact.sum(-1)
    for tile in (1, 1), (2, 2):
        assert abs(extras["max_tile"][tile] - tiles[tile]) < 1e-5
    changed = discarded["max_tile"] != extras["max_tile"]
    np.testing.assert_array_equal(changed, [[0, 0, 1], [0, 1, 1], [1, 1, 1]])
    assert (discarded["max_column"] > extras["max_column"]).any()
    errors = [np.linalg.norm((x["sum_row"] - rows)[256:]) for x in (extras, discarded)]
    assert errors[0] < errors[1] / 10


def test_a_second_matrix_holds_recovered_values(backend):
    (a, b), operands = cases.mixed(), layer_operands() | {"scale": 1, "bias": 0}
    pre = run(MIXED, backend, layer, **operands)[1]["pre"]
    exact = a.astype(np.float64) @ b
    errors = cases.tile_norms(pre - exact) / cases.tile_norms(exact)
    assert errors[1, 1] < 1e-4  # the first pass is off by 4% here
    assert errors[2, 2] < 1e-5


@routes("mixed", "mixed_fp64", "short")
def test_their_bits_repeat(backend, route):
    a, b = route.product()
    copies = 1 if backend == "numpy" else 8  # more blocks, so more orders
    arrays = np.stack([a * 2.0 ** (i - 4) for i in range(copies)]), b
    for epilogue, operands in (layer, layer_operands()), (placed, {"slope": 0.01}):
        plans = [Plan(**route.settings, epilogue=epilogue, backend=backend) for _ in range(2)]
        results = [plans[i].run(*arrays, **operands) for i in (0, 0, 0, 1)]
        results.append(run(route, backend, epilogue, arrays=arrays, **operands))
        bits = {b"".join(x.tobytes() for x in (d, *extras.values())) for d, extras in results}
        assert len(bits) == 1


@routes("mixed", "short")
def test_entries_outside_the_matrix_do_not_count(backend, route):
    """Every true entry is negative, so a padding zero would win the maximum."""
    d, extras = run(route, backend, placed, slope=0, offset=np.full((M, N), -100, np.float32))
    assert d.max() < 0
    cases.assert_reductions(extras, d)


@routes("mixed", "short")
def test_a_nan_reaches_only_its_own_tile_row_and_column(backend, route):
    offset = normal(M, N)
    offset[5, 7] = offset[200, 140] = offset[300, 274] = np.nan
    _, extras = run(route, backend, placed, slope=0, offset=offset)
    np.testing.assert_array_equal(np.isnan(extras["max_tile"]), np.eye(3))
    assert np.flatnonzero(np.isnan(extras["sum_row"])).tolist() == [5, 200, 300]
    assert np.flatnonzero(np.isnan(extras["max_column"])).tolist() == [7, 140, 274]


@pytest.mark.parametrize(
    ("m", "n", "k", "max_tile", "sum_row", "max_column"),
    [
        (3, 2, 0, [[5]], [10] * 3, [5] * 2),
        (0, 2, 4, np.zeros((0, 1)), [], [-np.inf] * 2),
        (3, 0, 4, np.zeros((1, 0)), [0] * 3, []),
    ],
)
def test_empty_products(backend, m, n, k, max_tile, sum_row, max_column):
    plan = Plan(2e-3, epilogue=placed, backend=backend)
    d, extras = plan.run(normal(m, k), normal(k, n), slope=0, offset=5)
    expected = np.full((m, n), 5), max_tile, sum_row, max_column
    for actual, values in zip((d, *extras.values()), expected, strict=True):
        np.testing.assert_array_equal(actual, np.array(values, np.float32), strict=True)
