"""Epilogues that store no result, and the reductions that make them useful."""

import epilogue_cases as cases
import numpy as np
import pytest
from epilogue_cases import MIXED, ROUTES, M, N, normal, routes, run
from scipy import special

from tsr_cutlass import Plan, epilogues
from tsr_cutlass.errors import EpilogueError

pytestmark = pytest.mark.usefixtures("scored")

REFERENCES = {
    "min": np.min,
    "argmin": np.argmin,
    "argmax": np.argmax,
    "logsumexp": special.logsumexp,
}


def searches(per):
    def epilogue(acc, scale=1.0, shift=0.0):
        x = acc * scale + shift
        return None, {name: getattr(epilogues, f"reduce_{name}")(x, per) for name in REFERENCES}

    return epilogue


SEARCHES = {"row": searches("row"), "column": searches("column")}
both_ways = pytest.mark.parametrize("per", SEARCHES)


def assert_searches(result, x, per):
    d, extras = result
    assert d is None and list(extras) == list(REFERENCES)
    for name, reference in REFERENCES.items():
        with np.errstate(all="ignore"):
            expected = reference(x.astype(np.float64), axis=-1 if per == "row" else -2)
        assert extras[name].dtype == (np.int64 if name.startswith("arg") else x.dtype)
        assert extras[name].shape == expected.shape
        if name == "logsumexp":
            tolerance = 8 * np.finfo(x.dtype).eps
            np.testing.assert_allclose(extras[name], expected, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(extras[name], expected, name)


@both_ways
@routes()
def test_fused_equals_unfused(backend, route, per):
    shift = normal(M, N)
    result = run(route, backend, SEARCHES[per], shift=shift)
    assert_searches(result, run(route, backend) + shift, per)


def hard_values():
    """Every line has ties. Others have NaN, inf or nothing but -inf, far apart and side by side."""
    x = np.round(normal(M, N))
    x[x == 0] *= -1
    x[3], x[:, 5] = np.copysign(0, x[3]), np.copysign(0, x[:, 5])
    x[10], x[:, 11], x[20, 30:] = -np.inf, -np.inf, -np.inf
    x[40, [17, 18, 200]] = x[[130, 131, 300], 274] = np.nan
    x[40, 2] = x[50, [100, 260]] = x[[7, 290], 90] = np.inf
    x[60] += 3e4
    x[70] -= 3e38
    return x


@both_ways
@routes("mixed", "short")
def test_ties_nan_and_inf_follow_numpy(backend, route, per):
    x = hard_values()
    for values in x, -x, np.full_like(x, -np.inf), np.full_like(x, np.inf):
        assert_searches(run(route, backend, SEARCHES[per], scale=0, shift=values), values, per)


@both_ways
def test_float64(backend, per):
    if backend == "sm80":
        pytest.skip("shares this code with sm90, and would cost three more builds")
    route = ROUTES["mixed_fp64"]._replace(settings={"tau": 1e-2})
    arrays, shift = route.product(dtype=np.float64), hard_values().astype(np.float64)
    result = run(route, backend, SEARCHES[per], arrays=arrays, shift=shift)
    assert_searches(result, run(route, backend, arrays=arrays) + shift, per)


def test_an_index_is_of_the_recovered_values(backend):
    a, b = cases.mixed()
    shift = np.where(np.arange(N) // 128 == 1, 0, -np.inf).astype(np.float32)
    exact = (a.astype(np.float64) @ b + shift).argmax(1)[128:256]
    plan = Plan(np.inf, epilogue=SEARCHES["row"], backend=backend)
    assert (plan.run(a, b, shift=shift)[1]["argmax"][128:256] != exact).any()
    recovered = run(MIXED, backend, SEARCHES["row"], shift=shift)[1]["argmax"]
    np.testing.assert_array_equal(recovered[128:256], exact)


@both_ways
@routes("mixed", "mixed_fp64", "short")
def test_their_bits_repeat(backend, route, per):
    a, b = route.product()
    copies = 1 if backend == "numpy" else 8  # more blocks, so more orders
    arrays = np.stack([a * 2.0 ** (i - 4) for i in range(copies)]), b
    plan = Plan(**route.settings, epilogue=SEARCHES[per], backend=backend)
    results = [plan.run(*arrays) for _ in range(3)]
    results.append(run(route, backend, SEARCHES[per], arrays=arrays))
    assert len({b"".join(x.tobytes() for x in extras.values()) for _, extras in results}) == 1


# The result is several times the workspace, so a GPU takes it in bands: of rows, of columns, of a
# batch's outer and inner axes, and of stacked matrices that the bands' edges divide.
BANDED = {
    "rows": ((1500,), (1301,)),
    "columns": ((130,), (9001,)),
    "outer": ((5, 1, 200), (3, 259)),
    "inner": ((2, 1, 200), (14, 259)),
    "stacked": ((70, 24), (1301,)),
}


@pytest.mark.parametrize("kind", BANDED)
@routes("bf16", "bf16_alone", "fp32", "fp32_alone", "fp64", "fp64_alone", "short")
def test_bands(backend, route, kind):
    if backend == "numpy" and route.engines != {"short"}:
        pytest.skip("the NumPy backend has no bands, so one route checks this test")
    (*of_a, m), (*of_b, n) = BANDED[kind]
    k = 8 if route.engines == {"short"} else 40
    scale = np.logspace(-12, 12, k, dtype=np.float32) if "bf16" in route.engines else np.float32(1)
    a, b = normal(*of_a, m, k) * scale, (normal(*of_b, n, k) / scale).mT
    c = 1e-3 * normal(n)
    settings = route.settings | {"backend": backend}
    d, plain = Plan(**settings).run_with_report(a, b, c, alpha=-0.5)
    for per, epilogue in SEARCHES.items():
        result, report = Plan(**settings, epilogue=epilogue).run_with_report(a, b, c, alpha=-0.5)
        assert set(report.engine.flat) == route.engines
        np.testing.assert_array_equal(report.unmet, plain.unmet)
        assert_searches(result, d, per)


@pytest.mark.parametrize("k", [1, 3, 16])
def test_a_shallow_product_has_the_bits_of_its_unfused_one(backend, k):
    """On a GPU the finishing kernel multiplies it, unless there is a report."""
    a, b, c = normal(2, M, k), normal(k, N), normal(M, 1)
    for arrays in (a, b), (a[0].T.copy().T, b.T.copy().T, c):
        d = run(ROUTES["short"], backend, arrays=arrays, alpha=0.3)
        for per, epilogue in SEARCHES.items():
            assert_searches(
                Plan(2e-3, epilogue=epilogue, backend=backend).run(*arrays, alpha=0.3), d, per
            )


def test_bands_among_accepted_and_split_tiles(backend):
    a, b = cases.mixed()
    arrays = np.tile(a[:256], (9, 1)), np.tile(b[:, :256], 9)
    arrays[0][[5, 2000], 0] = arrays[1][0, 1500] = np.inf
    for per, epilogue in SEARCHES.items():
        result = run(MIXED, backend, epilogue, arrays=arrays)
        assert_searches(result, run(MIXED, backend, arrays=arrays), per)


@pytest.mark.gpu
def test_bands_of_reversed_and_misaligned_arrays(gpu_backend, cupy):
    route, (m, n, k) = ROUTES["bf16_alone"], (1500, 1300, 40)
    scale = np.logspace(-12, 12, k, dtype=np.float32)
    a = cupy.asarray(np.r_[np.float32(0), (normal(m, k) * scale).ravel()])[1:].reshape(m, k)
    b, c = cupy.asarray(normal(n, k) / scale).T, cupy.asarray(normal(m, n))[::-1, ::-1]
    d, extras = run(route, gpu_backend, SEARCHES["row"], arrays=(a, b, c))
    expected = run(route, gpu_backend, arrays=(a, b, c)).get()
    assert_searches((d, {name: x.get() for name, x in extras.items()}), expected, "row")


@pytest.mark.parametrize(
    ("a", "b", "rows", "columns"),
    [((M, 40), (40,), (M,), ()), ((40,), (40, N), (), (N,)), ((40,), (40,), (), ())],
)
def test_vectors(backend, a, b, rows, columns):
    arrays, route = (normal(*a), normal(*b, seed=1)), ROUTES["split_alone"]
    x = run(route, backend, arrays=arrays).reshape(*(rows or (1,)), *(columns or (1,)))
    for per, shape in ("row", rows), ("column", columns):
        d, extras = run(route, backend, SEARCHES[per], arrays=arrays)
        assert {value.shape for value in extras.values()} == {shape}
        assert_searches((d, {name: y.reshape(-1) for name, y in extras.items()}), x, per)


def test_empty_products(backend):
    plan = Plan(2e-3, epilogue=SEARCHES["row"], backend=backend)
    fives = np.full((3, 2), 5, np.float32)
    assert_searches(plan.run(normal(3, 0), normal(0, 2), shift=5), fives, "row")
    assert {x.shape for x in plan.run(normal(0, 4), normal(4, 2))[1].values()} == {(0,)}
    with pytest.raises(EpilogueError, match="argmin of each row, but the rows are empty"):
        plan.run(normal(3, 4), normal(4, 0))
    _, extras = Plan(2e-3, epilogue=epilogues.logsumexp, backend=backend).run(
        normal(3, 4), normal(4, 0)
    )
    np.testing.assert_array_equal(extras["logsumexp"], [-np.inf] * 3)


def test_nearest(place):
    queries, points = normal(M, 48), normal(N, 48)
    points[200] = points[100]
    queries[0] = points[200]
    a, b, squares = place.put(queries, points.T, (points**2).sum(1))
    plan = Plan(0, epilogue=epilogues.nearest, backend=place.backend)
    distances = np.linalg.norm(queries.astype(np.float64)[:, None] - points, axis=-1)
    for _ in range(3):  # a repeated call takes a quicker way
        d, extras = plan.run(a, b, squares=squares)
        assert d is None
        np.testing.assert_array_equal(place.get(extras["index"]), distances.argmin(1), strict=True)


@routes("mixed", "short")
def test_logsumexp_of_large_values(backend, route):
    d, extras = run(route, backend, epilogues.logsumexp, alpha=1e3)
    expected = special.logsumexp(cases.unfused(route, backend, alpha=1e3), -1)
    assert d is None
    np.testing.assert_allclose(extras["logsumexp"], expected, rtol=1e-6)


def test_what_needs_a_result(backend):
    with pytest.raises(EpilogueError, match="stores no result, so out_dtype"):
        Plan(2e-3, epilogue=epilogues.logsumexp, out_dtype="float16", backend=backend)
    out = np.ones((3, 2), np.float32)
    with pytest.raises(EpilogueError, match="stores no result, so out would"):
        Plan(2e-3, epilogue=epilogues.logsumexp, backend=backend).run(
            normal(3, 4), normal(4, 2), out=out
        )
    assert (out == 1).all()
