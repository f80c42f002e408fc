"""tsr-cutlass tune."""

import re

import numpy as np
import pytest
from planning import tuned_to

from tsr_cutlass import Plan
from tsr_cutlass._backends import tuner
from tsr_cutlass._model.target import Target
from tsr_cutlass._runtime import driver
from tsr_cutlass._stages import first_pass
from tsr_cutlass.testing import assert_close

HOPPER = Target.of(90, "auto", 132, "H100")


def test_tune_reports_and_stores_the_winner(succeeds, monkeypatch):
    modelled, best = first_pass.shipped(HOPPER)

    def tune(m, n, k, backend, progress):
        if k <= 32:
            return tuner.Tuned(HOPPER, {}, modelled)
        for done in range(1, 101):
            progress(done, 100)
        return tuner.Tuned(HOPPER, {modelled: 1e-3, best: 9e-4}, modelled)

    monkeypatch.setattr(driver, "why_no_gpu", lambda: "")
    monkeypatch.setattr(tuner, "tune", tune)
    out, err = succeeds("tune 4096x2048x1024 4096x4096x16")
    assert re.search(f"best +{best}", out) and re.search(f"model +{modelled}", out)
    assert "90.0% of the best" in out and "4096x4096x16 takes a short path" in out
    assert len(err.splitlines()) == 10 and err.endswith("100 of 100\n")
    assert tuned_to(HOPPER, 4096, 2048, 1024, 1) == best
    assert tuned_to(HOPPER, 4096, 4096, 16, 1) is None


@pytest.mark.gpu
def test_tune_on_a_gpu(succeeds, gpu_backend, monkeypatch):
    monkeypatch.setattr(first_pass, "candidates", lambda target: list(first_pass.shipped(target)))
    out, err = succeeds(f"tune 2048x1024x1024 512x512x16 --backend {gpu_backend}")
    gpu = driver.gpu(driver.current_device())
    target = Target.of(gpu.capability, gpu_backend, gpu.sms, gpu.name)
    assert re.search(f"best +{tuned_to(target, 2048, 1024, 1024, 1)}", out)
    assert "2 candidates" in out and "512x512x16 takes a short path" in out
    assert "measured" in err

    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((rows, 1024), np.float32) for rows in (2048, 1024))
    assert_close(Plan(2e-3, backend=gpu_backend).run(a, b), a, b)
