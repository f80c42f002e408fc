"""The tuning file, and the model that chooses when there is none."""

import dataclasses
import itertools
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from planning import planned, tuned_to

from tsr_cutlass import Plan, epilogues
from tsr_cutlass._gemm import routes, tuning
from tsr_cutlass._gemm.backends import tuner
from tsr_cutlass._gemm.first_pass import first_pass
from tsr_cutlass._gemm.problem import analyse
from tsr_cutlass._gemm.routes.direct import Direct
from tsr_cutlass._gemm.routes.first_pass import FirstPass, best_schedule
from tsr_cutlass._gemm.routes.fused_first_pass import FusedFirstPass
from tsr_cutlass._runtime.layout import Layout
from tsr_cutlass._runtime.target import Target
from tsr_cutlass.errors import BuildError

HOPPER = Target.of(90, "auto", 132, "NVIDIA H100 80GB HBM3")
FIRST, SECOND = first_pass.candidates(HOPPER)[:2]
SHAPE, OTHER = (4096, 2048, 1024, 1), (1024, 2048, 4096, 1)

# The most that a block may have, from the CUDA programming guide.
SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}
TARGETS = [Target.of(90, "sm90"), *(Target.of(x, "sm80") for x in SHARED_KIB)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TSR_CUTLASS_TUNING", str(tmp_path / "tuning"))
    return tmp_path / "tuning"


def test_a_lookup_without_a_file_finds_and_writes_nothing(folder):
    assert tuned_to(HOPPER, *SHAPE) is None
    assert not folder.exists()


def test_the_file_names_its_version_and_gpu(folder):
    path = tuning.store(HOPPER, *SHAPE, FIRST)
    data = json.loads(path.read_text())
    assert (path.parent, data["version"], data["gpu"]) == (folder, tuning.VERSION, HOPPER.name)


def test_the_default_folder_is_among_the_users_settings(tmp_path, monkeypatch):
    monkeypatch.delenv("TSR_CUTLASS_TUNING")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert tuning.path_for(HOPPER).parent == tmp_path / "tsr_cutlass"


def test_storing_replaces_one_shape_and_keeps_the_others():
    tuning.store(HOPPER, *SHAPE, FIRST)
    assert tuned_to(HOPPER, *SHAPE) == FIRST
    assert tuned_to(HOPPER, *OTHER) is None
    tuning.store(HOPPER, *OTHER, FIRST)
    tuning.store(HOPPER, *SHAPE, SECOND)
    assert (tuned_to(HOPPER, *SHAPE), tuned_to(HOPPER, *OTHER)) == (SECOND, FIRST)


def test_dropping_a_shape_keeps_the_others_and_makes_no_file(folder):
    tuning.store(HOPPER, *SHAPE, None)
    assert not folder.exists()
    tuning.store(HOPPER, *SHAPE, FIRST)
    tuning.store(HOPPER, *OTHER, SECOND)
    tuning.store(HOPPER, *SHAPE, None)
    assert tuning.winners(HOPPER) == {OTHER: SECOND}


def test_simultaneous_writers_lose_nothing():
    sizes = range(1024, 1056)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda m: tuning.store(HOPPER, m, 1024, 1024, 1, FIRST), sizes))
    assert {tuned_to(HOPPER, m, 1024, 1024, 1) for m in sizes} == {FIRST}


@pytest.mark.parametrize("change", [{"name": "NVIDIA H200"}, {"sms": 114}, {"family": "sm80"}])
def test_winners_belong_to_one_gpu_and_backend(change):
    tuning.store(HOPPER, *SHAPE, FIRST)
    assert tuned_to(dataclasses.replace(HOPPER, **change), *SHAPE) is None


DAMAGE = {
    "truncated": lambda text: text[: len(text) // 2],
    "empty": lambda text: b"",
    "binary": lambda text: b"\xff\xfe\xfd",
    "a list": lambda text: b"[]",
    "too many stages": lambda text: text.replace(b'"stages": ', b'"stages": 9'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_ignored_and_then_set_aside(damage):
    path = tuning.store(HOPPER, *SHAPE, FIRST)
    path.write_bytes(damaged := DAMAGE[damage](path.read_bytes()))
    with pytest.warns(RuntimeWarning, match="ignoring the tuning file"):
        assert tuned_to(HOPPER, *SHAPE) is None
    tuning.store(HOPPER, *OTHER, SECOND)
    assert tuned_to(HOPPER, *OTHER) == SECOND
    assert path.with_suffix(".damaged").read_bytes() == damaged


def test_a_newer_file_is_ignored_and_never_replaced():
    path = tuning.store(HOPPER, *SHAPE, FIRST)
    newer = json.dumps(json.loads(path.read_text()) | {"version": tuning.VERSION + 1})
    path.write_text(newer)
    with pytest.warns(RuntimeWarning, match=f"version {tuning.VERSION + 1}"):
        assert tuned_to(HOPPER, *SHAPE) is None
    with pytest.raises(BuildError, match="will not replace"):
        tuning.store(HOPPER, *OTHER, SECOND)
    assert path.read_text() == newer


def test_a_full_disk_keeps_the_old_file():
    path = tuning.store(HOPPER, *SHAPE, FIRST)
    path.with_suffix(".draft").symlink_to("/dev/full")
    with pytest.raises(BuildError, match=r"No space left.*TSR_CUTLASS_TUNING"):
        tuning.store(HOPPER, *SHAPE, SECOND)
    assert tuned_to(HOPPER, *SHAPE) == FIRST


def test_an_unusable_folder_names_the_cure(folder):
    folder.touch()
    assert tuned_to(HOPPER, *SHAPE) is None
    with pytest.raises(BuildError, match="TSR_CUTLASS_TUNING"):
        tuning.store(HOPPER, *SHAPE, FIRST)


WIDE = first_pass.Config(256, (1, 2), 4, 8)


@pytest.mark.parametrize("call", [{}, {"cast": "stochastic"}, {"dtype": "bfloat16"}], ids=str)
def test_an_entry_serves_the_calls_that_run_its_kernel(call):
    route = planned(Plan(2e-3), HOPPER, 4096, 4096, 4096, tuned=WIDE, **call).route
    assert route.first_pass.config == WIDE


@pytest.mark.parametrize(
    ("settings", "call"),
    [
        ({"epilogue": epilogues.relu}, {}),
        ({"out_dtype": "float16"}, {}),
        ({}, {"dtype": "float64"}),
        ({}, {"symmetric": True}),
    ],
    ids=["epilogue", "narrow result", "float64", "symmetric"],
)
def test_an_entry_leaves_alone_the_calls_that_it_did_not_measure(settings, call):
    plan, shape = Plan(2e-3, **settings), (4096, 4096, 4096)
    untuned = planned(plan, HOPPER, *shape, **call).route
    assert planned(plan, HOPPER, *shape, tuned=WIDE, **call).route == untuned


@pytest.mark.parametrize("cast", [None, "stochastic"])
def test_an_entry_never_streams_less_or_changes_the_route(cast):
    plan, dice, kinds = Plan(2e-3), random.Random(0), set()
    shapes = [[round(2 ** dice.uniform(6, 16)) for _ in "mnk"] for _ in range(300)]
    for shape in (65536, 256, 4096), *shapes:
        problem, untuned, _ = planned(plan, HOPPER, *shape, cast=cast)
        for config in dice.sample(first_pass.candidates(HOPPER), 4):
            route = routes.choose(problem, plan._options, HOPPER, config)
            assert (
                isinstance(route, FirstPass) if isinstance(untuned, FirstPass) else route == untuned
            )
        kinds.add(type(untuned))
    assert kinds >= {Direct, FirstPass, FusedFirstPass}


def test_an_entry_that_would_leave_most_sms_idle_is_ignored():
    """It may have won where the host bounded every candidate."""
    untuned, tuned = (planned(Plan(2e-3), HOPPER, *[1024] * 3, tuned=x).route for x in (None, WIDE))
    assert tuned == untuned


@pytest.mark.parametrize(
    ("at_first", "later", "wins"),
    [(0.9, 0.9, True), (0.99, 0.99, False), (1.5, 1.5, False), (0.9, 1.0, False)],
    ids=["faster", "within noise", "slower", "lucky"],
)
def test_a_winner_must_beat_the_untuned_call_twice(at_first, later, wins):
    times, steps = itertools.chain([at_first] * 5, itertools.repeat(later)), []
    measures = {FIRST: lambda: 1.0, SECOND: lambda: next(times)}
    tuned = tuner.race(HOPPER, measures, FIRST, lambda *step: steps.append(step))
    assert tuned.winner == (SECOND if wins else None)
    assert steps[-1] == (len(steps), len(steps))


def modelled(target, m, n, k, batch=(), narrow=False):
    layouts = {"A": Layout.dense((*batch, m, k), "float32"), "B": Layout.dense((k, n), "float32")}
    return best_schedule(analyse(layouts, None), target, first_pass.shipped(target, narrow))


@pytest.mark.parametrize("target", TARGETS, ids=lambda x: f"{x.arch}-{x.family}")
def test_every_choice_fits_shared_memory_and_can_be_stored(target):
    shapes = itertools.product((1, 129, 1024, 4095, 65536), repeat=3)
    chosen = {
        modelled(target, *shape, (batch,), narrow).config
        for shape, batch, narrow in itertools.product(shapes, (1, 64), (False, True))
    }
    assert chosen <= set(first_pass.shipped(target)) <= set(first_pass.candidates(target))
    for candidate in first_pass.candidates(target):
        assert candidate.shared_bytes(target) <= 1024 * SHARED_KIB[target.capability]
        tuning.store(target, *SHAPE, candidate)
        assert tuned_to(target, *SHAPE) == candidate


def test_the_model_widens_blocks_only_once_the_gpu_is_full():
    assert modelled(HOPPER, 1024, 1024, 1024).width <= 128
    assert modelled(HOPPER, 8192, 8192, 8192).width == 256


@pytest.mark.parametrize("shape", [(8192, 768, 768), (3072, 768, 8192), (1536,) * 3, (3072,) * 3])
def test_the_model_fills_the_last_wave_by_the_width_of_blocks(shape):
    chosen = modelled(HOPPER, *shape)
    waves = -(-chosen.cluster_tiles // chosen.clusters)
    assert chosen.summation.slices == 1
    assert shape[0] * shape[1] >= 0.85 * waves * HOPPER.sms * 128 * chosen.width
