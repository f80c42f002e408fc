"""What each card's rates make of a plan."""

import itertools

import pytest
from planning import GEFORCE, H100, L40S, launches, planned

from tsr_cutlass import Plan
from tsr_cutlass._gemm import preparation
from tsr_cutlass._runtime.layout import Layout
from tsr_cutlass._runtime.target import Target

LARGE = 2048, 2048, 4096
SIZES = 1, 16, 33, 130, 1000, 4096, 20000


@pytest.mark.parametrize(
    ("capability", "name", "engines"),
    [
        (86, "NVIDIA GeForce RTX 3050 Ti Laptop GPU", ["fp32"]),
        (89, "NVIDIA GeForce RTX 4090", ["fp32"]),
        (120, "NVIDIA GeForce RTX 5090", ["fp32"]),
        (89, "NVIDIA L40", ["fp32"]),
        (86, "NVIDIA A40", ["split", "fp32"]),
        (86, "NVIDIA A10", ["split", "fp32"]),
        (86, "NVIDIA RTX A6000", ["split", "fp32"]),
        (89, "NVIDIA L40S", ["split", "fp32"]),
        (89, "NVIDIA L4", ["split", "fp32"]),
        (89, "NVIDIA RTX 6000 Ada Generation", ["split", "fp32"]),
        (120, "NVIDIA RTX PRO 6000 Blackwell Server Edition", ["split", "fp32"]),
        (90, "NVIDIA H20", ["split", "fp32"]),
        (80, "NVIDIA A100-SXM4-80GB", ["split", "bf16"]),
        (90, "NVIDIA H200", ["split", "bf16"]),
        (100, "NVIDIA B200", ["split", "bf16"]),
    ],
    ids=str,
)
def test_flagged_tiles_go_to_the_cards_cheapest_engines(capability, name, engines):
    names = launches(planned(Plan(2e-3), Target.of(capability, "auto", 84, name), *LARGE).program)
    assert names[names.index("score") + 1 :] == engines


def test_at_tau_zero_a_geforce_card_casts_nothing():
    assert launches(planned(Plan(0), GEFORCE, *LARGE).program) == ["fp32"]
    for shape in itertools.product(SIZES, repeat=3):
        names = launches(planned(Plan(0), GEFORCE, *shape).program)
        assert not any(x.startswith(("cast", "parts", "split")) for x in names), shape
    b = Layout.dense((4096, 2048), "float32")
    casts = [preparation.plan(x, Plan(0)._options, b).cast for x in (GEFORCE, L40S)]
    assert casts == [None, "split"]


@pytest.mark.parametrize("shape", [(512, 512, 512), (1000, 4096, 1000), (64, 4096, 4096)], ids=str)
def test_the_direct_route_multiplies_in_fp32_only_where_tensor_cores_are_slow(force, shape):
    force(route="direct")
    engines = [planned(Plan(0), x, *shape).route.engine.name for x in (GEFORCE, H100)]
    assert engines == ["fp32", "bf16"]


def test_a_geforce_card_keeps_its_short_paths():
    assert launches(planned(Plan(0), GEFORCE, 1, 4096, 4096).program)[0].startswith("short_vector")
    assert launches(planned(Plan(0), GEFORCE, 1000, 4096, 1000).program)[0] == "fp32"


def test_float64_never_goes_to_the_fp32_engine():
    for tau in 0, 2e-3:
        names = launches(planned(Plan(tau), GEFORCE, *LARGE, dtype="float64").program)
        assert names[-1] == "fp64_float64" and "fp32" not in names
