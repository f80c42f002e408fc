"""Results as pictures. Each function draws one section's rows."""

from collections.abc import Callable
from typing import Any

from matplotlib.figure import Figure

from .means import OVER_SGEMM, OVER_TF32, geometric_mean, over_fp32

Rows = list[dict[str, Any]]


def _groups(rows: Rows, column: str) -> dict[str, Rows]:
    return {x: [row for row in rows if row[column] == x] for x in (row[column] for row in rows)}


def _panels(count: int, width: float = 11) -> tuple[Figure, list[Any]]:
    figure = Figure((width, 4.4), layout="constrained")
    axes = list(figure.subplots(1, count, squeeze=False)[0])
    for ax in axes:
        ax.grid(alpha=0.25)
        ax.set_axisbelow(True)
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


# Colour by maker, and dashes by mode.
_STYLES = {
    "tsr_cutlass": ("C3", "-"),
    "tsr_cutlass, tau=0": ("C3", "--"),
    "cuBLAS SGEMM": ("black", "-"),
    "cuBLAS DGEMM": ("black", ":"),
    "cuBLAS TF32": ("C0", "-"),
    "cast, then cuBLAS FP16": ("C9", "--"),
    "cuBLAS FP16, cast not timed": ("C9", ":"),
    "Triton bf16x3": ("C2", "--"),
    "Triton bf16x6": ("C2", ":"),
    "JAX bf16x3": ("C4", "--"),
    "JAX bf16x6": ("C4", ":"),
}


def _sizes(rows: Rows) -> Figure:
    figure, (speed, error) = _panels(2)
    for name, own in _groups(rows, "candidate").items():
        (color, dashes), sizes = _STYLES[name], [row["size"] for row in own]
        style = {"color": color, "ls": dashes, "marker": ".", "lw": 2.5 if "tsr" in name else 1.2}
        speed.plot(sizes, [row["GFLOP/s"] for row in own], label=name, **style)
        if name != "cuBLAS DGEMM":  # which is the reference
            error.semilogy(sizes, [row["error"] for row in own], **style)
    for ax, label in (speed, "GFLOP/s"), (error, "relative error against FP64"):
        ax.set_xscale("log", base=2)
        ax.set_xticks(sizes, map(str, sizes))
        ax.set(xlabel="M = N = K, Gaussian", ylabel=label)
    speed.yaxis.set_major_formatter("{x:,.0f}")
    figure.legend(loc="outside right center", frameon=False)
    return figure


def _stages(rows: Rows) -> Figure:
    by_size = _groups(rows, "size")
    figure, axes = _panels(len(by_size))
    for ax, (size, own) in zip(axes, by_size.items(), strict=True):
        labels = [f"{row['input'].split('_')[0]}\ntau={row['tau']:g}" for row in own]
        starts = [0.0] * len(own)
        for column in (name for name in own[0] if name.endswith(" µs")):
            times = [row[column] for row in own]
            label = column.removesuffix(" µs") if ax is axes[0] else None
            ax.barh(labels, times, left=starts, label=label)
            starts = [start + x for start, x in zip(starts, times, strict=True)]
        ax.set(title=f"{size}³", xlabel="µs", xlim=(0, 1.03 * max(starts)))
        ax.invert_yaxis()
    figure.legend(loc="outside right center", frameon=False)
    return figure


def _taus(rows: Rows) -> Figure:
    by_input = _groups(rows, "input")
    figure, axes = _panels(len(by_input), 13)
    for ax, (name, own) in zip(axes, by_input.items(), strict=True):
        for score, line in _groups(own, "score").items():
            points = [(row["GFLOP/s"], row["error"]) for row in line]
            ax.semilogy(*zip(*points, strict=True), "o-", ms=4, label=f'score="{score}"')
        ax.set(title=name, xlabel="GFLOP/s, falling with tau", ylabel="relative error", xlim=0)
        ax.xaxis.set_major_formatter("{x:,.0f}")
        ax.locator_params("x", nbins=4)
    axes[0].legend(frameon=False)
    return figure


def _scores(rows: Rows) -> Figure:
    by_score = _groups(rows, "score")
    figure, axes = _panels(len(by_score))
    for ax, (score, own) in zip(axes, by_score.items(), strict=True):
        for row in own:
            ax.loglog(*row["points"], ".", label=row["input"] if ax is axes[0] else None)
        ax.set(xlabel=f'score="{score}"', ylabel="true relative error of the tile")
    axes[0].axline((1e-3, 1e-3), (1e-2, 1e-2), color="black", lw=1, label="error = score")
    figure.legend(loc="outside right center", frameon=False)
    return figure


def _shapes(rows: Rows) -> Figure:
    """Bars start at the peer's speed, so a loss points left."""
    figure = Figure((11, 1.4 + 0.22 * len(rows)), layout="constrained")
    names = [row["shape"] for row in rows]
    for ax, column in zip(figure.subplots(1, 2, sharey=True), (OVER_TF32, OVER_SGEMM), strict=True):
        ratios = [row[column] for row in rows]
        colors = ["C0" if x >= 1 else "C1" for x in ratios]
        bars = ax.barh(names, [x - 1 for x in ratios], left=1, color=colors)
        ax.bar_label(bars, [f"{x:.2f}" for x in ratios], padding=3, fontsize=8)
        mean = geometric_mean(ratios)
        ax.axvline(1, color="black", lw=1)
        ax.axvline(mean, color="gray", lw=1, ls="--", zorder=0)
        ax.set_xscale("log", base=2)
        ax.xaxis.set_major_formatter("{x:g}")
        ax.set(title=f"{column}: geometric mean {mean:.2f}", xlabel="ratio of speeds")
        ax.set(xlim=(min(*ratios, 1) / 1.4, max(*ratios, 1) * 1.4), ylim=(len(rows) - 0.4, -0.6))
        ax.spines[["top", "right"]].set_visible(False)
    return figure


_SETTINGS = {
    "tau=0": ("enable(), as accurate as FP32", "C3"),
    "TF32": ("TF32", "C0"),
    "tau=2e-3": ("enable(2e-3)", "C1"),
}


def _programs(rows: Rows) -> Figure:
    speeds = over_fp32(rows)
    names = sorted(speeds["tau=0"], key=speeds["tau=0"].__getitem__, reverse=True)
    figure = Figure((9, 1.6 + 0.42 * (len(names) + 1)), layout="constrained")
    ax = figure.subplots()
    places = [0.0, *(i + 1.3 for i in range(len(names)))]
    for i, (setting, (label, color)) in enumerate(_SETTINGS.items()):
        ratios = [geometric_mean(speeds[setting].values()), *(speeds[setting][x] for x in names)]
        own = [y + 0.28 * (i - 1) for y in places]
        bars = ax.barh(own, [x - 1 for x in ratios], 0.28, left=1, color=color, label=label)
        ax.bar_label(bars, [f"{x:.2f}" for x in ratios], padding=3, fontsize=7)
    ax.set_yticks(places, ["Geometric mean", *names])
    ax.get_yticklabels()[0].set_fontweight("bold")
    ax.axvline(1, color="black", lw=1)
    ax.set_xscale("log", base=2)
    ax.xaxis.set_major_formatter("{x:g}×")
    ax.set(xlabel="speed over strict FP32, in wall time", ylim=(places[-1] + 0.6, -0.6))
    ax.set_xlim(left=min(1, *(min(x.values()) for x in speeds.values())) / 1.15)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(loc="lower right", frameon=False)
    return figure


PLOTS: dict[str, Callable[[Rows], Figure]] = {
    "shapes": _shapes,
    "deepbench": _shapes,
    "shapes_sm80": _shapes,
    "programs": _programs,
    "sizes": _sizes,
    "stages": _stages,
    "taus": _taus,
    "scores": _scores,
}
