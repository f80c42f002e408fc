"""Drift and exactness of each engine, on the models of GPUs that need not be at hand."""

import functools

import numpy as np
import pytest
import tensor_cores
from tensor_cores import AMPERE, HOPPER

from tsr_cutlass._gemm import costs
from tsr_cutlass._gemm.recovery import bf16, split
from tsr_cutlass._gemm.reference import parts, underflow
from tsr_cutlass._runtime.target import Target

MOST_SLOPE = 2e-8


def split_on(core, family):
    promotion = split.promotion(Target.of(core.capability, "auto"))
    return functools.partial(tensor_cores.split, core=core, promotion=promotion, family=family)


def bf16_on(core):
    run_depth = bf16.depth(Target.of(core.capability, "auto"))
    return functools.partial(tensor_cores.bf16, core=core, run_depth=run_depth)


ENGINES = {
    "split-hopper": split_on(HOPPER, "sm90"),
    "split-sm80-hopper": split_on(HOPPER, "sm80"),
    "split-sm80-ampere": split_on(AMPERE, "sm80"),
    "split_fused": tensor_cores.split_fused,
    "bf16-hopper": bf16_on(HOPPER),
    "bf16-ampere": bf16_on(AMPERE),
}
EACH_ENGINE = pytest.mark.parametrize("name", ENGINES)
DRAWS = {
    "gaussian": lambda rng, shape: rng.standard_normal(shape, np.float32),
    "uniform": lambda rng, shape: rng.random(shape, np.float32),
    "about_zero": lambda rng, shape: 2 * rng.random(shape, np.float32) - 1,  # it has only 23 bits
}


def slope(engine, draw, k):
    """From so many sums that its own deviation is about 2e-9."""
    shape = 2, 800 if draw == "uniform" else 1500, k
    a, b = DRAWS[draw](np.random.default_rng(0), shape).astype(float) * 2**12
    exact = (a * b).sum(-1)
    return np.vdot(engine(a, b) - exact, exact) / np.vdot(exact, exact)


@EACH_ENGINE
@pytest.mark.parametrize(
    ("draw", "k"),
    [
        ("gaussian", 256),
        ("gaussian", 288),
        ("about_zero", 256),
        *(("uniform", k) for k in (256, 288, 1056)),
    ],
)
def test_results_do_not_drift(name, draw, k):
    assert abs(slope(ENGINES[name], draw, k)) <= MOST_SLOPE


@EACH_ENGINE
@pytest.mark.parametrize("draw", ["gaussian", "uniform"])
def test_the_shallowest_slices_do_not_drift(name, draw):
    depth = costs.LEAST_PIPELINED_SLICE
    assert abs(slope(functools.partial(ENGINES[name], depth=depth), draw, 2 * depth)) <= MOST_SLOPE


@EACH_ENGINE
def test_with_no_correction_they_would(name):
    plain = functools.partial(ENGINES[name], **{"tilt" if "bf16" in name else "raising": 0})
    assert slope(plain, "uniform", 256) < -(1e-8 if name == "bf16-ampere" else MOST_SLOPE)


def is_rejected(a, b):
    """Per pair of rows."""
    context = underflow.Context(1.0, False)
    return underflow.rejects(*(x[:, None].astype(np.float32) for x in (a, b)), context).ravel()


def assert_exact(name, a, b):
    """On every pair of rows that the engine would keep. Returns the share of those."""
    if "bf16" not in name:
        kept = ~is_rejected(a, b)
        share, (a, b) = kept.mean(), (x[kept] for x in (a, b))
        a, b = (parts.scaled(x, parts.scales(x)).astype(float) for x in (a, b))
    else:
        share = 1
    for pair in (a, b), (b, a):
        np.testing.assert_array_equal(ENGINES[name](*pair), (a * b).sum(-1))
    return share


@EACH_ENGINE
def test_exact_sums_stay_exact(name):
    rng, shape = np.random.default_rng(0), (100, 288)
    halves, quarters = rng.integers(0, 64, shape) / 2, rng.integers(-64, 64, shape) / 4
    signs, whole = rng.choice([-1, 1], shape) / 16, rng.integers(0, 2**15, shape) * 1.0
    assert assert_exact(name, halves, quarters) == assert_exact(name, signs, whole) == 1


@EACH_ENGINE
def test_selections_are_exact(name):
    rng, shape = np.random.default_rng(0), (300, 256)
    values = (rng.uniform(1, 4, shape) * rng.choice([-1, 1], shape)).astype(np.float32)
    values[:50] = 2 - rng.integers(1, 9, (50, 256)) * 2.0**-23  # the high parts round up to 2
    values.view(np.uint32)[::2] &= ~np.uint32(1)
    assert assert_exact(name, np.eye(256)[rng.integers(0, 256, 300)], values.astype(float)) >= 0.5


def up_to_the_edge(count=1500, k=256):
    """One term has nearly all of an |A|*|B| just under 2^24. Small ones nearby have the rest."""
    rng, rows = np.random.default_rng(0), np.arange(count)
    a, b = np.zeros((2, count, k))
    b[:] = rng.choice([1, 1, 1, -1], (count, k))
    place, factor = rng.integers(0, k, count), rng.choice([1, 1, 2, 3, 7, 255, 2047, 4095], count)
    large = (2**24 - 2 ** rng.uniform(0, 17, count)) // factor
    room = 2**24 - 1 - large * factor
    for _ in range(4):
        small = np.floor(room * rng.choice([0.3, 0.7, 1], count))
        a[rows, place ^ rng.integers(1, 32, count)], room = small, room - small
    a[rows, place], b[rows, place] = large, factor
    return a, b


@EACH_ENGINE
def test_whole_numbers_are_exact_up_to_the_very_edge(name):
    a, b = up_to_the_edge()
    assert np.abs(a * b).sum(-1).max() == 2**24 - 1
    assert assert_exact(name, a, b) > 0.1
