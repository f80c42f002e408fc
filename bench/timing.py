"""Times candidates against each other, and checks each result that it timed."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

SAMPLE_SECONDS = 0.01
ROUNDS = 7
PAUSE_SECONDS = 0.05  # before each sample, or the power limit would charge it for the one before
REST_SECONDS = 0.3  # before a peer runs alone

Row = dict[str, Any]


class Candidate(NamedTuple):
    run: Callable[[], Any]
    check: Callable[[Any], float]  # raises if the result is wrong, and returns its error
    is_peer: bool = False


class Timing(NamedTuple):
    seconds: float
    error: float


def wall_time(candidate: Candidate, calls: int) -> tuple[float, Any]:
    """Seconds per call, so a call that the host holds back pays for it, and the last result."""
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(calls):
        result = candidate.run()
    if hasattr(result, "block_until_ready"):  # JAX launches from another thread
        result.block_until_ready()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / calls, result


def _sample(candidate: Candidate, calls: int) -> Timing:
    torch.cuda.synchronize()
    time.sleep(PAUSE_SECONDS)
    seconds, result = wall_time(candidate, calls)
    return Timing(seconds, candidate.check(result))


def _calls_in_sample(candidate: Candidate) -> int:
    """Also warms the candidate up, and its framework's pool."""
    wall_time(candidate, 2)
    if wall_time(candidate, 1)[0] > SAMPLE_SECONDS:
        return 1
    return round(SAMPLE_SECONDS / wall_time(candidate, 6)[0]) or 1


def median(samples: list[Timing]) -> Timing:
    return Timing(statistics.median(x.seconds for x in samples), max(x.error for x in samples))


def race(candidates: Mapping[str, Candidate], rounds: int = ROUNDS) -> dict[str, Timing]:
    """Medians over shuffled rounds. A peer also runs alone on a rested card, and keeps its best."""
    calls = {name: _calls_in_sample(candidate) for name, candidate in candidates.items()}
    time.sleep(REST_SECONDS)
    samples: dict[str, list[Timing]] = {name: [] for name in candidates}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(candidates), len(candidates)):
            samples[name].append(_sample(candidates[name], calls[name]))
    timings = {name: median(x) for name, x in samples.items()}
    for name, candidate in candidates.items():
        if candidate.is_peer:
            time.sleep(REST_SECONDS)
            alone = median([_sample(candidate, calls[name]) for _ in range(3)])
            timings[name] = min(timings[name], alone)
    return timings


def gflops(flops: int, timing: Timing) -> int:
    return round(flops / timing.seconds / 1e9)


def against_peers(name: str, ours: Timing, strict: Timing, loose: Timing) -> Row:
    """The columns that put our time beside FP32's and TF32's."""
    return {
        f"{name} µs": 1e6 * ours.seconds,
        "FP32 µs": 1e6 * strict.seconds,
        "TF32 µs": 1e6 * loose.seconds,
        "over FP32": strict.seconds / ours.seconds,
        "over TF32": loose.seconds / ours.seconds,
    }
