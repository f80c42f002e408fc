"""`compare`: one function at several precisions."""

import dataclasses
import itertools
import math
import random

import numpy as np
import pytest
from torch_cases import FP32_ERROR, default_flags, error, randn, taken, torch, tsr

from tsr_cutlass import Plan

pytestmark = pytest.mark.filterwarnings("ignore:no GPU")


@pytest.fixture(autouse=True)
def _flags():
    with default_flags():
        yield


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
    assert 0 < runs["tau=0"].distance < FP32_ERROR and 0 < runs["FP32"].distance < FP32_ERROR
    assert device == "cpu" or runs["TF32"].distance > 100 * FP32_ERROR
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


def test_an_array_whose_true_value_is_zero_does_not_decide_the_distance(here):
    x, y = randn(here, (256, 64), (256, 64))
    # The normalisation cancels the first layer's bias, so that has no gradient.
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64)).to(here)
    names, parameters = zip(*model.named_parameters(), strict=True)

    def gradients():
        return dict(zip(names, torch.autograd.grad((model(x) * y).sum(), parameters), strict=True))

    runs = tsr.compare(gradients, [2e-3, 0], hand_back=False, quiet=True)
    assert max(runs["FP32"].distance, runs["tau=0"].distance) < 1e-5 < runs["tau=0.002"].distance
    assert runs["tau=0.002"].worst == "output['0.weight']" and runs["FP64 sums"].worst is None
    rows = {row.split()[0]: row for row in str(runs).splitlines()}
    assert rows["ms"].endswith("worst array") and rows["tau=0.002"].endswith("output['0.weight']")


@pytest.mark.parametrize(
    ("reference", "other", "distance", "worst"),
    [
        ((3.0, [4.0, 0.0]), (3.3, [4.0, 0.4]), 0.1, "output[1]"),
        (([7, 7, 7], 0), ([7, 7, 7], 1), 0.25, "output[1]"),
        ([7, 7, 7, 0], [7, 7, 7, 1], 0.25, "output"),
        ((1e9, [1, 2]), (1.1e9, [1, 3]), 0.5, "output[1]"),
        ((1.0, [1, 2]), (2.0, [1, 3]), 1, "output[0]"),
        ((1.0, 2.0), (9.0, math.nan), math.inf, "output[1]"),
        (([1.0], 2.0), ([1.0, 1.0], 2.0), math.inf, "output[0]"),
        ((0.0, 0.0), (0.0, 1.0), math.inf, "output[1]"),
    ],
    ids=str,
)
def test_floats_are_pooled_and_so_are_integers(reference, other, distance, worst):
    outputs = itertools.chain([reference] * 2, itertools.repeat(other))
    run = tsr.compare(lambda: next(outputs), [], quiet=True)["FP32"]
    assert (run.distance, run.worst) == (pytest.approx(distance), worst)


@pytest.mark.parametrize(
    "choose",
    [
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: setattr(torch.backends.cudnn, "allow_tf32", True),
        tsr.enable,
        tsr.disable,
    ],
    ids=["cuBLAS", "cuDNN", "enable", "disable"],
)
def test_a_function_that_chooses_its_own_precision_is_refused(choose):
    with pytest.raises(ValueError, match="move that line out of it"):
        tsr.compare(lambda: (choose(), 1.0))
    assert torch.get_float32_matmul_precision() == "highest" and torch.backends.cudnn.allow_tf32


def test_it_puts_everything_back_even_after_an_error(device, replace_on):
    (A,) = randn(replace_on(device), (48, 48))
    tsr.enable(hand_back=False)
    torch.set_float32_matmul_precision("medium")
    torch.backends.cudnn.allow_tf32 = True
    with pytest.raises(ZeroDivisionError):
        tsr.compare(lambda: 1 / 0)
    tsr.compare(lambda: torch.backends.cuda.matmul.allow_tf32, quiet=True)
    assert torch.get_float32_matmul_precision() == "medium" and torch.backends.cudnn.allow_tf32
    A @ A
    assert taken() == 1


def test_only_the_tf32_row_has_the_flags_on():
    def note():
        seen.append((torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32))
        return 1.0

    seen = []
    runs = tsr.compare(note, [0], quiet=True)
    assert seen.count((True, True)) == 2 * ("TF32" in runs)
    assert seen.count((False, False)) == 6


def test_the_fp32_row_avoids_a_cublas_that_is_forced_into_tf32(here, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    (A,) = randn(here, (48, 48))
    runs = tsr.compare(lambda: A @ A, [], quiet=True)
    assert runs["FP32"].products == 1 and "NVIDIA_TF32_OVERRIDE" in str(runs)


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
