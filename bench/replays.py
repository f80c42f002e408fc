"""GPU time without the host's: times replays of CUDA graphs, and checks what each one wrote."""

import functools
import math
import random
import time
from collections.abc import Callable, Mapping

import torch
from torch.utils._pytree import tree_leaves

from .timing import Candidate, Timing, median

ROUNDS = 5
SAMPLE_SECONDS = 0.002
MOST_CALLS = 32  # in a graph: enough to hide the gap between replays
REST = 3  # times a sample's length, or the power limit would charge it to the next


@functools.cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # the default one cannot be captured


def seconds_of(run: Callable[[], object], repeats: int = 1) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


class _Replay:
    def __init__(self, candidate: Candidate) -> None:
        self._expected = candidate.run()
        self._check, self._error = candidate.check, candidate.check(self._expected)
        candidate.run()  # leaves a result's memory in the pool, so that the next call is warm
        self._calls = min(math.ceil(SAMPLE_SECONDS / 2 / seconds_of(candidate.run)), MOST_CALLS)
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin()
        for _ in range(self._calls - 1):
            candidate.run()
        self._result = candidate.run()
        self._graph.capture_end()
        self._graph.replay()
        self._replays = math.ceil(SAMPLE_SECONDS / seconds_of(self._graph.replay))

    def sample(self) -> Timing:
        results, expected = tree_leaves(self._result), tree_leaves(self._expected)
        for x in results:
            x.fill_(math.nan if x.is_floating_point() or x.is_complex() else -1)
        seconds = seconds_of(self._graph.replay, self._replays)
        repeats_bits = all(map(torch.equal, results, expected))
        error = self._error if repeats_bits else self._check(self._result)
        time.sleep(REST * seconds * self._replays)
        return Timing(seconds / self._calls, error)


def race(candidates: Mapping[str, Candidate], rounds: int = ROUNDS) -> dict[str, Timing]:
    """Medians over shuffled rounds."""
    torch.cuda.synchronize()
    samples: dict[str, list[Timing]] = {name: [] for name in candidates}
    order = random.Random(0)
    with torch.cuda.stream(_stream()):
        replays = {name: _Replay(candidate) for name, candidate in candidates.items()}
        for _ in range(rounds):
            for name in order.sample(list(candidates), len(candidates)):
                samples[name].append(replays[name].sample())
    del replays
    free, total = torch.cuda.mem_get_info()
    if free < total / 2:  # a graph's memory is never reused, and a capture cannot free any
        torch.cuda.empty_cache()
    return {name: median(x) for name, x in samples.items()}
