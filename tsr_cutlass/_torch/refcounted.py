"""A change to process-wide settings that several threads or nested blocks may need at once."""

import contextlib
import os
import threading
from collections.abc import Callable


class Refcounted:
    """The first `with` to start makes the change, and the last to end undoes it."""

    def __init__(self, change: Callable[[contextlib.ExitStack], None]) -> None:
        """`change` pushes what undoes it onto the stack that it is given."""
        self._change, self._holders, self._undo = change, 0, contextlib.ExitStack()
        self._lock = lock = threading.Lock()
        # A fork must not land in the middle of another thread's change.
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._change(self._undo)
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._undo.close()

    def release_all(self) -> None:
        with self._lock:
            self._holders = 0
            self._undo.close()
