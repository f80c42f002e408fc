"""`testing.assert_close` passes what keeps the promise, and names the worst tile of the rest."""

import cases
import numpy as np
import pytest
from cases import TILE
from helpers import TAU, Reference, dtype_of, normal, operands, partly_cancelling

from tsr_cutlass import Plan
from tsr_cutlass.testing import assert_close


def spoil(d, row, column, error):
    """Add an error of this Frobenius norm to one tile of the last matrix."""
    tile = d.reshape(-1, *d.shape[-2:])[-1, row * TILE :, column * TILE :][:TILE, :TILE]
    tile += error / np.sqrt(tile.size)
    return d


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize(("tau", "atol"), [(1e-3, 0), (0, 1e-2), (1e-3, 1e-2), (0, 0)])
def test_the_limit_is_sharp_on_a_partial_tile(dtype, tau, atol):
    a, b = operands(dtype=dtype)
    reference = Reference(a, b)
    limit = max(tau * reference.norm[1, 2] + atol * np.sqrt(72 * 44), reference.floor[1, 2])
    assert_close(spoil(reference.rounded.copy(), 1, 2, 0.95 * limit), a, b, tau=tau, atol=atol)
    with pytest.raises(AssertionError, match=r"1 of 6 tiles .* tile \(1, 2\)"):
        assert_close(spoil(reference.rounded.copy(), 1, 2, 1.05 * limit), a, b, tau=tau, atol=atol)


def test_the_worst_tile_is_the_furthest_over_its_own_limit():
    a, b = operands()
    a[:TILE] *= 1000
    norm = Reference(a, b).norm
    d = spoil(spoil(a @ b, 0, 0, 2 * TAU * norm[0, 0]), 1, 1, 5 * TAU * norm[1, 1])
    message = r"2 of 6 tiles .* tile \(1, 1\), from row 128 and column 128: its error is "
    with pytest.raises(AssertionError, match=message + f"{5 * TAU * norm[1, 1]:.3g} "):
        assert_close(d, a, b)


def test_it_sees_a_bad_tile_that_a_whole_matrix_norm_hides():
    a, b = partly_cancelling()
    d = a.astype(np.float16).astype(np.float32) @ b
    assert np.linalg.norm(d - a @ b) < TAU * np.linalg.norm(a @ b)
    with pytest.raises(AssertionError, match=r"tile \(0, 0\)"):
        assert_close(d, a, b)


@pytest.mark.parametrize("name", ["gaussian", "times_inverse", "second_difference", "graded_rows"])
def test_it_counts_the_tiles_that_the_defining_check_counts(name):
    a, b = cases.CASES[name](np.random.default_rng(0), 256)
    assert_close(a @ b, a, b, tau=0)
    d = a.astype(dtype_of("bfloat16")).astype(np.float32) @ b
    error, norm, _ = cases.tile_errors(d, a, b)
    for tau in 1e-4, np.median(error / norm):  # every tile breaks the first, and some the second
        with pytest.raises(AssertionError, match=f"^{cases.broken_tiles(d, a, b, tau).sum()} of 4"):
            assert_close(d, a, b, tau=tau)
    assert cases.broken_tiles(d, a, b, tau).sum() == 2


def test_floor_factor_widens_the_floor():
    a, b = operands()
    reference = Reference(a, b)
    d = spoil(reference.rounded, 0, 1, 1.5 * reference.floor[0, 1])
    assert_close(d, a, b, tau=0, floor_factor=2)
    with pytest.raises(AssertionError, match=r"tile \(0, 1\)"):
        assert_close(d, a, b, tau=0)


def test_alpha_beta_and_c():
    a, b = operands()
    c = 10 * b[0]
    assert_close(a @ b + c, a, b, c)
    assert_close(2 * a @ b - 3 * c, a, b, c, alpha=2, beta=-3)
    assert_close(a @ b, a, b, np.nan * c, beta=0)
    for wrong in {"alpha": 1.01}, {"beta": 1.01}, {"beta": 0}:
        with pytest.raises(AssertionError, match="6 of 6 tiles"):
            assert_close(a @ b + c, a, b, c, **wrong)


def test_batches_vectors_and_empty_shapes():
    a, b = normal(np.random.default_rng(0), (2, 3, 130, 160)), operands()[1]
    assert_close(a @ b, a, b)
    with pytest.raises(AssertionError, match=r"1 of 36 tiles .* tile \(1, 2, 0, 1\)"):
        assert_close(spoil(a @ b, 0, 1, 100), a, b)
    for x, y in (a, b[:, 0]), (b[:, 0], b), (b[0], b[1]), (a[..., :0], b[:0]):
        assert_close(x @ y, x, y)
        with pytest.raises(AssertionError, match="break the promise"):
            assert_close(x @ y + 1, x, y)
    assert_close(a[:0] @ b, a[:0], b)


@pytest.mark.parametrize("power", [-600, 600])
def test_float64_whose_squares_leave_its_range(power):
    a, b = operands(dtype="float64")
    a = np.ldexp(a, power)
    assert_close(a @ b, a, b, tau=1e-12)
    with pytest.raises(AssertionError, match="6 of 6 tiles"):
        assert_close(a @ b * (1 + 1e-11), a, b, tau=1e-12)


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("tau", [TAU, np.inf])
def test_a_stray_inf_or_nan(value, tau):
    a, b = operands()
    d = a @ b
    d[130, 5] = value
    with pytest.raises(AssertionError, match=r"misplaced in 1 .*\(130, 5\), in tile \(1, 0\)"):
        assert_close(d, a, b, tau=tau)


def test_inf_and_nan_are_compared_by_position_and_the_rest_by_norm():
    a, b = np.float32([[np.inf, 1], [1, 1]]), np.float32([[1, 0], [1, 1]])
    assert_close(np.float32([[np.inf, np.nan], [2, 1]]), a, b)
    for row in [np.nan, np.nan], [-np.inf, np.nan], [np.inf, np.inf], [np.inf, 1]:
        with pytest.raises(AssertionError, match="misplaced in 1 entries"):
            assert_close(np.float32([row, [2, 1]]), a, b)
    with pytest.raises(AssertionError, match="break the promise"):
        assert_close(np.float32([[np.inf, np.nan], [2, 1.1]]), a, b)


def test_an_overflow_must_be_an_infinity_of_the_right_sign():
    a, b = np.float32([[3e38, 3e38]]), np.float32([[1], [1]])
    assert_close(np.float32([[np.inf]]), a, b)
    for wrong in 3e38, -np.inf, np.nan:
        with pytest.raises(AssertionError):
            assert_close(np.float32([[wrong]]), a, b)


def test_an_overflow_on_the_way_may_go_either_way():
    a, b = np.float32([[3e38, 3e38]]), np.float32([[2], [-1.5]])
    for result in 1.5e38, np.inf, -np.inf, np.nan:
        assert_close(np.float32([[result]]), a, b)
    with pytest.raises(AssertionError, match="break the promise"):
        assert_close(np.float32([[1e38]]), a, b)


def test_it_takes_tensors_of_narrow_types_that_need_gradients():
    torch = pytest.importorskip("torch")
    a, b = (torch.from_numpy(x).bfloat16().requires_grad_() for x in operands())
    d = (a.float() @ b.float()).bfloat16()
    assert_close(d, a, b, tau=4e-3)
    with pytest.raises(AssertionError, match="6 of 6 tiles"):
        assert_close(d, a, b, tau=1e-3)


def test_bad_arguments():
    a, b = operands()
    with pytest.raises(AssertionError, match=r"D has shape \(300, 200\)"):
        assert_close((a @ b).T, a, b)
    with pytest.raises(ValueError, match="B has 200 rows but A has 300 columns"):
        assert_close(a @ b, b, a)
    with pytest.raises(ValueError, match="tau must be"):
        assert_close(a @ b, a, b, tau=-1)
    with pytest.raises(ValueError, match="there is no C"):
        assert_close(a @ b, a, b, beta=1)
    for pair in Plan(2e-3, backend="numpy").run_with_report(a, b), (a @ b, {"sums": a.sum(1)}):
        with pytest.raises(TypeError, match=r"pass D\[0\]"):
            assert_close(pair, a, b)
    with pytest.raises(TypeError, match="D has dtype int64"):
        assert_close((a @ b).astype(np.int64), a, b)
