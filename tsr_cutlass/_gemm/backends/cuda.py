"""The CUDA backend: allocates, and runs the program of a call's route.

Nothing here waits for the GPU, except to return a report or a host array.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..._arrays import Framework, Launched, View, transfer
from ..._arrays.allocation import allocate, needing
from ..._arrays.base import Glance
from ..._prepared import Prepared
from ..._runtime import driver, lifetimes, memory
from ..._runtime.executable import Executable
from ..._runtime.layout import HOST, Layout, Shape
from ...report import Report
from .. import preparation, recovery, routes, stacking
from ..first_pass.first_pass import Config
from ..options import Options
from ..routes.direct import Direct
from ..routes.fused_direct import FusedDirect
from ..routes.split import Split
from .programs import Planned, Programs, Reported, key_of
from .reports import make_report
from .request import Outcome, Request

# Unlike the legacy stream, it does not collide with a capture on another thread's blocking stream.
_HOST_STREAM = driver.PER_THREAD_STREAM
_NO_STREAM = -1  # for a pool that ignores streams, so that every call must hold the memory
_LEAST_FACTOR, _MOST_FACTOR = 1e-37, 1e38  # no type refuses a real alpha or beta between these


class Cuda:
    """Runs one plan's calls."""

    def __init__(self, options: Options, tuned: Config | None = None) -> None:
        """`tuned` takes the place of the tuning file's entry, while the tuner measures it."""
        self._options, self._programs = options, Programs(options, tuned)

    def repeat(
        self,
        framework: Framework,
        arrays: dict[str, Any],
        alpha: complex,
        beta: complex,
        scalars: dict[str, float],
    ) -> list[Any] | None:
        """Run an ordinary call on plain arrays. Only a new shape needs its arguments checked.

        Returns its new arrays. For any other call it launches nothing, and returns None.
        """
        weights = arrays["B"] if type(arrays["B"]) is Prepared else None
        glance = framework.glance((arrays | {"B": weights._view} if weights else arrays).values())
        if glance is None or not _are_ordinary(alpha, beta):
            return None
        device, stream, layouts, addresses = glance
        if not (gpu := driver.gpu(device)).is_ordinary(stream):
            return None
        if weights and weights._stream not in (None, stream):
            return None
        key = key_of(device, arrays, scalars, layouts, addresses, beta != 0, weights)
        planned = self._programs.find(key, addresses)
        if planned is None:
            if addresses[0] == addresses[1]:  # the caller must say whether it is symmetric
                return None
            views = _views(arrays, glance)
            request = Request(framework, views, alpha, beta, scalars, stream, weights, False)
            planned = self._programs.add(key, gpu, request, addresses)
        lifetimes.sweep()
        made = framework.allocate(planned.results, planned.workspace_bytes, addresses)
        if made is None:
            return None
        slots = *addresses, alpha, beta, *scalars.values()
        planned.executable.run(slots, stream)
        return made[:-1]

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

    def workspace_bytes(self, request: Request) -> int:
        """What `run` will ask for. It builds and loads the kernels, but touches no array."""
        gpu = driver.gpu(request.views["A"].device)
        with gpu.current():
            addresses = [view.pointer for view in request.views.values()]
            return self._planned(gpu, request, addresses).workspace_bytes

    def _planned(self, gpu: driver.Gpu, request: Request, addresses: list[int]) -> Planned:
        views, alpha, beta, weights = request.views, request.alpha, request.beta, request.weights
        layouts = [part for view in views.values() for part in view.layout]
        if not _are_ordinary(alpha, beta):
            request.problem(self._options)  # which may refuse them
        is_unusual = request.wants_report or alpha.imag or beta.imag
        unusual = (request.wants_report, request.folded()) if is_unusual else None
        key = key_of(
            gpu.number, views, request.scalars, layouts, addresses, beta != 0, weights, unusual
        )
        planned = self._programs.find(key, addresses)
        return planned or self._programs.add(key, gpu, request, addresses)

    def _run(self, gpu: driver.Gpu, request: Request) -> Outcome:
        framework, views, stream = request.framework, request.views, request.stream
        alpha, beta, weights = request.alpha, request.beta, request.weights
        assert stream is not None
        addresses = [view.pointer for view in views.values()]
        planned = self._planned(gpu, request, addresses)
        capture = driver.capture_of(stream)
        if capture and request.wants_report:
            raise ValueError("a report waits for the GPU, so it cannot be captured: use plan.run")

        like, size = views["A"], planned.workspace_bytes
        results, workspace, allocated = allocate(
            gpu, framework, planned.results, size, like, stream, capture
        )

        factors = 1.0 if alpha.imag else alpha.real, 1.0 if beta.imag else beta.real
        slots = *addresses, *allocated, *factors, *request.scalars.values()
        planned.executable.run(slots, stream)
        if weights and weights._stream not in (None, stream):
            lifetimes.hold(weights, stream)
        if capture and not framework.pools_for_capture(capture.number, like, stream):
            copies = [view.owner for view in views.values() if not view.writable]
            lifetimes.hold(copies, stream)
        if workspace is not None and not framework.pools_by_stream:
            driver.synchronize(stream)
        report = planned.reported and self._report(gpu, planned.reported, allocated[-1], stream)
        return results.pop(0) if self._makes_result(request) else None, results, report

    def _makes_result(self, request: Request) -> bool:
        return "out" not in request.views and self._options.epilogue.result is not None

    def _report(self, gpu: driver.Gpu, reported: Reported, workspace: int, stream: int) -> Report:
        problem, route, program = reported
        computed = routes.computed(route, problem, self._options)
        shape = (*computed.batch, *computed.grid)

        def fetch(name: str, dtype: type, shape: Shape = shape) -> np.ndarray | None:
            if (offset := program.offset_of(name)) is None:
                return None
            return memory.download(np.empty(shape, dtype), workspace + offset, stream)

        driver.synchronize(stream)
        scores, codes = fetch("scores", np.float64), fetch("engines", np.uint8)
        if isinstance(route, FusedDirect) and (strips := fetch("strips", np.int32)) is not None:
            codes = route.codes(strips)
        elif isinstance(route, Direct):
            codes = np.full(shape, recovery.code_of(route.engine))
        assert codes is not None
        if isinstance(route, Split):  # only the tiles that the split engine rejected have a code
            codes = np.where(codes, codes, recovery.code_of(route.engines[0]))
        if scores is None:
            scores = np.full(shape, np.nan)
        if computed is not problem:
            scores, codes = (stacking.per_matrix(x, problem) for x in (scores, codes))
        if (unmet := fetch("unmet", np.bool_, codes.shape)) is None:  # no tolerance is to be met
            unmet = codes != recovery.ACCEPTED
        return make_report(route, problem, self._programs.target(gpu).family, scores, codes, unmet)

    def _run_from_host(self, request: Request) -> Outcome:
        problem, weights = request.problem(self._options), request.views["B"].device
        gpu = driver.gpu(driver.current_device() if weights == HOST else weights)
        self._programs.target(gpu)  # refuses an unsupported GPU before anything is copied
        stream = _HOST_STREAM if request.stream is None else request.stream
        inputs = {name: view for name, view in request.views.items() if name != "out"}
        input_bytes = sum(view.layout.nbytes for view in inputs.values())
        with gpu.current():
            _refuse_capture(stream)
            with needing(gpu.number, problem.out.nbytes * self._makes_result(request), input_bytes):
                for name, view in inputs.items():
                    if name == "B" and request.symmetric:
                        inputs[name] = _transposed(inputs["A"], len(view.layout.shape))
                    elif view.device == HOST:
                        inputs[name] = transfer.to_device(view, gpu, stream)
            staged = dataclasses.replace(
                request, framework=transfer.STAGED, views=inputs, stream=stream
            )
            result, extras, report = self._run(gpu, staged)
            out, copies = request.results(problem, self._options.epilogue)
            for source, target in zip([result, *extras], [out, *copies], strict=True):
                if target:
                    transfer.copy_back(source, target, stream)
        return out and out.owner, [view.owner for view in copies], report

    def prepare(
        self, framework: Framework, view: View, stream: int | None, given: object
    ) -> Prepared:
        from_host = view.device == HOST
        gpu = driver.gpu(driver.current_device() if from_host else view.device)
        target = self._programs.target(gpu)
        if stream is None:
            stream = _HOST_STREAM if from_host else framework.current_stream(gpu.number)
        with gpu.current():
            if from_host:
                _refuse_capture(stream)
                with needing(gpu.number, 0, view.layout.nbytes):
                    framework, view = transfer.STAGED, transfer.to_device(view, gpu, stream)
            program, layout, nbytes, cast = preparation.plan(target, self._options, view.layout)
            size = program.workspace_bytes
            executable = Executable(gpu, program, addresses=3, numbers=0)
            room, capture = Layout.dense((nbytes,), "int8"), driver.capture_of(stream)
            (owner,), workspace, allocated = allocate(
                gpu, framework, [room], size, view, stream, capture
            )
            executable.run((view.pointer, *allocated), stream)
            framework.settle(view, Launched(stream, given))
            del workspace
            if from_host:
                driver.synchronize(stream)
        copy = View(allocated[0], gpu.number, layout, owner)
        pool = None if from_host else stream if framework.pools_by_stream else _NO_STREAM
        return Prepared(copy, nbytes, cast, from_host, pool)


def _views(names: Iterable[str], glance: Glance) -> dict[str, View]:
    device, _, layouts, addresses = glance
    each = zip(names, addresses, layouts[::3], layouts[1::3], layouts[2::3], strict=True)
    return {
        name: View(address, device, Layout(tuple(shape), strides, dtype), None)
        for name, address, shape, strides, dtype in each
    }


def _are_ordinary(alpha: complex, beta: complex) -> bool:
    return (
        type(alpha) is type(beta) is float
        and (_LEAST_FACTOR < abs(alpha) < _MOST_FACTOR or not alpha)
        and (not beta or _LEAST_FACTOR < abs(beta) < _MOST_FACTOR)
    )


def _transposed(view: View, rank: int) -> View:
    """With leading axes of length one, if it has fewer than `rank`."""
    layout = view.layout.transposed()
    shape = (1,) * (rank - len(layout.shape)) + layout.shape
    return view._replace(layout=layout.broadcast(shape))


def _refuse_capture(stream: int) -> None:
    if driver.is_capturing(stream):
        raise ValueError("a call on host arrays waits for the GPU, so it cannot be captured")
