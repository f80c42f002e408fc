"""The entry points: Plan and matmul."""

import copy
import dataclasses
import functools
import numbers
import os
import traceback
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from ._arrays import View, framework_of, host, torch_tracing
from ._arrays.base import stream_handle
from ._gemm.backends.request import Request
from ._gemm.options import Options, check_addend, parse, tolerance
from ._gemm.reference import backend as numpy_backend
from ._prepared import Prepared
from ._runtime import dtypes
from ._runtime.layout import HOST
from .epilogues._values import scalar
from .errors import EpilogueError
from .report import Report

if TYPE_CHECKING:
    from ._gemm.backends.cuda import Cuda
    from ._gemm.backends.inspection import KernelInfo

__all__ = ["Plan", "matmul"]

_PACKAGE = os.path.dirname(__file__) + os.sep
_ARGUMENTS = "tau", "atol", "score", "recovery", "epilogue", "out_dtype", "backend"


class Plan:
    """Multiplies matrices to a tolerance. For every 128x128 tile of R = alpha*A*B + beta*C:

        |D - R| <= max(tau*|R| + atol*sqrt(entries), FP32's error bound)    (Frobenius norms)

    Each entry is also within a share of |alpha|*|A|*|B| + |beta*C|: see docs/reference/accuracy.md.

    tau: the relative tolerance. The default, 0, computes every tile at FP32's accuracy. 2e-3 keeps
        the FP16 result of ordinary tiles, and is the default with a custom score. inf keeps all.
    atol: a tolerance on a tile's root-mean-square error.
    score: "error", "instability", or a function of `epilogues.TileStats`.
    recovery: "auto", "fp32" or "fp64".
    epilogue: a function of alpha*A*B + beta*C and of operands that `run` takes by name.
    out_dtype: float32, float16 or bfloat16.
    backend: "auto", "sm90", "sm80" or "numpy".

    A plan is immutable, thread-safe and holds no operands.
    """

    __slots__ = ("__weakref__", "_cuda_backend", "_options", *_ARGUMENTS)
    tau: float
    atol: float
    score: str | Callable[..., Any]
    recovery: str
    epilogue: Callable[..., Any] | None
    out_dtype: str | None
    backend: str
    _options: Options
    _cuda_backend: "Cuda | None"  # made on first use, since it imports the driver

    @torch_tracing.breaks_graph
    def __init__(
        self,
        tau: float | None = None,
        *,
        atol: float = 0.0,
        score: str | Callable[..., Any] = "error",
        recovery: str = "auto",
        epilogue: Callable[..., Any] | None = None,
        out_dtype: Any = None,
        backend: str = "auto",
    ) -> None:
        options = parse(tau, atol, score, recovery, epilogue, out_dtype, backend)
        values = options.tau, options.atol, score, recovery, epilogue, options.out_dtype, backend
        for name, value in zip(_ARGUMENTS, values, strict=True):
            object.__setattr__(self, name, value)
        object.__setattr__(self, "_options", options)
        object.__setattr__(self, "_cuda_backend", None)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"a Plan is immutable, so {name} cannot change: make another Plan")

    __delattr__ = __setattr__

    def __repr__(self) -> str:
        return f"Plan({', '.join(f'{name}={getattr(self, name)!r}' for name in _ARGUMENTS)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Plan, **{name: getattr(self, name) for name in _ARGUMENTS}), ()

    def run(
        self,
        A: Any,
        B: Any,
        C: Any = None,
        *,
        alpha: complex = 1.0,
        beta: complex | None = None,
        out: Any = None,
        stream: Any = None,
        **operands: Any,
    ) -> Any:
        """epilogue(alpha*A@B + beta*C), in A's array type; `(D, dict)` with extra outputs.

        D is None if the epilogue stores no result.
        Shapes follow `numpy.matmul`. `beta` defaults to 1 when C is given, and `out` may be C.
        A call on device arrays is asynchronous, on `stream` or the framework's current stream.
        """
        return self._execute(A, B, C, alpha, beta, out, stream, operands, False)[0]

    def run_with_report(
        self,
        A: Any,
        B: Any,
        C: Any = None,
        *,
        alpha: complex = 1.0,
        beta: complex | None = None,
        out: Any = None,
        stream: Any = None,
        **operands: Any,
    ) -> tuple[Any, Report]:
        """What `run` returns, and a Report. It waits for the GPU."""
        result, report = self._execute(A, B, C, alpha, beta, out, stream, operands, True)
        assert report is not None
        return result, report

    def prepare(self, B: Any, *, stream: Any = None) -> Prepared:
        """Copy and cast B once, for many calls of `run(A, prepared)`."""
        if torch_tracing.compiling():
            return torch_tracing.uncompiled(self.prepare)(B, stream=stream)
        if isinstance(B, Prepared):
            return B
        framework, handle = framework_of(B), None if stream is None else stream_handle(stream)
        view = framework.view("B", B, handle)
        dtypes.require_supported("B", view.layout.dtype)
        if not view.layout.shape:
            raise ValueError("B is a scalar: pass a vector or a matrix")
        if not _uses_numpy(self._options.backend, view.device):
            return self._cuda().prepare(framework, view, handle, stream)
        array = host.memory(view).copy()
        layout = view.layout.dense(array.shape, view.layout.dtype)
        return Prepared(View(array.ctypes.data, HOST, layout, array), array.nbytes, None, True)

    def inspect(self, arch: str | None = None) -> "dict[str, KernelInfo]":
        """Build this plan's kernels, and give each one's C++ and ptxas report. Needs no GPU.

        `arch` is a name such as "sm_90" or "sm_86". The default is this machine's, or else sm_90.
        """
        from ._gemm.backends.inspection import inspect

        return inspect(self._options, arch)

    def _with_options(self, **changes: Any) -> "Plan":
        """A new plan that differs in options for which `Plan` has no argument."""
        plan = copy.copy(self)
        object.__setattr__(plan, "_options", dataclasses.replace(self._options, **changes))
        return plan

    def _cuda(self) -> "Cuda":
        if (backend := self._cuda_backend) is None:
            from ._gemm.backends.cuda import Cuda

            object.__setattr__(self, "_cuda_backend", backend := Cuda(self._options))
        return backend

    def _execute(
        self,
        A: Any,
        B: Any,
        C: Any,
        alpha: Any,
        beta: Any,
        out: Any,
        stream: Any,
        operands: dict[str, Any],
        wants_report: bool,
    ) -> tuple[Any, Report | None]:
        if torch_tracing.compiling():
            call = A, B, C, alpha, beta, out, stream, operands, wants_report
            return torch_tracing.uncompiled(self._execute)(*call)
        graph = self._options.epilogue
        alpha = alpha if type(alpha) is float else _number("alpha", alpha)
        beta = float(C is not None) if beta is None else _number("beta", beta)
        arrays, scalars = {"A": A, "B": B}, {}
        if beta or C is not None:
            check_addend(C, beta)
            arrays["C"] = C
        if out is not None:
            arrays["out"] = out
        if operands or graph.operands:
            for name, value in self._bind(operands).items():
                if type(value) is not type(A) and isinstance(value, numbers.Real):
                    scalars[name] = value if type(value) is float else scalar(name, value)
                else:
                    arrays[name] = value

        framework, made, report = framework_of(A), None, None
        if stream is None and self._cuda_backend and not wants_report:
            made = self._cuda_backend.repeat(framework, arrays, alpha, beta, scalars)
        if made is None:
            made, report = self._check_and_run(arrays, alpha, beta, scalars, stream, wants_report)
        if out is not None:
            framework_of(out).overwritten(out)
        if out is not None or graph.result is None:
            made.insert(0, out)
        if not graph.outputs:
            return made[0], report
        extras = {output.name: x for output, x in zip(graph.outputs, made[1:], strict=True)}
        return (made[0], extras), report

    def _check_and_run(
        self,
        arrays: dict[str, Any],
        alpha: complex,
        beta: complex,
        scalars: dict[str, float],
        given_stream: Any,
        wants_report: bool,
    ) -> tuple[list[Any], Report | None]:
        """The slow path. Returns the new arrays: D, unless it goes to `out`, and extra outputs."""
        A = arrays.pop("A")
        if isinstance(A, Prepared):
            raise TypeError("A is prepared, but only B can be: multiply the transposes instead")
        framework = framework_of(A)
        stream = None if given_stream is None else stream_handle(given_stream)
        a = framework.view("A", A, stream)
        if stream is None and a.device != HOST:
            stream = framework.current_stream(a.device)
        views, weights, foreign = {"A": a}, None, {}
        for name, array in arrays.items():
            if type(array) is Prepared and name == "B":
                view, weights = array._view, array
            elif type(array) is type(A):
                view = framework.view(name, array, stream)
            else:
                foreign[name] = framework_of(array)
                view = foreign[name].view(name, array, stream)
            views[name] = view
            if view.device != a.device and not (a.device == HOST and _came_from_host(array)):
                is_operand = name in self._options.epilogue.operands
                dtypes.require_supported(name, view.layout.dtype, is_operand)
                raise ValueError(
                    f"{name} is on {_place(view.device)} but A is on {_place(a.device)}: "
                    "move them to one device"
                )
        if "out" in views and not views["out"].writable:
            raise ValueError("out is read-only, a copy, or not a plain array: pass a writable one")

        request = Request(framework, views, alpha, beta, scalars, stream, weights, wants_report)
        if views["B"].pointer == a.pointer and not beta and self._options.may_mirror:
            request.symmetric = views["B"].layout.is_transpose_of(a.layout)
        if _uses_numpy(self._options.backend, views["B"].device):
            result, extras, report = numpy_backend.run(request, self._options)
        else:
            try:
                result, extras, report = self._cuda().run(request)
            finally:  # even an interrupted call may have launched something
                if foreign or given_stream is not None or framework.always_settles:
                    self._cuda().settle(request, foreign, given_stream)
        made = extras if result is None or "out" in views else [result, *extras]
        return [framework.result(x, a, given_stream) for x in made], report

    def _bind(self, operands: dict[str, Any]) -> dict[str, Any]:
        graph = self._options.epilogue
        for name in operands:
            if name not in graph.operands and name in _ARGUMENTS:
                raise TypeError(f"{name} is not an argument of run: use Plan({name}=...)")
            if name not in graph.operands:
                takes = ", ".join(graph.operands) or "none"
                raise EpilogueError(f"unexpected operand {name}: the plan's epilogue takes {takes}")
        bound = {name: operands.get(name, graph.defaults.get(name)) for name in graph.operands}
        for name, value in bound.items():
            if value is None:
                raise EpilogueError(
                    f"the epilogue's operand {name} is missing: pass {name}= to run"
                )
        return bound


def _came_from_host(array: Any) -> bool:
    """Weights prepared from a host array live on the GPU, but are used with host operands."""
    return type(array) is Prepared and array._from_host


def _uses_numpy(backend: str, device: int) -> bool:
    if backend == "numpy" and device != HOST:
        raise ValueError(
            f'backend="numpy" takes host arrays, but these are on {_place(device)}: copy them '
            'to the host, or use backend="auto"'
        )
    return backend == "numpy" or (backend == "auto" and device == HOST and _lacks_gpu())


def _place(device: int) -> str:
    return "the host" if device == HOST else f"GPU {device}"


def _number(name: str, value: Any) -> complex:
    if type(value) in (float, int):  # the test below is slow
        return float(value)
    if not isinstance(value, numbers.Complex):
        raise TypeError(f"{name} must be a Python or NumPy number, not {type(value).__name__}")
    value = complex(value)
    return value if value.imag else value.real


@functools.cache
def _lacks_gpu() -> bool:
    from ._runtime import driver

    if reason := driver.why_no_gpu():
        files = (frame.filename for frame in reversed(traceback.extract_stack()))
        warnings.warn(
            f'no GPU ({reason}), so tsr_cutlass runs its slow NumPy backend; backend="numpy" '
            "silences this",
            RuntimeWarning,
            stacklevel=next(
                (i for i, name in enumerate(files, 1) if not name.startswith(_PACKAGE)), 1
            ),
        )
    return bool(reason)


@functools.lru_cache(maxsize=64)
def _cached_plan(
    tau: float, atol: float, recovery: str, backend: str, out_dtype: Any = None
) -> Plan:
    return Plan(tau, atol=atol, recovery=recovery, out_dtype=out_dtype, backend=backend)


def matmul(
    A: Any,
    B: Any,
    tau: float = 0.0,
    *,
    atol: float = 0.0,
    recovery: str = "auto",
    out_dtype: Any = None,
    backend: str = "auto",
    out: Any = None,
    stream: Any = None,
) -> Any:
    """A @ B to the tolerance `tau`, through a cached Plan."""
    tau, atol = tolerance("tau", tau), tolerance("atol", atol)
    return _cached_plan(tau, atol, recovery, backend, out_dtype).run(A, B, out=out, stream=stream)
