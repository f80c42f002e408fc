"""The CUDA backend: allocates, and runs a call's schedule. Nothing here waits for the GPU, except to
return a report or a host array."""

import contextlib
import struct
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._arrays import Framework, View
from .._bound import TILE, Engine
from .._jit import driver
from .._jit.launch import Replay
from .._kernels.config import Config, Target
from .._options import Options
from .._prepared import Prepared
from .._problem import HOST, Layout, Problem, analyse, ceil_div
from ..errors import OutOfMemoryError
from ..report import Report, _from_codes
from . import transfer
from .memory import SLOT_SHIFT
from .program import Program
from .request import Outcome, Request
from .schedule import Preparation, Schedule, Signature

_KEPT = 128  # of programs and of graphs, per plan
_NONE: frozenset[str] = frozenset()
T = TypeVar("T")


class _Planned(NamedTuple):
    schedule: Schedule
    program: Program


class Cuda:
    """Runs one plan's calls. Its caches hold shapes and addresses, never arrays."""

    def __init__(self, options: Options, forced: Config | None = None) -> None:
        """`forced` overrides the choice of the first pass, for tuning."""
        self._options, self._forced, self._lock = options, forced, threading.Lock()
        self._problems: dict[Any, tuple[Problem, dict[str, tuple[int, int]]]] = {}
        self._programs: dict[Any, _Planned] = {}
        self._replays: dict[Any, Replay | None] = {}

    def _keep(self, cache: dict[Any, T], key: Any, value: T) -> T:
        with self._lock:
            if key not in cache and len(cache) >= _KEPT:
                del cache[next(iter(cache))]
            cache[key] = value
        return value

    def _target(self, gpu: driver.Gpu) -> Target:
        return Target.of(gpu.capability, self._options.backend, gpu.sms, gpu.name)

    def run(self, request: Request) -> Outcome:
        device = request.views["A"].device
        if device == HOST:
            return self._run_from_host(request)
        gpu = driver.gpu(device)
        if gpu.is_current():
            return self._run(gpu, request)
        with gpu.current():
            return self._run(gpu, request)

    def _run(self, gpu: driver.Gpu, request: Request) -> Outcome:
        framework, views, alpha, beta, scalars, stream, cast, wants_report = request
        assert stream is not None
        shapes = (gpu.number, *views, *[view.layout for view in views.values()])
        if (known := self._problems.get(shapes)) is None:
            problem = analyse(request.layouts(), self._options.out_dtype)
            spans = {name: view.layout.span() for name, view in views.items()}
            known = self._keep(self._problems, shapes, (problem, spans))
        problem, spans = known
        if alpha != 1 or beta or problem.is_complex:
            self._options.check(problem, alpha, beta)

        factors = (alpha, beta) if alpha.imag or beta.imag else None
        endangered = _overlapping(views, spans) if "out" in views else _NONE
        key = (shapes, beta != 0, cast, wants_report, factors, endangered)
        if (planned := self._programs.get(key)) is None:
            layouts = request.layouts()
            layouts.setdefault("out", Layout.dense(problem.shape, problem.result))
            schedule = Schedule(
                self._target(gpu),
                self._options,
                problem,
                layouts,
                Signature(*key[1:]),
                self._forced,
            )
            program = Program(gpu, schedule.steps, schedule.call, schedule.numbers)
            planned = self._keep(self._programs, key, _Planned(schedule, program))
        schedule, program = planned
        if wants_report and driver.is_capturing(stream):
            raise ValueError("a report waits for the GPU, so it cannot be captured: use plan.run")

        like, result, extras = views["A"], None, []
        addresses = [view.pointer for view in views.values()]
        try:
            if "out" not in views:
                result, address = framework.empty(problem.shape, problem.result, like, stream)
                addresses.append(address)
            for output in self._options.epilogue.outputs:
                extra, address = framework.empty(
                    problem.output_shape(output.per), problem.real, like, stream
                )
                extras.append(extra)
                addresses.append(address)
            size = schedule.arena.size
            workspace, address = framework.workspace(size, like, stream) if size else (None, 0)
            addresses.append(address)
        except MemoryError as error:
            result, extras = None, []  # or else the traceback would hold them
            raise _out_of_memory(
                gpu.number, _result_bytes(request, problem), schedule.arena.size
            ) from error

        # A complex factor is already in its matrix's copy.
        numbers = (
            1.0 if alpha.imag else alpha.real,
            1.0 if beta.imag else beta.real,
            *scalars.values(),
        )
        self._launch(program, addresses, numbers, stream)
        report = self._report(schedule, addresses[-1], stream) if wants_report else None
        framework.release(workspace, like, stream)
        return Outcome(result, extras, report)

    def _launch(
        self, program: Program, addresses: list[int], numbers: tuple[float, ...], stream: int
    ) -> None:
        """Memory pools soon repeat their addresses. A call seen before runs as a graph."""
        if len(program.launches) > 2 and not driver.is_capturing(stream):
            key = (program, stream, struct.pack(f"{len(numbers)}d", *numbers), *addresses)
            if key in self._replays:
                if (replay := self._replays.get(key)) is None:
                    replay = program.record(addresses, numbers)
                    self._keep(self._replays, key, replay)
                replay(stream)
                return
            self._keep(self._replays, key, None)
        program.run(addresses, numbers, stream)

    def _report(self, schedule: Schedule, workspace: int, stream: int) -> Report:
        call = schedule.call
        shape = (*schedule.problem.batch, ceil_div(call.m, TILE), ceil_div(call.n, TILE))

        def fetch(address: int, dtype: type) -> np.ndarray:
            offset = address % (1 << SLOT_SHIFT)
            return driver.download(np.empty(shape, dtype), workspace + offset, stream)

        driver.synchronize(stream)
        if schedule.scored:
            scores, engines = fetch(call.scores, np.float64), fetch(call.engines, np.uint8)
        else:
            scores, engines = np.full(shape, np.nan), np.full(shape, schedule.sole_engine)
        unmet = fetch(call.unmet, np.bool_) if call.unmet else engines != Engine.FP16
        return _from_codes(
            scores, engines, unmet, schedule.target.family, schedule.problem.is_complex
        )

    def _run_from_host(self, request: Request) -> Outcome:
        problem = analyse(request.layouts(), self._options.out_dtype)
        self._options.check(problem, request.alpha, request.beta)
        weights = request.views["B"].device
        gpu, stream = (
            driver.gpu(driver.current_device() if weights == HOST else weights),
            request.stream or 0,
        )
        self._target(gpu)
        inputs = {name: view for name, view in request.views.items() if name != "out"}
        with gpu.current():
            with _explained(
                gpu.number,
                _result_bytes(request, problem),
                sum(x.layout.nbytes for x in inputs.values()),
            ):
                for name, view in inputs.items():
                    inputs[name] = (
                        transfer.to_device(view, gpu, stream) if view.device == HOST else view
                    )
            result, extras, report = self._run(
                gpu, request._replace(framework=transfer.STAGED, views=inputs, stream=stream)
            )
            out = request.views.get("out") or request.empty(problem.shape, problem.result)
            copies = [request.empty(x.layout.shape, x.layout.dtype) for x in extras]
            for source, target in zip([result, *extras], [out, *copies], strict=True):
                transfer.copy_back(source, target, stream)
        return Outcome(out.owner, [view.owner for view in copies], report)

    def prepare(self, framework: Framework, view: View, stream: int | None) -> Prepared:
        from_host = view.device == HOST
        gpu = driver.gpu(driver.current_device() if from_host else view.device)
        target = self._target(gpu)
        stream = (
            stream
            if stream is not None
            else 0
            if from_host
            else framework.current_stream(gpu.number)
        )
        with gpu.current():
            if from_host:
                with _explained(gpu.number, 0, view.layout.nbytes):
                    framework, view = transfer.STAGED, transfer.to_device(view, gpu, stream)
            steps = Preparation(target, self._options, view.layout)
            program = Program(gpu, steps.steps, steps.call, ())
            with _explained(gpu.number, steps.nbytes, steps.arena.size):
                memory, address = framework.empty((steps.nbytes,), "int8", view, stream)
                workspace, scratch = framework.workspace(steps.arena.size, view, stream)
            program.run([view.pointer, address, scratch], (), stream)
            framework.release(workspace, view, stream)
            if from_host:
                driver.synchronize(stream)
        return Prepared(
            View(address, gpu.number, steps.layout, memory), steps.nbytes, steps.mode, from_host
        )


def _overlapping(views: dict[str, View], spans: dict[str, tuple[int, int]]) -> frozenset[str]:
    start, end = (views["out"].pointer + x for x in spans["out"])
    return frozenset(
        name
        for name, view in views.items()
        if name != "out"
        and view.pointer + spans[name][0] < end
        and start < view.pointer + spans[name][1]
    )


def _result_bytes(request: Request, problem: Problem) -> int:
    return 0 if "out" in request.views else Layout.dense(problem.shape, problem.result).nbytes


def _out_of_memory(device: int, result: int, workspace: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"GPU {device} is out of memory: this call needs {result + workspace} bytes "
        f"({result / 2**20:.1f} MiB for its result and {workspace / 2**20:.1f} MiB of workspace). "
        "Free some memory, or multiply in pieces"
    )


@contextlib.contextmanager
def _explained(device: int, result: int, workspace: int) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise _out_of_memory(device, result, workspace) from error
