"""The score map."""

import io
import os
import subprocess
import sys

import cases
import numpy as np
import pytest

from tsr_cutlass import Plan, Report

pytest.importorskip("matplotlib")
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

# Matplotlib before 3.10.7 calls pyparsing by names that it has since deprecated.
pytestmark = pytest.mark.filterwarnings("error", "ignore:.*deprecated.* use '\\w+':UserWarning")


def report_of(scores, engine="fp16"):
    scores = np.array(scores, np.float64)
    engine = np.broadcast_to(engine, scores.shape)
    return Report(scores, engine, np.zeros(scores.shape, bool), "numpy")


def draw(report):
    ax = Figure(layout="constrained").add_subplot()
    assert report.plot(ax) is ax.figure
    ax.figure.savefig(io.BytesIO(), format="png")
    return ax


def marks(ax):
    """The (row, column) pairs marked for each engine."""
    return {x.get_label(): x.get_offsets()[:, ::-1].tolist() for x in ax.collections}


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_a_real_report_shows_its_scores_and_recovered_tiles():
    a, b = cases.planted(np.random.default_rng(0))
    _, report = Plan(2e-3, backend="numpy").run_with_report(a, b[:, :512])
    ax = draw(report)
    image = ax.images[-1]
    np.testing.assert_array_equal(image.get_array(), report.scores)
    assert isinstance(image.norm, LogNorm) and image.colorbar is not None
    assert marks(ax) == {"split": np.argwhere(report.recovered).tolist()}
    assert ax.get_title() == "4 of 32 tiles recovered (12.5%)"


def test_each_engine_has_its_own_mark():
    ax = draw(report_of([[1, 2, 3], [4, 5, 6]], [["fp16", "split", "fp32"], ["fp64"] * 3]))
    assert marks(ax) == {"split": [[0, 1]], "fp32": [[0, 2]], "fp64": [[1, 0], [1, 1], [1, 2]]}
    assert legend(ax) == ["split (1)", "fp32 (1)", "fp64 (3)"]
    assert len({tuple(x.get_facecolor()[0]) for x in ax.collections}) == 3


def test_scores_off_the_scale_get_their_own_colours():
    ax = draw(report_of([[0, np.inf, np.nan, 1e-4, 1e-1]]))
    assert legend(ax) == ["score 0", "score inf", "no score"]
    flat, scaled = ax.images
    assert len({tuple(colour) for colour in flat.get_array()[0, :4]}) == 4
    assert (scaled.norm.vmin, scaled.norm.vmax) == (1e-4, 1e-1)


@pytest.mark.parametrize("score", [0, np.inf, np.nan])
def test_no_colour_bar_without_a_score_to_show(score):
    ax = draw(report_of(np.full((2, 2), score), "short"))
    assert [image.colorbar for image in ax.images] == [None]
    assert len(marks(ax)["short"]) == 4


@pytest.mark.parametrize("scores", [[[1e-3]], [[1e-3, 1.001e-3]], [[5e-324, 1e308]]])
def test_the_scale_spans_at_least_a_decade(scores):
    norm = draw(report_of(scores)).images[-1].norm
    assert 9.99 < norm.vmax / norm.vmin < np.inf


def test_negative_custom_scores_are_not_called_zero():
    assert legend(draw(report_of([[-1, 1]]))) == ["score < 0"]


@pytest.mark.parametrize("shape", [(1, 2, 3), (2, 3, 2, 4), (300, 1, 1), (128, 128), (1, 512)])
def test_every_tile_is_drawn_once_under_its_own_mark(shape):
    scores = 1.0 + np.arange(np.prod(shape)).reshape(shape)
    ax = draw(report_of(scores, np.where(scores % 5 == 0, "split", "fp16")))
    drawn = ax.images[-1].get_array()
    np.testing.assert_array_equal(np.sort(drawn.compressed()), scores.ravel())
    marked = [drawn[int(row), int(column)] for row, column in marks(ax)["split"]]
    assert marked == scores[scores % 5 == 0].tolist()


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (0, 2, 2)])
def test_an_empty_report_says_so(shape):
    assert "no tiles" in draw(report_of(np.empty(shape))).texts[0].get_text()


def test_without_matplotlib_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        report_of([[1]]).plot()


def test_a_new_figure_needs_no_display(tmp_path):
    code = (
        "import numpy, tsr_cutlass; x = numpy.ones((200, 200), 'f4');"
        "tsr_cutlass.Plan(2e-3, backend='numpy').run_with_report(x, x)[1].plot().savefig('map.png')"
    )
    hidden = ("DISPLAY", "WAYLAND_DISPLAY", "MPLBACKEND")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")
