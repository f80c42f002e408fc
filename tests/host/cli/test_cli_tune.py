"""tsr-cutlass tune."""

import re
from dataclasses import replace

import numpy as np
import pytest
from planning import tuned_to

from tsr_cutlass import Plan
from tsr_cutlass._gemm import tuning
from tsr_cutlass._gemm.backends import tuner
from tsr_cutlass._gemm.first_pass import first_pass
from tsr_cutlass._runtime import driver
from tsr_cutlass._runtime.target import Target
from tsr_cutlass.testing import assert_close

HOPPER = Target.of(90, "auto", 132, "H100")


def test_tune_reports_and_stores_the_winner(succeeds, monkeypatch):
    modelled, best = first_pass.shipped(HOPPER)

    def tune(m, n, k, backend, progress):
        if k <= 32:
            return tuner.Tuned(HOPPER, {})
        for done in range(1, 101):
            progress(done, 100)
        return tuner.Tuned(
            HOPPER, {modelled: 1e-3, best: 9e-4}, modelled, best if m == 4096 else None
        )

    monkeypatch.setattr(driver, "why_no_gpu", lambda: "")
    monkeypatch.setattr(tuner, "tune", tune)
    out, err = succeeds("tune 4096x2048x1024 4096x4096x16")
    assert re.search(f"best +{best}", out) and re.search(f"model +{modelled}", out)
    assert "90.0% of the best" in out and "4096x4096x16 takes a short path" in out
    assert len(err.splitlines()) == 10 and err.endswith("100 of 100\n")
    assert tuned_to(HOPPER, 4096, 2048, 1024, 1) == best
    assert tuned_to(HOPPER, 4096, 4096, 16, 1) is None

    for stale in (2048, 2048, 1024, 1), (4096, 4096, 16, 1):
        tuning.store(HOPPER, *stale, best)
    assert "stays untuned" in succeeds("tune 2048x2048x1024 4096x4096x16").out
    assert tuning.winners(HOPPER) == {(4096, 2048, 1024, 1): best}


def test_a_fused_shape_has_nothing_to_tune(succeeds, monkeypatch):
    monkeypatch.setattr(driver, "why_no_gpu", lambda: "")
    monkeypatch.setattr(driver, "current_device", lambda: 0)
    monkeypatch.setattr(driver, "gpu", lambda _: HOPPER)
    assert "nothing to tune" in succeeds("tune 65536x256x4096").out
    assert not tuning.path_for(HOPPER).exists()


@pytest.mark.gpu
def test_tune_on_a_gpu(succeeds, gpu_backend, monkeypatch):
    every = first_pass.candidates

    def shipped_builds(target):
        return [x for x in every(target) if replace(x, raster=16) in first_pass.shipped(target)]

    monkeypatch.setattr(first_pass, "candidates", shipped_builds)
    out, err = succeeds(f"tune 2048x1024x1024 512x512x16 --backend {gpu_backend}")
    gpu = driver.gpu(driver.current_device())
    target = Target.of(gpu.capability, gpu_backend, gpu.sms, gpu.name)
    winner = tuned_to(target, 2048, 1024, 1024, 1)
    assert re.search(f"best +{winner}" if winner else "stays untuned", out)
    assert "candidates" in out and "512x512x16 takes a short path" in out
    assert "measured" in err

    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((rows, 1024), np.float32) for rows in (2048, 1024))
    assert_close(Plan(2e-3, backend=gpu_backend).run(a, b), a, b)
