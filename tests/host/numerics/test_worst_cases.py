"""Each Tensor Core engine's worst case, on the models of GPUs that need not be at hand.

Losses are shares of |A|·|B|. A tile of equal entries loses the share that one of them does, and
the floor's other term is left out, since a plain GEMM's error depends on its order.
"""

import functools
import itertools

import numpy as np
import pytest
import tensor_cores
from tensor_cores import AMPERE, HOPPER, mma

from tsr_cutlass._gemm import bound, summation
from tsr_cutlass._gemm.recovery import bf16, split
from tsr_cutlass._runtime.target import Target

USUAL_BOUND, ACCEPTED_ENTRY_BOUND, RECOVERED_ENTRY_BOUND = 2.0**-20, 2.0**-8, 2.0**-15
CORES = {"hopper": HOPPER, "ampere": AMPERE}
ON_EACH_CORE = pytest.mark.parametrize("name", CORES)

# The factors of the large product. Most lie near a tie of FP16 or BF16, where the later parts and
# the products that an engine leaves out are at their largest.
EXACT = ((1, 1),)
INEXACT = (
    *((1 + 2.0**-11 + x * 2.0**-23,) * 2 for x in (-3, -1, 1)),
    (1 + 2.0**-11 + 2.0**-23, 1 - 2.0**-23),
    (1 + 2.0**-8, 1 - 2.0**-23),
    (1 + 2.0**-8 - 2.0**-17 - 2.0**-23,) * 2,
)
SPLIT_ALLOWANCES = {EXACT: 1.2, INEXACT: 1.7}  # docs/design/engines.md


def target(name):
    return Target.of(CORES[name].capability, "auto")


def after_a_spike(spikes, bits, k=128):
    """A large product, then a second, then equal ones up to some width, and others after it.

    Each small one has `bits` bits, and lies just under a multiple of some sum's last bit.
    """
    unit = (1 - 2.0**-bits) * 2.0**-13
    sizes = (1, 2, 3, 4), (1, 2, 4), (0, 1 / 8, 1 / 4, 1, 4)
    grid = itertools.product(spikes, *sizes, (8, 16, 32), (k - 8, k))
    a, b = [], []
    for (x, y), second, near, far, width, end in grid:
        small = np.r_[second, [near] * (width - 2), [far] * (end - width), [0] * (k - end)]
        a.append([x, *unit * small])
        b.append([y, *[2.0**-12] * (k - 1)])
    return np.array(a), np.array(b)


def drawn(k=128):
    """Equal terms, whose roundings all go one way, and same-signed ones over several ranges."""
    rng = np.random.default_rng(0)
    constants = rng.uniform(1, 2, (2, 300, 1)).repeat(k, -1)
    spread = rng.uniform(1, 2, (2, 300, k)) * 2 ** -(
        rng.random((2, 300, k)) * rng.uniform(0, 13, (300, 1))
    )
    return np.concatenate([constants, spread], 1)


def worst_loss(engine, *pairs):
    """Over those pairs, as FP32 values scaled as the cast would."""
    losses = []
    for pair in pairs:
        a, b = ((x * 2.0**13).astype(np.float32).astype(float) for x in pair)
        losses.append((np.abs(engine(a, b) - (a * b).sum(-1)) / np.abs(a * b).sum(-1)).max())
    return max(losses)


@functools.cache
def splits_loss(name, family, spikes, promotion=None):
    promotion = promotion or split.promotion(target(name))
    engine = functools.partial(
        tensor_cores.split, core=CORES[name], promotion=promotion, family=family
    )
    return worst_loss(engine, after_a_spike(spikes, 11), drawn())


def bf16_on(name):
    return functools.partial(
        tensor_cores.bf16, core=CORES[name], run_depth=bf16.depth(target(name))
    )


@pytest.mark.parametrize(("core", "kept"), [(HOPPER, 2.0**-25), (AMPERE, 2.0**-24)])
def test_the_model_cuts_products_below_the_largest_and_truncates_their_sum(core, kept):
    def added(*small):
        a = np.r_[1, np.array(small) * 2**12, np.zeros(15 - len(small))]
        return mma(a, np.r_[1, np.full(15, 2.0**-12)], 0.0, core) - 1

    assert added(*[kept] * 4) == 4 * kept
    assert added(*[0.75 * kept] * 7) == 0
    assert added(2.0**-23, 2.0**-24) == 2.0**-23


@ON_EACH_CORE
def test_one_instruction_loses_nearly_what_the_bound_allows_and_no_more(name):
    a, b = (x[:, :32] * 2.0**13 for x in after_a_spike(EXACT, 11))
    # The spike as one of the products, and as the sum so far.
    for c, k in (0.0, np.s_[:, :16]), (2.0**26, np.s_[:, 1:17]):
        exact = c + (a[k] * b[k]).sum(-1)
        loss = (1 - mma(a[k], b[k], c, CORES[name]) / exact).max()
        assert 0.8 * bound.truncation(target(name)) < loss <= bound.truncation(target(name))


@ON_EACH_CORE
def test_the_first_pass_keeps_the_entry_floor_over_a_long_chain(name):
    """Beside two roundings to FP16, and as much again as one of them for its subnormals."""
    k = 8192
    a, b = np.full((4, k), 2.0**-13 * (1 - 2.0**-11)), np.full((4, k), 2.0**-12)
    a *= np.arange(1, 5)[:, None]
    a[:, 0] = b[:, 0] = 1
    loss = worst_loss(lambda a, b: mma(a, b, 0.0, CORES[name]), (a, b))
    assert 0.8 < loss / (k / 16 * bound.truncation(target(name))) <= 1
    assert loss + 3 * 2.0**-10 <= ACCEPTED_ENTRY_BOUND


@ON_EACH_CORE
def test_pieces_lose_nearly_what_the_underflow_check_allows_and_no_more(name):
    """The first piece has the spike. Each later one is just under half of the total's last bit."""
    order = summation.Summation(8192, bound.truncation(target(name)), 8192, 64, 64)
    a, b = np.full((4, order.k), 2.0**-18 * (1 - 2.0**-11)), np.full((4, order.k), 2.0**-12)
    a[:, : order.piece] *= 32 * np.arange(1, 5)[:, None]
    a[:, 0] = b[:, 0] = 1

    def in_pieces(a, b):
        pieces = mma(*(x.reshape(len(x), -1, order.piece) for x in (a, b)), 0.0, CORES[name])
        return functools.reduce(np.add, pieces.astype(np.float32).T)

    assert 0.8 < worst_loss(in_pieces, (a, b)) / order.worst_loss <= 1


SPLITS = pytest.mark.parametrize(
    ("name", "family"), [("hopper", "sm90"), ("hopper", "sm80"), ("ampere", "sm80")]
)
SPIKES = pytest.mark.parametrize("spikes", [EXACT, INEXACT], ids=["exact", "inexact"])


@SPLITS
@SPIKES
def test_split_keeps_the_tile_floor_within_its_allowance(name, family, spikes):
    assert 0.9 < splits_loss(name, family, spikes) / USUAL_BOUND <= SPLIT_ALLOWANCES[spikes]


@SPLITS
@SPIKES
def test_slices_keep_the_split_engine_within_its_allowance(name, family, spikes):
    order = {"promotion": split.promotion(target(name)), "family": family}
    sliced = functools.partial(tensor_cores.split, core=CORES[name], depth=64, **order)
    loss = worst_loss(sliced, after_a_spike(spikes, 11), drawn())
    assert 0.9 < loss / USUAL_BOUND <= SPLIT_ALLOWANCES[spikes]


@SPLITS
def test_split_keeps_both_floors_with_room_for_underflow(name, family):
    loss = max(splits_loss(name, family, spikes) for spikes in (EXACT, INEXACT))
    assert loss + bound.NORM_SHARE <= 2 * USUAL_BOUND
    of_tiny_values = 2 * bound.SPLIT_STEP / bound.SPLIT_TINIER
    assert loss + of_tiny_values + bound.ENTRY_SHARE <= RECOVERED_ENTRY_BOUND


@SPLITS
@pytest.mark.parametrize("start", [0, 16, 32])
def test_a_spike_in_a_raised_sum_or_in_another_keeps_the_allowance(name, family, start):
    """A last term that is too small to matter has all 24 bits, so every row is raised."""
    a, b = (np.pad(x, [(0, 0), (start, 1)]) for x in after_a_spike(INEXACT, 11, k=40))
    a[:, -1] = b[:, -1] = 2.0**-15 * (1 + 2.0**-23)
    order = {"promotion": split.promotion(target(name)), "family": family}
    engine = functools.partial(tensor_cores.split, core=CORES[name], **order)
    assert 0.9 < worst_loss(engine, (a, b)) / USUAL_BOUND <= SPLIT_ALLOWANCES[INEXACT]


@SPIKES
def test_the_fused_split_has_the_same_allowance(spikes):
    loss = worst_loss(tensor_cores.split_fused, after_a_spike(spikes, 11), drawn())
    assert 0.9 < loss / USUAL_BOUND <= SPLIT_ALLOWANCES[spikes]


@SPIKES
def test_amperes_split_would_lose_far_more_in_hoppers_order(spikes):
    hoppers = splits_loss("hopper", "sm90", spikes)
    assert splits_loss("ampere", "sm80", spikes) <= SPLIT_ALLOWANCES[spikes] * USUAL_BOUND
    assert splits_loss("ampere", "sm80", spikes, split.promotion(target("hopper"))) > 1.4 * hoppers


@ON_EACH_CORE
def test_bf16_keeps_the_tile_floor_with_no_allowance(name):
    loss = worst_loss(bf16_on(name), after_a_spike(EXACT + INEXACT, 8), drawn())
    assert 0.5 < loss / USUAL_BOUND <= 1


def test_bf16_would_miss_the_floor_on_ampere_in_hoppers_order():
    engine = functools.partial(
        tensor_cores.bf16, core=AMPERE, run_depth=bf16.depth(target("hopper"))
    )
    assert worst_loss(engine, after_a_spike(EXACT, 8)) > USUAL_BOUND


@ON_EACH_CORE
@pytest.mark.parametrize("power", [-149, -135, -120, -105, 60])
def test_bf16_keeps_the_floor_over_fp32s_range(name, power):
    a, b = drawn(32)
    pair = np.maximum(a * 2.0**power, 2.0**-149) / 2**13, b * 2.0 ** (max(-power - 80, -60) - 13)
    assert worst_loss(bf16_on(name), pair, pair[::-1]) <= USUAL_BOUND


@ON_EACH_CORE
def test_long_sums_of_equal_terms_do_not_drift(name):
    pair = np.random.default_rng(0).uniform(1, 2, (2, 20, 1)).repeat(4096, -1)
    order = {"promotion": split.promotion(target(name)), "family": target(name).family}
    assert (
        worst_loss(functools.partial(tensor_cores.split, core=CORES[name], **order), pair)
        <= USUAL_BOUND
    )
    assert worst_loss(bf16_on(name), pair) <= USUAL_BOUND
