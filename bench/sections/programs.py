"""Whole PyTorch programs under `enable`, against PyTorch's FP32 and TF32, in wall time."""

import contextlib
import functools
import gc
import importlib.util
import math
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch

import tsr_cutlass.torch as tsr
from tsr_cutlass._gemm.options import FP16_TAU
from tsr_cutlass._torch import internals
from tsr_cutlass._torch.flags import allowing_tf32

from ..programs import Program, language, networks, numerical, work
from ..timing import PAUSE_SECONDS, Candidate, Row, Timing, median, wall_time

PROGRAM_ROUNDS, OPERATION_ROUNDS = 7, 3  # the host is noisier than the GPU
SAMPLE_SECONDS = 0.1
_WARMING_RUNS = 3  # TorchScript optimises a function on its first few
_MOST_LOSS, _SMALL_ERROR = 2, 1e-6  # tau=0 may have twice FP32's error, or this one


class Case(NamedTuple):
    name: str
    build: Callable[[torch.dtype], Program]
    package: str = "torch"
    over_fp32: float = 0.95  # the targets
    over_tf32: float | None = None


CASES = (
    Case("GPT-2 small", language.gpt2, "transformers", 2.0, 1.15),
    Case("Llama-style, 2,048 tokens", functools.partial(language.llama, tokens=2048)),
    Case("Llama-style, 8,192 tokens", functools.partial(language.llama, tokens=8192), "torch", 2.1),
    Case("BERT-style encoder", language.encoder),
    Case("Two layers, compiled", language.compiled_layers, "torch", 2.0, 0.95),
    Case("ResNet-50", networks.resnet, "timm", 1.7),
    Case("U-Net", networks.unet),
    Case("Physics-informed network", networks.physics_informed),
    Case("Graph network", networks.graph_network),
    Case("e3nn's forces", networks.forces, "e3nn"),
    Case("Muon's update", networks.muon),
    Case("Exact Gaussian process", numerical.exact_gaussian_process, "torch", 1.45),
    Case("GPyTorch's prediction by CG", numerical.conjugate_gradients, "gpytorch"),
    Case("Ridge regression", numerical.ridge_regression),
    Case("LU solve", numerical.lu_solve),
    Case("complex64 products", numerical.complex_products),
    Case("cdist and topk", numerical.nearest_neighbours),
)

SETTINGS: dict[str, Callable[[], contextlib.AbstractContextManager[Any]]] = {
    "FP32": contextlib.nullcontext,
    "TF32": lambda: allowing_tf32(True),
    "tau=0": tsr.enable,
    "tau=2e-3": lambda: tsr.enable(FP16_TAU),
}


def leaving_no_kernels() -> contextlib.AbstractContextManager[Any]:
    """Some libraries leave an idle thread. Our kernels would then outlast `disable`, and slow the
    peers."""
    return mock.patch.object(internals, "is_only_thread", lambda: True)


@contextlib.contextmanager
def under(setting: str) -> Iterator[None]:
    with leaving_no_kernels(), allowing_tf32(False), SETTINGS[setting]():
        yield


def _built(case: Case, dtype: torch.dtype) -> Program:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return case.build(dtype)


def prepare(case: Case) -> Candidate:
    """The program, warm under every setting. Its error pools all that it returns."""
    with under("FP32"):
        exact, program = _built(case, torch.float64)(), _built(case, torch.float32)
    for setting in SETTINGS:
        with under(setting):
            for _ in range(_WARMING_RUNS):
                program()

    def error(result: list[torch.Tensor]) -> float:
        wrong = [x - y for x, y in zip(result, exact, strict=True)]
        norm = torch.nn.utils.get_total_norm
        return float(norm(wrong) / norm(exact))

    return Candidate(program, error)


def race(program: Candidate, settings: Sequence[str], rounds: int) -> dict[str, Timing]:
    """Each setting's median over shuffled rounds."""
    with under("FP32"):
        calls = math.ceil(SAMPLE_SECONDS / wall_time(program, 1)[0])
    samples: dict[str, list[Timing]] = {name: [] for name in settings}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(settings, len(settings)):
            with under(name):
                time.sleep(PAUSE_SECONDS)
                seconds, result = wall_time(program, calls)
            samples[name].append(Timing(seconds, program.check(result)))
    return {name: median(x) for name, x in samples.items()}


def against_fp32(operation: Candidate, least: float | None) -> Row:
    """One operation under `enable()`, beside PyTorch's own."""
    for setting in "FP32", "tau=0":
        with under(setting):
            wall_time(operation, 2)
    theirs, ours = race(operation, ("FP32", "tau=0"), OPERATION_ROUNDS).values()
    ratio = theirs.seconds / ours.seconds
    return {
        "ms": 1e3 * ours.seconds,
        "error": ours.error,
        "PyTorch ms": 1e3 * theirs.seconds,
        "PyTorch error": theirs.error,
        "ratio": ratio,
        "at least": least,
        "met": None if least is None else ratio >= least,
    }


def rows(case: Case) -> Iterator[Row]:
    program, times = prepare(case), {}
    timings = race(program, tuple(SETTINGS), PROGRAM_ROUNDS)
    for setting in SETTINGS:
        with under(setting):
            times[setting] = work.milliseconds(program.run)
    for plan, peer, least in (
        ("tau=0", "FP32", case.over_fp32),
        ("tau=2e-3", "TF32", case.over_tf32),
    ):
        ours, theirs = timings[plan], timings[peer]
        ratio = theirs.seconds / ours.seconds
        is_accurate = ours.error <= max(_MOST_LOSS * theirs.error, _SMALL_ERROR)
        yield {
            "program": case.name,
            "plan": plan,
            "ms": 1e3 * ours.seconds,
            "error": ours.error,
            "peer": peer,
            "peer ms": 1e3 * theirs.seconds,
            "peer error": theirs.error,
            "ratio": ratio,
            "at least": least,
            "met": None if least is None else ratio >= least,
            "as accurate": is_accurate,
            "work": times[plan],
            "peer work": times[peer],
        }


def speed() -> Iterator[Row]:
    for case in CASES:
        if not importlib.util.find_spec(case.package):
            print(f"Left out {case.name}: pip install {case.package}", file=sys.stderr)
            continue
        yield from rows(case)
        gc.collect()
        torch.cuda.empty_cache()
