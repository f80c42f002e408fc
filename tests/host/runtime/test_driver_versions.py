"""Which drivers suit which bindings."""

import contextlib
from types import SimpleNamespace

import pytest

from tsr_cutlass._runtime import driver
from tsr_cutlass.errors import DeviceError


@pytest.mark.parametrize(
    ("runs", "bindings", "cure"),
    [
        (12040, 12090, "update it to 570"),
        (12090, 13000, r"cuda-python==12\.\*"),
        (12080, 12090, None),
        (13000, 12090, None),
        (13000, 13050, None),
    ],
)
def test_a_driver_must_suit_the_bindings(runs, bindings, cure, monkeypatch):
    bound = SimpleNamespace(cuDriverGetVersion=lambda: (0, runs), CUDA_VERSION=bindings)
    monkeypatch.setattr(driver, "cu", bound)
    with pytest.raises(DeviceError, match=cure) if cure else contextlib.nullcontext():
        driver.require_driver()
