"""The benchmark's lists of shapes: their means, their report, and the check of a batch."""

import pytest

from bench import __main__ as benchmark
from bench.means import MEANS, OVER_SGEMM, OVER_TF32
from bench.workloads import DEEPBENCH, MEMORY_BOUND, PROGRAMS


def rows_with(slowest):
    """Twice TF32's speed and four times SGEMM's, except that the first shape takes `slowest`."""
    times = [slowest, *[1.0] * (len(PROGRAMS) - 1)]
    return [
        {"shape": shape.name, OVER_TF32: 2 / own, OVER_SGEMM: 4 / own}
        | {"default µs": own, "tau=0 µs": own, "TF32 µs": 2.0, "SGEMM µs": 4.0}
        for shape, own in zip(PROGRAMS, times, strict=True)
    ]


def test_every_shape_has_a_name_of_its_own():
    names = [shape.name for shape in (*PROGRAMS, *DEEPBENCH)]
    assert len(PROGRAMS) == 38 and len(set(names)) == len(names)
    assert set(MEMORY_BOUND) <= set(names)


def test_one_slow_shape_misses_a_target_whatever_the_mean():
    default, exact, bound = MEANS["shapes"](rows_with(4.0))
    assert default["geometric mean"] == pytest.approx(2 * 0.25 ** (1 / 38))
    assert (default["worst"], default["worst shape"]) == (0.5, PROGRAMS[0].name)
    assert [x["met"] for x in (default, exact, bound)] == [False, True, True]
    assert (default["wins"], bound["wins"]) == ("37 of 38", "7 of 7")


def test_the_report_has_the_means_and_a_plot(tmp_path):
    pytest.importorskip("matplotlib")
    benchmark.render({"machine": {"GPU": "any"}, "sections": {"shapes": rows_with(4.0)}}, tmp_path)
    text = (tmp_path / "README.md").read_text(encoding="utf-8")
    assert text.index("geometric mean") < text.index("(shapes.png)") < text.index("batch 512")
    assert (tmp_path / "shapes.png").stat().st_size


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
