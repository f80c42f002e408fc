"""The engine table, and what each layer may import."""

import ast
import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import Reference, partly_cancelling
from planning import H100, launches, planned

import tsr_cutlass
from tsr_cutlass import Plan
from tsr_cutlass._gemm import recovery
from tsr_cutlass._gemm.costs import Estimate
from tsr_cutlass._gemm.mainloops.split_k import undivided
from tsr_cutlass._gemm.recovery.engine import Block, ErrorBound, Hazard
from tsr_cutlass._gemm.reference import engines

PACKAGE = Path(tsr_cutlass.__file__).parent


def test_one_more_row_is_planned_chosen_and_reported(monkeypatch):
    calls = []

    def multiply(a, b):
        calls.append(a.shape)
        return engines.multiply(recovery.fp64.ENGINE, a, b)

    new = dataclasses.replace(recovery.fp64.ENGINE, name="new", serves=lambda *_: True)
    monkeypatch.setattr(recovery, "TABLE", (new, *recovery.TABLE))
    monkeypatch.setitem(engines.BY_NAME, "new", multiply)
    a, b = partly_cancelling()
    d, report = Plan(2e-3, backend="numpy").run_with_report(a, b)
    Reference(a, b).check(d, report)
    assert report.engine[0, 0] == "new" and calls == [(128, 320)]
    assert "kNewEngine" in recovery.header()
    names = launches(planned(Plan(2e-3), H100, 2048, 2048, 2048).program)
    assert names[-3:] == ["split", "fp64_float32", "bf16"]


def test_a_row_need_not_offer_the_direct_route(monkeypatch):
    new = dataclasses.replace(
        recovery.fp64.ENGINE,
        name="finer",
        error_bound=ErrorBound(2.0**-50),
        blocks=lambda *_: (),
        serves=lambda *_: True,
    )
    monkeypatch.setattr(recovery, "TABLE", (*recovery.TABLE, new))
    assert planned(Plan(2e-3), H100, 64, 64, 64).route.label == "short"
    assert planned(Plan(0, recovery="fp64"), H100, 64, 64, 64).route.label == "fp64"


def test_the_direct_route_takes_only_a_row_that_is_fit_for_unscored_tiles(monkeypatch):
    table, fastest = (
        recovery.TABLE,
        (Block(64, 64, lambda x, *_: Estimate(-1, undivided(x))),),
    )

    def chosen(plan, dtype="float32", **changes):
        new = dataclasses.replace(recovery.fp32.ENGINE, name="new", blocks=lambda *_: fastest)
        new = dataclasses.replace(new, launch=recovery.fp64.ENGINE.launch, **changes)
        monkeypatch.setattr(recovery, "TABLE", (*table, new))
        return planned(plan, H100, 200, 200, 16, dtype=dtype).route.engine.name

    assert chosen(Plan(2e-3)) == "new"
    assert chosen(Plan(2e-3), copes_with=Hazard.WIDE_RANGE) == "fp32"
    assert chosen(Plan(2e-3, recovery="fp64")) == chosen(Plan(2e-3), "float64") == "fp64"


def test_an_engine_needs_fp32s_accuracy():
    for bound in ErrorBound(2.0**-10), ErrorBound(0.0, growth=2.0**-24):
        with pytest.raises(ValueError, match="looser than FP32"):
            dataclasses.replace(recovery.TABLE[0], error_bound=bound)
    assert all(np.isfinite(engine.error_bound.at(2**31)) for engine in recovery.TABLE)


def imports_of(path):
    """The package's modules that a file imports anywhere, and the names that it takes from them."""
    folder, found = path.relative_to(PACKAGE).parts[:-1], set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = [*folder[: len(folder) + 1 - node.level], *filter(None, [node.module])]
            found |= {".".join([*module, x.name]) for x in node.names}
        elif isinstance(node, ast.Import | ast.ImportFrom):
            assert "tsr_cutlass" not in ast.unparse(node), f"{path} should import relatively"
    return found


@pytest.mark.parametrize(
    ("files", "allowed"),
    [
        ("_gpus.py", set()),
        ("_runtime/**/*.py", {"_runtime", "_gpus", "errors"}),
        ("_arrays/*.py", {"_arrays", "_runtime", "errors"}),
    ],
)
def test_the_shared_core_imports_no_operation(files, allowed):
    paths = list(PACKAGE.glob(files))
    assert paths
    for path in paths:
        assert {x.partition(".")[0] for x in imports_of(path)} <= allowed, path


def test_the_device_headers_include_no_operation():
    shared = set(PACKAGE.glob("_device/*.cuh"))
    assert shared
    for path in shared:
        names = set(re.findall(r'#include ["<](.*\.cuh)[">]', path.read_text()))
        ours = {x for x in names if not x.startswith("cub/")}
        assert ours <= {"abi.cuh", *(x.name for x in shared)}, path


def test_the_gpu_backend_imports_nothing_of_the_reference():
    paths = set(PACKAGE.glob("_gemm/**/*.py")) - set(PACKAGE.glob("_gemm/reference/*.py"))
    assert paths
    for path in paths:
        assert not any(x.startswith("_gemm.reference") for x in imports_of(path)), path
