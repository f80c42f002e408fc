"""What the PyTorch tests share. Importing it skips a file where PyTorch is missing."""

import contextlib

import pytest

torch = pytest.importorskip("torch")
tsr = pytest.importorskip("tsr_cutlass.torch")
hand_back = pytest.importorskip("tsr_cutlass._torch.hand_back")
replacement = pytest.importorskip("tsr_cutlass._torch.replacement")

H100 = hand_back.Rates.of((9, 0), sms=132, clock=1.98e9, bandwidth=3.35e12)
FP32_ERROR = 1e-6  # FP32 errs by about 2e-7 on these tests' data, and FP16 by 3e-4


def randn(device, *shapes, **options):
    return [torch.randn(shape, device=device, **options) for shape in shapes]


def error(actual, exact):
    return ((actual - exact).norm() / exact.norm()).item()


def same(actual, expected, error_bound=FP32_ERROR):
    """Tensors, or sequences of them, agree relative to their norms."""
    if not isinstance(expected, torch.Tensor):
        for pair in zip(actual, expected, strict=True):
            same(*pair, error_bound)
        return
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    # A lone sum of unit terms may cancel, and then its own size is no measure of its error.
    size = expected.norm().clamp(min=10) if expected.numel() < 8 else expected.norm()
    assert (actual - expected).norm() <= error_bound * size, f"off by {error(actual, expected):.1e}"


def raise_pytorchs_errors(calls):
    for call in calls:
        with pytest.raises((RuntimeError, IndexError)) as theirs:
            call()
        with tsr.enable(hand_back=False), pytest.raises(theirs.type) as ours:
            call()
        assert str(ours.value) == str(theirs.value)


def watch(tau=0.0, report="site", **options):
    return tsr.intercept(tau, report=report, quiet=True, **options)


def calls(log):
    return sum(tally.calls for tally in log.values())


def taken():
    """The products that the library has computed since the latest `enable`."""
    return replacement.in_force().taken


@contextlib.contextmanager
def default_flags():
    """The block starts with PyTorch's default TF32 flags, and they are restored after it."""

    def reset():
        tsr.disable()
        backends = torch.backends
        torch.set_float32_matmul_precision("highest")
        backends.cudnn.allow_tf32 = True
        for owner in backends, backends.cudnn, backends.cuda.matmul, backends.mkldnn.matmul:
            owner.fp32_precision = "none"

    reset()
    try:
        yield
    finally:
        reset()
