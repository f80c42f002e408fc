"""Keeps memory alive for as long as the GPU may use it, where no allocator does so.

The driver reports on threads of its own, where running Python could deadlock. So nothing is
released from a callback: each later call looks at what has ended.
"""

import collections
import ctypes
import itertools
import threading
from collections.abc import Callable

from cuda.bindings import driver as cu
from cuda.core import Event

from . import driver
from .memory import Memory

_SEMAPHORE_BYTES = 64  # at least sizeof(sem_t)

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p


class _Graph:
    """What one captured graph keeps alive."""

    def __init__(self, capture: driver.Capture) -> None:
        self.has_ended = _watch(capture)
        self.things: list[object] = []
        self.workspaces: dict[int, list[Memory]] = {}  # by stream, the largest last


_lock = threading.RLock()
_streams: dict[int, collections.deque[tuple[Event, object]]] = {}  # the oldest first
_graphs: dict[int, _Graph] = {}  # by capture


def _watch(capture: driver.Capture) -> Callable[[], bool]:
    """Tells, once, that the graph and all that were made from it have been destroyed.

    A user object's destructor is a C function of one pointer, as sem_post is.
    """
    semaphore = ctypes.c_void_p(_libc.malloc(_SEMAPHORE_BYTES))
    _libc.sem_init(semaphore, 0, 0)
    post = ctypes.cast(_libc.sem_post, ctypes.c_void_p).value
    no_sync = cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
    token = driver.check(cu.cuUserObjectCreate(semaphore.value, post, 1, no_sync))
    move = cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
    driver.check(cu.cuGraphRetainUserObject(capture.graph, token, 1, move))

    def has_ended() -> bool:
        if _libc.sem_trywait(semaphore):
            return False
        _libc.free(semaphore)
        return True

    return has_ended


def _graph_of(capture: driver.Capture) -> _Graph:
    with _lock:
        if capture.number not in _graphs:
            _graphs[capture.number] = _Graph(capture)
        return _graphs[capture.number]


def hold(thing: object, stream: int) -> None:
    """Until the stream's work has run, or while the graph that it is captured into lives."""
    if capture := driver.capture_of(stream):
        _graph_of(capture).things.append(thing)
    else:
        event = driver.as_stream(stream).record()
        with _lock:
            _streams.setdefault(stream, collections.deque()).append((event, thing))


def graph_workspace(gpu: driver.Gpu, nbytes: int, stream: int, capture: driver.Capture) -> int:
    """The address of memory that lives as long as the graph. One stream's calls share it."""
    blocks = _graph_of(capture).workspaces.setdefault(stream, [])
    if not blocks or blocks[-1].nbytes < nbytes:
        blocks.append(Memory(gpu, nbytes))
    return blocks[-1].pointer


def sweep(thorough: bool = False) -> bool:
    """Release what has ended, and tell whether there was any.

    Graphs live long, so a call looks at only one of them. A thorough sweep looks at all, and waits
    for the streams.
    """
    if not (_streams or _graphs):
        return False
    released: list[object] = []  # dropped after the lock, since freeing may wait for the GPU
    with _lock, driver.outside_capture():
        for stream, held in list(_streams.items()):
            while held and (thorough or held[0][0].is_done):
                held[0][0].sync()
                released.append(held.popleft())
            if not held:
                del _streams[stream]
        for number in list(itertools.islice(_graphs, None if thorough else 1)):
            if (graph := _graphs.pop(number)).has_ended():
                released.append(graph)
            else:
                _graphs[number] = graph
    return bool(released)
