"""Plan(score=function): what the function sees, and what its value decides."""

import epilogue_cases as cases
import numpy as np
import pytest
from cases import CASES
from epilogue_cases import M, N, pick, tile_norms
from helpers import TERMS, bound_of

from tsr_cutlass import Plan, epilogues

pytestmark = pytest.mark.usefixtures("scored")

FIELDS = epilogues.TileStats._fields


def statistic(tile):
    """Matrix i of a batch scores its tiles by statistic i, so that one build shows them all."""
    result = tile.batch
    for number, value in enumerate(tile):
        result = pick(tile.batch, number, value, result)
    return result


def statistics(backend, a, b, **arguments):
    plan = Plan(1.0, score=statistic, backend=backend)
    report = plan.run_with_report(np.stack([a] * len(FIELDS)), b, **arguments)[1]
    return dict(zip(FIELDS, report.scores, strict=True))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tile_stats(backend, dtype):
    a, b = cases.gaussian(dtype=dtype)
    linear = {"C": cases.normal(M, N), "alpha": -3.0}
    tile = statistics(backend, a, b, **linear)
    d, report = Plan(1.0, backend=backend).run_with_report(a, b, **linear)
    assert not report.recovered.any()

    expected = {
        "norm": tile_norms(d),
        "a_norm": np.linalg.norm(tile_norms(a), axis=1)[:, None],
        "b_norm": np.linalg.norm(tile_norms(b), axis=0),
        "error": report.scores * tile_norms(d),
        "entries": np.outer([128, 128, 45], [128, 128, 19]),
        "row": [[0], [1], [2]],
        "column": [0, 1, 2],
        "batch": FIELDS.index("batch"),
    }
    # A GPU keeps the panels' sums of squares to 12 bits. The counts are exact.
    rtols = {"norm": 1e-4, "a_norm": 1e-3, "b_norm": 1e-3, "error": 1e-3}
    for name, values in expected.items():
        values = np.broadcast_to(values, (3, 3))
        np.testing.assert_allclose(tile[name], values, rtols.get(name, 0), err_msg=name)
    np.testing.assert_allclose(bound_of(tile), tile["error"], 1e-6)
    assert [name for name in TERMS if not tile[name].all()] == ["narrowing"] * (dtype == np.float32)


def test_the_terms_that_no_scale_affects_agree_where_one_entry_dominates(
    gpu_backend, hoppers_truncation
):
    a, b = CASES["one_dominant_entry"](np.random.default_rng(0), 384)
    tile, expected = (statistics(x, a, b) for x in (gpu_backend, "numpy"))
    for name in "rounding", "dominant", "products":
        np.testing.assert_allclose(tile[name], expected[name], 0.02, err_msg=name)


def test_the_terms_agree_with_the_numpy_backend(gpu_backend, hoppers_truncation):
    tile, expected = (statistics(x, *cases.gaussian()) for x in (gpu_backend, "numpy"))
    for name in TERMS:
        np.testing.assert_allclose(tile[name], expected[name], 0.05, err_msg=name)


def by_position(tile):
    """NaN on the first row of tiles, then 0 on the diagonal and 1 or 2 away from it."""
    return abs(tile.row - tile.column) + 0 * epilogues.log(tile.row)


@pytest.mark.parametrize(
    ("tau", "accepted"),
    [
        (0.5, [[0, 0, 0], [0, 1, 0], [0, 0, 1]]),
        (1, [[0, 0, 0], [1, 1, 1], [0, 1, 1]]),
        (np.inf, np.ones((3, 3))),
        (0, np.zeros((3, 3))),
    ],
)
def test_a_tile_is_accepted_when_its_score_is_at_most_tau(backend, tau, accepted):
    a, b = cases.gaussian()
    d, report = Plan(tau, score=by_position, backend=backend).run_with_report(a, b)
    np.testing.assert_array_equal(~report.recovered, accepted)
    scores = [[np.nan] * 3, [1, 0, 1], [2, 1, 0]] if tau else np.nan
    np.testing.assert_array_equal(report.scores, scores)

    exact = a.astype(np.float64) @ b
    np.testing.assert_array_equal(tile_norms(d - exact) > 1e-5 * tile_norms(exact), accepted)


def test_with_an_epilogue(backend):
    route = cases.Route(cases.gaussian, {"tau": 1, "score": by_position}, {"fp16", "split"})
    operands = cases.layer_operands()
    result = cases.run(route, backend, cases.layer, **operands)
    cases.assert_layer(result, cases.unfused(route, backend), operands)


def test_a_short_path_has_no_score(backend):
    report = Plan(1, score=by_position, backend=backend).run_with_report(*cases.shallow())[1]
    assert (report.engine == "short").all()
    assert np.isnan(report.scores).all()
