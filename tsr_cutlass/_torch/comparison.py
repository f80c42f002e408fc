"""Runs a function at several precisions, and measures how far apart its answers are."""

import contextlib
import math
import numbers
import random
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..plan import Plan
from . import flags, internals
from .policy import Policy
from .replacement import Switched, in_force

REFERENCE = "FP64 sums"
_ROOT = "output"  # the name of what the function returns

_Arrays = list[tuple[str, Tensor]]
_Distance = tuple[float, str | None]  # and the name of the worst array


@dataclass(frozen=True)
class Run:
    """One precision's run of the function.

    seconds: its wall time, after a run that warmed it up.
    distance: from its output to the reference's. It is the relative error's norm over all
        floating-point arrays together or, if that is larger, the share of integers that differ.
    products: how many the library computed. It handed any others back.
    worst: the array that adds most to the distance, such as "output['logits']". None if the
        distance is zero.
    """

    seconds: float
    distance: float
    products: int
    worst: str | None = None


class Comparison(dict[str, Run]):
    """A Run for "FP32", "TF32", each "tau=…" and "FP64 sums". `str` gives a table.

    noise: the distance between two runs of the reference, "FP64 sums".
    """

    def __init__(self, runs: dict[str, Run], noise: float, skipped: Collection[str] = ()) -> None:
        super().__init__(runs)
        self.noise, self._skipped = noise, skipped

    def __str__(self) -> str:
        width, fp32 = max(map(len, self)), self["FP32"].seconds
        lines = [f"{'':{width}}         ms  over FP32   distance  products"]
        names_arrays = any(run.worst not in (None, _ROOT) for run in self.values())
        if names_arrays:
            lines[0] += "  worst array"
        for name, run in self.items():
            distance = "reference" if name == REFERENCE else f"{run.distance:.1e}"
            lines.append(
                f"{name:{width}} {1e3 * run.seconds:10.2f} {fp32 / run.seconds:10.2f} "
                f"{distance:>10} {run.products:9}"
                + (f"  {run.worst}" if names_arrays and run.worst else "")
            )
        if self["FP32"].products:
            lines.append("NVIDIA_TF32_OVERRIDE forces TF32 on cuBLAS, so the FP32 row is at tau=0.")
        if not self[REFERENCE].products:
            lines.append("No float32 product reached the library, so tau had no effect.")
        if self._skipped:
            kinds = ", ".join(sorted(self._skipped))
            lines.append(f"The distances leave out the output's parts of type {kinds}.")
        if self.noise:
            lines.append(f"Two runs of the reference are {self.noise:.1e} apart.")
        return "\n".join(lines)


def _parts(output: Any, name: str = _ROOT) -> Iterator[tuple[str, Tensor | str]]:
    """The output's arrays by name, copied since the next run may overwrite them. A part that
    cannot be compared yields the name of its type."""
    kind = type(output).__name__
    if isinstance(output, Tensor):
        dense = output.detach() if output.layout is torch.strided else output.detach().to_dense()
        yield name, dense.to("cpu", copy=True)
    elif isinstance(output, numbers.Number | np.ndarray | np.generic) or _is_vector(output):
        array = np.array(output)
        yield name, torch.from_numpy(array) if array.dtype.kind in "biufc" else kind
    elif isinstance(output, Mapping):
        for key, part in output.items():
            yield from _parts(part, f"{name}[{key!r}]")
    elif is_dataclass(output):
        for field in fields(output):
            yield from _parts(getattr(output, field.name), f"{name}.{field.name}")
    elif isinstance(output, list | tuple):
        for index, part in enumerate(output):
            yield from _parts(part, f"{name}[{index}]")
    elif output is not None:
        yield name, kind


def _is_vector(output: Any) -> bool:
    """A list of numbers of one type, as `tolist` gives."""
    if not (isinstance(output, list) and output and isinstance(output[0], numbers.Number)):
        return False
    return all(type(x) is type(output[0]) for x in output)


class _Error(NamedTuple):
    """The norms of one array's error and values. For integers: the wrong entries, and all."""

    name: str
    error: float
    size: float


def _float_error(name: str, x: Tensor, reference: Tensor) -> _Error:
    wide = torch.complex128 if reference.is_complex() else torch.float64
    x, reference = x.to(wide), reference.to(wide)
    agrees = (x == reference) | (x.isnan() & reference.isnan())  # masks hold infinities
    error = (x - reference)[~agrees].norm().nan_to_num(math.inf, math.inf)
    return _Error(name, float(error), float(reference[reference.isfinite()].norm()))


def _pooled(errors: list[_Error], total: Callable[[list[float]], float]) -> _Distance:
    error, size = total([x.error for x in errors]), total([x.size for x in errors])
    if not error:
        return 0.0, None
    distance = error / size if size and math.isfinite(error) else math.inf
    return distance, max(errors, key=lambda x: x.error).name


def _distance(output: _Arrays, reference: _Arrays) -> _Distance:
    """Pools the arrays: alone, one whose true value is zero would have a huge relative error."""
    if len(output) != len(reference):
        return math.inf, _ROOT
    floats, integers = [], []
    for (_, x), (name, exact) in zip(output, reference, strict=True):
        if x.shape != exact.shape:
            return math.inf, name
        if exact.is_floating_point() or exact.is_complex():
            floats.append(_float_error(name, x, exact))
        else:
            integers.append(_Error(name, int((x != exact).sum()), x.numel()))
    pools = _pooled(floats, lambda norms: math.hypot(*norms)), _pooled(integers, sum)
    return max(pools, key=lambda pool: pool[0])


@contextlib.contextmanager
def _keeping_random_state() -> Iterator[None]:
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def _wait() -> None:
    for device in range(torch.cuda.device_count()):
        if internals.is_in_use(device):
            torch.cuda.synchronize(device)


class _Outcome(NamedTuple):
    seconds: float
    products: int  # that the library computed
    arrays: _Arrays
    skipped: set[str]  # the types of the output's other parts


def _once(function: Callable[[], Any], policy: Policy | None, tf32: bool) -> _Outcome:
    taken = policy.taken if policy else 0
    # Holding STRICT throughout keeps the change of policy from touching the flags.
    with flags.STRICT, flags.allowing_tf32(tf32), _keeping_random_state(), Switched(policy):
        _wait()
        started = time.perf_counter()
        output = function()
        _wait()
        seconds = time.perf_counter() - started
        if not flags.all_are(tf32) or in_force() is not policy:
            raise ValueError(
                "the function sets a TF32 flag, or calls enable or disable, so the rows "
                "would not be at their own precisions: move that line out of it"
            )
    parts = list(_parts(output))
    if not (arrays := [(name, x) for name, x in parts if isinstance(x, Tensor)]):
        raise TypeError(
            f"the function returned {type(output).__name__}, with no numbers to compare: return "
            "tensors, arrays or numbers, alone or in lists, tuples, dicts or dataclasses"
        )
    skipped = {x for _, x in parts if isinstance(x, str)}
    return _Outcome(seconds, policy.taken - taken if policy else 0, arrays, skipped)


def compare(function: Callable[[], Any], plans: Sequence[Plan], hands_back: bool) -> Comparison:
    on_gpu = torch.cuda.is_available()
    device_type = "cuda" if on_gpu else "cpu"

    exact = Policy(Plan(0, recovery="fp64"), False, device_type)
    first, reference = _once(function, exact, False), _once(function, exact, False)

    def measure(policy: Policy | None, tf32: bool = False) -> Run:
        _once(function, policy, tf32)
        warm = _once(function, policy, tf32)
        distance, worst = _distance(warm.arrays, reference.arrays)
        return Run(warm.seconds, distance, warm.products, worst)

    strict = Policy(Plan(0), False, device_type) if flags.is_overridden() else None
    runs = {"FP32": measure(strict)}
    if on_gpu:
        runs["TF32"] = measure(None, tf32=True)
    for plan in plans:
        runs[f"tau={plan.tau:g}"] = measure(Policy(plan, hands_back and on_gpu, device_type))
    runs[REFERENCE] = Run(reference.seconds, 0.0, reference.products)
    return Comparison(runs, _distance(first.arrays, reference.arrays)[0], reference.skipped)
