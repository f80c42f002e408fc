"""The score map. Matplotlib is optional, so it is imported on use."""

import importlib
import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np

from ._gemm import recovery
from ._gemm.bound import TILE

_FIGURE: dict[str, Any] = {"figsize": (7.6, 6.2), "layout": "constrained"}
# Shape and colour both tell the engines apart. They take these in order of cost.
_STYLES = ("o", "#e8202a"), ("s", "#ff9500"), ("D", "#e040fb"), ("v", "#00b8d4"), ("P", "#8d6e63")
_MARKS = dict(zip(recovery.names()[1:], itertools.cycle(_STYLES))) | {"short": ("^", "#555555")}
_OFF_SCALE = (
    ("score < 0", "#cfe3ff", lambda scores: scores < 0),  # only a custom score can be
    ("score 0", "#ffffff", lambda scores: scores == 0),
    ("score inf", "#000000", np.isposinf),
    ("no score", "#cccccc", np.isnan),
)
_MAP_POINTS = 330  # about the side of the map
_MOST_LABELS = 16


def _matplotlib(module: str) -> Any:
    try:
        return importlib.import_module(f"matplotlib.{module}")
    except ImportError as error:
        raise ImportError("plotting needs Matplotlib: pip install matplotlib") from error


def offscreen_axes() -> Any:
    """Axes that pyplot does not know of, so that no window system is involved."""
    return _matplotlib("figure").Figure(**_FIGURE).add_subplot()


def format_of(path: Path) -> str:
    known = _matplotlib("backend_bases").FigureCanvasBase.get_supported_filetypes()
    if (name := path.suffix[1:].lower()) not in known or name == "pgf":  # which needs TeX
        raise ValueError(f"cannot tell a picture format from {path}: end it in .png, .svg or .pdf")
    return name


def _positions(count: int, down: int, across: int) -> tuple[np.ndarray, np.ndarray]:
    """Each tile's row and column, with a batch's maps in a grid and one cell between them."""
    per_row = min(count, math.ceil(math.sqrt(count * (down + 1) / (across + 1))))
    item, row, column = np.indices((count, down, across))
    return item // per_row * (down + 1) + row, item % per_row * (across + 1) + column


def _paint(ax: Any, scores: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> list[Any]:
    """Colour the tiles. Returns legend entries for the scores that a log scale cannot show."""
    colors, patches = _matplotlib("colors"), _matplotlib("patches")
    shape = rows.max() + 1, columns.max() + 1
    style = {
        "interpolation": "nearest",
        "aspect": "equal" if max(shape) <= 8 * min(shape) else "auto",
    }
    flat, handles = np.zeros((*shape, 4)), []
    for label, color, applies in _OFF_SCALE:
        if (mask := applies(scores)).any():
            flat[rows[mask], columns[mask]] = colors.to_rgba(color)
            handles.append(patches.Patch(facecolor=color, edgecolor="gray", label=label))
    ax.imshow(flat, **style)
    if (shown := np.isfinite(scores) & (scores > 0)).any():
        values = np.full(shape, np.nan)
        values[rows[shown], columns[shown]] = scores[shown].clip(1e-100, 1e100)
        low, high = np.nanmin(values), np.nanmax(values)
        margin = math.sqrt(max(1, 10 * low / high))  # at least a decade, or noise looks like signal
        norm = colors.LogNorm(low / margin, high * margin)
        image = ax.imshow(values, cmap="viridis", norm=norm, **style)
        ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.04, 1)), label="score")
    return handles


def _mark(ax: Any, engine: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> list[Any]:
    side = min(9.0, max(2.0, 0.7 * _MAP_POINTS / (max(rows.max(), columns.max()) + 1)))
    handles = []
    for name, (marker, color) in _MARKS.items():
        if (mask := engine == name).any():
            ax.scatter(
                columns[mask],
                rows[mask],
                s=side**2,
                marker=marker,
                color=color,
                edgecolors="white",
                linewidths=0.6 if side > 3 else 0,
                label=name,
            )
            key = {"marker": marker, "color": color, "label": f"{name} ({mask.sum()})"}
            handles.append(_matplotlib("lines").Line2D([], [], linestyle="", **key))
    return handles


def _label_batch(ax: Any, batch: tuple[int, ...], rows: np.ndarray, columns: np.ndarray) -> None:
    ax.set(xticks=[], yticks=[], frame_on=False)
    ax.set_xlabel(f"batch {batch}, in reading order")
    if len(rows) <= _MOST_LABELS:
        for item, index in enumerate(np.ndindex(batch)):
            where = columns[item].mean(), rows[item].max() + 0.55
            ax.text(*where, str(list(index)), ha="center", va="top", fontsize="small")
        ax.xaxis.labelpad = 16


def score_map(scores: np.ndarray, engine: np.ndarray, ax: Any = None) -> Any:
    """Draw arrays of shape (..., tiles_m, tiles_n) on `ax` or a new figure; return the figure."""
    if ax is None:
        ax = _matplotlib("pyplot").figure(**_FIGURE).add_subplot()
    if not scores.size:
        ax.text(0.5, 0.5, "The product is empty: it has no tiles", ha="center", va="center")
        ax.set_axis_off()
        return ax.figure
    *batch, down, across = scores.shape
    scores, engine = (x.reshape(-1, down, across) for x in (scores, engine))
    rows, columns = _positions(*scores.shape)
    off_scale = _paint(ax, scores, rows, columns)
    handles = _mark(ax, engine, rows, columns) + off_scale

    if len(scores) > 1:
        _label_batch(ax, tuple(batch), rows, columns)
    else:
        ax.set(xlabel=f"tile column ({TILE} columns each)", ylabel=f"tile row ({TILE} rows each)")
        for axis in ax.xaxis, ax.yaxis:
            axis.set_major_locator(
                _matplotlib("ticker").MaxNLocator("auto", integer=True, min_n_ticks=1)
            )
    recovered = engine != "fp16"
    title = f"{recovered.sum()} of {engine.size} tiles recovered ({recovered.mean():.1%})"
    ax.set_title(title, pad=10 + 16 * math.ceil(len(handles) / 4))
    if handles:
        above = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "borderaxespad": 0.1}
        ax.legend(handles=handles, ncols=4, frameon=False, fontsize="small", **above)
    return ax.figure
