"""Sets PyTorch's TF32 flags, which belong to the process, and puts them back.

cuBLAS and cuDNN each have an old flag and new ones. PyTorch refuses to read an old flag that
disagrees with the new ones, so they are set together.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .internals import OLD_CUBLAS_FLAG, OLD_CUDNN_FLAG, fp32_precision, set_fp32_precision

_New = tuple[str, str]  # a backend and an operation


class _Old(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], None]
    off: Any = False
    on: Any = True


class _Library(NamedTuple):
    new: tuple[_New, ...]
    old: tuple[_Old, ...]  # the first that can be read is the one that the program uses
    written_by_old: tuple[_New, ...] = ()

    def allows_tf32(self) -> set[bool]:
        return {fp32_precision(*flag) == "tf32" for flag in self.new}


_MATMUL_PRECISION = _Old(
    torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest", "high"
)
_LIBRARIES = (
    _Library(
        (("cuda", "matmul"),), (_MATMUL_PRECISION, _Old(*OLD_CUBLAS_FLAG)), (("mkldnn", "matmul"),)
    ),
    _Library((("cuda", "conv"), ("cuda", "rnn")), (_Old(*OLD_CUDNN_FLAG),)),
)


def _set(flag: _New, precision: str) -> None:
    """Leave the flag following PyTorch's general ones, if they give this precision."""
    set_fp32_precision(*flag, "none")
    if fp32_precision(*flag) != precision:
        set_fp32_precision(*flag, "ieee" if precision == "none" else precision)


def _saved(library: _Library) -> tuple[_Old | None, Callable[[], None]]:
    """The old flag that can be read, if any, and a function that restores the present state."""
    new = {flag: fp32_precision(*flag) for flag in (*library.new, *library.written_by_old)}
    old = value = None
    for candidate in library.old:
        with contextlib.suppress(RuntimeError):  # the program has used a newer flag
            value, old = candidate.read(), candidate
            break

    def restore() -> None:
        if old:
            old.write(value)
        for flag, precision in new.items():
            _set(flag, precision)

    return old, restore


def _allow(library: _Library, allowed: bool) -> Callable[[], None]:
    """Returns a function that puts the flags back."""
    old, restore = _saved(library)
    if library.allows_tf32() != {allowed}:
        if old:
            old.write(old.on if allowed else old.off)
        for flag in library.new:
            _set(flag, "tf32" if allowed else "none")
    return restore


def all_are(allowed: bool) -> bool:
    return all(library.allows_tf32() == {allowed} for library in _LIBRARIES)


@contextlib.contextmanager
def allowing_tf32(allowed: bool) -> Iterator[None]:
    """In cuBLAS and cuDNN alike."""
    with contextlib.ExitStack() as undo:
        for library in _LIBRARIES:
            undo.callback(_allow(library, allowed))
        yield


def _turn_off(library: _Library) -> Callable[[], None]:
    """Returns a function that turns TF32 back on, unless the program has asked for FP32 since."""

    def asked_for_fp32() -> set[_New]:
        return {flag for flag in library.new if fp32_precision(*flag) == "ieee"}

    restore, before = _allow(library, False), asked_for_fp32()
    return lambda: restore() if asked_for_fp32() <= before else None


class _Strict:
    """Turns TF32 off for its first holder, and back on after its last. In between, the flags are
    the program's to set."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._holders, self._undo = 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if not self._holders:
                for library in _LIBRARIES:
                    if True in library.allows_tf32():
                        self._undo.callback(_turn_off(library))
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self._holders -= 1
            if not self._holders:
                self._undo.close()


STRICT = _Strict()
os.register_at_fork(
    before=STRICT.lock.acquire,
    after_in_parent=STRICT.lock.release,
    after_in_child=STRICT.lock.release,
)
