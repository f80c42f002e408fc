"""Attention under `enable`: its accuracy, masks and dropout. A CPU runs the NumPy reference."""

import math
import random

import numpy as np
import pytest
from attention_cases import aten, check, complaints, fused, ours, outcome, pytorchs, unfused
from torch_cases import error, same, torch, tsr

from bench.attention_data import FAMILIES, Inputs
from tsr_cutlass._attention import reference

pytestmark = pytest.mark.filterwarnings("ignore:no GPU")


@pytest.fixture
def device(device, replace_on, request):
    if device == "cuda":
        request.getfixturevalue("sm90")
    return replace_on(device)


@pytest.mark.parametrize(("is_causal", "width"), [(False, 64), (True, 128)])
@pytest.mark.parametrize("family", FAMILIES)
def test_accuracy(device, family, is_causal, width):
    sizes = (2, 3, (700, 700)) if device == "cuda" else (1, 2, (150, 150))
    check(Inputs.drawn(family, device, *sizes, width), is_causal=is_causal)


@pytest.mark.parametrize("seed", range(8))
def test_random_calls(device, seed):
    dice = random.Random(seed)
    for _ in range(30 if device == "cuda" else 2):
        longest = dice.choice([140, 1200]) if device == "cuda" else 140
        lengths = dice.randint(8, longest), dice.randint(8, longest)
        family, width = dice.choice(list(FAMILIES)), 8 * dice.randint(1, 16)
        heads = (dice.randint(2, 5), dice.randint(3, 9)) if device == "cuda" else (2, 3)
        x = Inputs.drawn(family, device, *heads, lengths, width)
        narrower = 8 * dice.randint(1, width // 8)
        if dice.random() < 0.3:
            x.v, x.d_out = x.v[..., :narrower], x.d_out[..., :narrower]
        if dice.random() < 0.5:
            x.q, x.k = (y.transpose(1, 2).contiguous().transpose(1, 2) for y in (x.q, x.k))
        options = {"is_causal": dice.random() < 0.5, "scale": dice.choice([None, 0.05, -0.1])}
        print(family, heads, lengths, width, x.v.shape[-1], options)
        check(x, **options)


@pytest.mark.parametrize("lengths", [(1, 1), (1, 200), (200, 1), (65, 63), (2, 129)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_very_short_sequences(device, lengths, is_causal):
    x = Inputs.drawn("Gaussian", device, 2, 2, lengths, 24)
    exact = outcome(unfused, x, torch.float64, is_causal=is_causal)
    for found, wanted in zip(ours(x, is_causal=is_causal), exact, strict=True):
        torch.testing.assert_close(found, wanted.float(), rtol=1e-5, atol=2e-5)


def test_gradients_do_not_cancel_where_one_key_dominates(device):
    x = Inputs.drawn("large logits", device, 1, 2, (150, 150), 64)
    found, exact = ours(x)[1], outcome(unfused, x, torch.float64)[1]
    sizes = exact.norm(dim=-1)
    assert sizes.min() < 1e-9 * sizes.max()
    assert ((found - exact).norm(dim=-1) / sizes)[sizes > 1e-9].max() < 1e-3


def test_ordinary_data_stays_in_fp16_and_wide_rows_do_not():
    torch.manual_seed(0)
    wide = {x for x in FAMILIES if "across" in x or "one" in x.split("-")[0].split()[0]}
    for family in FAMILIES:
        x = Inputs.drawn(family, "cpu", 1, 1, (300, 300), 64)
        found = reference.needs_bf16(1 / 8, *(y[0, 0].numpy() for y in (x.q, x.k, x.v, x.d_out)))
        assert found == (family in {*wide, "opposed channels", "leftovers behind a mask"}), family


def test_each_head_has_its_own_fallback(device):
    x = Inputs.drawn("Gaussian", device, 2, 3, (130, 200), 64)
    before = ours(x)
    x.v[1, 1] *= torch.logspace(0, 12, 64, device=device)
    after = check(x)
    assert all(torch.equal(a[:, ::2], b[:, ::2]) for a, b in zip(before, after, strict=True))


@pytest.mark.parametrize("value", [-1e9, torch.finfo(torch.float32).min])
def test_a_row_whose_every_bias_is_huge_is_the_mean_of_the_values(device, value):
    x = Inputs.drawn("Gaussian", device, 1, 2, (70, 100), 32)
    x.hide(value, rows=True)
    same(ours(x), outcome(unfused, x), 2e-6)


@pytest.mark.parametrize("name", ["q", "k", "v", "bias"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_nan_reaches_what_attends_to_it(device, name, value):
    x = Inputs.drawn("a bias", device, 1, 2, (150, 150), 64)
    getattr(x, name)[0, 1, 70, 5] = value
    found, exact = ours(x), outcome(unfused, x, torch.float64)
    assert not found[0][~exact[0].isfinite()].isfinite().any()
    if math.isnan(value):
        assert torch.equal(found[0].isnan(), exact[0].isnan())
    same([y[:, 0] for y in found], [y[:, 0].float() for y in exact], 2e-6)


def test_philox_gives_the_published_words():
    """Random123's known answer for a counter and key of zero."""
    words = reference.philox(0, np.zeros(1, np.uint64))[0]
    assert list(words) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize(("lengths", "width"), [((130, 201), 64), ((70, 128), 128)])
@pytest.mark.parametrize("family", ["a bias", "values that grow across channels"])
def test_dropout(device, family, lengths, width):
    x, share = Inputs.drawn(family, device, 2, 3, lengths, width), 0.3

    def seeded(seed, run=ours):
        torch.manual_seed(seed)
        return run(x, dropout_p=share)

    found = seeded(2**64 - 5)
    assert all(map(torch.equal, found, seeded(2**64 - 5)))
    assert error(ours(x, dropout_p=share)[0], found[0]) > 0.1 < error(seeded(1)[0], found[0])

    torch.manual_seed(2**64 - 5)
    with tsr.enable(hand_back=False):
        *_, seed, offset = aten._scaled_dot_product_efficient_attention(
            *[x.q] * 3, None, True, share
        )
    factors = reference.dropout_factors(
        share, int(seed) % 2**64, int(offset), 6 * math.prod(lengths)
    )
    assert abs((factors == 0).mean() - share) < 0.01
    factors = torch.from_numpy(factors).view(2, 3, *lengths).to(device)
    theirs = (
        seeded(2**64 - 5, pytorchs) if device == "cuda" else outcome(unfused, x, factors=factors)
    )
    exact = outcome(unfused, x, torch.float64, factors=factors)
    assert not complaints(found, theirs, exact) and error(theirs[0], exact[0]) < 1e-5


def test_what_gains_nothing_or_does_not_fit_the_kernels_goes_back(device):
    def reasons(*shape, hand_back):
        q = torch.zeros(shape, device=device)
        with tsr.enable(hand_back=hand_back) as enabled:
            try:
                fused(q, q, q)
            except NotImplementedError:
                assert device == "cpu"
        return " ".join(enabled.summary()["attention"])

    assert "sooner" in reasons(1, 2, 64, 64, hand_back=True)
    assert "sooner" in reasons(8192, 8, 16, 16, hand_back=True)  # which padding would multiply
    assert "width" in reasons(1, 2, 64, 12, hand_back=False)
    assert "width" in reasons(1, 2, 64, 136, hand_back=False)
