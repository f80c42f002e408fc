"""GPU time on each family of data, beside Gaussian data and SGEMM."""

import math
from collections.abc import Iterator

import torch

from tsr_cutlass import Plan

from .. import entries, replays
from ..candidates import SGEMM, cublas, engines
from ..families import HARD, ORDINARY, drawn
from ..timing import Candidate, Row

SHAPES = (
    (4096, 4096, 4096),
    (1536, 1536, 1536),
    (256, 768, 50257),
    (4096, 32768, 770),
    (64, 4096, 8192),
)
_ROUNDS = 3
_PLANS = {"tau=0": Plan(0), "tau=2e-3": Plan(2e-3)}


def _ours(reference: entries.EntryReference, plan: Plan) -> tuple[Candidate, str]:
    """With the engines that take its tiles."""
    report = plan.run_with_report(reference.a, reference.b)[1]
    return entries.ours(reference, plan, report), engines(report)


def _row(name: str, shape: tuple[int, int, int], gaussian: Candidate) -> Row:
    reference, is_ordinary = entries.EntryReference(*drawn(name, *shape)), name in ORDINARY
    field, tiles = {"SGEMM": cublas(reference, SGEMM)}, {}
    for key in _PLANS if is_ordinary else ["tau=0"]:
        field[key], tiles[key] = _ours(reference, _PLANS[key])
    if is_ordinary:
        field["Gaussian tau=0"] = gaussian
    timings = replays.race(field, _ROUNDS)
    error = timings["tau=0"].error
    return {
        "data": name,
        "kind": "ordinary" if is_ordinary else "hard",
        "M×N×K": "×".join(map(str, shape)),
        **{
            f"{key} µs": 1e6 * timings[key].seconds if key in timings else None
            for key in (*_PLANS, "Gaussian tau=0", "SGEMM")
        },
        **{f"{key} tiles": tiles.get(key) for key in _PLANS},
        "tau=0 error": None if math.isnan(error) else error,
    }


def speed() -> Iterator[Row]:
    for shape in SHAPES:
        gaussian, _ = _ours(entries.EntryReference(*drawn("Gaussian", *shape)), _PLANS["tau=0"])
        for name in ORDINARY | HARD:
            try:
                yield _row(name, shape, gaussian)
            except AssertionError as error:
                error.add_note(f"The data is {name}, and M, N and K are {shape}.")
                raise
        torch.cuda.empty_cache()
