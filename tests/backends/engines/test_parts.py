"""The split engine's cast. Its parts hold 23 bits, so an identity shows every value of them."""

import itertools

import numpy as np
import pytest
from helpers import NARROW, dtype_of, engines_of
from layouts import laid_out

pytestmark = pytest.mark.usefixtures("scored")
LAYOUTS = list(itertools.product("CF", ((0, 0), (1, 0), (4, 1))))


def values(shape):
    """Of 23 bits, with rows that are zero, nearly zero, or far larger than their samples."""
    rng = np.random.default_rng(0)
    x = rng.integers(2**22, 2**23, shape) * rng.choice([-1, 1], shape) * 2.0**-22
    outliers = rng.integers(0, shape[-1], shape[-2])[::3]
    x[..., np.arange(shape[-2])[::3], outliers] *= 32
    x[..., 1:3, :] = 0
    x[..., 2, 9] = 3
    return x


def assert_shown(place, x, layouts):
    plan, k = place.plan(0), x.shape[-1]
    (identity,) = place.put(np.eye(k, dtype=np.float32))
    for order, (padding, offset) in layouts:
        view = laid_out(x, order, padding, offset)
        rows, columns = place.put(view, view.mT)
        d, report = plan.run_with_report(rows, identity)
        assert engines_of(report) == {"split"}
        np.testing.assert_array_equal(place.get(d), x.astype(np.float32))
        np.testing.assert_array_equal(place.get(plan.run(identity, columns)).mT, place.get(d))


# The depth decides how many rows a block takes, and whether a sample has all of a row.
@pytest.mark.parametrize(
    "shape", [(131, 33), (2, 67, 64), (260, 100), (5, 129), (3, 30, 257), (9, 601)], ids=str
)
def test_every_layout_and_size(place, shape):
    scales = 2.0 ** np.linspace(-100, 100, shape[-2]).round()[:, None]
    x = (values(shape) * scales).astype(np.float32)
    assert_shown(place, x, LAYOUTS[:1] if place.backend == "numpy" else LAYOUTS)


@pytest.mark.parametrize("dtype", NARROW)
def test_every_narrow_type(place, dtype):
    if dtype not in place.dtypes:
        pytest.skip("this framework lacks the type")
    x = values((2, 37, 301)).astype(dtype_of(dtype))
    assert_shown(place, x, LAYOUTS[:1] if place.backend == "numpy" else LAYOUTS)
