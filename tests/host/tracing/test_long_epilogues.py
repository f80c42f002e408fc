"""Epilogues and scores with more operations than Python's recursion limit."""

import gc
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest
from helpers import operands

from tsr_cutlass import Plan, epilogues
from tsr_cutlass.epilogues._types import evaluate

ROUNDS = 400  # of three operations each


def chain(x, bias=0.25):
    for i in range(ROUNDS):
        x = epilogues.maximum(x * 0.999 + bias, -float(i))
    return x


def series(x):
    """Each term is its sum's left input, so a depth-first order would keep them all alive."""
    total = x
    for i in range(ROUNDS):
        total = epilogues.relu(x - i / 16) + total
    return total


def with_outputs(x, bias):
    early = x * 2
    y = chain(early, bias)
    return y + early, {"early": early, "largest": epilogues.reduce_max(y, "row")}


def long_score(tile):
    return chain(tile.row + 2 * tile.column)


def near(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("epilogue", [chain, series])
def test_a_long_epilogue(backend, scored, epilogue):
    a, b = operands()
    near(Plan(0, epilogue=epilogue, backend=backend).run(a, b), epilogue(a.astype(float) @ b))


def test_extra_outputs_and_early_values_outlive_the_chain(backend, scored):
    a, b = operands()
    bias = np.linspace(-1, 1, b.shape[1], dtype=np.float32)
    d, extras = Plan(0, epilogue=with_outputs, backend=backend).run(a, b, bias=bias)
    early = 2 * (a.astype(float) @ b)
    near(d, chain(early, bias) + early)
    near(extras["early"], early)
    near(extras["largest"], chain(early, bias).max(1))


def test_a_long_score(backend, scored):
    _, report = Plan(score=long_score, backend=backend).run_with_report(*operands())
    row, column = np.indices(report.scores.shape)
    near(report.scores, chain(row + 2.0 * column))


@pytest.mark.parametrize("epilogue", [chain, series])
def test_memory_does_not_grow_with_the_length(epilogue):
    graph, x = Plan(2e-3, epilogue=epilogue)._options.epilogue, np.ones((512, 512), np.float32)
    tracemalloc.start()
    try:
        evaluate(graph, [x, x])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert x.nbytes < peak < 6 * x.nbytes


def test_a_long_plan_is_pickled_and_freed():
    a, b = operands(8, 8, 8)
    plan = Plan(score=long_score, epilogue=chain, backend="numpy")
    assert np.array_equal(pickle.loads(pickle.dumps(plan)).run(a, b), plan.run(a, b))
    alive = weakref.ref(plan)
    del plan
    gc.collect()
    assert alive() is None


@pytest.mark.release
def test_a_hundred_thousand_operations_are_traced_and_dropped():
    def negations(x):
        for _ in range(100_001):
            x = -x
        return x

    one = np.ones((1, 1), np.float32)
    assert Plan(2e-3, epilogue=negations, backend="numpy").run(one, one) == -1
