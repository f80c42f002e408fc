"""Cholesky factors and triangular solves under `enable`."""

import functools
import itertools

import pytest
from torch_cases import error, raise_pytorchs_errors, taken, torch, tsr

from tsr_cutlass._linalg import blocked, substitute

linalg = torch.linalg
pytestmark = pytest.mark.filterwarnings("ignore:no GPU", "ignore:An output with one or more")


@pytest.fixture
def device(device, replace_on, force, monkeypatch):
    """With small leaves, a matrix of a few hundred rows takes every step that a large one does."""
    force(route="auto")
    monkeypatch.setattr(blocked, "CHOLESKY_LEAF", 320 if device == "cuda" else 48)
    if device == "cpu":
        monkeypatch.setattr(substitute, "LEAF", 32)
    return replace_on(device)


@pytest.fixture
def n(device):
    return 901 if device == "cuda" else 131


def kernel_matrix(device, *shape, noise=1e-2):
    x = torch.rand(*shape, 4, device=device, dtype=torch.float64)
    matrix = (-torch.cdist(x, x).square()).exp()
    return (matrix + noise * torch.eye(shape[-1], device=device)).float()


def poisoned(a, upper, unit=False):
    """With NaN wherever it must not be read."""
    used = torch.ones_like(a, dtype=torch.bool).triu(int(unit))
    return a.where(used if upper else used.mT, torch.nan)


def both(function, *args, **options):
    """PyTorch's result and ours, at a tau that must not matter."""
    theirs = function(*args, **options)
    with tsr.enable(1e-2, hand_back=False):
        ours = function(*args, **options)
        assert taken()
    return theirs, ours


def check(function, *args, **options):
    theirs, ours = both(function, *args, **options)
    exact = function(*(x.double() for x in args), **options)
    assert (ours.shape, ours.stride(), ours.dtype) == (theirs.shape, theirs.stride(), theirs.dtype)
    assert error(ours, exact) <= 2 * error(theirs, exact)
    return theirs.double(), ours.double()


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize(("batch", "noise"), [((), 1e-1), ((), 1e-3), ((2, 1), 1e-2)])
def test_cholesky(device, n, upper, batch, noise):
    a = kernel_matrix(device, *batch, n, noise=noise)
    theirs, ours = check(linalg.cholesky, poisoned(a, upper), upper=upper)
    assert torch.equal(ours, ours.triu() if upper else ours.tril())
    residuals = [error(x.mT @ x if upper else x @ x.mT, a) for x in (theirs, ours)]
    assert residuals[1] <= 2 * residuals[0]


@pytest.mark.parametrize(
    ("upper", "left", "unit"), list(itertools.product([False, True], repeat=3))
)
@pytest.mark.parametrize(("of_a", "of_b", "sides"), [((), (), 70), ((2, 1), (3,), 33)])
def test_triangular_solves(device, n, upper, left, unit, of_a, of_b, sides):
    a = linalg.cholesky(kernel_matrix(device, *of_a, n, noise=1e-3))
    a = a / a.diagonal(0, -2, -1)[..., None, :] if unit else a
    a = a.mT if upper else a
    b = torch.randn(*of_b, *(n, sides)[:: 1 if left else -1], device=device)
    options = {"upper": upper, "left": left, "unitriangular": unit}
    theirs, ours = check(linalg.solve_triangular, poisoned(a, upper, unit), b, **options)
    residuals = [error(a.double() @ x if left else x @ a.double(), b) for x in (theirs, ours)]
    assert residuals[1] <= 2 * residuals[0]


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_solves_with_a_factor(device, n, upper, batch):
    factor = linalg.cholesky(kernel_matrix(device, *batch, n), upper=upper)
    b = torch.randn(n, 40, device=device)
    check(torch.cholesky_solve, b, factor, upper=upper)
    check(torch.cholesky_inverse, factor, upper=upper)
    for function, *args in (torch.cholesky_solve, b), (torch.cholesky_inverse,):
        spoiled = poisoned(factor, upper)
        with tsr.enable(hand_back=False):
            clean, dirty = (function(*args, x, upper) for x in (spoiled.nan_to_num(), spoiled))
        assert torch.equal(clean, dirty)


def test_strided_views(device, n):
    a = linalg.cholesky(kernel_matrix(device, 2 * n))[::2, ::2]
    check(linalg.solve_triangular, a, torch.randn(2 * n, 99, device=device)[1::2, ::3], upper=False)
    check(linalg.cholesky, kernel_matrix(device, 2 * n)[::2, ::2])


def test_a_negated_view(device, n):
    a = kernel_matrix(device, n)
    negated = torch.complex(a, -a).conj().imag
    assert negated.is_neg()
    with tsr.enable(hand_back=False):
        assert torch.equal(linalg.cholesky(negated), linalg.cholesky(a))
        for solve in functools.partial(linalg.solve_triangular, upper=False), torch.cholesky_solve:
            factor = linalg.cholesky(a)
            flipped = torch._neg_view(-factor)
            assert torch.equal(solve(flipped, flipped), solve(factor, factor))


@pytest.mark.parametrize("value", [-1.0, torch.nan])
def test_a_matrix_that_is_not_positive_definite(device, n, value):
    a = kernel_matrix(device, 4, n)
    for matrix, rows in zip(a, ([], [3], [n // 2, n - 2], [n - 1]), strict=True):
        matrix[rows, rows] = value
    theirs, ours = both(linalg.cholesky_ex, a)
    assert torch.equal(ours.info, theirs.info) and ours.info.dtype is torch.int32
    assert error(ours.L[0], theirs.L[0]) < 1e-3

    def message(function, *args, **options):
        with pytest.raises(linalg.LinAlgError) as raised:
            function(*args, **options)
        return str(raised.value)

    if value == -1:
        for x in a, a[2]:
            assert len(set(both(message, linalg.cholesky, x))) == 1
            expected = message(linalg.cholesky_ex, x, check_errors=True)
            with tsr.enable(hand_back=False):
                assert message(linalg.cholesky_ex, x, check_errors=True) == expected


def test_inf_and_nan_stay_in_their_own_columns(device, n):
    a, b = linalg.cholesky(kernel_matrix(device, n)), torch.randn(n, 40, device=device)
    b[5, 3], b[n // 2, 7] = torch.inf, torch.nan
    _, ours = both(linalg.solve_triangular, a, b, upper=False)
    spoiled = torch.zeros_like(b, dtype=torch.bool)
    spoiled[5:, 3] = spoiled[n // 2 :, 7] = True
    assert torch.equal(~ours.isfinite(), spoiled)


def test_out(device, n):
    a, b = kernel_matrix(device, n), torch.randn(n, n, device=device)
    factor = linalg.cholesky(a)
    calls = (
        (linalg.cholesky, [a], {}),
        (linalg.solve_triangular, [factor, b], {"upper": False}),
        (torch.cholesky_solve, [b, factor], {}),
        (torch.cholesky_inverse, [factor], {}),
    )
    for function, args, options in calls:
        theirs, ours = both(function, *args, **options)
        with tsr.enable(hand_back=False):
            for out in b.new_empty(0), b.new_empty(n, n), b.new_empty(n, 2 * n)[:, ::2]:
                strides = out.stride() if out.numel() else theirs.stride()
                assert function(*args, **options, out=out) is out
                assert torch.equal(out, ours) and out.stride() == strides
            own = [x.clone() for x in args]
            assert torch.equal(function(*own, **options, out=own[-1]), ours)
            assert error(function(*args, **options, out=b.new_empty(3)), theirs) < 1e-3


def test_bad_calls_get_pytorchs_errors(device, n):
    a = kernel_matrix(device, n)
    calls = (
        lambda: linalg.cholesky(a[1:]),
        lambda: linalg.cholesky(a[0]),
        lambda: linalg.cholesky(a, out=a.int()),
        lambda: linalg.cholesky_ex(a, out=(a.clone(), a.new_empty(()))),
        lambda: linalg.solve_triangular(a, a[1:], upper=True),
        lambda: linalg.solve_triangular(a, a[0], upper=True),
        lambda: linalg.solve_triangular(a.expand(2, n, n), a.expand(3, n, n), upper=True),
        lambda: torch.cholesky_solve(a, a.double()),
        lambda: torch.cholesky_inverse(a[1:]),
    )
    raise_pytorchs_errors(calls)


def likelihood(a, y):
    factor = linalg.cholesky(a)
    fit = linalg.solve_triangular(factor, y, upper=False).square().sum()
    others = (y * torch.cholesky_solve(y, factor)).sum() + torch.cholesky_inverse(factor).trace()
    return fit + others + factor.diagonal().log().sum()


@pytest.mark.parametrize("how", ["eager", "compiled", "forward mode"])
def test_derivatives(device, n, how):
    def derivative(a, y):
        if how == "forward mode":
            return torch.func.jvp(linalg.cholesky, (a,), (y @ y.T,))[1]
        a = a.clone().requires_grad_()
        is_compiled = how == "compiled" and a.dtype is torch.float32
        backend = "inductor" if a.is_cuda else "aot_eager"
        function = torch.compile(likelihood, backend=backend) if is_compiled else likelihood
        return torch.autograd.grad(function(a, y), a)[0]

    a, y = kernel_matrix(device, n), torch.randn(n, 3, device=device)
    exact, theirs = derivative(a.double(), y.double()), derivative(a, y)
    with tsr.enable(hand_back=False) as enabled:
        ours = derivative(a, y)
    assert error(ours, exact) <= 2 * error(theirs, exact)
    assert all(list(enabled.summary()[x]) == ["taken"] for x in ("Cholesky", "triangular solves"))


def test_what_gains_nothing_goes_back_with_pytorchs_bits(device, n):
    a = kernel_matrix(device, n)
    theirs = torch.cholesky_inverse(linalg.cholesky(a))
    with tsr.enable():
        assert torch.equal(torch.cholesky_inverse(linalg.cholesky(a)), theirs) and not taken()


def test_with_no_room_for_a_workspace_pytorch_gets_the_inputs_unharmed(device, n, monkeypatch):
    def refuse(*_, **__):
        raise MemoryError

    a, b = linalg.cholesky(kernel_matrix(device, n)), torch.randn(n, n, device=device)
    theirs = linalg.solve_triangular(a, b, upper=False)
    monkeypatch.setattr("tsr_cutlass.Plan.run", refuse)
    with tsr.enable(hand_back=False) as enabled:
        assert error(linalg.solve_triangular(a, b, upper=False, out=b), theirs) < 1e-4
    assert list(enabled.summary()["triangular solves"]) == ["no room for the workspace"]


@pytest.mark.gpu
def test_in_a_cuda_graph_on_a_side_stream(replace_on):
    a = kernel_matrix(replace_on("cuda"), 2500)
    with tsr.enable(hand_back=False):
        expected = torch.cholesky_inverse(linalg.cholesky_ex(a).L)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = torch.cholesky_inverse(linalg.cholesky_ex(a).L)
    graph.replay()
    assert torch.equal(result, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("noise", [1e-1, 3e-3])
def test_at_a_size_that_gains(replace_on, noise):
    a = kernel_matrix(replace_on("cuda"), 8000, noise=noise)
    _, factor = check(linalg.cholesky, a)
    check(torch.cholesky_inverse, factor.float())
