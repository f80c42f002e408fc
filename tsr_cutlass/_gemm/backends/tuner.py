"""Measures every configuration of the first pass for one shape."""

import itertools
import random
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ..._runtime import driver
from ..._runtime.jit import build
from ..._runtime.layout import Layout, ceil_div
from ..._runtime.target import Target
from .. import routes
from ..bound import TILE
from ..builds import Epilogue
from ..first_pass import first_pass
from ..first_pass.first_pass import Config
from ..options import FP16_TAU, parse
from ..problem import analyse
from ..routes.first_pass import FirstPass
from .timing import Stopwatch

_ROUNDS = 5
_FINAL_ROUNDS = 9
_NOISE = 0.02  # ratios of times move by about this much from one run to the next

Measure = Callable[[], float]  # gives the seconds of a whole call
Progress = Callable[[int, int], None]  # is given the measurements done, and their total


@dataclass(frozen=True)
class Tuned:
    target: Target
    seconds: dict[Config, float]  # of a whole call; empty where the route has nothing to tune
    modelled: Config | None = None  # what a call takes with no tuning
    winner: Config | None = None  # if any is faster than that by more than noise

    @property
    def best(self) -> Config:
        return min(self.seconds, key=self.seconds.__getitem__)


def race(
    target: Target, measures: Mapping[Config, Measure], modelled: Config, progress: Progress
) -> Tuned:
    """The best of many may only have been lucky, so it must beat the untuned call a second time."""
    order, done = random.Random(0), itertools.count(1)
    total = _ROUNDS * len(measures) + 2 * _FINAL_ROUNDS

    def medians(configs: list[Config], rounds: int) -> dict[Config, float]:
        samples: dict[Config, list[float]] = {x: [] for x in configs}
        for _ in range(rounds):
            for config in order.sample(configs, len(configs)):
                samples[config].append(measures[config]())
                progress(next(done), total)
        return {x: statistics.median(times) for x, times in samples.items()}

    seconds = medians(list(measures), _ROUNDS)
    best = Tuned(target, seconds).best
    final = medians([modelled, best], _FINAL_ROUNDS)
    wins = all(x[best] < (1 - _NOISE) * x[modelled] for x in (seconds, final))
    return Tuned(target, seconds, modelled, best if wins else None)


def tune(m: int, n: int, k: int, backend: str, progress: Progress) -> Tuned:
    """Nothing is stored, and what is stored already has no effect."""
    options = parse(FP16_TAU, 0, "error", "auto", None, None, backend)
    gpu = driver.gpu(driver.current_device())
    target = Target.of(gpu.capability, backend, gpu.sms, gpu.name)
    problem = analyse(
        {"A": Layout.dense((m, k), "float32"), "B": Layout.dense((k, n), "float32")}, None
    )

    def taken(tuned: Config | None) -> Config | None:
        route = routes.choose(problem, options, target, tuned)
        return route.first_pass.config if isinstance(route, FirstPass) else None

    if not (modelled := taken(None)):
        return Tuned(target, {})

    # Bands taller than the matrix all give the same order.
    tallest = 2 * max(ceil_div(m, TILE), 4)
    useful = [x for x in first_pass.candidates(target) if x.raster < tallest and taken(x) == x]
    candidates = list(dict.fromkeys([modelled, *useful]))
    rng = np.random.default_rng(0)
    watch = Stopwatch(*(rng.standard_normal(shape, np.float32) for shape in ((m, k), (k, n))))
    build.ensure(first_pass.kernel(target, Epilogue.of(options), x).build for x in candidates)
    return race(target, {x: watch.prepare(options, x) for x in candidates}, modelled, progress)
