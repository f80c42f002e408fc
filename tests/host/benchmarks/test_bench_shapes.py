"""The benchmark's lists of shapes: their means, their report, and the check of a batch."""

import json
import sys

import pytest

from bench import __main__ as benchmark
from bench.means import MEANS, OVER_SGEMM, OVER_TF32
from bench.workloads import DEEPBENCH, MEMORY_BOUND, PROGRAMS


def rows_with(slowest):
    """Twice TF32's speed and four times SGEMM's, except that the first shape takes `slowest`."""
    times = [slowest, *[1.0] * (len(PROGRAMS) - 1)]
    return [
        {"shape": shape.name, OVER_TF32: 2 / own, OVER_SGEMM: 4 / own}
        | {"tau=2e-3 µs": own, "tau=0 µs": own, "TF32 µs": 2.0, "SGEMM µs": 4.0}
        for shape, own in zip(PROGRAMS, times, strict=True)
    ]


def test_every_shape_has_a_name_of_its_own():
    names = [shape.name for shape in (*PROGRAMS, *DEEPBENCH)]
    assert len(PROGRAMS) == 38 and len(set(names)) == len(names)
    assert set(MEMORY_BOUND) <= set(names)


def test_one_slow_shape_misses_a_target_whatever_the_mean():
    fp16, exact, bound = MEANS["shapes"](rows_with(4.0))
    assert fp16["geometric mean"] == pytest.approx(2 * 0.25 ** (1 / 38))
    assert (fp16["worst"], fp16["worst shape"]) == (0.5, PROGRAMS[0].name)
    assert [x["met"] for x in (fp16, exact, bound)] == [False, True, True]
    assert (fp16["wins"], bound["wins"]) == ("37 of 38", "7 of 7")


def test_the_report_has_the_means_and_a_plot(tmp_path):
    pytest.importorskip("matplotlib")
    benchmark.render({"machine": {"GPU": "any"}, "sections": {"shapes": rows_with(4.0)}}, tmp_path)
    text = (tmp_path / "README.md").read_text(encoding="utf-8")
    assert text.index("geometric mean") < text.index("(shapes.png)") < text.index("batch 512")
    assert (tmp_path / "shapes.png").stat().st_size


def redraw(results, folder, monkeypatch):
    pytest.importorskip("matplotlib")
    (folder / "results.json").write_text(json.dumps(results))
    monkeypatch.setattr(sys, "argv", ["bench", "--redraw", "--out", str(folder)])
    benchmark.main()
    return (folder / "README.md").read_text(encoding="utf-8")


def test_results_of_version_1_are_redrawn_under_the_present_names(tmp_path, monkeypatch):
    sections = {"shapes": rows_with(4.0), "targets": [{"plan": "tau=2e-3, sm80", "ratio": 2.0}]}
    new = {"version": benchmark.VERSION, "machine": {"GPU": "any"}, "sections": sections}
    old = json.loads(json.dumps(new).replace("tau=2e-3", "default")) | {"version": 1}
    assert redraw(old, tmp_path, monkeypatch) == redraw(new, tmp_path, monkeypatch)


def test_results_of_a_later_version_are_refused(tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        redraw({"version": benchmark.VERSION + 1}, tmp_path, monkeypatch)
    assert f"has version {benchmark.VERSION + 1}" in capsys.readouterr().err


def test_a_batch_is_checked_tile_by_tile():
    torch = pytest.importorskip("torch")
    from bench.inputs import Reference

    torch.manual_seed(0)
    a, b = torch.randn(3, 130, 50), torch.randn(3, 50, 20)
    reference, d = Reference(a, b), a @ b
    assert reference.check(d, 0) < 1e-6
    d[2, 129, 7] += 1e-3
    with pytest.raises(AssertionError, match=r"^1 tiles"):
        reference.check(d, 0)


def test_each_kind_of_data_has_its_own_peer_and_targets():
    def row(kind, *times):
        columns = "tau=0 µs", "tau=2e-3 µs", "Gaussian tau=0 µs", "SGEMM µs"
        return {"data": "any", "kind": kind, "M×N×K": "1×2×3"} | dict(
            zip(columns, times, strict=True)
        )

    means = MEANS["data"]([row("ordinary", 10, 4, 9, 30), row("hard", 20, None, None, 30)])
    assert [x["geometric mean"] for x in means] == pytest.approx([0.9, 1.5, 2.25, 3])
    assert [x["met"] for x in means] == [False, True, True, None]


def test_only_an_entry_whose_sum_can_overflow_may_be_inf():
    pytest.importorskip("torch")
    from bench.entries import EntryReference
    from bench.families import drawn

    a, b = drawn("overflowing", 20, 30, 770, "cpu")
    a[0] /= 1e37
    reference, d = EntryReference(a, b), a @ b
    assert not d.isfinite().all() and reference.check(d, 0) < 1e-6
    for at, value in ((0, 0), float("inf")), ((1, 0), 0.0):
        spoilt = d.clone()
        spoilt[at] = value
        with pytest.raises(AssertionError, match=r"^1 tiles"):
            reference.check(spoilt, 0)
