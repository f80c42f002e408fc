"""Speed and error against size and against tau, and the scores against the true errors."""

import math
import sys
from collections.abc import Iterator

import numpy as np

from tsr_cutlass import Plan

from .. import candidates, inputs, real, replays
from ..candidates import CAST_FP16, DGEMM, FP16, SGEMM, TF32, cublas, ours, recovered
from ..inputs import Reference
from ..timing import Row, gflops, race

SCORES = ("error", "instability")
_SIZE = 4096
_POINTS = 48  # tiles kept from each input


def sizes() -> Iterator[Row]:
    plans = {"tsr_cutlass": Plan(2e-3), "tsr_cutlass, tau=0": Plan(0)}
    for n in 512, 1024, 2048, 4096, 8192, 16384:
        reference = Reference(*inputs.gaussian(n))
        field = {name: ours(reference, plan) for name, plan in plans.items()}
        field |= {name: cublas(reference, name) for name in (SGEMM, TF32, CAST_FP16, FP16, DGEMM)}
        field |= candidates.multi_pass(reference)
        # A peer's run on a rested card takes half a second, so only those that set targets have it.
        field = {name: x._replace(is_peer=name in (SGEMM, TF32)) for name, x in field.items()}
        for name, timing in race(field, rounds=3).items():
            yield {
                "size": n,
                "candidate": name,
                "GFLOP/s": gflops(reference.flops, timing),
                "error": timing.error,
                "recovered": recovered(reference, plans[name]) if name in plans else None,
            }


def _references(layers: tuple[str, ...]) -> Iterator[tuple[str, Reference]]:
    yield "uniform", Reference(*inputs.uniform(_SIZE))
    yield "planted", Reference(*inputs.planted(_SIZE))
    try:
        for layer in layers:
            yield f"distilgpt2 {layer}", Reference(*inputs.language_model(layer, _SIZE))
    except real.Unavailable as error:
        print(f"leaving out the real inputs: {error}", file=sys.stderr)


def first_pass(reference: Reference, score: str) -> tuple[np.ndarray, np.ndarray]:
    """Each tile's score and true relative error, with nothing recovered."""
    d, report = Plan(math.inf, score=score).run_with_report(reference.a, reference.b)
    return report.scores.ravel(), (reference.tile_errors(d) / reference.norms).ravel().cpu().numpy()


def taus() -> Iterator[Row]:
    """Tau goes through the quantiles of the scores, where the share recovered changes."""
    for name, reference in _references(("mlp_down_outliers",)):
        for score in SCORES:
            scores, _ = first_pass(reference, score)
            inner = np.quantile(scores, [0.95, 0.875, 0.7, 0.5, 0.3, 0.1, 0.02])
            steps = [2 * scores.max(), *inner, scores.min() / 10, 0]
            plans = {str(tau): Plan(tau, score=score) for tau in steps}
            timings = replays.race({key: ours(reference, plan) for key, plan in plans.items()})
            for key, plan in plans.items():
                yield {
                    "input": name,
                    "score": score,
                    "tau": plan.tau,
                    "recovered": recovered(reference, plan),
                    "GFLOP/s": gflops(reference.flops, timings[key]),
                    "error": timings[key].error,
                }


def scores() -> Iterator[Row]:
    for name, reference in _references(("attention_qkv", "mlp_up", "mlp_down_outliers")):
        for score in SCORES:
            values, errors = first_pass(reference, score)
            kept = np.argsort(values)[np.linspace(0, len(values) - 1, _POINTS).astype(int)]
            yield {
                "input": name,
                "score": score,
                "tiles": len(values),
                "least error/score": float((errors / values).min()),
                "most error/score": float((errors / values).max()),
                "points": [values[kept].tolist(), errors[kept].tolist()],
            }
