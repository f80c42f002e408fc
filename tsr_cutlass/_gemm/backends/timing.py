"""Times calls on the GPU with no framework, for the command line and for tuning."""

import statistics
from collections.abc import Callable

import numpy as np
from cuda.core import EventOptions

from ..._arrays import View, framework_of, transfer
from ..._runtime import driver
from ..._runtime.memory import Memory
from ..first_pass.first_pass import Config
from ..options import Options
from ..problem import analyse
from .cuda import Cuda
from .request import Request

_SAMPLES, _SAMPLE_SECONDS = 7, 0.01


class _Pooled(transfer.Staged):
    """Keeps one workspace, as a framework's pool would."""

    _memory: Memory | None = None

    def workspace(self, nbytes: int, like: View, stream: int | None) -> tuple[None, int]:
        if self._memory is None or nbytes > self._memory.nbytes:
            self._memory = Memory(driver.gpu(like.device), nbytes)
        return None, self._memory.pointer


def _sampler(gpu: driver.Gpu, call: Callable[[], object]) -> Callable[[], float]:
    def run(calls: int) -> float:
        with gpu.current():
            stream, timed = driver.as_stream(0), EventOptions(timing_enabled=True)
            call()  # keeps the GPU busy while the host gets ahead
            start = stream.record(options=timed)
            for _ in range(calls):
                call()
            end = stream.record(options=timed)
            end.sync()
            return float(end - start) / 1e3 / calls

    run(1)
    calls = max(1, min(200, round(_SAMPLE_SECONDS / max(run(1), 1e-6))))
    return lambda: run(calls)


def median_seconds(call: Callable[[], object]) -> float:
    """The median time of a whole call, which must use the current GPU's default stream."""
    measure = _sampler(driver.gpu(driver.current_device()), call)
    return statistics.median(measure() for _ in range(_SAMPLES))


class Stopwatch:
    """Holds two host matrices on the current GPU, and times products of them there."""

    def __init__(self, a: np.ndarray, b: np.ndarray) -> None:
        self.gpu, self._pool = driver.gpu(driver.current_device()), _Pooled()
        with self.gpu.current():
            hosts = {name: framework_of(x).view(name, x, None) for name, x in (("A", a), ("B", b))}
            views = {name: transfer.to_device(x, self.gpu, 0) for name, x in hosts.items()}
        self._request = Request(self._pool, views, 1.0, 0.0, {}, 0, None, False)
        problem = analyse(self._request.layouts(), None)
        views["out"] = self._pool.empty(problem.shape, problem.result, views["A"], 0)[0]

    def prepare(self, options: Options, tuned: Config | None = None) -> Callable[[], float]:
        """Build and warm up. The function returned measures seconds per call."""
        backend = Cuda(options, tuned)
        return _sampler(self.gpu, lambda: backend.run(self._request))

    def seconds(self, options: Options) -> float:
        backend = Cuda(options)
        return median_seconds(lambda: backend.run(self._request))
