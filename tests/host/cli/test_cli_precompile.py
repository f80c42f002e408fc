"""tsr-cutlass precompile."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from planning import GEFORCE, H100, L40S, planned

import tsr_cutlass
from tsr_cutlass import Plan
from tsr_cutlass._attention import kernels as attention
from tsr_cutlass._convolution import kernels as convolution
from tsr_cutlass._gemm import catalog, tuning
from tsr_cutlass._gemm.backends import inspection
from tsr_cutlass._gemm.builds import Epilogue
from tsr_cutlass._gemm.first_pass import first_pass
from tsr_cutlass._gemm.options import RECOVERIES
from tsr_cutlass._linalg import substitute
from tsr_cutlass._nearest import kernels as nearest
from tsr_cutlass._runtime import driver, dtypes
from tsr_cutlass._runtime.jit import build
from tsr_cutlass._runtime.target import Target

HOPPER = Target.of(90, "auto", 132, "H100")


@pytest.fixture
def requested(monkeypatch):
    """Records the builds and compiles none. Those named split spill."""
    builds = []

    def ensure(wanted, this_compiler):
        assert this_compiler
        builds.extend(wanted)
        return {one: Path("cache/kernels", f"{one.name}-nvcc12.9.86") for one in wanted}

    def describe(path):
        return inspection.KernelInfo("", "", 168, 24 * path.name.startswith("split"), path)

    monkeypatch.setattr(build, "ensure", ensure)
    monkeypatch.setattr(inspection, "describe", describe)
    return builds


@pytest.mark.parametrize("target", [H100, Target.of(86, "auto", 20)], ids=lambda x: x.arch)
def test_precompile_covers_every_route_and_type(target, succeeds, requested):
    out = succeeds(f"precompile --arch {target.arch}").out
    assert len(re.findall(r"^sm_.* 168 +\d+$", out, re.MULTILINE)) == len(requested)
    settings = [{"tau": tau, "recovery": x} for tau in (2e-3, 0) for x in RECOVERIES]
    settings += [{"tau": np.inf}, {"tau": 9, "score": "instability"}]
    shapes = [(2048, 2048, 2048), (1024, 1024, 1024), (65536, 256, 4096), (64, 4096, 4096)]
    shapes += [(1, 4096, 4096), (4096, 2, 4096), (300, 300, 8), (128, 128, 2**20)]
    real = [x for x in dtypes.IN_PRODUCTS if x not in dtypes.REAL_OF]
    calls = [(x, x, None) for x in dtypes.IN_PRODUCTS]
    calls += [(x, x, out) for x in ("float32", "float64") for out in dtypes.OUT_DTYPES]
    calls += [(*pair, None) for pair in itertools.permutations(real[:4], 2)]
    needed = {substitute.kernel(target).build}
    needed |= {
        x for operation in (attention, convolution, nearest) for x in operation.builds(target)
    }
    for own, shape, (a, b, out_dtype) in itertools.product(settings, shapes, calls):
        plan = Plan(**own, out_dtype=out_dtype)
        program = planned(plan, target, *shape, dtype=a, b_dtype=b, wants_report=True).program
        needed |= {launch.kernel.build for launch in program.launches}
    assert [x.name for x in needed - set(requested)] == []
    assert len(needed) > 0.75 * len(requested)


def test_precompile_covers_every_card_of_an_architecture(succeeds, requested):
    succeeds("precompile --arch sm_89 --dtype float32")
    shapes = itertools.product((1, 16, 300, 4096), repeat=3)
    for card, tau, shape in itertools.product((GEFORCE, L40S), (0, 2e-3), shapes):
        assert {x.kernel.build for x in planned(Plan(tau), card, *shape).program.launches} <= {
            *requested
        }


def test_precompile_says_which_compiler_made_the_kernels(succeeds, requested):
    out = succeeds("precompile --arch sm_90 --dtype float32").out
    assert out.endswith(f"{len(requested)} builds are ready in cache, from nvcc 12.9.86\n")


def test_precompile_narrows_to_the_types_named(succeeds, requested):
    out = succeeds("precompile --arch sm_90 --dtype bfloat16 --epilogue bias").out
    assert "bias to bfloat16" in out and not re.search(r"\bfloat(16|64)", out)
    plan = Plan(2e-3, epilogue=tsr_cutlass.epilogues.bias, out_dtype="bfloat16")
    assert set(catalog.builds(H100, plan._options)) <= set(requested)


def test_precompile_builds_what_this_gpu_was_tuned_to(succeeds, requested, monkeypatch):
    monkeypatch.setattr(driver, "device_count", lambda: 1)
    monkeypatch.setattr(driver, "gpu", lambda _: HOPPER)
    winner = first_pass.Config(256, (1, 2), 3)
    tuning.store(HOPPER, 4096, 4096, 4096, 1, winner)
    succeeds("precompile")
    assert first_pass.kernel(HOPPER, Epilogue.of(Plan(2e-3)._options), winner).build in requested


def test_precompile_knows_every_ready_made_epilogue(succeeds, requested):
    succeeds("precompile --arch sm_90 --epilogue all")
    for name in "bias", "bias_relu", "bias_gelu", "bias_silu", "residual_add", "abs_max":
        plan = Plan(2e-3, epilogue=getattr(tsr_cutlass.epilogues, name))
        assert set(catalog.builds(Target.of(90, "auto"), plan._options)) <= set(requested)


@pytest.mark.parametrize("name", ["nearest", "logsumexp", "swiglu"])
def test_precompile_takes_types_with_an_epilogue_that_stores_less(name, succeeds, requested):
    succeeds(f"precompile --arch sm_90 --dtype bfloat16 --epilogue {name}")
    plan = Plan(2e-3, epilogue=getattr(tsr_cutlass.epilogues, name))
    assert set(catalog.builds(H100, plan._options)) <= set(requested)


def test_precompile_covers_every_route_of_an_epilogue(succeeds, requested):
    succeeds("precompile --arch sm_90 --dtype float32 --epilogue swiglu")
    shapes = [(2048, 2048, 2048), (65536, 256, 4096), (1, 4096, 4096), (4096, 4096, 8)]
    for tau, shape in itertools.product((2e-3, 0), shapes):
        plan = Plan(tau, epilogue=tsr_cutlass.epilogues.swiglu)
        in_order = planned(plan, H100, *shape, wants_report=True).program.launches
        assert [x.kernel.name for x in in_order if x.kernel.build not in requested] == []


@pytest.mark.parametrize("name", ["bias_gelu", "swiglu"])
def test_precompile_covers_training_with_an_epilogue(name, succeeds, requested, monkeypatch):
    torch = pytest.importorskip("torch")
    import tsr_cutlass.torch as tsr

    succeeds(f"precompile --arch sm_90 --dtype float32 --epilogue {name}")
    plans, run = [], Plan.run
    monkeypatch.setattr(Plan, "run", lambda x, *a, **k: plans.append(x) or run(x, *a, **k))
    x, weight, bias = (torch.ones(s, requires_grad=True) for s in [(4, 8), (6, 8), (6,)])
    y = tsr.linear(x, weight, bias, backend="numpy", epilogue=getattr(tsr_cutlass.epilogues, name))
    y.sum().backward()
    assert plans[0]._options.epilogue.outputs
    assert {one for x in plans for one in catalog.builds(H100, x._options)} <= set(requested)


def test_a_spill_fails_only_on_request(succeeds, fails, requested):
    command = "precompile --arch sm_90 --backend sm80"
    assert re.search(r"split_sm80 +168 +24", succeeds(command).out)
    assert "spill in sm_90a split_sm80" in fails(f"{command} --fail-on-spill")


def test_precompile_without_a_compiler_names_the_cure(fails, monkeypatch):
    monkeypatch.setenv("TSR_CUTLASS_NVCC", "absent")
    monkeypatch.setenv("TSR_CUTLASS_CACHE", "empty")
    assert "install the CUDA toolkit" in fails("precompile --arch sm_90")
