"""The examples, run as scripts, and the real operands of the benchmarks."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bench import real

ROOT = Path(__file__).parents[2]


def output_of(name):
    pytest.importorskip("torch")
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / name],
        capture_output=True,
        text=True,
        timeout=900,
    )
    if done.returncode and (at := done.stderr.find("Cannot load")) >= 0:
        pytest.skip(done.stderr[at:].splitlines()[0])
    assert done.returncode == 0, done.stderr
    return done.stdout


def run(name):
    """The example's output, and the table in it as {first column: last column}."""
    output = output_of(name)
    lines = output.replace("(emulated by rounding)", "").splitlines()
    rows = (line.strip().rsplit(None, 1) for line in lines if line.startswith("  "))
    return output, {name: float(value.rstrip("%")) for name, value in rows}


def test_pairwise_distances():
    output, percent_wrong = run("pairwise_distances.py")
    assert percent_wrong["TF32"] > 25
    assert percent_wrong["tsr_cutlass"] < percent_wrong["FP32"] + 3 < percent_wrong["TF32"]
    assert "Tiles recovered: 12.5%" in output


def test_cholesky():
    _, fp32, tf32, ours = output_of("cholesky.py").splitlines()
    assert "not positive definite" in tf32
    assert float(ours.split()[-1]) <= float(fp32.split()[-1]) < 1e-5


def test_language_model():
    pytest.importorskip("transformers")
    output, errors = run("language_model.py")
    assert errors["tsr_cutlass, tau=2e-3"] < 2e-3
    assert errors["tsr_cutlass, tau=1e-5"] < min(1e-5, errors["TF32"] / 10)
    assert errors["FP32"] < errors["TF32"] / 10
    assert "GPT2LMHeadModel.transformer.h.0.mlp.c_fc" in output


@pytest.fixture
def operands_file(tmp_path, monkeypatch):
    """Where the real operands are sought, on a machine with no transformers."""
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setenv("TSR_CUTLASS_REAL_OPERANDS", str(path := tmp_path / "operands.npz"))
    return path


def test_real_operands_come_from_a_copied_file(operands_file):
    with pytest.raises(real.Unavailable, match="TSR_CUTLASS_REAL_OPERANDS"):
        real.load()
    pairs = {name: (np.full((2, 2), i), np.eye(2)) for i, name in enumerate(real._LAYERS)}
    arrays = {f"{name}.{side}": pairs[name]["AB".index(side)] for name in pairs for side in "AB"}
    np.savez(operands_file, **arrays)
    np.testing.assert_equal(real.load(), pairs)


def test_real_operands_never_replace_another_file(operands_file):
    operands_file.write_text("something else")
    with pytest.raises(real.Unavailable, match="does not hold the operands"):
        real.load()
    assert operands_file.read_text() == "something else"
