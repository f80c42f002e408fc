"""What `intercept` saw, tallied by module or by call site."""

import functools
import math
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from .._gemm.bound import SHORT_K
from ..plan import Plan
from ..report import Report
from . import internals

_LIBRARIES = tuple(os.path.dirname(x) + os.sep for x in (torch.__file__, os.path.dirname(__file__)))
_MAX_ORIGINS = 2**16  # forward products whose gradients can still be traced back to them


@dataclass(frozen=True)
class Tally:
    """The tiles of every product in one module, or at one call site.

    short: tiles that took a short path. They have FP32's accuracy, whatever their score.
    recovered: the other tiles that were computed at FP32's accuracy, because FP16 might miss tau.
    unmet: tiles that are promised their engine's accuracy, but not the tolerance.
    worst_score: the largest score, to compare with tau. Every tile has one, whatever computed it.
        It is inf for a tile with inf or NaN, or one that there was no memory to score.
    """

    calls: int = 0
    tiles: int = 0
    short: int = 0
    recovered: int = 0
    unmet: int = 0
    worst_score: float = math.nan

    @property
    def recovered_fraction(self) -> float:
        """The share recovered, of the tiles that took no short path."""
        return self.recovered / (self.tiles - self.short) if self.recovered else 0.0


class Log(dict[str, Tally]):
    """A Tally for each module or call site, in order of first use. `str` gives a table."""

    def __init__(self, by: str) -> None:
        self._by = by
        self._origins: OrderedDict[int, str] = OrderedDict()
        self._names: weakref.WeakKeyDictionary[Module, dict[int, str]] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()  # autograd has a thread for each GPU

    def __str__(self) -> str:
        if not self:
            return "no float32 products were tallied"
        width = max(map(len, [self._by, *self]))
        lines = [f"{self._by:{width}}  calls    tiles    short  recovered    unmet  worst score"]
        for place, t in self.items():
            share = f"{t.recovered_fraction:.1%}" if t.tiles > t.short else "-"
            score = "-" if math.isnan(t.worst_score) else f"{t.worst_score:.1e}"
            counts = f"{t.calls:6} {t.tiles:8} {t.short:8} {share:>10} {t.unmet:8}"
            lines.append(f"{place:{width}} {counts} {score:>12}")
        return "\n".join(lines)

    def _recording(self, plan: Plan, operands: Sequence[Tensor]) -> Callable[..., Tensor]:
        """A stand-in for `plan.run` that also tallies the product of these operands."""
        differentiable = torch.is_grad_enabled() and any(x.requires_grad for x in operands)

        def run(A: Tensor, B: Tensor, C: Tensor | None, out: Any, **factors: Any) -> Tensor:
            place = self._place(differentiable)
            scores = _scores(plan, A, B, C, **factors)  # first, since `out` may be C
            result, report = plan.run_with_report(A, B, C, out=out, **factors)
            self._add(place, report, scores, A.shape[-1])
            return result

        return run

    def _add(self, place: str, report: Report, scores: np.ndarray, k: int) -> None:
        short = (report.engine == "short") | (k <= SHORT_K)  # a short path in FP64 says "fp64"
        with self._lock:
            old = self.get(place, Tally())
            self[place] = Tally(
                old.calls + 1,
                old.tiles + short.size,
                old.short + int(short.sum()),
                old.recovered + int((report.recovered & ~short).sum()),
                old.unmet + int(report.unmet.sum()),
                float(np.fmax.reduce(scores, None, initial=old.worst_score)),
            )

    def _place(self, differentiable: bool) -> str:
        """The name of the product that is being dispatched."""
        site, modules = _callers()
        if modules and (self._by == "module" or site is None):
            place = self._name(modules[0], modules[-1])
        elif site is None and (node := internals.running_node()) is not None:
            origin = self._origins.get(internals.number_of(node), node.name())
            place = origin.removesuffix(" (backward)") + " (backward)"
        else:
            place = site or "unknown"
        if differentiable:  # autograd has just numbered this product's node
            self._origins[internals.number_of_newest_node()] = place
            if len(self._origins) > _MAX_ORIGINS:
                self._origins.popitem(last=False)
        return place

    def _name(self, module: Module, root: Module) -> str:
        if id(module) not in self._names.get(root, ()):
            self._names[root] = {id(m): name for name, m in root.named_modules(prefix=_kind(root))}
        return self._names[root].get(id(module), _kind(module))


@functools.cache
def _first_pass_alone(backend: str) -> Plan:
    return Plan(math.inf, backend=backend)._with_options(always_scores=True)


def _scores(plan: Plan, A: Tensor, B: Tensor, C: Tensor | None, **factors: Any) -> np.ndarray:
    """Each tile's bound on the relative error of FP16. It is inf where nothing can be said.

    A plan scores tiles only where it runs a first pass. That leaves out small products, tau=0 and
    products whose sampled tiles all fail, which are often those that low precision would spoil.
    """
    try:
        # A shallow product is never scored. Zeros add nothing to the sums or their errors.
        if (missing := SHORT_K + 1 - A.shape[-1]) > 0:
            A = torch.nn.functional.pad(A, (0, missing))
            B = torch.nn.functional.pad(B, (0, missing) if B.ndim == 1 else (0, 0, 0, missing))
        _, report = _first_pass_alone(plan.backend).run_with_report(A, B, C, **factors)
    except (MemoryError, torch.OutOfMemoryError):
        return np.array(math.inf)
    return np.where(np.isnan(report.scores), math.inf, report.scores)


def _kind(module: Module) -> str:
    return type(module).__name__


def _callers() -> tuple[str | None, list[Module]]:
    """The nearest line outside PyTorch and this library, and the running modules, innermost first.

    It reads the call stack, since hooks would change the model or every module in the process.
    """
    site, modules = None, []
    for frame in internals.frames():
        if (module := internals.module_called_in(frame)) is not None:
            modules.append(module)
        elif site is None and not frame.f_code.co_filename.startswith(_LIBRARIES):
            site = f"{frame.f_code.co_filename}:{frame.f_lineno}"
    return site, modules
