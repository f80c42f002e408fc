"""The examples, at small sizes, and the real operands of the benchmarks."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

from bench import real

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.filterwarnings("ignore:no GPU:RuntimeWarning")


@pytest.fixture
def output_of(monkeypatch, capsys):
    """Gives a function that runs an example, with other values for its constants."""
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(name, *arguments, **constants):
        example = importlib.import_module(name)
        for key, value in constants.items():
            monkeypatch.setattr(example, key, value)
        example.main(*arguments)
        return capsys.readouterr().out

    return run


def table_in(output):
    """As {first column: last column}."""
    lines = output.replace("(emulated by rounding)", "").splitlines()
    rows = (line.strip().rsplit(None, 1) for line in lines if line.startswith("  "))
    return {name: float(value.rstrip("%")) for name, value in rows}


def test_pairwise_distances(output_of):
    output = output_of("pairwise_distances", CLUSTERS=4)  # any fewer may take a short path
    percent_wrong = table_in(output)
    assert percent_wrong["TF32"] > 25
    assert percent_wrong["tsr_cutlass"] < percent_wrong["FP32"] + 3 < percent_wrong["TF32"]
    assert "Tiles recovered: 25.0%" in output


def test_cholesky(output_of):
    _, fp32, tf32, ours = output_of("cholesky").splitlines()
    assert "not positive definite" in tf32
    assert float(ours.split()[-1]) <= float(fp32.split()[-1]) < 1e-5


def test_kmeans(output_of):
    rows = [x.split() for x in output_of("kmeans", POINTS=3000, STEPS=4).splitlines()[2:]]
    assert [int(x[2]) for x in rows] == [0] * 4 and all(int(x[3]) for x in rows)
    assert float(rows[-1][1]) < float(rows[0][1])


def test_sine_network(output_of):
    errors = table_in(output_of("sine_network", SIDE=12, WIDTH=32, STEPS=40))
    assert errors["fused"] < errors["untrained"] / 10
    assert errors["fused"] == pytest.approx(errors["PyTorch"], rel=0.05)


def test_language_model(output_of, tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    torch.manual_seed(0)
    tokenizer = transformers.ByT5Tokenizer()  # it needs no files
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=128, n_layer=1, n_head=2)
    for part in tokenizer, transformers.GPT2LMHeadModel(config):
        part.save_pretrained(tmp_path)

    output = output_of("language_model", str(tmp_path))
    errors = table_in(output)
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
