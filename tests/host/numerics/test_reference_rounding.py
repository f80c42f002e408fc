"""The reference's own rounding and reductions give what NumPy's slower ones do."""

import numpy as np
import pytest

from tsr_cutlass._gemm.reference.cast import spacing_of
from tsr_cutlass._gemm.reference.tiles import per_panel


def test_the_spacing_of_every_half_and_of_what_lies_between():
    halves = np.arange(0x7BFF, dtype=np.uint16).view(np.float16)
    expected = np.spacing(halves).astype(float)
    for x in halves.astype(float), -(halves + 0.99 * expected):
        np.testing.assert_array_equal(spacing_of(x, 11, 2.0**-24), expected)
    assert np.isfinite(spacing_of(np.array([np.inf, np.nan]), 11, 2.0**-24)).all()


@pytest.mark.parametrize("rows", [0, 1, 128, 300])
@pytest.mark.parametrize("reduce", [np.add, np.maximum, np.logical_and])
def test_per_panel(reduce, rows):
    x = np.random.default_rng(0).integers(0, 200, (2, rows, 130))
    expected = reduce.reduceat(x, np.arange(0, rows, 128), -2)
    np.testing.assert_array_equal(per_panel(reduce, x), expected, strict=True)
