"""Routes, launch order and workspace, for each GPU. Planning needs none."""

import itertools
import math
import random

import numpy as np
import pytest
from cases import BENIGN, CASES
from helpers import Reference, operands, partly_cancelling
from planning import H100, TARGETS, launches, planned

from tsr_cutlass import Plan, epilogues
from tsr_cutlass._gemm import costs, preparation, routes
from tsr_cutlass._gemm.reference import planner
from tsr_cutlass._gemm.routes import first_pass, fused_direct, fused_first_pass
from tsr_cutlass._gemm.routes.direct import Direct
from tsr_cutlass._gemm.routes.query import Query
from tsr_cutlass._gemm.routes.scored import Scored
from tsr_cutlass._runtime import abi
from tsr_cutlass._runtime.layout import Layout
from tsr_cutlass._runtime.target import Target
from tsr_cutlass._runtime.workspace import SLOT_SHIFT


def name_of(target):
    return f"{target.arch}-{target.family}-{target.sms}"


every_target = pytest.mark.parametrize("target", TARGETS, ids=name_of)
# Those whose Tensor Cores are fast enough for both of their engines. test_gpus.py has the others.
fast_targets = pytest.mark.parametrize(
    "target", [x for x in TARGETS if x.capability in (80, 87, 90, 100)], ids=name_of
)
LARGE = (2048, 2048, 4096)
SIZES = (1, 33, 130, 1024, 4095, 20000)


def launch_named(name, program):
    return program.launches[launches(program).index(name)]


@every_target
@pytest.mark.parametrize(("tau", "most"), [(0, 3), (2e-3, 5), (np.inf, 3)])
def test_a_plain_product_takes_few_launches(target, tau, most):
    """Pilots, a split-K reduction and the mirror may each add one."""
    for m, n, k in itertools.product(SIZES, SIZES, (*SIZES, 100_000)):
        for symmetric in {False, m == n}:
            _, route, program = planned(Plan(tau), target, m, n, k, symmetric=symmetric)
            added = (isinstance(route, Scored) and route.piloted) + symmetric
            added += "reduce_split_k" in launches(program)
            assert len(program.launches) <= most + added, (m, n, k, launches(program))


@fast_targets
@pytest.mark.parametrize("recovery", ["fp32", "fp64"])
def test_a_plan_with_one_engine_launches_only_that(target, recovery):
    (name,) = launches(planned(Plan(0, recovery=recovery), target, *LARGE).program)
    assert name.startswith(recovery)


@fast_targets
def test_fp32_recovery_uses_no_other_engine(target):
    names = launches(planned(Plan(2e-3, recovery="fp32"), target, *LARGE).program)
    assert "fp32" in names and not {"split", "bf16"} & set(names)


@fast_targets
@pytest.mark.parametrize("tau", [2e-3, 0])
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_a_narrow_operand_is_copied_only_if_some_tile_needs_that(target, tau, dtype):
    program = planned(Plan(tau), target, *LARGE, dtype=dtype).program
    copies = [x.params for x in program.launches if x.kernel.name == "convert"]
    assert copies and all(x.wanted for x in copies)


def test_an_operand_that_out_overwrites_is_copied_before_the_cast():
    program = planned(Plan(2e-3), H100, *LARGE, dtype="bfloat16", aliasing_out={"A"}).program
    assert launches(program)[0] == "convert" and not program.launches[0].params.wanted


@every_target
def test_only_hopper_is_given_clusters(target):
    for tau, shape in itertools.product((2e-3, 0), itertools.product((130, 1024, 20000), repeat=3)):
        for x in planned(Plan(tau), target, *shape).program.launches:
            assert x.grid[0] % x.cluster == 0 and (x.cluster == 1 or target.capability == 90)


@every_target
def test_a_report_is_audited_before_the_epilogue_overwrites_the_tiles(target):
    program = planned(
        Plan(2e-3, epilogue=epilogues.relu), target, *LARGE, wants_report=True
    ).program
    assert launches(program)[-2:] == ["audit", "finish"]


@every_target
def test_large_products_are_scored_and_shallow_ones_are_not(target):
    for shape in itertools.product((1024, 1025, 30000), repeat=3):
        assert isinstance(planned(Plan(2e-3), target, *shape).route, Scored)
    for m, n in itertools.product(SIZES, repeat=2):
        assert planned(Plan(2e-3), target, m, n, 32).route.label == "short"


def test_numpy_scores_every_product_that_is_deeper_than_32():
    for m, n, k in itertools.product(SIZES, SIZES, (1, 32, 33, 640)):
        problem = planned(Plan(2e-3), H100, m, n, k).problem
        assert isinstance(planner.choose(problem, Plan(2e-3)._options), Scored) == (k > 32)


@every_target
@pytest.mark.parametrize("tau", [2e-3, 0])
def test_the_workspace_keeps_its_limit_and_is_what_the_route_says(target, tau):
    plan = Plan(tau)
    for m, n, k in itertools.product(SIZES, repeat=3):
        problem, route, program = planned(plan, target, m, n, k)
        tiles = -(-m // 128) * -(-n // 128)
        assert program.workspace_bytes <= 1.1 * 4 * k * (m + n) + 256 * tiles + 2**20, (m, n, k)
        assert program.workspace_bytes == route.workspace_bytes(problem)


@every_target
def test_every_launch_fits_the_gpu_and_points_into_its_buffers(target):
    plans = Plan(2e-3), Plan(0), Plan(1e-5, recovery="fp64", epilogue=epilogues.abs_max)
    for plan, shape in itertools.product(plans, itertools.product((1, 130, 4095), repeat=3)):
        program = planned(plan, target, *shape, batch=(3,), wants_report=True).program
        assert len({buffer.name for buffer in program.buffers}) == len(program.buffers)
        for first, second in itertools.pairwise(program.buffers):
            assert first.offset + first.nbytes <= second.offset
        workspace_slot = 3 + len(plan._options.epilogue.outputs)
        for kernel, grid, params, *_ in program.launches:
            assert min(grid) >= 1 and kernel.shared_bytes <= target.shared_bytes
            packed = abi.pack(params)
            assert len(packed) <= 4096
            for at in abi.shape_of(type(params)).late:
                slot, offset = divmod(
                    int.from_bytes(packed[at : at + 8], "little"), 1 << SLOT_SHIFT
                )
                assert slot - 1 <= workspace_slot + 2  # alpha and beta follow it
                if slot - 1 == workspace_slot:
                    assert any(  # with no slices, their counters are an empty end of the flags
                        0 <= offset - x.offset < x.nbytes + (x.name == "flags")
                        for x in program.buffers
                    )


@pytest.mark.parametrize("sms", [1, 2, 7, 132])
def test_a_persistent_first_pass_has_whole_clusters_and_at_most_a_block_per_sm(sms):
    _, route, program = planned(Plan(2e-3), Target.of(90, "auto", sms), 8192, 8192, 8192)
    launch = launch_named("first_pass", program)
    blocks, (down, _) = launch.params.multiplying, route.first_pass.config.cluster
    assert blocks % down == launch.grid[0] % down == 0 and down <= blocks <= max(sms, down)


def test_a_deep_small_product_is_sliced_until_it_fills_the_gpu():
    few, many = (planned(Plan(2e-3), Target.of(90, "auto", sms), 64, 64, 65536) for sms in (8, 132))
    assert 1 < few.route.split_k.slices < many.route.split_k.slices
    assert launches(many.program)[-1] == "reduce_split_k"


@every_target
def test_a_symmetric_product_casts_once_and_computes_little_over_half(target):
    plain, halved = (
        planned(Plan(2e-3), target, 8192, 8192, 8192, symmetric=x).program for x in (False, True)
    )
    assert launches(halved) == [*launches(plain), "mirror"]
    assert halved.launches[0].params.b.prepared and not plain.launches[0].params.b.prepared
    assert halved.workspace_bytes < 0.51 * plain.workspace_bytes
    if target.family == "sm80":  # which has a block for each patch
        some, every = (launch_named("first_pass", x).params.multiplying for x in (halved, plain))
        assert some < 0.52 * every


def test_prepared_weights_are_cast_once_and_never_overwritten():
    plan = Plan(2e-3)
    prepared = preparation.plan(H100, plan._options, Layout.dense((4096, 2048), "float32"))
    assert not prepared.program.launches[-1].params.b.prepared
    plain, kept = (planned(plan, H100, *LARGE, cast=x).program for x in (None, prepared.cast))
    assert kept.launches[0].params.b.prepared and not plain.launches[0].params.b.prepared
    assert kept.offset_of("B as FP16") is None and kept.offset_of("B's parts") is not None


def test_only_float64_is_marked_where_float32_cannot_hold_it():
    """Prepared weights bring a cast of their true values, which a mark would contradict."""
    program = planned(Plan(2e-3), H100, *LARGE, dtype="float64", b_dtype="bfloat16").program
    forms = [launch.params.form for launch in program.launches if launch.kernel.name == "convert"]
    assert forms == [1, 0, 0]


@pytest.mark.parametrize(
    ("shape", "engines"),
    [((512, 512, 512), {"short"}), ((40, 50, 9000), {"short"}), ((1024,) * 3, {"fp16"})],
)
def test_numpy_can_follow_a_gpus_route(force, shape, engines):
    force(routed_for=H100)
    a, b = operands(*shape)
    d, report = Plan(2e-3, backend="numpy").run_with_report(a, b)
    Reference(a, b).check(d, report)
    assert set(report.engine.flat) == engines
    assert isinstance(planned(Plan(2e-3), H100, *shape).route, Direct) == (engines == {"short"})


@pytest.mark.parametrize(
    ("route", "engines"), [("scored", {"fp16", "split"}), ("direct", {"short"})]
)
def test_every_backend_carries_out_a_forced_route(backend, force, route, engines):
    force(route=route)
    a, b = partly_cancelling()
    d, report = Plan(2e-3, backend=backend).run_with_report(a, b)
    Reference(a, b).check(d, report)
    assert set(report.engine.flat) == engines


@pytest.mark.parametrize("tau", [2e-3, 1.1e-3, 6e-4, 1e-5])
def test_pilots_skip_only_a_first_pass_that_would_fail(backend, force, monkeypatch, tau):
    """The error is 4e-4 and its bound 9e-4. It is the bound that must meet the tolerance."""
    force(route="scored", routed_for=H100)
    monkeypatch.setattr(first_pass, "PILOT_TILES", 1)
    monkeypatch.setattr(first_pass, "PILOT_WORK", 1)
    a, b = operands(384, 256, 1024)
    d, report = Plan(tau, backend=backend).run_with_report(a, b)
    Reference(a, b).check(d, report, tau)
    assert np.isnan(report.scores).all() == report.recovered.any() == (tau < 9e-4)


@pytest.mark.parametrize("name", BENIGN)
def test_pilots_leave_benign_data_its_first_pass(backend, force, monkeypatch, name):
    force(route="scored", routed_for=H100)
    monkeypatch.setattr(first_pass, "PILOT_TILES", 1)
    monkeypatch.setattr(first_pass, "PILOT_WORK", 1)
    _, report = Plan(2e-3, backend=backend).run_with_report(
        *CASES[name](np.random.default_rng(0), 256)
    )
    assert not np.isnan(report.scores).any() and not report.recovered.any()


@pytest.mark.parametrize(("panels", "skipped"), [(7, False), (8, True)])
def test_a_nan_in_two_thirds_of_the_panels_skips_the_first_pass(
    backend, force, monkeypatch, panels, skipped
):
    force(route="scored", routed_for=H100)
    monkeypatch.setattr(first_pass, "PILOT_TILES", 1)
    monkeypatch.setattr(first_pass, "PILOT_WORK", 1)
    a, b = operands(11 * 128, 128, 256)
    a[: 128 * panels : 128, 7] = np.nan
    d, report = Plan(2e-3, backend=backend).run_with_report(a, b)
    Reference(a, b).check(d, report)
    assert (report.engine[:panels] == "bf16").all()
    assert report.engine[-1, 0] == ("split" if skipped else "fp16")


@every_target
def test_fp32_recovery_leaves_only_thin_products_to_the_short_kernels(target):
    plan = Plan(0, recovery="fp32")
    for m, n in (1, 7), (16, 4096), (4096, 16):
        assert launches(planned(plan, target, m, n, 9000).program)[0].startswith("short_")
    assert launches(planned(plan, target, 17, 4096, 9000).program)[0] == "fp32"


@pytest.mark.parametrize(
    ("recovery", "dtype"), [("auto", "float64"), ("fp64", "float32"), ("fp32", "float32")]
)
def test_the_only_engine_of_a_plan_divides_a_deep_small_product(recovery, dtype):
    plan = Plan(0, recovery=recovery)
    route = planned(plan, H100, 128, 128, 2**21, dtype=dtype).route
    assert route.split_k.slices >= 32 and route.label in ("fp32", "fp64")
    assert planned(plan, H100, 1024, 1024, 2**17, dtype=dtype).route.split_k.slices == 1


@pytest.mark.parametrize("tau", [2e-3, 0])
def test_few_deep_tiles_are_recovered_in_slices_that_a_spent_cast_holds(force, tau):
    force(route="scored")
    for shape in (512, 512, 524288), (20, 600, 20000), (5, 5, 10**6), (8192, 768, 50257):
        program = planned(Plan(tau), H100, *shape).program
        assert launches(program)[-2:] == ["bf16", "reduce_split_k"]
        name = "A as FP16" if tau else "A's parts"
        params, (cast,) = (
            program.launches[-1].params,
            (x for x in program.buffers if x.name == name),
        )
        assert params.parts.data % (1 << SLOT_SHIFT) == cast.offset
        assert 1 < params.slices <= cast.nbytes // (8 * params.entries)
    assert launches(planned(Plan(tau), H100, 1024, 1024, 2**17).program)[-1] == "bf16"


def test_a_first_pass_that_k_alone_would_waste_is_not_chosen():
    assert isinstance(planned(Plan(2e-3), H100, 512, 512, 2**19).route, Scored)
    assert isinstance(planned(Plan(2e-3), H100, 512, 512, 2**20).route, Direct)
    assert isinstance(planned(Plan(0.1), H100, 512, 512, 2**20).route, Scored)
    for launch in planned(Plan(1e3), H100, 5, 5, 2**30, symmetric=True).program.launches:
        assert abi.pack(launch.params)


@every_target
@pytest.mark.parametrize("tau", [2e-3, 0])
def test_every_route_takes_prepared_weights(target, tau):
    plan = Plan(tau)
    for shape in itertools.product((1, 128, 4096, 65536), (64, 512, 4096), (64, 4096)):
        program = planned(plan, target, *shape, cast=plan._options.cast_mode).program
        assert all(min(launch.grid) >= 1 for launch in program.launches), shape


@pytest.mark.parametrize("cast", [None, "stochastic"])
def test_a_route_skips_its_search_only_where_it_would_lose(cast):
    dice, found = random.Random(0), 0
    for _ in range(200):
        m, n, k = (round(2 ** dice.uniform(least, 15)) for least in (0, 0, 9))
        batch = dice.choice([(), (3,)])
        problem = planned(Plan(2e-3), H100, m, n, k, batch, cast=cast).problem
        query = Query.of(problem, Plan(2e-3)._options, H100)
        for route in routes.ROUTES:
            if (offer := route.offer(query, math.inf)) and not query.must_cast:
                found += route is fused_first_pass
                gain = costs.LEAST_FUSED_GAIN if route is fused_direct else 1
                assert route.offer(query, gain * offer.seconds * (1 + 1e-9)) == offer
    assert found


def test_a_batch_is_not_charged_for_the_b_that_it_shares():
    assert planned(Plan(2e-3), H100, 16, 28672, 16384, batch=(4096,)).problem.stack == 4096


def test_a_thin_narrow_operand_is_read_in_place_and_not_widened_for_fused_conversion():
    for shape in (64, 16384, 4096), (16384, 48, 4096), (16, 14336, 4096):
        assert "convert" not in launches(planned(Plan(0), H100, *shape, dtype="bfloat16").program)
    for dtype in "int8", "float8_e4m3fn":
        assert "convert" not in launches(
            planned(Plan(2e-3), H100, 1, 4096, 4096, dtype=dtype).program
        )


@pytest.mark.parametrize(("k", "n"), [(768, 50257), (50257, 768)])
def test_narrow_weights_are_kept_the_way_round_that_tma_can_read(k, n):
    for b in Layout.dense((k, n), "bfloat16"), Layout.dense((n, k), "bfloat16").transposed():
        assert max(preparation.plan(H100, Plan(0)._options, b).layout.strides) == 768
