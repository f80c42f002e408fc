"""When the library lets go of what it holds, with stand-ins for the driver's events and graphs."""

import contextlib
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from tsr_cutlass._arrays import Launched, framework_of
from tsr_cutlass._runtime import driver, lifetimes

CAPTURING = 100  # streams from this one on are being captured


class Thing:
    pass


class Event:
    is_done = False

    def sync(self):
        self.is_done = True


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimpleNamespace(events=[], destroyed=set())

    def record():
        gpu.events.append(Event())
        return gpu.events[-1]

    monkeypatch.setattr(driver, "as_stream", lambda _: SimpleNamespace(record=record))
    monkeypatch.setattr(driver, "capture_of", lambda x: x >= CAPTURING and driver.Capture(x, None))
    monkeypatch.setattr(driver, "outside_capture", contextlib.nullcontext)
    monkeypatch.setattr(
        lifetimes, "_watch", lambda capture: lambda: capture.number in gpu.destroyed
    )
    monkeypatch.setattr(lifetimes, "_streams", {})
    monkeypatch.setattr(lifetimes, "_graphs", {})
    return gpu


def held(stream):
    lifetimes.hold(thing := Thing(), stream)
    return weakref.ref(thing)


def test_finished_work_is_released_at_once_whatever_else_is_held(gpu):
    in_graphs = [held(CAPTURING + i) for i in range(50)]
    slow, first, second = held(1), held(2), held(2)
    assert not lifetimes.sweep()
    gpu.events[1].is_done = True
    assert lifetimes.sweep()
    assert slow() and not first() and second() and all(x() for x in in_graphs)


def test_a_destroyed_graph_is_found_in_its_turn(gpu):
    things = [held(CAPTURING + i) for i in range(3)]
    gpu.destroyed.add(CAPTURING + 2)
    assert [lifetimes.sweep() for _ in things] == [False, False, True]
    assert [bool(x()) for x in things] == [True, True, False]


def test_a_thorough_sweep_waits_for_streams_but_spares_live_graphs(gpu):
    live, dead, running = held(CAPTURING), held(CAPTURING + 1), held(1)
    gpu.destroyed.add(CAPTURING + 1)
    assert lifetimes.sweep(thorough=True) and gpu.events[0].is_done
    assert live() and not dead() and not running()
    assert not lifetimes.sweep(thorough=True)


@pytest.mark.parametrize("borrowed", [False, True])
def test_a_tensor_is_held_if_pytorch_did_not_allocate_it(gpu, monkeypatch, borrowed):
    torch = pytest.importorskip("torch")
    tensor, recorded = torch.from_dlpack(np.ones(4)) if borrowed else torch.ones(4), []
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, stream: recorded.append(stream))
    framework, stream = framework_of(tensor), mock.Mock(spec=torch.cuda.Stream)
    framework.settle(framework.view("A", tensor, None), Launched(1, stream))
    assert (recorded, len(gpu.events)) == (([], 1) if borrowed else ([stream], 0))
