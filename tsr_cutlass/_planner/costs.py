"""A small model of how long the routes take, in seconds.

Its rates are those of one SM of an H100. Only their ratios matter.
"""

import math

from .._engines import split
from .._model.bound import TILE
from .._model.problem import Problem, ceil_div
from .._model.target import Target
from .._stages import first_pass
from .._stages.first_pass import Config

_FP16_RATE = {"sm90": 5.7e12, "sm80": 2.8e12}  # FLOP/s
_L2_RATE = 60e9  # bytes/s
MEMORY_RATE = 20e9
_STORE_RATE = 2 * MEMORY_RATE  # of a block's result, while other SMs are still multiplying
_LATENCY = 1e-6  # of a load that misses L2
_SCORED_LAUNCHES = 16e-6  # over those of the direct route
_CAST_BYTES = 4 + 2  # per entry: read and written
_DEEPEST_ACCEPTED = 24000  # past this K the accumulation term flags even Gaussian tiles

# Hopper's split engine divides tiles among blocks when they would fill half of the SMs or fewer.
_DIVIDED_BELOW_WAVES = 0.5
_DIVIDED_OVERHEAD = 1.2
_LEAST_WAVES = 0.4


def of_first_pass(config: Config, target: Target, m: int, n: int, k: int, batch: int) -> float:
    """Waves of blocks, each bound by the Tensor Cores, by L2, or by the depth of its prefetch."""
    blocks, depth = config.grid(m, n, batch), config.depth(target)
    together = min(config.blocks_per_sm(target), ceil_div(blocks, target.sms))
    down, across = config.cluster
    fetching = 2 * depth * (TILE / across + config.width / down) / _L2_RATE
    multiplying = 2 * TILE * config.width * depth / _FP16_RATE[target.family]
    waiting = _LATENCY / (config.stages - 1)
    stage = max(together * max(multiplying, fetching), waiting)
    storing = 4 * TILE * config.width / _STORE_RATE
    waves = ceil_div(blocks, target.sms * together)
    return waves * (ceil_div(k, depth) * stage + storing + _LATENCY)


def best_first_pass(
    target: Target, m: int, n: int, k: int, batch: int, only_narrow: bool = False
) -> Config:
    configs = first_pass.shipped(target, only_narrow)
    return min(configs, key=lambda config: of_first_pass(config, target, m, n, k, batch))


def _of_split(problem: Problem, target: Target) -> float:
    waves = problem.tile_count / target.sms
    if target.family == "sm90" and waves <= _DIVIDED_BELOW_WAVES:
        waves = max(_LEAST_WAVES, _DIVIDED_OVERHEAD * waves)
    else:
        waves = math.ceil(waves)
    flops = split.ENGINE.cost * 2 * TILE * TILE * problem.extents[2]
    return waves * (flops / _FP16_RATE[target.family] + 2 * _LATENCY)


def of_scored(problem: Problem, target: Target, config: Config | None) -> float:
    """On data that the first pass, if there is one, accepts where it can."""
    (m, n, k), (in_a, in_b) = problem.extents, problem.distinct
    to_cast = k * (in_a * m + (0 if problem.prepared else in_b * n))
    seconds = _SCORED_LAUNCHES + _CAST_BYTES * to_cast / (target.sms * MEMORY_RATE)
    if config:
        seconds += of_first_pass(config, target, m, n, k, problem.count)
    if not config or k > _DEEPEST_ACCEPTED:
        seconds += _of_split(problem, target)
    return seconds
