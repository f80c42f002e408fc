"""Geometric means and worst cases over a list of shapes, beside their targets."""

from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

from .workloads import MEMORY_BOUND

__all__ = ["DETAILS", "MEANS", "OVER_SGEMM", "OVER_TF32", "geometric_mean", "over_fp32"]

Rows = list[dict[str, Any]]

OVER_TF32, OVER_SGEMM = "tau=2e-3 over TF32", "tau=0 over SGEMM"


def _summary(
    what: str, ratios: dict[str, float], mean: float | None = None, worst: float | None = None
) -> dict[str, Any]:
    """`mean` and `worst` are the targets."""
    found, name = geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
    met = found >= (mean or 0) and ratios[name] >= (worst or 0)
    return {
        "speed": what,
        "geometric mean": found,
        "mean at least": mean,
        "worst": ratios[name],
        "worst at least": worst,
        "met": met if mean or worst else None,
        "worst shape": name,
        "wins": f"{sum(x > 1 for x in ratios.values())} of {len(ratios)}",
    }


def _ratios(rows: Rows, plan: str, peer: str) -> dict[str, float]:
    return {row["shape"]: row[f"{peer} µs"] / row[f"{plan} µs"] for row in rows}


def _programs(rows: Rows) -> Rows:
    bound = [row for row in rows if row["shape"] in MEMORY_BOUND]
    return [
        _summary(OVER_TF32, _ratios(rows, "tau=2e-3", "TF32"), 1.0, 0.6),
        _summary(OVER_SGEMM, _ratios(rows, "tau=0", "SGEMM"), 2.8, 1.0),
        _summary("tau=0 over TF32, where memory bounds", _ratios(bound, "tau=0", "TF32"), 0.9),
    ]


def _deepbench(rows: Rows) -> Rows:
    return [
        _summary(OVER_TF32, _ratios(rows, "tau=2e-3", "TF32"), 1.0),
        _summary("tau=2e-3 over SGEMM", _ratios(rows, "tau=2e-3", "SGEMM"), None, 0.8),
        _summary(OVER_SGEMM, _ratios(rows, "tau=0", "SGEMM"), 2.2, 0.8),
    ]


def _data(rows: Rows) -> Rows:
    named = [row | {"shape": f"{row['data']}, {row['M×N×K']}"} for row in rows]

    def summary(kind: str, plan: str, peer: str, *targets: float) -> dict[str, Any]:
        ratios = _ratios([row for row in named if row["kind"] == kind], plan, peer)
        return _summary(f"{kind} data, {plan} over {peer}", ratios, *targets)

    return [
        summary("ordinary", "tau=0", "Gaussian tau=0", 0.92, 0.8),
        summary("hard", "tau=0", "SGEMM", 1.3, 0.7),
        summary("ordinary", "tau=2e-3", "Gaussian tau=0", 1.3, 0.7),
        summary("ordinary", "tau=0", "SGEMM"),
    ]


def _attention(rows: Rows) -> Rows:
    return [
        _summary(passes, {x["shape"]: x["ratio"] for x in rows if x["passes"] == passes}, *targets)
        for passes, targets in (("forward", (3.2, 2.5)), ("forward and backward", (2.2, 1.5)))
    ]


def _convolution(rows: Rows) -> Rows:
    return [
        _summary("over cuDNN's FP32", _ratios(rows, "tau=0", "FP32"), 2.5, 0.95),
        _summary("over cuDNN's TF32", _ratios(rows, "tau=0", "TF32"), 0.8),
    ]


def _search(rows: Rows) -> Rows:
    usual = [x for x in rows if x["data"] == "Gaussian"]
    hard = [x | {"shape": x["data"]} for x in rows if x not in usual]
    return [
        _summary("over FP32", _ratios(usual, "nearest", "FP32"), 9, 5),
        _summary("over TF32", _ratios(usual, "nearest", "TF32"), 3.5, 2),
        _summary("hard data, over FP32", _ratios(hard, "nearest", "FP32"), None, 0.25),
    ]


def over_fp32(rows: Rows) -> dict[str, dict[str, float]]:
    """Each setting's speed in each whole program, over strict FP32's."""
    times: dict[str, dict[str, float]] = {}
    for row in rows:
        for setting, column in (row["peer"], "peer ms"), (row["plan"], "ms"):
            times.setdefault(setting, {})[row["program"]] = row[column]
    strict = times.pop("FP32")
    return {setting: {x: strict[x] / own[x] for x in own} for setting, own in times.items()}


def _whole_programs(rows: Rows) -> Rows:
    speeds = over_fp32(rows)
    targets = {"tau=0": (0.92 * geometric_mean(speeds["TF32"].values()), 0.95)}
    return [_summary(f"{x} over strict FP32", speeds[x], *targets.get(x, ())) for x in speeds]


def _work(rows: Rows) -> Rows:
    return [
        {"program": row["program"], "setting": row[setting]}
        | {f"{kind}, GPU ms": ms for kind, ms in row[column]}
        for row in rows
        for setting, column in (("peer", "peer work"), ("plan", "work"))
        if column in row
    ]


def untargeted(rows: Rows) -> Rows:
    return [
        _summary(OVER_TF32, _ratios(rows, "tau=2e-3", "TF32")),
        _summary(OVER_SGEMM, _ratios(rows, "tau=0", "SGEMM")),
    ]


MEANS: dict[str, Callable[[Rows], Rows]] = {
    "shapes": _programs,
    "data": _data,
    "deepbench": _deepbench,
    "shapes_sm80": untargeted,
    "programs": _whole_programs,
    "attention": _attention,
    "search": _search,
    "convolution": _convolution,
}
# Tables that follow a section's own.
DETAILS: dict[str, Callable[[Rows], Rows]] = {"programs": _work}
