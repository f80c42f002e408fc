"""The FP64 engine's two sizes of block, its layouts, and its error bound."""

import itertools
import math

import numpy as np
import pytest
from helpers import Reference, engines_of, operands
from places import Torch

from tsr_cutlass import Plan


def shifted(x, transposed):
    """The same values, one element past an aligned address."""
    own = x.mT if transposed else x
    view = np.empty(x.size + 1, x.dtype)[1:].reshape(own.shape)
    view[...] = own
    return view.mT if transposed else view


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_layout_and_size_of_block_gives_the_same_bits(gpu_backend, torch, scored, dtype):
    """These tiles make a wave of whole blocks and a few quarters. A few rows make only quarters."""
    place, (a, b) = Torch(gpu_backend, torch), operands(1500, 1475, 591, dtype)
    c = np.ones((1500, 1475), dtype)
    plan, scalars = place.plan(0, recovery="fp64"), {"alpha": -0.5, "beta": 3}
    d, report = plan.run_with_report(*place.put(a, b, c), **scalars)
    d = place.get(d)
    Reference(a, b, c, **scalars).check(d, report, tau=0)
    assert engines_of(report) == {"fp64"}
    for rows, turn_a, turn_b in itertools.product((np.s_[:], np.s_[77:100]), *[(False, True)] * 2):
        arrays = place.put(shifted(a[rows], turn_a), shifted(b, turn_b), c[rows])
        assert np.array_equal(place.get(plan.run(*arrays, **scalars)), d[rows])


@pytest.mark.parametrize(("side", "k"), [(3, 200_000), (1536, 1000)])
@pytest.mark.parametrize("period", [1, 112, 10**6])
def test_the_error_bound_holds_when_each_sum_rounds_down(gpu_backend, side, k, period):
    """After each spike, a term is just under half of the sum's last bit."""
    terms = np.full(k, 0.99 * 2.0**-53)
    terms[::period] = 1.1 if period == 1 else 1
    a, b = np.ones((side, k)), np.tile(terms[:, None], side)
    d, report = Plan(0, backend=gpu_backend).run_with_report(a, b)
    assert engines_of(report) == {"fp64"}
    assert np.abs(d / math.fsum(terms) - 1).max() <= 2.0**-46


@pytest.mark.parametrize("side", [40, 1536])
def test_inf_and_nan_outlast_the_later_chains(gpu_backend, side):
    a, b = operands(side, side, 500, "float64")
    a[3, 5], a[4, 5], a[4, 400], b[200, 7] = np.inf, np.inf, -np.inf, np.nan
    d, report = Plan(0, backend=gpu_backend).run_with_report(a, b)
    Reference(a, b).check(d, report, tau=0)
    assert engines_of(report) == {"fp64"}
