"""`compare`: one function at several precisions."""

import dataclasses
import itertools
import math
import random

import numpy as np
import pytest
from torch_cases import FP32_GRADE, error, randn, taken, torch, tsr

from tsr_cutlass import Plan

pytestmark = pytest.mark.filterwarnings("ignore:no GPU")


def test_it_measures_each_precision_against_the_most_accurate(device, capsys):
    A, B = randn(device, (256, 256), (256, 256))
    runs = tsr.compare(lambda: A @ B, [2e-3, 0], hand_back=False)
    peers = ["FP32", "TF32"] if torch.cuda.is_available() else ["FP32"]
    assert list(runs) == [*peers, "tau=0.002", "tau=0", "FP64 sums"]
    table = capsys.readouterr().out
    assert table == f"{runs}\n" and not runs.noise
    if device == "cpu" and torch.cuda.is_available():
        assert "No float32 product reached the library" in table
        return
    exact = A.double() @ B.double()
    assert runs["tau=0.002"].distance == pytest.approx(error(Plan(2e-3).run(A, B), exact), rel=0.01)
    assert 0 < runs["tau=0"].distance < FP32_GRADE and 0 < runs["FP32"].distance < FP32_GRADE
    assert device == "cpu" or runs["TF32"].distance > 100 * FP32_GRADE
    assert [run.products for run in runs.values()] == [0] * len(peers) + [1] * 3
    assert all(run.seconds > 0 for run in runs.values())
    assert f"{runs['tau=0.002'].distance:.1e}" in table


@pytest.fixture
def here(device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("beside a GPU, products on the CPU are left alone")
    return device


def test_it_shows_wrong_answers_that_no_score_does(here):
    (x,) = randn(here, (256, 64))
    x = 1 + 0.02 * x

    def nearest():
        distances = x.square().sum(1) - 2 * (x @ x.T)
        return {"index": distances.fill_diagonal_(math.inf).argmin(1), "note": "ignored"}

    assert not Plan(2e-3).run_with_report(x, x.T)[1].recovered.any()
    runs = tsr.compare(nearest, [2e-3, 0], hand_back=False, quiet=True)
    assert runs["tau=0"].distance < 0.02 and runs["tau=0.002"].distance > 0.1


def test_every_run_starts_from_the_callers_random_state_and_leaves_it(device):
    def draw():
        drawn.append((torch.rand(1, device=device).item(), np.random.rand(), random.random()))
        return drawn[-1]

    drawn = []
    runs = tsr.compare(draw, quiet=True)
    draw()
    assert len(drawn) == 2 * len(runs) + 1 and len(set(drawn)) == 1
    assert "No float32 product reached the library" in str(runs)


def test_outputs_are_copied_and_state_is_pointed_out(device):
    @dataclasses.dataclass
    class Output:
        total: torch.Tensor
        mask: torch.Tensor

    output = Output(torch.zeros(2, device=device), torch.tensor([-math.inf, math.nan]))
    runs = tsr.compare(lambda: (output.total.add_(1), output)[1], [], quiet=True)
    assert runs.noise == 0.5 and runs["FP32"].distance == 1
    assert "Two runs of the reference are 5.0e-01 apart" in str(runs)


def test_parts_that_cannot_be_compared_are_pointed_out():
    output = 1.0, None, {"answer": torch.distributions.Normal(0.0, 1.0), "text": "words"}
    table = str(tsr.compare(lambda: output, [], quiet=True))
    assert table.endswith("leave out the output's parts of type Normal, str.")
    assert "leave out" not in str(tsr.compare(lambda: (1.0, None), [], quiet=True))


def test_a_list_of_numbers_is_one_array_and_a_tuple_is_several():
    for kind, noise in (list, 0.25), (tuple, 1):
        count = itertools.count()
        runs = tsr.compare(lambda k=kind, c=count: k([7, 7, 7, next(c)]), [], quiet=True)
        assert runs.noise == noise


@pytest.mark.parametrize(
    "choose",
    [lambda: torch.set_float32_matmul_precision("high"), tsr.enable, tsr.disable],
    ids=["TF32", "enable", "disable"],
)
def test_a_function_that_chooses_its_own_precision_is_refused(choose):
    before = torch.get_float32_matmul_precision()
    try:
        with pytest.raises(ValueError, match="move that line out of it"):
            tsr.compare(lambda: (choose(), 1.0))
    finally:
        torch.set_float32_matmul_precision(before)


def test_it_puts_everything_back_even_after_an_error(device, replace_on):
    (A,) = randn(replace_on(device), (48, 48))
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        tsr.enable(hand_back=False)
        with pytest.raises(ZeroDivisionError):
            tsr.compare(lambda: 1 / 0)
        tsr.compare(lambda: torch.backends.cuda.matmul.allow_tf32, quiet=True)
        assert torch.get_float32_matmul_precision() == "medium"
        A @ A
        assert taken() == 1
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(1),), "function must be callable"),
        ((lambda: None,), "returned NoneType, with no numbers"),
        ((lambda: 1, 1e-3), "taus must be a sequence"),
        ((lambda: 1, [-1]), "tau must be zero or positive"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tsr.compare(*arguments)
