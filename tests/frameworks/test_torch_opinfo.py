"""PyTorch's own samples of what `enable` takes give the same results and errors under it."""

import contextlib

import pytest
from torch_cases import taken, torch, tsr

from tsr_cutlass._linalg import blocked, substitute
from tsr_cutlass._torch import launching

pytestmark = pytest.mark.filterwarnings("ignore:no GPU", "ignore:An output with one or more")

NAMES = (
    *("mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv", "addbmm", "matmul", "__rmatmul__"),
    *("einsum", "tensordot", "inner", "linalg.multi_dot", "nn.functional.linear"),
)


@pytest.fixture(scope="module")
def op_db():
    with pytest.MonkeyPatch.context() as patch:  # or else the import would freeze torch.backends
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def attempt(function, *args, **options):
    try:
        return function(*args, **options)
    except Exception as raised:
        return [type(raised).__name__, str(raised)]


def everything(op, sample):
    """The result and its strides, its gradients, and what out= and the in-place form give."""
    args, options = (sample.input, *sample.args), sample.kwargs
    result = op(*args, **options)
    leaves = [x for x in torch.utils._pytree.tree_leaves(args) if getattr(x, "requires_grad", 0)]
    weights = torch.arange(result.numel(), device=result.device).cos().view(result.shape)
    found = [result, result.is_contiguous()]
    if leaves:
        found.append(torch.autograd.grad(result, leaves, weights.to(result), allow_unused=True))
    with torch.no_grad():
        if op.supports_out:
            for out in torch.full_like(result, torch.nan), result.new_empty(0):
                found += op(*args, **options, out=out), out
        if op.inplace_variant:
            found.append(attempt(op.inplace_variant, args[0].clone(), *args[1:], **options))
    return found


def check(actual, expected):
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            check(*pair)
    elif isinstance(expected, torch.Tensor):
        scale = expected.abs().nan_to_num(0, 0, 0).max().item() if expected.numel() else 0
        # The samples' entries reach 9, so a sum that cancels may err by the last bit of 81.
        limit = 2e-6 * max(scale, 81)
        torch.testing.assert_close(actual, expected, rtol=0, atol=limit, equal_nan=True)
    else:
        assert actual == expected


@pytest.mark.parametrize(
    ("dtype", "hands_back"), [("float32", False), ("float32", True), ("complex64", False)]
)
@pytest.mark.parametrize("name", NAMES)
def test_products(device, replace_on, force, op_db, name, dtype, hands_back):
    replace_on(device)
    force(route="auto")
    products = 0
    for op in (x for x in op_db if x.name == name):
        samples = list(op.sample_inputs(device, getattr(torch, dtype), requires_grad=True))
        samples += [sample.noncontiguous() for sample in samples]
        wrong = [x.sample_input for x in op.error_inputs(device)] if op.error_inputs_func else []
        outcomes = []
        for is_enabled in True, False:
            with tsr.enable(hand_back=hands_back) if is_enabled else contextlib.nullcontext():
                refusals = [attempt(op, x.input, *x.args, **x.kwargs) for x in wrong]
                outcomes.append([refusals, [everything(op, sample) for sample in samples]])
                products += taken() if is_enabled else 0
        check(*outcomes)
    # On a CPU, addbmm calls BLAS itself.
    assert bool(products) == (not hands_back) or (name, device) == ("addbmm", "cpu")


@pytest.mark.parametrize(
    "name", ["linalg.cholesky", "linalg.solve_triangular", "cholesky_solve", "cholesky_inverse"]
)
def test_factors_and_solves(device, replace_on, force, monkeypatch, op_db, name):
    """The samples have a few rows, so the leaves must be smaller still."""
    replace_on(device)
    force(route="auto")
    if device == "cuda":
        substitute.kernel(launching.target_of(0))  # which keeps its own size
    monkeypatch.setattr(blocked, "CHOLESKY_LEAF", 2)
    monkeypatch.setattr(substitute, "LEAF", 2)
    (op,) = (x for x in op_db if x.name == name)
    samples = list(op.sample_inputs(device, torch.float32, requires_grad=True))
    samples = samples[:: 1 if device == "cuda" else 1 + len(samples) // 12]
    with tsr.enable(hand_back=False):
        ours = [everything(op, sample) for sample in samples]
        assert taken()
    check(ours, [everything(op, sample) for sample in samples])


@pytest.mark.gpu
def test_attention(sm90, replace_on, op_db):
    (op,) = (x for x in op_db if x.name == "nn.functional.scaled_dot_product_attention")
    samples = list(op.sample_inputs(replace_on("cuda"), torch.float32, requires_grad=True))
    for x in samples:  # where PyTorch does not fuse, its dropout makes other choices
        if x.input.ndim != 4 or x.input.shape[:2] != x.args[0].shape[:2]:
            x.kwargs["dropout_p"] = 0.0
    with tsr.enable(hand_back=False) as enabled:
        ours = [everything(op, sample) for sample in samples]
    assert enabled.summary()["attention"]["taken"].calls >= len(samples)
    check(ours, [everything(op, sample) for sample in samples])


@pytest.mark.parametrize("kind", ["conv", "conv_transpose"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions(device, replace_on, op_db, request, kind, rank):
    if replace_on(device) == "cuda":
        request.getfixturevalue("sm90")
    (op,) = (x for x in op_db if x.name == f"nn.functional.{kind}{rank}d")
    samples = list(op.sample_inputs(device, torch.float32, requires_grad=True))
    wrong = [x.sample_input for x in op.error_inputs(device)] if op.error_inputs_func else []

    def outcomes():
        refusals = [attempt(op, x.input, *x.args, **x.kwargs) for x in wrong]
        return refusals, [everything(op, sample) for sample in samples]

    with tsr.enable(hand_back=False):
        ours = outcomes()
        assert taken()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check(ours, outcomes())
