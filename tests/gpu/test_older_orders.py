"""The orders of addition that Ampere and Ada are given, run on whatever GPU there is."""

import numpy as np
import pytest
from cases import CASES
from helpers import operands, run_checked

from tsr_cutlass._gemm.recovery import bf16, split

pytestmark = pytest.mark.gpu


@pytest.fixture
def as_on_ampere(monkeypatch, scored):
    monkeypatch.setattr(split, "promotion", lambda target: 16)
    monkeypatch.setattr(bf16, "depth", lambda target: 8)
    for engine, name in (split, "kernel"), (bf16, "_on_ampere"):
        monkeypatch.setattr(engine, name, getattr(engine, name).__wrapped__)  # past its cache


def test_split(as_on_ampere):
    run_checked("sm80", *operands(300, 259, 1001), tau=0, engines={"split"})


def test_bf16(as_on_ampere):
    a, b = CASES["opposed_decays"](np.random.default_rng(0), 300)
    run_checked("sm80", a, b, tau=0, engines={"bf16"})
