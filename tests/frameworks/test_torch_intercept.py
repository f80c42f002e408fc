"""The context manager: what it catches, what it leaves alone, and what it reports."""

import contextlib
import copy
import math
import sys

import pytest
from torch_cases import calls, error, randn, same, torch, tsr, watch

from tsr_cutlass import Plan
from tsr_cutlass.testing import assert_close

nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore:no GPU")

SPELLINGS = {
    "operator": lambda A, B, C: A @ B,
    "matmul": lambda A, B, C: torch.matmul(A.expand(2, -1, -1), B),
    "matmul method": lambda A, B, C: A.matmul(B),
    "matmul out": lambda A, B, C: torch.matmul(A, B, out=C),
    "linalg.matmul": lambda A, B, C: torch.linalg.matmul(A, B),
    "matrix by vector": lambda A, B, C: A @ B[:, 0],
    "vector by matrix": lambda A, B, C: A[0] @ B,
    "vector by vector": lambda A, B, C: A[0] @ B[:, 0],
    "mm": lambda A, B, C: A.mm(B),
    "mm out": lambda A, B, C: torch.mm(A, B, out=C.new_empty(0)),
    "bmm": lambda A, B, C: torch.bmm(A[None], B[None]),
    "bmm out": lambda A, B, C: torch.bmm(A[None], B[None], out=C[None]),
    "addmm": lambda A, B, C: torch.addmm(C[0], A, B, alpha=2, beta=-0.5),
    "addmm beta=0": lambda A, B, C: torch.addmm(C * math.nan, A, B, beta=0),
    "addmm out": lambda A, B, C: torch.addmm(C, A, B, out=C),
    "addmm_": lambda A, B, C: C.addmm_(A, B, alpha=-1),
    "addmv": lambda A, B, C: torch.addmv(C[:, 0], A, B[:, 0]),
    "baddbmm": lambda A, B, C: torch.baddbmm(C, A[None], B[None], beta=3),
    "linear": lambda A, B, C: F.linear(A.view(2, -1, 48), B.T, C[0]),
    "linear out": lambda A, B, C: F.linear(A, B.T, C[0].clone(), out=C),
    "einsum": lambda A, B, C: torch.einsum("ik,kj->ji", A, B),
    "tensordot": lambda A, B, C: torch.tensordot(A, B, 1),
    "inner": lambda A, B, C: torch.inner(A, B.T),
    "multi_dot": lambda A, B, C: torch.linalg.multi_dot([A, B]),
    "vmap": lambda A, B, C: torch.vmap(lambda row: row @ B)(A),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_is_caught(device, name, mode):
    A, B, C = randn(device, (40, 48), (48, 36), (40, 36))
    ours, theirs = C.clone(), C.clone()
    with mode(), watch() as log:
        result = SPELLINGS[name](A, B, ours)
    assert calls(log) == 1
    same(result, SPELLINGS[name](A, B, theirs))
    same(ours, theirs)


def test_it_uses_tau_and_ends_with_the_block(device, capsys):
    A, B = torch.randn(2, 256, 256, device=device)
    before = A @ B
    with pytest.raises(KeyError), tsr.intercept(2e-3) as log:
        D = A @ B
        raise KeyError
    assert torch.equal(D, tsr.matmul(A, B, 2e-3)) and not torch.equal(D, before)
    assert_close(D, A, B)
    assert torch.equal(A @ B, before)
    assert torch.backends.mha.get_fastpath_enabled()
    assert not log and not capsys.readouterr().out


@pytest.mark.parametrize(("report", "tau"), [(None, 0), ("site", 2e-3)])
def test_the_default_is_fp32s_accuracy_unless_there_is_a_report(device, report, tau):
    A, B = randn(device, (128, 128), (128, 128))
    with tsr.intercept(report=report, quiet=True):
        default = A @ B
    with tsr.intercept(0, report=report, quiet=True):
        strict = A @ B
    assert torch.equal(default, Plan(tau).run(A, B)) and torch.equal(strict, Plan(0).run(A, B))


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "complex64"])
def test_other_dtypes_are_left_alone(device, dtype):
    A = torch.randn(48, 48, device=device, dtype=getattr(torch, dtype))
    with watch() as log:
        D = A @ A
    assert not log and torch.equal(D, A @ A)


def test_autocast_sparse_and_meta_are_left_alone(device):
    A = torch.randn(48, 48, device=device)
    with watch() as log:
        with torch.autocast(device, torch.bfloat16):
            assert (A @ A).dtype == torch.bfloat16
        assert (A.to("meta") @ A.to("meta")).is_meta
        D = torch.mm(A.to_sparse(), A)
    assert not log
    same(D, A @ A)


def test_bad_options():
    with pytest.raises(ValueError, match="report must be"), tsr.intercept(report="layer"):
        pass
    with pytest.raises(ValueError, match="tau must be"), tsr.intercept(-1):
        pass


def test_the_inner_block_wins(device):
    A = torch.randn(48, 48, device=device)
    with watch() as outer:
        with watch() as inner:
            A @ A @ A
        A @ A
    assert (calls(outer), calls(inner)) == (1, 2)


def test_report_by_site_tells_short_from_flagged(device, capsys):
    A, B = torch.randn(2, 256, 256, device=device)
    C = torch.zeros_like(A)
    C[:128, :128] = -0.99 * (A @ B)[:128, :128]
    with tsr.intercept(report="site") as log:
        line = sys._getframe().f_lineno
        A @ B
        torch.addmm(C, A, B)
        A[:, :8] @ B[:8]
    assert list(log) == [f"{__file__}:{line + i}" for i in (1, 2, 3)]
    benign, cancelling, short = log.values()
    tiles = 4
    assert (benign.tiles, benign.recovered, benign.short) == (tiles, 0, 0)
    assert (cancelling.recovered, cancelling.recovered_fraction) == (1, 1 / tiles)
    assert benign.worst_score < 2e-3 < cancelling.worst_score
    assert cancelling.worst_score == Plan(2e-3).run_with_report(A, B, C)[1].scores.max()
    assert (short.short, short.recovered) == (tiles, 0) and 0 < short.worst_score < 1e-2
    rows = [row.split()[-3:] for row in capsys.readouterr().out.splitlines()]
    assert rows[0][0] == "unmet"
    assert rows[2:] == [
        [f"{1 / tiles:.1%}", str(cancelling.unmet), f"{cancelling.worst_score:.1e}"],
        ["-", "0", f"{short.worst_score:.1e}"],
    ]


@pytest.mark.parametrize("route", ["auto", "direct"])
@pytest.mark.parametrize("tau", [0, 2e-3])
@pytest.mark.parametrize(("n", "k"), [((), 8), ((), 200), ((130,), 8), ((130,), 200)])
def test_a_product_that_cancels_is_shown_on_every_route(device, force, route, tau, n, k):
    force(route=route)
    A, B = randn(device, (140, k), (k, *n))
    C, add = -0.999 * (A @ B), torch.Tensor.addmm_ if n else torch.Tensor.addmv_
    with watch(tau) as log:
        A @ B
        add(C, A, B)  # in place, so it must be scored before it is computed
    benign, cancelling = log.values()
    assert 1e-4 < benign.worst_score < 1e-2 and cancelling.worst_score > 0.1
    assert not tau or error(C, 0.001 * (A @ B)) < tau


def test_the_table_shows_what_not_even_fp32_can_promise(device, capsys):
    A, B = randn(device, (128, 128), (128, 128))
    C = -(A @ B)
    with tsr.intercept(report="site") as log:
        torch.addmm(C, A, B)
        A @ (B * math.nan)
    cancelling, not_finite = log.values()
    assert cancelling.unmet == 1 and not_finite.worst_score == math.inf
    assert capsys.readouterr().out.splitlines()[1].split()[-2] == "1"


def test_report_by_module_covers_the_backward_pass(device):
    model = nn.Sequential(nn.Linear(48, 40), nn.Tanh(), nn.Sequential(nn.Linear(40, 8))).to(device)
    reference, x = copy.deepcopy(model), torch.randn(64, 48, device=device)
    with watch(report="module") as log:
        model(x).sum().backward()
    reference(x).sum().backward()
    same([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
    assert {place: tally.calls for place, tally in log.items()} == {
        "Sequential.0": 1,
        "Sequential.2.0": 1,
        "Sequential.2.0 (backward)": 2,
        "Sequential.0 (backward)": 1,
    }


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_attention(device, mode):
    attention = nn.MultiheadAttention(48, 2, batch_first=True, device=device).eval()
    layer = nn.TransformerEncoderLayer(48, 2, 64, batch_first=True, device=device).eval()
    x = torch.randn(2, 40, 48, device=device)
    math_only = nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)
    with mode(), math_only, watch(report="module") as log:
        results = attention(x, x, x), layer(x)
    same(results, (attention(x, x, x), layer(x)))
    assert {place: tally.calls for place, tally in log.items()} == {
        "MultiheadAttention": 4,
        "TransformerEncoderLayer.self_attn": 4,
        "TransformerEncoderLayer.linear1": 1,
        "TransformerEncoderLayer.linear2": 1,
    }


def test_compiled_code_is_caught_and_compiles_afterwards(device):
    A, graphs = torch.randn(48, 48, device=device), []

    @torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    def square(A):
        return A @ A

    with watch() as log:
        D = square(A)
    assert calls(log) == 1 and not graphs
    same(D, square(A))
    assert len(graphs) == 1


def test_higher_order_operators_are_left_alone():
    A = torch.randn(48, 48)
    with watch() as log:
        D = torch.cond(A.norm() > 0, lambda A: A @ A, torch.neg, (A,))
    assert not log and torch.equal(D, A @ A)
