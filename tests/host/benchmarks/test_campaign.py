"""The campaign runs, and it and the benchmark's check see each fault that they look for."""

import numpy as np
import pytest

from tsr_cutlass import Plan

torch = pytest.importorskip("torch")

from bench.campaign import __main__ as campaign  # noqa: E402
from bench.campaign.draw import Case  # noqa: E402
from bench.campaign.tally import Tally  # noqa: E402
from bench.entries import EntryReference  # noqa: E402


def operands(k=64):
    """Small integers, on which every engine is exact. Row 5 is quiet."""
    torch.manual_seed(0)
    a, b = torch.randint(1, 9, (130, k)).float(), torch.randint(1, 9, (k, 130)).float()
    a[5] *= 2.0**-40
    return a, b


def spoil_results(monkeypatch, spoil):
    run_with_report = Plan.run_with_report

    def spoilt(*arguments, **named):
        d, report = run_with_report(*arguments, **named)
        spoil(d)
        return d, report

    monkeypatch.setattr(Plan, "run_with_report", spoilt)


def failures(a, b, tau, **claims):
    tally = Tally()
    tally.run(0, Case(a, b, settings={"tau": tau, "atol": 0, "backend": "numpy"}, **claims))
    return set(tally.failures)


def test_a_few_cases_pass(capsys):
    assert campaign.main(["1", "--tiles", "300", "--backend", "numpy"]) == 0
    assert ", 0 failed" in capsys.readouterr().out


def test_a_fault_fails_the_run_and_names_its_case(monkeypatch, capsys):
    spoil_results(monkeypatch, lambda d: d.mul_(1.5))
    assert campaign.main(["1", "--case", "3", "--backend", "numpy"]) == 1
    assert "FAILED case 3" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kind", "k", "tau", "spoil"),
    [
        ("broken", 16, 0, lambda d: d.mul_(1 + 1.15 * 2.0**-20)),  # a short path has no allowance
        ("broken", 64, 2e-3, lambda d: d.mul_(1.003)),
        ("with a broken entry", 64, 0, lambda d: d[5, 129].mul_(1 + 2.0**-14)),
        ("with a broken entry", 64, 2e-3, lambda d: d[5, 129].mul_(1 + 2.0**-7)),
        ("with a misplaced inf or NaN", 64, 0, lambda d: d[129, 0].fill_(np.nan)),
    ],
)
def test_faults_in_values(monkeypatch, kind, k, tau, spoil):
    assert not failures(*operands(k), tau)
    spoil_results(monkeypatch, spoil)
    assert failures(*operands(k), tau) == {kind, "that do not repeat"}


def test_nan_is_no_substitute_for_inf(monkeypatch):
    a, b = operands()
    a[7, 0] = np.inf
    assert not failures(a, b, 0)
    spoil_results(monkeypatch, lambda d: d[7, 3].fill_(np.nan))
    assert "with a misplaced inf or NaN" in failures(a, b, 0)


def test_faults_in_structure():
    a, b = operands()
    assert not failures(a, a.T, 2e-3, symmetric=True)
    assert failures(a, b, 2e-3, symmetric=True) == {"not symmetric"}
    assert not failures(a.repeat(2, 1), b, 2e-3, period=130)
    assert failures(a.repeat(2, 1), b, 2e-3, period=129) == {"where equal rows differ"}


@pytest.mark.parametrize("factor", [1, 1.05])
def test_chance_counts_what_breaks(monkeypatch, capsys, factor):
    spoil_results(monkeypatch, lambda d: d.mul_(factor))
    assert campaign.main(["1", "--chance", "--tiles", "64", "--backend", "numpy"]) == 0
    assert capsys.readouterr().out.count(": 0 broken") == (3 if factor == 1 else 0)


def test_the_benchmark_checks_entries_and_the_places_of_inf_and_nan():
    a, b = operands()
    a[7, 0], b[1, 9] = np.inf, np.nan
    reference, (d, report) = EntryReference(a, b), Plan(0, backend="numpy").run_with_report(a, b)
    reference.check_entries(d, report)
    assert reference.check(d, 0) == 0
    for at, value in ((5, 0), 0), ((7, 0), np.nan), ((0, 9), 1), ((0, 0), np.inf):
        spoilt = d.clone()
        spoilt[at] = value
        with pytest.raises(AssertionError, match=r"^1 entries"):
            reference.check_entries(spoilt, report)
