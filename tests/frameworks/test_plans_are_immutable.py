"""A plan keeps the settings that it was made with, whoever uses it."""

import copy

import pytest
from torch_cases import randn, torch, tsr, watch

from tsr_cutlass import Plan, epilogues

pytestmark = pytest.mark.filterwarnings("ignore:no GPU")


@pytest.mark.parametrize("name", ["tau", "epilogue", "backend", "_options", "new"])
def test_a_plan_refuses_changes(name):
    plan = Plan(2e-3)
    with pytest.raises(AttributeError, match=f"immutable, so {name} cannot change"):
        setattr(plan, name, 0)
    with pytest.raises(AttributeError, match="immutable"):
        delattr(plan, name)
    assert repr(plan) == repr(Plan(2e-3))


def test_each_plan_that_pytorch_runs_computes_what_its_arguments_say(
    device, replace_on, monkeypatch
):
    """A copy is built from the arguments alone, so it would differ from a plan that was altered."""
    A, B = randn(replace_on(device), (72, 56), (56, 44))
    plans, run = [], Plan.run
    with monkeypatch.context() as patch:
        patch.setattr(Plan, "run", lambda x, *a, **k: plans.append(x) or run(x, *a, **k))
        tsr.matmul(A, B, 3e-3, epilogue=epilogues.relu)
        tsr.matmul(A, B, 3e-3)
        with watch(4e-3):  # its report must leave the next two their plan
            A @ B
        with tsr.intercept(4e-3):
            A @ B
        with tsr.enable(4e-3, hand_back=False):
            A @ B
    assert [plan.tau for plan in plans] == [3e-3, 3e-3, 4e-3, 4e-3]
    for plan in plans:
        assert torch.equal(plan.run(A, B), copy.copy(plan).run(A, B))
