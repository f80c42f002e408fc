"""tsr-cutlass info."""

import importlib.metadata
import re
from types import SimpleNamespace

import pytest

import tsr_cutlass
from tsr_cutlass._gemm import tuning
from tsr_cutlass._gemm.first_pass import first_pass
from tsr_cutlass._runtime import driver
from tsr_cutlass._runtime.jit import toolchain
from tsr_cutlass._runtime.target import Target

HOPPER = Target.of(90, "auto", 132, "H100")


def test_info_needs_no_gpu_and_no_compiler(succeeds, no_gpu, folder, monkeypatch):
    monkeypatch.setenv("TSR_CUTLASS_NVCC", "absent")
    monkeypatch.setenv("TSR_CUTLASS_CACHE", str(folder / "cache"))
    out = succeeds("info").out
    assert re.search(r"compiler +none", out) and re.search(r"GPU +none.*numpy backend", out)
    assert tsr_cutlass.__version__ in out and importlib.metadata.version("nvidia-cutlass") in out
    assert str(folder / "cache") in out and str(folder / "tuning") in out
    assert not list(folder.iterdir())


def test_info_gives_each_gpu_its_backend(succeeds, monkeypatch):
    cards = [("H100", 90), ("RTX 4090", 89), ("T4", 75)]
    gpus = [SimpleNamespace(name=name, capability=x, sms=132) for name, x in cards]
    monkeypatch.setattr(driver, "why_no_gpu", lambda: "")
    monkeypatch.setattr(driver, "version", lambda: "13.0")
    monkeypatch.setattr(driver, "device_count", gpus.__len__)
    monkeypatch.setattr(driver, "gpu", gpus.__getitem__)
    path = tuning.store(HOPPER, 1024, 1024, 1024, 1, first_pass.shipped(HOPPER)[0])
    out = succeeds("info").out
    assert re.search(rf"H100.*sm90 backend\n +tuned in {path.name}", out)
    assert re.search(r"RTX 4090.*sm80 backend\n +not tuned", out)
    assert "unusable: T4" in out


@pytest.mark.nvcc
def test_info_says_whether_nvcc_has_a_host_compiler(succeeds, no_gpu, folder, monkeypatch):
    assert re.search(r"host compiler +works", succeeds("info").out)
    monkeypatch.setenv("TSR_CUTLASS_NVCC", str(toolchain.find().nvcc))
    monkeypatch.setenv("PATH", str(folder))
    for name in "NVCC_CCBIN", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS":  # conda's name one
        monkeypatch.delenv(name, raising=False)
    assert re.search(r"host compiler +none \(.*gcc.*install a g\+\+", succeeds("info").out)


def test_info_names_both_compilers_when_neither_is_there(succeeds, no_gpu, folder, monkeypatch):
    monkeypatch.setenv("TSR_CUTLASS_NVCC", "absent")
    monkeypatch.setenv("PATH", str(folder))
    assert re.search(r"host compiler +none.*install a g\+\+", succeeds("info").out)
