"""A process that is forked inside `intercept` starts outside it."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from torch_cases import calls, torch, tsr, watch

pytestmark = pytest.mark.filterwarnings("ignore:no GPU", "ignore:.*fork", "ignore:This DataLoader")

# The product is exact in FP32, in any order of summation, but LEFT is not exact in FP16.
LEFT, RIGHT = torch.arange(48.0 * 48).view(48, 48) + 4097, torch.ones(48, 48)
EXACT = LEFT @ RIGHT


class Products(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return LEFT @ RIGHT


def in_child(function):
    """What the function returns in a forked process."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def main():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        theirs.send(function())

    child = context.Process(target=main)
    child.start()
    theirs.close()
    try:
        assert ours.poll(120), "the child hung"
        return ours.recv()
    finally:
        child.kill()
        child.join()


def printed_by(program):
    """The lines that it prints with no GPU, which torch.compile would touch even in a child."""
    command = [sys.executable, "-c", f"import os, torch, tsr_cutlass.torch as tsr{program}"]
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"CUDA_VISIBLE_DEVICES": ""}}
    return subprocess.check_output(command, text=True, timeout=300, **options).splitlines()


def test_dataloader_workers_leave_their_products_to_pytorch(device):
    loader = torch.utils.data.DataLoader(
        Products(), None, num_workers=2, multiprocessing_context="fork", timeout=120
    )
    with watch(2e-3) as log:
        before = LEFT.to(device) @ RIGHT.to(device)  # on a GPU, CUDA has now started
        with log._lock:  # as an autograd thread may hold it
            batches = list(loader)
        after = LEFT.to(device) @ RIGHT.to(device)
    assert len(batches) == 4 and all(torch.equal(x, EXACT) for x in batches)
    assert calls(log) == 2 and torch.equal(before, after) and not torch.equal(after.cpu(), EXACT)


def test_a_child_compiles_opens_its_own_block_and_prints_no_inherited_report():
    assert printed_by("""
x = torch.ones(4, 4)
with tsr.intercept(backend="numpy", report="site"), tsr.intercept(0):
    if child := os.fork():
        print("child's status", os.waitpid(child, 0)[1])
    else:
        torch.compile(lambda x: x + 1, backend=lambda graph, _: print("compiled") or graph)(x)
        with tsr.intercept(backend="numpy", report="site", quiet=True) as log:
            x @ x
        print(len(log), torch.backends.mha.get_fastpath_enabled(), torch.backends.cudnn.allow_tf32)
""") == ["compiled", "1 True True", "child's status 0", "no float32 products were tallied"]


def test_a_child_keeps_the_users_own_modes():
    from torch.utils.flop_counter import FlopCounterMode

    with tsr.intercept(2e-3), FlopCounterMode(display=False) as counter:
        outcome = in_child(lambda: (torch.equal(LEFT @ RIGHT, EXACT), counter.get_total_flops()))
    assert outcome == (True, 2 * 48**3)


def test_a_fork_while_another_thread_is_opening_a_block(monkeypatch):
    opening, set_stance = threading.Event(), torch.compiler.set_stance

    def slowly(stance):
        opening.set()
        time.sleep(0.3)
        return set_stance(stance)

    def multiply():
        with watch(backend="numpy") as log:
            LEFT @ RIGHT
        return calls(log)

    multiply()  # so that the thread has nothing to import
    monkeypatch.setattr(torch.compiler, "set_stance", slowly)
    thread = threading.Thread(target=multiply)
    thread.start()
    opening.wait()
    assert in_child(multiply) == 1
    thread.join()
