"""How K is divided: the orders that are chosen, and what the bound makes of them."""

import itertools

import numpy as np
import pytest
from helpers import operands
from planning import GEFORCE, H100, TARGETS, planned

from tsr_cutlass import Plan
from tsr_cutlass._gemm import bound, summation
from tsr_cutlass._gemm.routes.direct import Direct
from tsr_cutlass._gemm.scoring import underflow_check
from tsr_cutlass._runtime.target import Target

DEPTHS = (33, 1000, 8192, 16384, 16385, 24000, 50257, 131072, 524288, 2**23)
every_target = pytest.mark.parametrize(
    "target", TARGETS, ids=lambda x: f"{x.arch}-{x.family}-{x.sms}"
)


@pytest.mark.parametrize("capability", [80, 90])
def test_every_order_covers_k_in_whole_stages_and_leaves_the_underflow_check_a_share(capability):
    for k, slices in itertools.product(DEPTHS, (1, 2, 7)):
        order = summation.choose(k, bound.truncation(Target.of(capability, "auto")), slices)
        assert not any(
            x % 64 for x in (order.slice_depth, order.piece, order.segment, order.early_segment)
        )
        assert 1 <= order.slices <= slices and order.piece <= order.slice_depth
        assert order.pieces * order.piece >= k
        assert underflow_check.first_pass_share(order) > 2.0**-11


def test_too_many_pieces_for_the_entry_floor_are_not_accepted():
    order = summation.choose(2**27, bound.TRUNCATION)
    assert not underflow_check.may_accept(Plan(2e-3)._options, order)
    assert underflow_check.may_accept(Plan(np.inf)._options, order)


def test_an_ordinary_depth_is_one_piece_on_hopper():
    for k in 33, 8192, 16384:
        order = summation.choose(k, bound.TRUNCATION)
        assert (order.pieces, order.segment) == (1, bound.SEGMENT)


@every_target
def test_k_alone_decides_the_order_of_a_large_product(target):
    for k in 1024, 9000, 70000:
        sides = itertools.product((1024, 1100, 5000), repeat=2)
        routes = [planned(Plan(2e-3), target, m, n, k).route for m, n in sides]
        assert len({route.first_pass.summation for route in routes}) == 1
        assert {route.engine_split_k.slices for route in routes} == {1}


@pytest.mark.parametrize("shape", [(768, 768, 65536), (512, 512, 524288)])
def test_few_tiles_are_sliced_until_they_fill_the_gpu(scored, shape):
    problem, route, _ = planned(Plan(2e-3), H100, *shape)
    assert route.first_pass.clusters * route.first_pass.config.cluster[0] >= 0.8 * H100.sms
    assert problem.tile_count * route.engine_split_k.slices >= 0.8 * H100.sms


@every_target
@pytest.mark.parametrize("tau", [2e-3, 0, np.inf])
def test_waiting_sums_keep_the_workspace_limit(scored, target, tau):
    sides = (128, 300, 768, 1024, 2100, 2600, 8192)
    for m, n, k in itertools.product(sides, sides, (2048, 5000, 16385, 70000)):
        problem, route, program = planned(Plan(tau), target, m, n, k)
        assert not isinstance(route, Direct) or (tau, target) == (0, GEFORCE)  # which casts nothing
        assert program.workspace_bytes <= problem.workspace_limit, (m, n, k)


def test_the_bound_accepts_deep_gaussian_data():
    """In one chain of the usual segments, this depth scored 2.4e-3."""
    report = Plan(2e-3, backend="numpy").run_with_report(*operands(64, 64, 32768))[1]
    assert report.engine == "fp16" and report.scores > 1.5e-3


@pytest.mark.parametrize("k", [k for k in DEPTHS if k <= 524288])
def test_the_truncation_of_gaussian_data_leaves_room_for_the_cast(k):
    """An entry's running sum has a variance of its depth, and its |A|*|B| is bounded by k."""
    order = summation.choose(k, bound.TRUNCATION)
    checkpoints = np.arange(order.segment, order.piece + order.segment, order.segment)
    drift = order.drift * np.sqrt(order.pieces * checkpoints.sum())
    assert (drift + order.loss * 0.315 * k) / np.sqrt(k) < 1.4e-3
