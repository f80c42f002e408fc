"""Where FP32 is exact, so is every route with FP32 accuracy."""

import numpy as np
import pytest
from helpers import engines_of, operands

from tsr_cutlass import Plan

M, N, K = 140, 70, 264


def assert_exact(settings, a, b, rows=slice(None)):
    """In those rows, and with the operands either way round. Returns the engines."""
    a, b, plan = a.astype(np.float32), b.astype(np.float32), Plan(**settings)
    exact = (a.astype(float) @ b)[rows]
    d, report = plan.run_with_report(a, b)
    np.testing.assert_array_equal(d[rows], exact)
    np.testing.assert_array_equal(plan.run(b.T, a.T).T[rows], exact)
    return engines_of(report)


def one_hot(rng):
    return np.eye(K)[rng.integers(0, K, M)]


SELECTIONS = {
    "identity": lambda rng: np.eye(K),
    "permutation": lambda rng: rng.permutation(np.eye(K)),
    "one-hot": one_hot,
    "scaled": lambda rng: (
        one_hot(rng) * np.ldexp(rng.choice([-1, 1], (M, 1)), rng.integers(-30, 30, (M, 1)))
    ),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_selection_keeps_every_bit(backend, fp32_route, name):
    settings, rng = fp32_route(backend), np.random.default_rng(0)
    selection, values = SELECTIONS[name](rng), operands(1, N, K)[1]
    assert_exact(settings, selection, values)
    # With few bits, but over more binades than FP16's parts hold.
    wide = np.ldexp(values.astype(np.float16).astype(float), rng.integers(-12, 12, values.shape))
    assert_exact(settings, selection, wide)


def test_a_few_one_hot_rows_among_dense_ones(backend, fp32_route):
    a, b = operands(2 * M, N, K)
    rows = [5, 127, 2 * M - 1]
    a[rows] = np.eye(K)[[0, 100, K - 1]]
    assert "bf16" in assert_exact(fp32_route(backend), a, b, rows)


def test_one_long_value_among_short_ones_is_selected_whole(backend, fp32_route):
    rng = np.random.default_rng(0)
    values = rng.integers(1, 64, (K, N)) / 8
    values[K - 1, N - 1] = 1 + 2.0**-11 - 2.0**-12 + 2.0**-13 + 2.0**-23
    assert_exact(fp32_route(backend), np.eye(K), values)


@pytest.mark.parametrize(("of_a", "of_b"), [(24, 0), (23, 1), (18, 3), (12, 12), (13, 8), (8, 8)])
def test_whole_numbers(backend, fp32_route, of_a, of_b):
    """Each has so many bits, and a row of A has as many terms as keep |A|*|B| below 2^24."""
    rng = np.random.default_rng(0)
    a = rng.integers(1 - 2**of_a, 2**of_a, (M, K))
    b = rng.integers(-(2**of_b), 2**of_b, (K, N), endpoint=True)
    a *= rng.permuted(np.tile(np.arange(K) < 2 ** (24 - of_a - of_b), (M, 1)), axis=1)
    assert (np.abs(a) @ np.abs(b)).max() < 2**24
    assert_exact(fp32_route(backend), a, b)


def test_whole_numbers_that_add_up_to_the_very_edge(backend, fp32_route):
    """The large term's high part rounds up to 2^24, and an odd one stands beside it."""
    a, rows = np.zeros((M, K)), np.arange(M)
    a[rows, rows], a[rows, rows ^ 1] = 2**24 - 2 * rows - 2, 2 * rows + 1
    assert_exact(fp32_route(backend), a, np.ones((K, N)))


def test_short_fractions_are_exact_and_need_no_other_engine(backend, fp32_route):
    settings, rng = fp32_route(backend), np.random.default_rng(0)
    halves, quarters = rng.integers(0, 64, (M, K)) / 2, rng.integers(-64, 64, (K, N)) / 4
    signs, whole = rng.choice([-1, 1], (M, K)) / 16, rng.integers(0, 2**15, (K, N))
    ordinary = engines_of(Plan(**settings).run_with_report(*operands(M, N, K))[1])
    assert assert_exact(settings, halves, quarters) == ordinary
    assert assert_exact(settings, signs, whole) == ordinary
