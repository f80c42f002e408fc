"""Which products `enable` leaves to cuBLAS, on each kind of card."""

import itertools
import warnings
from types import SimpleNamespace

import cuda.core
import pytest
from torch_cases import H100, hand_back, randn, taken, torch, tsr

from tsr_cutlass import Plan
from tsr_cutlass._runtime.layout import dense_strides
from tsr_cutlass.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:no GPU")
SQUARE = 8192, 8192


@pytest.fixture
def device(device, replace_on):
    return replace_on(device)


@pytest.fixture
def card(monkeypatch):
    """`card(name, capability)` makes the driver describe GPU 0 so."""
    caches = hand_back.rates_of, hand_back.of_product, hand_back._warn_once

    def describe(name, capability, **changes):
        facts = {
            "compute_capability_major": capability // 10,
            "compute_capability_minor": capability % 10,
            "multiprocessor_count": 128,
            "clock_rate": 2_500_000,
            "memory_clock_rate": 10_000_000,
            "global_memory_bus_width": 384,
        }
        gpu = SimpleNamespace(name=name, properties=SimpleNamespace(**facts | changes))
        monkeypatch.setattr(cuda.core, "Device", lambda number: gpu)

    for cache in caches:
        cache.cache_clear()
    yield describe
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize(
    ("a", "b", "is_sooner"),
    [
        ((64, 64), (64, 64), True),
        ((512, 512), (512, 512), True),
        ((4096, 4096), (4096,), True),
        ((4096, 64, 64), (4096, 64, 64), True),
        ((8192, 16), (16, 8192), True),
        ((57035, 377), (377, 59), True),
        ((4096, 0), (0, 4096), True),
        ((2048, 2048), (2048, 2048), False),
        ((8192, 768), (768, 768), False),
        ((96, 1024, 64), (96, 64, 1024), False),
        ((16384, 16384), (16384, 64), False),
    ],
    ids=str,
)
def test_the_model_agrees_with_an_h100(monkeypatch, a, b, is_sooner):
    monkeypatch.setattr(hand_back, "rates_of", lambda device: H100)
    assert hands_back(Plan(0), a, b) is is_sooner


def hands_back(plan, a, b):
    return bool(hand_back.of_product(plan, 0, a, b, dense_strides(a) + dense_strides(b)))


def test_the_quick_test_turns_away_nothing_that_the_model_would_take(monkeypatch):
    monkeypatch.setattr(hand_back, "rates_of", lambda device: H100)
    plan, sizes = Plan(2e-3), [2**i for i in range(19)]
    for m, n, k in itertools.product(sizes, repeat=3):
        if m * k * k * n < hand_back.LEAST_SIZE:
            assert hands_back(plan, (m, k), (k, n))


@pytest.mark.parametrize(
    ("name", "capability", "settings", "reason"),
    [
        ("NVIDIA GeForce RTX 4090", 89, {"tau": 0}, "too slow to beat FP32 at tau=0"),
        ("NVIDIA GeForce RTX 3090", 86, {"tau": 1e-5}, "use tau=0.002"),
        ("NVIDIA GeForce RTX 4090", 89, {"tau": 6e-4}, "use tau=0.002"),
        ("NVIDIA H200", 90, {"tau": 0, "recovery": "fp32"}, 'Use recovery="auto"'),
        ("Tesla T4", 75, {"tau": 2e-3}, "T4 is older than Ampere"),
    ],
)
def test_where_nothing_can_be_gained_it_warns_once(card, name, capability, settings, reason):
    card(name, capability)
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        for m in 8192, 8193, 8194:
            assert hands_back(Plan(**settings), (m, 8192), SQUARE)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("name", "capability", "settings"),
    [
        ("NVIDIA GeForce RTX 4090", 89, {"tau": 2e-3}),
        ("NVIDIA GeForce RTX 4090", 89, {"tau": 0, "atol": 1.0}),
        ("NVIDIA L40S", 89, {"tau": 0}),
        ("NVIDIA A40", 86, {"tau": 0}),
        ("NVIDIA A100-SXM4-80GB", 80, {"tau": 0}),
    ],
)
def test_other_cards_and_plans_take_a_large_product(card, name, capability, settings):
    card(name, capability)
    with warnings.catch_warnings(action="error"):
        assert not hands_back(Plan(**settings), SQUARE, SQUARE)


@pytest.mark.parametrize("unknown", ["memory_clock_rate", "global_memory_bus_width", "clock_rate"])
def test_the_driver_may_report_zero(card, unknown):
    card("NVIDIA Thor", 110, multiprocessor_count=20, **{unknown: 0})
    assert not hands_back(Plan(2e-3), SQUARE, SQUARE)
    assert hands_back(Plan(2e-3), (4096, 4096), (4096,))


def test_a_choice_does_not_depend_on_the_products_before_it(monkeypatch):
    monkeypatch.setattr(hand_back, "rates_of", lambda device: H100)
    plan = Plan(0)
    assert not any(hands_back(plan, (m, 1024), (1024, 1024)) for m in range(4000, 5000))


def test_a_small_product_is_handed_back_and_a_large_one_is_not(device):
    small, A, B = randn(device, (48, 48), (1408, 1408), (1408, 1408))
    with tsr.enable(2e-3):
        ours = small @ small
        assert not taken()
        D = A @ B
        assert taken() == 1
    assert torch.equal(ours, small @ small)
    assert_close(D, A, B)
