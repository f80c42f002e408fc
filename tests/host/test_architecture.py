"""The engine table, and the order of imports that docs/architecture.md gives."""

import ast
import dataclasses
import functools
import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import Reference, partly_cancelling
from planning import H100, launches, planned

import tsr_cutlass
from tsr_cutlass import Plan
from tsr_cutlass._gemm import recovery
from tsr_cutlass._gemm.mainloops.slicing import undivided
from tsr_cutlass._gemm.recovery.engine import Block, ErrorBound, Estimate, Hazard

PACKAGE = Path(tsr_cutlass.__file__).parent


def test_the_order_of_the_table_changes_nothing(monkeypatch):
    def outcome():
        return recovery.header(), planned(
            Plan(2e-3, recovery="fp64"), H100, 2048, 2048, 2048
        ).program

    expected = outcome()
    for table in itertools.permutations(recovery.TABLE):
        monkeypatch.setattr(recovery, "TABLE", table)
        assert outcome() == expected


def test_one_more_row_is_planned_chosen_and_reported(monkeypatch):
    calls = []

    def twin(a, b):
        calls.append(a.shape)
        return recovery.fp64.ENGINE.twin(a, b)

    new = dataclasses.replace(
        recovery.fp64.ENGINE, name="new", cost=2, twin=twin, serves=lambda *_: True
    )
    monkeypatch.setattr(recovery, "TABLE", (*recovery.TABLE, new))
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
        (Block(64, 64, 4, 0, estimate=lambda x, _: Estimate(-1, undivided(x))),),
    )

    def chosen(plan, dtype="float32", **changes):
        new = dataclasses.replace(recovery.fp32.ENGINE, name="new", blocks=lambda *_: fastest)
        new = dataclasses.replace(new, step=recovery.fp64.ENGINE.step, **changes)
        monkeypatch.setattr(recovery, "TABLE", (*table, new))
        return planned(plan, H100, 200, 200, 16, dtype=dtype).route.engine.name

    assert chosen(Plan(2e-3)) == "new"
    assert chosen(Plan(2e-3), copes_with=Hazard.WIDE_RANGE) == "fp32"
    assert chosen(Plan(2e-3, recovery="fp64")) == chosen(Plan(2e-3), "float64") == "fp64"


def test_an_engine_needs_a_grade_and_a_row():
    fields = {x.name: x for x in dataclasses.fields(recovery.Engine)}
    assert fields["grade"].default is dataclasses.MISSING
    for grade in ErrorBound(2.0**-10), ErrorBound(0.0, growth=2.0**-24):
        with pytest.raises(ValueError, match="not FP32"):
            dataclasses.replace(recovery.TABLE[0], error_bound=grade)
    with pytest.raises(ValueError, match="unknown"):
        recovery.code_of(dataclasses.replace(recovery.TABLE[0], name="unknown"))
    assert all(np.isfinite(engine.error_bound.at(2**31)) for engine in recovery.TABLE)


@functools.cache
def imports_of(path):
    """The top-level parts of the package that a module imports."""
    depth, found = len(path.relative_to(PACKAGE).parts), set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == depth:
            found |= {node.module.split(".")[0]} if node.module else {x.name for x in node.names}
    return found


def test_imports_point_down_the_documented_table():
    text = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    table = text.partition("## The source")[2].partition("\n## ")[0]
    rows = [
        re.findall(r"`(\w+)(?:/|\.py)`", line.split("|")[1])
        for line in table.splitlines()
        if line.startswith("| `")
    ]
    rank = {name: number for number, names in enumerate(rows) for name in names}
    for path in [*PACKAGE.rglob("*.py"), *(PACKAGE / "epilogues").glob("*.py")]:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imports_of(path) - {"__version__"}:
            assert rank[own] <= rank[name], f"{path} imports {name}"
            assert own not in {x for p in PACKAGE.glob(f"{name}/*.py") for x in imports_of(p)}
