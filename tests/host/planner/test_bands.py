"""How a GPU would compute a product whose entries are not all stored."""

import itertools

import numpy as np
import pytest
from helpers import fp16_plan
from planning import H100, TARGETS, launches, planned

from tsr_cutlass import Plan, epilogues

SETTINGS = {
    "default": {},
    "split": {"tau": 0},
    "fp32": {"recovery": "fp32"},
    "fp64": {"recovery": "fp64"},
    "fp32_alone": {"tau": 0, "recovery": "fp32"},
    "fp64_alone": {"tau": 0, "recovery": "fp64"},
}
SHAPES = [
    ((), 1, 70000, 3),
    ((), 64, 64, 65536),
    ((), 130, 40002, 40),
    ((), 3001, 2050, 8),
    ((), 3001, 2050, 100),
    ((), 8192, 131072, 768),
    ((3, 5), 300, 700, 40),
    ((400,), 24, 1300, 16),
]


@pytest.mark.parametrize("target", [H100, TARGETS[4]], ids=["sm_90", "sm_86"])
@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_bands_cover_each_tile_once_within_the_workspaces_limit(target, settings):
    for (batch, m, n, k), epilogue in itertools.product(
        SHAPES, (epilogues.logsumexp, epilogues.swiglu)
    ):
        plan = fp16_plan(**settings, epilogue=epilogue)
        program = planned(plan, target, m, n, k, batch, wants_report=True).program
        count = int(np.prod(batch))
        partials = 4 * count * m * -(-n // 32) if epilogue is epilogues.logsumexp else 0
        tiles = count * -(-m // 128) * -(-n // 128)
        limit = 1.1 * 4 * k * (count * m + n) + 256 * tiles + 2**20
        assert program.workspace_bytes <= limit + partials, (batch, m, n, k)

        if "finish_shallow" in launches(program):  # which has no bands
            assert k <= 16 and not plan.tau
            continue
        all_params = [
            launch.params for launch in program.launches if launch.kernel.name == "finish"
        ]
        whole, (room,) = (
            all_params[0].base.base.base,
            (x for x in program.buffers if x.name == "band"),
        )
        done = 0
        for (own, matrix, row, column), raw in ((params.band, params.raw) for params in all_params):
            first = (matrix * whole.tiles_down + row // 128) * whole.tiles_across + column // 128
            assert (first, row % 128, column % 128) == (done, 0, 0)
            assert own.batch.size * own.m * own.n * 4 <= room.nbytes and raw.column_stride == 1
            done += own.tiles
        assert done == whole.tiles


def test_what_a_report_reads_lies_outside_the_band():
    plan = Plan(2e-3, recovery="fp64", epilogue=epilogues.logsumexp)
    program = planned(plan, H100, 4096, 4096, 1024, wants_report=True).program
    assert launches(program).count("divide_list") == 2
    assert launches(program).index("split") < launches(program).index("divide_list")
    buffers = {x.name: x for x in program.buffers}
    start = min(x.offset for x in program.buffers if "band" in x.name)
    for name in "scores", "engines", "unmet", "flags", "lists", "partial results of logsumexp":
        assert buffers[name].offset + buffers[name].nbytes <= start, name


def test_a_shallow_product_needs_no_bands():
    for k, epilogue in itertools.product((1, 3, 16), (epilogues.logsumexp, epilogues.swiglu)):
        program = planned(Plan(2e-3, epilogue=epilogue), H100, 8192, 8192, k).program
        assert launches(program)[0] == "finish_shallow" and len(program.launches) <= 2


def test_a_product_that_fits_takes_one_band():
    names = launches(
        planned(Plan(2e-3, epilogue=epilogues.swiglu), H100, 4096, 28672, 4096).program
    )
    assert names[-3:] == ["split", "bf16", "finish"]
