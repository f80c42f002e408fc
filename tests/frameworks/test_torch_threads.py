"""`enable` beside a program's other threads."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch_cases import default_flags, randn, torch, tsr

pytestmark = pytest.mark.filterwarnings("ignore:no GPU")


@pytest.fixture
def device(device, replace_on):
    with default_flags():
        yield replace_on(device)


@contextlib.contextmanager
def switch_interval(seconds):
    before = sys.getswitchinterval()
    sys.setswitchinterval(seconds)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


@contextlib.contextmanager
def repeating(function):
    """In another thread, for the length of the block. Yields an event that each call sets."""
    done, called = threading.Event(), threading.Event()

    def repeat():
        while not done.is_set():
            function()
            called.set()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield called
        finally:
            done.set()
        running.result()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_pytorchs_kernel_runs_with_the_gil_released(replace_on, without_shortcut, dtype):
    """The interpreter never takes the GIL from the multiplying thread here, so the other can run
    only while a kernel has released it."""
    (A,) = randn(replace_on("cpu"), (192, 192), dtype=getattr(torch, dtype))
    may_look, seen = threading.Event(), []
    is_inside = False

    def profile(frame, event, _):
        # PyTorch releases the GIL around the whole call too, so count only the part below ours.
        nonlocal is_inside
        if frame.f_code.co_name == "kernel" and event in ("call", "return"):
            is_inside = event == "call"

    def look():
        seen.append(is_inside)
        may_look.wait(1e-4)

    with tsr.enable(), switch_interval(60), repeating(look):
        sys.setprofile(profile)
        try:
            for _ in range(2000):
                torch.mm(A, A)
                if True in seen:
                    break
        finally:
            sys.setprofile(None)
    assert True in seen


def test_products_in_another_thread_leave_the_flag_as_it_was_set(device):
    (A,), matmul = randn(device, (64, 64)), torch.backends.cuda.matmul
    with tsr.enable(), switch_interval(1e-6), repeating(lambda: A @ A) as called:
        for wanted in [True, False] * 50:
            matmul.allow_tf32 = wanted
            called.clear()
            assert called.wait(60) and matmul.allow_tf32 == wanted


def test_a_product_that_is_under_way_survives_disable(device):
    (A,) = randn(device, (8, 8), requires_grad=True)
    started, disabled = threading.Event(), threading.Event()

    def pause(x):  # autograd saves its operands before it passes the call down
        started.set()
        disabled.wait(60)
        return x.detach()

    def multiply():
        with torch.autograd.graph.saved_tensors_hooks(pause, lambda x: x):
            return A @ A

    with ThreadPoolExecutor(1) as pool:
        with tsr.enable():
            running = pool.submit(multiply)
            started.wait(60)
        disabled.set()
    assert torch.equal(running.result(), A @ A)
