"""Each term of the error bound has an input on which the bound fails without it."""

from typing import NamedTuple

import numpy as np
import pytest
from cases import CASES, TILE
from helpers import TERMS, Reference, after_a_spike, bound_of, operands, run_checked
from tensor_cores import HOPPER, mma, truncated

from tsr_cutlass import Plan, epilogues
from tsr_cutlass._gemm.mainloops import split_k
from tsr_cutlass._gemm.reference import first_pass

pytestmark = pytest.mark.usefixtures("scored", "tensor_cores")
STATS = (*TERMS, "error", "norm")


@pytest.fixture
def tensor_cores(monkeypatch):
    """Makes NumPy's first pass truncate its sums after each 16 of K, as Tensor Cores do.

    Where the result is small enough to afford it, each product is truncated too, as on Hopper.
    """

    def truncating(total, a, b):
        for k in range(0, a.shape[-1], 16):
            x, y = (side[..., k : k + 16].astype(float) for side in (a, b))
            if x.shape[-2] * y.shape[-2] > 32 * 32:
                total = truncated(total + x @ y.mT)
            else:
                total = mma(x[..., None, :], y[..., None, :, :], total, HOPPER)
        return total.astype(np.float32)

    monkeypatch.setattr(first_pass, "add_products", truncating)


@pytest.fixture
def unsliced(monkeypatch):
    """Slices of K shorten a sum, by a count that depends on the batch. These need it whole."""
    monkeypatch.setattr(split_k, "UNSLICED_SIDE", 0)


def statistic_by_batch(tile):
    """Matrix i of a batch reports STATS[i], so that one build shows them all."""
    return sum(
        getattr(tile, name) * epilogues.relu(1 - abs(tile.batch - i))
        for i, name in enumerate(STATS)
    )


class Measured(NamedTuple):
    stats: dict[str, np.ndarray]
    error: np.ndarray  # the first pass's true error


def measure(backend, a, b, c=None, recovery="auto", **factors):
    """Assert that the bound covers the first pass's error, and that a plan acts on it."""
    reference = Reference(a, b, c, **factors)
    first, report = Plan(np.inf, backend=backend).run_with_report(a, b, c, **factors)
    assert not report.recovered.any()
    error = reference.errors(first)

    plan = Plan(np.inf, score=statistic_by_batch, backend=backend)
    copies = np.broadcast_to(a, (len(STATS), *a.shape))
    stats = dict(zip(STATS, plan.run_with_report(copies, b, c, **factors)[1].scores, strict=True))
    assert (error <= stats["error"]).all()
    np.testing.assert_allclose(stats["error"], bound_of(stats), rtol=1e-9)
    np.testing.assert_allclose(report.scores, stats["error"] / stats["norm"], rtol=1e-3)

    tau = 0.99 * (error / reference.norm).max()
    report = run_checked(
        backend, a, b, c, reference=reference, tau=tau, recovery=recovery, **factors
    )[1]
    assert report.recovered[error > tau * reference.norm].all()
    return Measured(stats, error)


def needs(term, measured):
    """Whether some tile's true error exceeds the rest of the bound."""
    return (measured.error > bound_of(measured.stats | {term: 0})).any()


def exact_in_fp16(*arrays):
    return (x.astype(np.float16).astype(np.float32) for x in arrays)


@pytest.mark.parametrize("inexact", ["A", "B"])
@pytest.mark.parametrize("alpha", [1.0, -1e3])
def test_rounding(backend, inexact, alpha):
    """Entries of one size, so that no single rounding error stands out."""
    rng = np.random.default_rng(0)
    a, b = (rng.uniform(1, 2, (2, 256, 256)) * rng.choice([-1, 1], (2, 256, 256))).astype("f4")
    a, b = (a, *exact_in_fp16(b)) if inexact == "A" else (*exact_in_fp16(a), b)
    measured = measure(backend, a, b, alpha=alpha)
    assert needs("rounding", measured)
    np.testing.assert_allclose(measured.stats["rounding"], measured.error, rtol=0.05)


@pytest.mark.parametrize("inexact", ["A", "B"])
def test_dominant(backend, inexact):
    """One entry's error is one random draw, which often passes its standard deviation."""
    a, b = operands(640, 640, 128)
    a, b = (a, *exact_in_fp16(b)) if inexact == "A" else (*exact_in_fp16(a), b)
    a[::TILE] *= 2**12
    b[:, ::TILE] *= 2**12
    assert needs("dominant", measure(backend, a, b))


def test_drift(backend, unsliced):
    """Sums climb for many segments and then cancel, so only the checkpoints see their size."""
    a, b = CASES["rise_and_fall"](np.random.default_rng(0), n=16, k=16384)
    assert needs("drift", measure(backend, np.tile(a, 2), np.tile(b, (2, 1))))  # in each piece


def test_products(backend):
    """Sums climb and cancel inside one segment, where no checkpoint sees them."""
    x, y = exact_in_fp16(*np.random.default_rng(0).uniform(1, 2, (2, TILE, 128)))
    a, b = np.hstack([x, x]), np.vstack([y.T, -y.T])
    b[-1] = 0
    assert needs("products", measure(backend, a, b))


@pytest.mark.parametrize("kind", ["equal", "random"])
def test_drift_where_every_product_is_truncated(backend, kind, unsliced):
    assert needs("drift", measure(backend, *after_a_spike(4096, kind), recovery="fp32"))


@pytest.mark.parametrize("width", [1, 32, 96])
def test_products_between_spikes_that_cancel(backend, width):
    """The sum is at its largest for as much of a segment as it can be."""
    a, b = after_a_spike(256, "equal")
    a[:, :width] = a[:, -width:] = 1 / width
    b[:width], b[-width:] = 1, -1
    assert needs("products", measure(backend, *exact_in_fp16(a), b))


def test_pieces_keep_a_long_sum_from_truncating_past_the_entry_floor(backend):
    """Each product after the first is lost whole. In one chain that would be 2^-7 of the sum."""
    a, b = after_a_spike(2**18, "equal", side=1)
    a[:, 1:] /= 4
    reference = Reference(a, b)
    d, report = run_checked(backend, a, b, reference=reference, tau=0.1, recovery="fp32")
    assert not report.recovered.any()
    assert 2.0**-16 * reference.size < reference.errors(d) < 2.0**-10 * reference.size


def test_drift_over_pieces(backend, unsliced):
    """Every piece loses nearly all that it can, and the pieces then cancel."""
    a, b = np.tile(np.stack([x.ravel() for x in after_a_spike(2048, "equal", side=1)]), 16)
    b[len(b) // 2 :: 2048] *= -1
    assert needs("drift", measure(backend, a[None], b[:, None], recovery="fp32"))


@pytest.mark.parametrize("kind", ["equal", "random", "cancelling"])
def test_the_bound_covers_drift_over_slices(gpu_backend, kind):
    if kind == "cancelling":
        a, b = CASES["rise_and_fall"](np.random.default_rng(0), n=16, k=16384)
    else:
        a, b = after_a_spike(16384, kind)
    reference = Reference(a, b)
    d, report = Plan(np.inf, backend=gpu_backend, recovery="fp32").run_with_report(a, b)
    assert (reference.errors(d) <= report.scores * reference.norm * (1 + 1e-3)).all()


def test_underflow(backend):
    """Values below the dither's last bit all round down. The guessed scale sets that bit."""
    m, k, power = 16 if backend == "numpy" else TILE, 65536, -34
    a, b = np.full((m, k), 0.99 * 2.0**power, np.float32), np.ones((k, 4), np.float32)
    a[:, 0], b[0], a[:, -1] = 2.0**14, 0, 2.0**-10
    a[:, 0] += 16 * np.arange(m)  # or the rows would share a dither, which widens other terms
    assert needs("underflow", measure(backend, a, b))


def test_narrowing(backend):
    """The allowance for products is always larger, so this term is held to its own error."""
    a, b = (np.full(shape, 1 + 0.99 * 2**-24) for shape in [(TILE, 48), (48, TILE)])
    a32, b32 = a.astype(np.float32), b.astype(np.float32)
    lost = Reference(a, b).errors(a32.astype(float) @ b32)
    term = measure(backend, a, b).stats["narrowing"]
    assert lost <= term <= 1.05 * lost
    assert not measure(backend, *operands()).stats["narrowing"].any()


def test_output(backend):
    """Next to a large C, the final rounding is all of the error."""
    a, b = operands()
    c = 1e7 * operands(200, 1, 300)[0]
    assert needs("output", measure(backend, a, b, c))


def test_output_among_subnormals(backend):
    a, b = exact_in_fp16(*operands())
    assert needs("output", measure(backend, a * 2**-70, b * 2**-70))


def test_stochastic_rounding_keeps_equal_values_from_erring_together(backend):
    a = np.full((TILE, 2048), 1 + 0.4 * 2**-10, np.float32)
    measured = measure(backend, a, a.T)
    nearest = Plan(np.inf, score="instability", backend=backend).run(a, a.T)
    assert Reference(a, a.T).errors(nearest) > 5 * measured.stats["error"]


@pytest.mark.parametrize("fraction", [0.05, 0.5, 0.8])
def test_stochastic_rounding_is_unbiased(backend, fraction):
    """Equal rows share a dither, so each row has a fraction of its own near the one given."""
    fractions = fraction + (np.arange(256)[:, None] - 128) / 2**13
    a = np.repeat(-1 - fractions * 2**-10, 256, 1).astype(np.float32)
    plan, identity = Plan(np.inf, backend=backend), np.eye(256, dtype=np.float32)
    as_a, as_b = (-1 - np.array([plan.run(a, identity), plan.run(identity, a.T).T])) * 2**10
    assert set(np.unique(as_a)) == {0, 1}
    np.testing.assert_allclose(as_a.mean(), fraction, atol=0.01)
    # Rows that differ dither independently, and a row dithers alike in A and as a column of B.
    assert abs(np.corrcoef(as_a[::2].ravel(), as_a[1::2].ravel())[0, 1]) < 0.02
    np.testing.assert_array_equal(as_a, as_b)


def test_small_rows_of_an_accepted_tile_keep_their_accuracy(backend):
    a, b = operands()
    a[1::2] *= 1e-12
    d, report = run_checked(backend, a, b)
    assert not report.recovered.any()
    exact = a.astype(float) @ b
    assert (np.linalg.norm(d - exact, axis=1) <= 1e-3 * np.linalg.norm(exact, axis=1)).all()
