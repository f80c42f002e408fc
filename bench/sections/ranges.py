"""Speed on data that strains FP16's range, with each timed result checked per tile and entry."""

import functools
import math
import sys
from collections.abc import Callable, Iterator

from tsr_cutlass import Plan

from .. import entries, inputs, real
from ..candidates import SGEMM, TF32, cublas
from ..entries import EntryReference
from ..inputs import Pair
from ..tables import ENGINES
from ..timing import Row, gflops, race

_PLANS = {"tau=2e-3": Plan(2e-3), "tau=0": Plan(0)}
_INPUTS: dict[str, Callable[[int], Pair]] = {
    "gaussian": inputs.gaussian,
    "opposed_decays": inputs.opposed_decays,
    "NaN in each panel": functools.partial(inputs.in_each_panel, math.nan),
    "inf in each panel": functools.partial(inputs.in_each_panel, math.inf),
    "softmax × Gaussian": inputs.softmax,
    "ReLU × Gaussian": inputs.relu,
    "Cauchy": inputs.cauchy,
    "log-normal": inputs.lognormal,
    "X·Xᵀ": inputs.gram,
    "distilgpt2 logit gradient": inputs.logit_gradient,
}
# (input, plan): the least ratio to SGEMM's speed.
_TARGETS = {
    ("opposed_decays", "tau=0"): 1.3,
    ("NaN in each panel", "tau=2e-3"): 1.3,
    ("NaN in each panel", "tau=0"): 1.3,
}


def _rows(name: str, reference: EntryReference) -> Iterator[Row]:
    reports = {key: x.run_with_report(reference.a, reference.b)[1] for key, x in _PLANS.items()}
    field = {key: entries.ours(reference, plan, reports[key]) for key, plan in _PLANS.items()}
    # A peer's run on a rested card takes most of a second, so only one that sets a target has it.
    sets_target = any(name == target for target, _ in _TARGETS)
    field[SGEMM] = cublas(reference, SGEMM)._replace(is_peer=sets_target)
    field[TF32] = cublas(reference, TF32)._replace(is_peer=False)
    timings = race(field, rounds=3)
    for key, report in reports.items():
        ratio, least = timings[SGEMM].seconds / timings[key].seconds, _TARGETS.get((name, key))
        yield {
            "input": name,
            "plan": key,
            "GFLOP/s": gflops(reference.flops, timings[key]),
            "error": timings[key].error,
            **{engine: float((report.engine == engine).mean()) for engine in ENGINES},
            "SGEMM GFLOP/s": gflops(reference.flops, timings[SGEMM]),
            "TF32 GFLOP/s": gflops(reference.flops, timings[TF32]),
            "over TF32": timings[TF32].seconds / timings[key].seconds,
            "over SGEMM": ratio,
            "at least": least,
            "met": None if least is None else ratio >= least,
        }


def speed(n: int = 8192) -> Iterator[Row]:
    for name, make in _INPUTS.items():
        try:
            yield from _rows(name, EntryReference(*make(n)))
        except real.Unavailable as error:
            print(f"leaving out {name}: {error}", file=sys.stderr)
        except AssertionError as error:
            error.add_note(f"The input is {name}.")
            raise
