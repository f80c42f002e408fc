"""The CUDA backend: allocates, and runs the program of a call's route.

Nothing here waits for the GPU, except to return a report or a host array.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _engines
from .._arrays import Framework, Launched, View
from .._model.options import Options
from .._model.problem import HOST, Layout, Problem, Shape
from .._model.target import Target
from .._planner import assembly, preparation, routes, tuning
from .._planner.direct import Direct
from .._prepared import Prepared
from .._program.steps import Program
from .._runtime import driver, lifetimes, memory
from .._runtime.executable import Executable
from .._stages.first_pass import Config
from ..errors import OutOfMemoryError
from ..report import Report
from . import transfer
from .reports import make_report
from .request import Outcome, Request

_KEPT = 512  # programs, per plan: enough for one step of a large model
_NONE: frozenset[str] = frozenset()
# Unlike the legacy stream, it does not collide with a capture on another thread's blocking stream.
_HOST_STREAM = driver.PER_THREAD_STREAM
_NO_STREAM = -1  # that of a pool which reuses memory at once, so that every call must hold it


class _Planned(NamedTuple):
    problem: Problem
    route: routes.Route
    program: Program
    executable: Executable
    results: list[tuple[Shape, str]]  # to allocate: D unless there is an out, then extra outputs


class Cuda:
    """Runs one plan's calls. Its cache holds shapes and addresses, never arrays."""

    def __init__(self, options: Options, forced: Config | None = None) -> None:
        """`forced` overrides the choice of the first pass, for tuning."""
        self._options, self._forced, self._lock = options, forced, threading.Lock()
        self._programs: dict[Any, _Planned] = {}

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

    def settle(self, request: Request, guests: Mapping[str, Framework], given: object) -> None:
        """Tell each array's framework where the call ran. `guests` are those that are not A's."""
        if (device := request.views["A"].device) != HOST:  # or else the call has ended
            launched = Launched(request.stream or 0, given)
            with driver.gpu(device).current():
                for name, view in request.views.items():
                    if name != "B" or not request.weights:
                        guests.get(name, request.framework).settle(view, launched)

    def _plan(self, gpu: driver.Gpu, request: Request, traits: assembly.Traits) -> _Planned:
        options, layouts, target = self._options, request.layouts(), self._target(gpu)
        problem = request.problem(options)
        results = [] if "out" in layouts else [(problem.shape, problem.result)]
        results += [(problem.output_shape(x.per), problem.real) for x in options.epilogue.outputs]
        layouts.setdefault("out", Layout.dense(problem.shape, problem.result))
        tuned = self._forced or tuning.lookup(target, *problem.extents, problem.count)
        route = routes.choose(problem, options, target, tuned)
        program = assembly.assemble(route, problem, options, target, layouts, traits)
        return _Planned(problem, route, program, Executable(gpu, program), results)

    def _keep(self, key: Any, planned: _Planned) -> _Planned:
        with self._lock:
            if key not in self._programs and len(self._programs) >= _KEPT:
                del self._programs[next(iter(self._programs))]
            self._programs[key] = planned
        return planned

    def _run(self, gpu: driver.Gpu, request: Request) -> Outcome:
        framework, views, stream = request.framework, request.views, request.stream
        alpha, beta, has_out = request.alpha, request.beta, "out" in views
        assert stream is not None
        weights = request.weights
        addresses, _, layouts, _, _ = zip(*views.values())  # noqa: B905  (strict is slow)
        endangered = _overlapping(views) if has_out else _NONE
        folded = alpha if alpha.imag else 1, beta if beta.imag else 1
        traits = beta != 0, request.wants_report, *folded, endangered
        cast = weights and weights._cast
        key = (gpu, traits, cast, request.symmetric, request.aligned(), layouts, *views)
        if (planned := self._programs.get(key)) is None:
            planned = self._keep(key, self._plan(gpu, request, assembly.Traits(*traits)))
        if alpha != 1 or beta:
            self._options.check(planned.problem, alpha, beta)
        capture = driver.capture_of(stream)
        if capture and request.wants_report:
            raise ValueError("a report waits for the GPU, so it cannot be captured: use plan.run")

        like, size = views["A"], planned.program.workspace_bytes
        results, workspace, allocated = _allocate(
            gpu, framework, planned.results, size, like, stream, capture
        )

        factors = 1.0 if alpha.imag else alpha.real, 1.0 if beta.imag else beta.real
        planned.executable.run(
            (*addresses, *allocated), (*factors, *request.scalars.values()), stream
        )
        if weights and weights._stream not in (None, stream):
            lifetimes.hold(weights, stream)
        if capture and not framework.pools_for_capture(capture.number, like, stream):
            lifetimes.hold(
                [view.owner for view in views.values() if not view.writable], stream
            )  # copies
        if workspace is not None and not framework.pools_by_stream:
            driver.synchronize(stream)
        report = self._report(gpu, planned, allocated[-1], stream) if request.wants_report else None
        return None if has_out else results.pop(0), results, report

    def _report(self, gpu: driver.Gpu, planned: _Planned, workspace: int, stream: int) -> Report:
        problem, route, program, *_ = planned
        shape = (*problem.batch, *problem.grid)

        def fetch(name: str, dtype: type) -> np.ndarray | None:
            if (offset := program.offset_of(name)) is None:
                return None
            return memory.download(np.empty(shape, dtype), workspace + offset, stream)

        driver.synchronize(stream)
        scores, codes = fetch("scores", np.float64), fetch("engines", np.uint8)
        if isinstance(route, Direct):
            scores, codes = np.full(shape, np.nan), np.full(shape, _engines.code_of(route.engine))
        assert scores is not None and codes is not None
        if (unmet := fetch("unmet", np.bool_)) is None:  # there is no tolerance to meet
            unmet = codes != _engines.ACCEPTED
        return make_report(route, problem, self._target(gpu).family, scores, codes, unmet)

    def _run_from_host(self, request: Request) -> Outcome:
        problem, weights = request.problem(self._options), request.views["B"].device
        gpu = driver.gpu(driver.current_device() if weights == HOST else weights)
        self._target(gpu)  # refuses an unsupported GPU before anything is copied
        stream = _HOST_STREAM if request.stream is None else request.stream
        inputs = {name: view for name, view in request.views.items() if name != "out"}
        input_bytes = sum(view.layout.nbytes for view in inputs.values())
        with gpu.current():
            _refuse_capture(stream)
            with _explained(gpu.number, _result_bytes(request, problem), input_bytes):
                for name, view in inputs.items():
                    if name == "B" and request.symmetric:
                        inputs[name] = _transposed(inputs["A"], len(view.layout.shape))
                    elif view.device == HOST:
                        inputs[name] = transfer.to_device(view, gpu, stream)
            staged = dataclasses.replace(
                request, framework=transfer.STAGED, views=inputs, stream=stream
            )
            result, extras, report = self._run(gpu, staged)
            out = request.views.get("out") or request.empty(problem.shape, problem.result)
            copies = [request.empty(x.layout.shape, x.layout.dtype) for x in extras]
            for source, target in zip([result, *extras], [out, *copies], strict=True):
                transfer.copy_back(source, target, stream)
        return out.owner, [view.owner for view in copies], report

    def prepare(
        self, framework: Framework, view: View, stream: int | None, given: object
    ) -> Prepared:
        from_host = view.device == HOST
        gpu = driver.gpu(driver.current_device() if from_host else view.device)
        target = self._target(gpu)
        if stream is None:
            stream = _HOST_STREAM if from_host else framework.current_stream(gpu.number)
        with gpu.current():
            if from_host:
                _refuse_capture(stream)
                with _explained(gpu.number, 0, view.layout.nbytes):
                    framework, view = transfer.STAGED, transfer.to_device(view, gpu, stream)
            program, layout, nbytes, cast = preparation.plan(target, self._options, view.layout)
            executable, size = Executable(gpu, program), program.workspace_bytes
            (owner,), workspace, allocated = _allocate(
                gpu, framework, [((nbytes,), "int8")], size, view, stream, driver.capture_of(stream)
            )
            executable.run((view.pointer, *allocated), (), stream)
            framework.settle(view, Launched(stream, given))
            del workspace
            if from_host:
                driver.synchronize(stream)
        copy = View(allocated[0], gpu.number, layout, owner)
        pool = None if from_host else stream if framework.pools_by_stream else _NO_STREAM
        return Prepared(copy, nbytes, cast, from_host, pool)


def _transposed(view: View, rank: int) -> View:
    """With leading axes of length one, if it has fewer than `rank`."""
    layout = view.layout.transposed()
    shape = (1,) * (rank - len(layout.shape)) + layout.shape
    return view._replace(layout=layout.broadcast(shape))


def _refuse_capture(stream: int) -> None:
    if driver.is_capturing(stream):
        raise ValueError("a call on host arrays waits for the GPU, so it cannot be captured")


def _allocate(
    gpu: driver.Gpu,
    framework: Framework,
    shapes: Sequence[tuple[Shape, str]],
    size: int,
    like: View,
    stream: int,
    capture: driver.Capture | None,
) -> tuple[list[Any], Any, list[int]]:
    """The results, the workspace to keep until the call is launched, and the addresses of all."""
    if not capture:
        lifetimes.sweep()
    while True:
        results, addresses = [], []
        try:
            for shape, dtype in shapes:
                result, address = framework.empty(shape, dtype, like, stream)
                results.append(result)
                addresses.append(address)
            if not size:
                workspace, address = None, 0
            elif capture and not framework.pools_for_capture(capture.number, like, stream):
                workspace, address = None, lifetimes.graph_workspace(gpu, size, stream, capture)
            else:
                workspace, address = framework.workspace(size, like, stream)
            return results, workspace, [*addresses, address]
        except MemoryError as error:
            results, result = [], None  # or else the traceback would hold them
            if capture or not lifetimes.sweep(thorough=True):
                nbytes = sum(Layout.dense(*x).nbytes for x in shapes)
                raise _out_of_memory(gpu.number, nbytes, size) from error


_span = functools.lru_cache(maxsize=256)(Layout.span)


def _overlapping(views: dict[str, View]) -> frozenset[str]:
    out, names = views["out"], _NONE
    start, end = _span(out.layout)
    for name, view in views.items():
        (low, high), offset = _span(view.layout), view.pointer - out.pointer
        if offset + low < end and start < offset + high and name != "out":
            names |= {name}
    return names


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
