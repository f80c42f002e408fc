"""The split engine's underflow check keeps ordinary data, and rejects what would miss a floor."""

import numpy as np
import pytest
from fp32_routes import ON_PARTS
from helpers import Reference, engines_of, operands, run_checked, wide_range
from layouts import laid_out

from bench import real
from tsr_cutlass._gemm.reference import underflow

M, N, K = 24, 40, 640
POWERS = range(12, 44, 2)  # from where FP16's parts lose nothing to where they lose all


def lossy(rng, power):
    """Each row has equal small values, which all err one way, and large ones that meet zeros."""
    a = rng.uniform(1, 2, (M, 1)).repeat(K, 1) * 2.0**-power
    b = rng.uniform(0.9, 1, (K, N))
    a[:, ::32], b[::32] = 1.1, 0
    return a, b


def one_entry(rng, power):
    a, b = lossy(rng, power)
    a[np.arange(M) != 19] = rng.uniform(1, 2, (M - 1, K))
    b[::32, np.arange(N) != 37] = 1
    return a, b


def one_column(rng, power):
    a, b = lossy(rng, power)
    b[::32, np.arange(N) != 2] = 1
    return a, b


def quiet_row_and_column(rng, power):
    a, b = one_entry(rng, power)
    a[19] *= 1e-12
    b[:, 37] *= 1e-12
    return a, b


def loud_row(rng, power):
    """The one row that loses anything makes all of the tile's norm."""
    a, b = lossy(rng, power)
    a[np.arange(M) != 9] = rng.uniform(1, 2, (M - 1, K)) * 2.0**-60
    return a, b


def loud_column(rng, power):
    """The other columns have large sums, but only in their own units."""
    a, b = one_column(rng, power)
    b[:, np.arange(N) != 2] *= 2.0**-60
    return a, b


def cancelling(rng, power):
    a, b = lossy(rng, power)
    a[:, 1::2] *= 1 + rng.uniform(0, 1e-2, (M, 1))
    b[1::2] *= -1
    return a, b


def only_at_the_end(rng, power):
    a, b = lossy(rng, power)
    b[:-7] = 0
    return a, b


def one_value(rng, power):
    """All the rest of each row is large, and all the rest of each column zero."""
    a, b = rng.uniform(1, 2, (M, K)), np.zeros((K, N))
    a[:, 301] *= 2.0**-power
    b[301] = rng.uniform(1, 2, N)
    return a, b


def stacked(rng, power):
    """Matrices of two rows share B. One has a loss that its neighbours would hide."""
    a, b = lossy(rng, power)
    a[2:] = rng.uniform(1, 2, (M - 2, K))
    return a.reshape(-1, 2, K), b[None]


def masked(rng, power):
    """C removes the large entries from the tile's norm."""
    a, b = lossy(rng, power)
    b[::32, ::4] = 1
    return a, b, np.where(np.arange(N) % 4, 0, -np.inf) * np.ones((M, 1))


def overflowing(rng, power):
    """Overflow does the same."""
    a, b = lossy(rng, power)
    b[::32, ::4] = 1
    return a * 2.0**62, b * 2.0**63


HOSTILE = pytest.mark.parametrize(
    "make",
    [
        lossy,
        one_entry,
        one_column,
        quiet_row_and_column,
        loud_row,
        loud_column,
        cancelling,
        only_at_the_end,
        one_value,
        stacked,
        masked,
        overflowing,
    ],
)


def sweep(make, powers=POWERS):
    """A batch, with a matrix for each power."""
    rng = np.random.default_rng(0)
    cases = [make(rng, power) for power in powers]
    return [np.stack(x).astype(np.float32) for x in zip(*cases, strict=True)]


@ON_PARTS
@HOSTILE
@pytest.mark.release_for(backend=["numpy"], fp32_route=["recovered", "split_fused_b_sliced"])
def test_both_floors_hold_at_every_depth_below_a_rows_largest_value(backend, fp32_route, make):
    settings, (a, b, *c) = fp32_route(backend), sweep(make)
    run_checked(a=a, b=b, c=c[0] if c else None, **settings)
    run_checked(a=b.mT, b=a.mT, c=c[0].mT if c else None, **settings)


@HOSTILE
def test_without_the_check_a_floor_would_be_missed(scored, monkeypatch, make):
    fails = underflow.fails
    monkeypatch.setattr(underflow, "fails", lambda *x, **named: fails(*x, **named) & False)
    with pytest.raises(AssertionError, match=r"break the promise|exceed their error bound"):
        run_checked("numpy", *sweep(make), tau=0)


@ON_PARTS
def test_a_tiny_value_is_rejected_only_where_it_matters(backend, fp32_route):
    a, b = sweep(lossy, [12, 40])
    b[0, ::32], a[0, :, 5] = 1, 1e-20
    assert run_checked(a=a, b=b, **fp32_route(backend))[1].engine.ravel().tolist() == [
        "split",
        "bf16",
    ]


@pytest.mark.parametrize("fp32_route", ["split", "split_sliced", "split_fused"], indirect=True)
def test_ordinary_families_stay_on_the_split_engine(backend, fp32_route):
    pytest.importorskip("torch")
    from bench.families import ORDINARY, drawn

    settings = fp32_route(backend)
    for name in ORDINARY:
        a, b = (x.numpy() for x in drawn(name, 200, 136, 1536, "cpu"))
        assert engines_of(run_checked(a=a, b=b, **settings)[1]) == {"split"}, name


@pytest.mark.parametrize("fp32_route", ["split", "recovered"], indirect=True)
@pytest.mark.parametrize(
    ("cancel", "lack", "kept"),
    [(1, 0, True), (16, 0, True), (17, 0, False), (0, 1, False), (15, 1, False)],
)
def test_a_few_entries_that_no_sum_clears_are_judged_by_their_own_terms(
    backend, fp32_route, cancel, lack, kept
):
    """In one warp of each matrix, some entries' large terms cancel, and others lack any."""
    rng, count = np.random.default_rng(0), 2 if backend == "numpy" else 45
    a = rng.uniform(1, 2, (count, 200, 2100)).astype(np.float32) * 2**-40
    b = rng.uniform(0.9, 1, (count, 2100, 180)).astype(np.float32)
    expected = np.full((count, 2, 2), "split")
    for x, y, engines, k in zip(
        a, b, expected, [0, 2098, *2 * rng.integers(1050, size=count)], strict=False
    ):
        row, columns = rng.integers(200), 32 * rng.integers(5) + rng.permutation(32)
        large = [k, k + 1, k - 1]
        x[:, large], y[large] = 1.1, [[1], [0.5], [0]]
        x[row, large] = 1.1, -1.1, 0
        y[k + 1, columns[:cancel]] = 1
        y[np.ix_(large, columns[cancel : cancel + lack])] = [[0], [0], [1]]
        engines[row // 128, columns[0] // 128] = "split" if kept else "bf16"
    np.testing.assert_array_equal(run_checked(a=a, b=b, **fp32_route(backend))[1].engine, expected)


@pytest.mark.parametrize("fp32_route", ["split"], indirect=True)
@pytest.mark.release_for(backend=["numpy"])
def test_a_trained_models_logit_gradient_mostly_stays_on_the_split_engine(backend, fp32_route):
    try:
        a, b = real.logit_gradient()
    except real.Unavailable as error:
        pytest.skip(str(error))
    report = run_checked(a=a, b=b[:, :256], **fp32_route(backend))[1]
    assert (report.engine == "split").mean() >= 0.75


@pytest.mark.parametrize("tau", [2e-3, 0])
def test_every_family_keeps_both_promises(backend, scored, tau):
    pytest.importorskip("torch")
    from bench.families import FAMILIES, drawn

    for name in sorted(FAMILIES.keys() - {"overflowing"}):  # whose partial sums may overflow or not
        run_checked(backend, *(x.numpy() for x in drawn(name, 200, 136, 770, "cpu")), tau=tau)


@pytest.mark.parametrize(("orders", "padding"), [("CC", 0), ("CF", 1), ("FC", 1), ("FF", 0)])
def test_few_tiles_that_are_rejected_have_the_bits_of_many(
    gpu_backend, scored, torch, orders, padding
):
    """Narrow blocks share each tile of a short list."""
    from places import Torch

    place, (a, b) = Torch(gpu_backend, torch), wide_range(196, 164, 300)
    a, b = a / 1000, b / 1000  # beside huge values, a NaN would send its block to FP64
    a[150, 7], b[9, 163] = np.inf, np.nan
    results = []
    for count in 1, 40:
        copies = (np.broadcast_to(x, (count, *x.shape)) for x in (a, b))
        inputs = place.put(*map(laid_out, copies, orders, (padding, 0), (0, padding)))
        d, report = place.plan(0).run_with_report(*inputs)
        assert engines_of(report) == {"bf16"}
        results.append(place.get(d))
    few, many = results
    Reference(a, b).check(few[0], tau=0)
    np.testing.assert_array_equal(many, np.broadcast_to(few, many.shape))


@pytest.mark.parametrize("fp32_route", ["split", "recovered"], indirect=True)
@pytest.mark.parametrize("make", [lossy, one_entry, cancelling, only_at_the_end, one_value])
def test_the_probe_rejects_no_tile_that_the_engine_would_keep(
    gpu_backend, fp32_route, monkeypatch, make
):
    """A block's first tile is never probed, so the first copy shows what the engine decides."""
    monkeypatch.setitem(globals(), "K", 2100)
    settings, (a, b) = fp32_route(gpu_backend), sweep(make, np.arange(40, 12, -0.5))
    for pair in (a, b), (b.mT, a.mT):
        x, y = (np.stack([z] * 6) for z in pair)
        d, report = run_checked(a=x, b=y, **settings)
        assert engines_of(report) == {"split", "bf16"}
        assert (report.engine == report.engine[0]).all()
        assert (d == d[0]).all()


def test_the_probe_reads_the_rows_of_its_own_tile(gpu_backend, scored):
    """Large values meet zeros in the first matrix, and in the first panel of either operand."""
    rng = np.random.default_rng(0)
    a, b = rng.uniform(1, 2, (20, 300, 2100)) * 2.0**-40, rng.uniform(0.9, 1, (2100, 290))
    a[..., ::32], b[::32] = 1.1, 0
    a[1:, 128:, 5::32], b[5::32, :128] = 1.1, 0
    report = run_checked(gpu_backend, a.astype(np.float32), b.astype(np.float32), tau=0)[1]
    kept = np.zeros((20, 3, 3), bool)
    kept[1:, 1:, 1:] = True
    np.testing.assert_array_equal(report.engine, np.where(kept, "split", "bf16"))


@pytest.mark.parametrize(
    "shape", [(12 * 128 + 5, 40), (14 * 128, 40), (3, 5 * 128 - 9, 40)], ids=str
)
def test_a_symmetric_product_reaches_every_tile_of_its_triangle(backend, scored, shape):
    """The triangle is walked in bands of 12 rows of tiles. One row of them is rejected."""
    x = operands(np.prod(shape[:-1]), 1, shape[-1])[0].reshape(shape)
    x[..., 200, 3] = np.nan
    d, report = run_checked(backend, x, x.mT, tau=0, engines={"split", "bf16"})
    np.testing.assert_array_equal(d, d.mT)
    rejected = np.arange(report.engine.shape[-1]) == 1
    assert ((report.engine == "bf16") == rejected | rejected[:, None]).all()


def test_a_batch_of_triangles_with_several_bands(gpu_backend, scored):
    x = operands(2 * 1600, 1, 40)[0].reshape(2, 1600, 40)
    run_checked(gpu_backend, x, x.mT, tau=0, engines={"split"})
