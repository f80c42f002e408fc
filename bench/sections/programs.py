"""Whole PyTorch programs under `enable`, against PyTorch's FP32 and TF32, in wall time."""

import contextlib
import importlib.util
import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch

import tsr_cutlass.torch as tsr
from tsr_cutlass._gemm.options import FP16_TAU
from tsr_cutlass._torch.flags import allowing_tf32

from ..timing import PAUSE_SECONDS, Candidate, Row, Timing, median, wall_time
from . import torch_programs
from .torch_programs import Program

ROUNDS = 5
SAMPLE_SECONDS = 0.1
_WARMING_RUNS = 3  # TorchScript optimises a function on its first few
_MOST_LOSS = 4  # the error of tau=0 over FP32's, and of tau=2e-3 over TF32's


class Case(NamedTuple):
    name: str
    build: Callable[[torch.dtype, str], Program]
    package: str
    over_fp32: float  # the targets
    over_tf32: float | None
    is_also_replayed: bool = False  # as a CUDA graph, which leaves the host out


CASES = (
    Case("GPT-2 small, a training step", torch_programs.training_step, "torch", 1.9, 1.15),
    Case("two of its layers, compiled", torch_programs.compiled_layers, "torch", 2.0, 0.95, True),
    Case("a GPyTorch prediction by CG", torch_programs.gaussian_process, "gpytorch", 0.95, None),
    Case("an e3nn model's forces", torch_programs.forces, "e3nn", 0.9, None),
)

SETTINGS: dict[str, Callable[[], contextlib.AbstractContextManager[None]]] = {
    "FP32": contextlib.nullcontext,
    "TF32": lambda: allowing_tf32(True),
    "tau=0": tsr.enable,
    "tau=2e-3": lambda: tsr.enable(FP16_TAU),
}


def prepare(case: Case) -> Candidate:
    """The program, warm under every setting."""
    torch.manual_seed(0)
    exact = case.build(torch.float64, "cuda")()
    torch.manual_seed(0)
    program = case.build(torch.float32, "cuda")
    for setting in SETTINGS.values():
        with allowing_tf32(False), setting():
            for _ in range(_WARMING_RUNS):
                program()
    return Candidate(program, lambda result: float((result - exact).norm() / exact.norm()))


def replays(program: Candidate) -> dict[str, Candidate]:
    """A graph keeps the kernels that it was captured with, so each setting has its own."""

    def captured(name: str) -> Candidate:
        graph = torch.cuda.CUDAGraph()
        with allowing_tf32(False), SETTINGS[name](), torch.cuda.graph(graph):
            result = program.run()

        def replay() -> torch.Tensor:
            graph.replay()
            return result

        return program._replace(run=replay)

    return {name: captured(name) for name in SETTINGS}


def race(programs: Mapping[str, Candidate], rounds: int = ROUNDS) -> dict[str, Timing]:
    """Each setting's median over shuffled rounds."""
    calls = max(1, round(SAMPLE_SECONDS / wall_time(programs["FP32"], 1)[0]))
    samples: dict[str, list[Timing]] = {name: [] for name in SETTINGS}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(SETTINGS), len(SETTINGS)):
            with allowing_tf32(False), SETTINGS[name]():
                time.sleep(PAUSE_SECONDS)
                seconds, result = wall_time(programs[name], calls)
            samples[name].append(Timing(seconds, programs[name].check(result)))
    return {name: median(x) for name, x in samples.items()}


def rows(case: Case, timings: dict[str, Timing]) -> Iterator[Row]:
    for plan, peer, least in (
        ("tau=0", "FP32", case.over_fp32),
        ("tau=2e-3", "TF32", case.over_tf32),
    ):
        ours, theirs = timings[plan], timings[peer]
        if not ours.error <= _MOST_LOSS * theirs.error:
            raise AssertionError(f"{case.name} errs far more at {plan} than in {peer}: {timings}")
        ratio = theirs.seconds / ours.seconds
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
        }


def speed() -> Iterator[Row]:
    for case in CASES:
        if not importlib.util.find_spec(case.package):
            print(f"Left out {case.name}: pip install {case.package}", file=sys.stderr)
            continue
        program = prepare(case)
        yield from rows(case, race(dict.fromkeys(SETTINGS, program)))
        if case.is_also_replayed:
            yield from rows(case._replace(name="the same, in a CUDA graph"), race(replays(program)))
        del program
        torch.cuda.empty_cache()
