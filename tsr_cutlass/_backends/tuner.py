"""Measures every configuration of the first pass for one shape."""

import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .._jit import build
from .._model.bound import SHORT_K
from .._model.options import FP16_TAU, parse
from .._model.problem import Layout, analyse, ceil_div
from .._model.target import Target
from .._planner import costs
from .._program.builds import Epilogue
from .._stages import first_pass
from .._stages.first_pass import Config
from .timing import Stopwatch

_ROUNDS = 5


@dataclass(frozen=True)
class Tuned:
    target: Target
    seconds: dict[Config, float]  # of a whole call; empty when the shape takes a short path
    modelled: Config

    @property
    def best(self) -> Config:
        return min(self.seconds, key=self.seconds.__getitem__)


def tune(m: int, n: int, k: int, backend: str, progress: Callable[[int, int], None]) -> Tuned:
    """`progress(done, total)` follows the measurements. Nothing is stored."""
    options = parse(FP16_TAU, 0, "error", "auto", None, None, backend)
    rng = np.random.default_rng(0)
    watch = Stopwatch(*(rng.standard_normal(shape, np.float32) for shape in ((m, k), (k, n))))
    gpu = watch.gpu
    target = Target.of(gpu.capability, backend, gpu.sms, gpu.name)
    problem = analyse(
        {"A": Layout.dense((m, k), "float32"), "B": Layout.dense((k, n), "float32")}, None
    )
    modelled = costs.best_first_pass(problem, target, first_pass.shipped(target)).config
    if k <= SHORT_K or not watch.is_scored(options):
        return Tuned(target, {}, modelled)

    # Bands taller than the matrix all give the same order.
    useful = [x for x in first_pass.candidates(target) if x.raster < 2 * max(ceil_div(m, 128), 4)]
    candidates = list(dict.fromkeys([modelled, *useful]))
    build.ensure(first_pass.kernel(target, Epilogue.of(options), x).build for x in candidates)
    measures = {x: watch.prepare(options, x) for x in candidates}
    samples: dict[Config, list[float]] = {x: [] for x in candidates}
    order = random.Random(0)
    turns = [x for _ in range(_ROUNDS) for x in order.sample(candidates, len(candidates))]
    for done, candidate in enumerate(turns, 1):
        samples[candidate].append(measures[candidate]())
        progress(done, len(turns))
    return Tuned(target, {x: statistics.median(times) for x, times in samples.items()}, modelled)
