"""Reads, sets and restores PyTorch's process-wide TF32 flags.

cuBLAS and cuDNN each have an old flag and new ones. PyTorch refuses to read an old flag that
disagrees with the new ones, so they are set together.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from . import internals
from .internals import OLD_CUBLAS_FLAG, OLD_CUDNN_FLAG, fp32_precision, set_fp32_precision
from .refcounted import Refcounted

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
    """Let the flag inherit from PyTorch's general flags, if those give this precision."""
    set_fp32_precision(*flag, "none")
    if fp32_precision(*flag) != precision:
        set_fp32_precision(*flag, "ieee" if precision == "none" else precision)


def _allow(library: _Library, allowed: bool) -> Callable[[], None]:
    """Allow or forbid TF32. Returns a function that restores the flags."""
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
    """Allow or forbid TF32 in both cuBLAS and cuDNN, for a block."""
    with contextlib.ExitStack() as undo:
        for library in _LIBRARIES:
            undo.callback(_allow(library, allowed))
        yield


def _turn_off(undo: contextlib.ExitStack) -> None:
    def ieee_flags(library: _Library) -> set[_New]:
        return {flag for flag in library.new if fp32_precision(*flag) == "ieee"}

    def turn_on(library: _Library, restore: Callable[[], None], before: set[_New]) -> None:
        if ieee_flags(library) <= before:  # or else the program has since asked for FP32 itself
            restore()

    for library in _LIBRARIES:
        if True in library.allows_tf32():
            undo.callback(turn_on, library, _allow(library, False), ieee_flags(library))


STRICT = Refcounted(_turn_off)  # while it is held, the program may still turn TF32 on


def matmul_allows_tf32() -> bool:
    return fp32_precision("cuda", "matmul") == "tf32"


def convolution_allows_tf32() -> bool:
    return fp32_precision("cuda", "conv") == "tf32"


def is_overridden() -> bool:
    """Whether the environment makes cuBLAS use TF32 whatever PyTorch asks for."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE", "0") not in ("0", "")


def is_tf32_forced() -> bool:
    """Whether PyTorch's products would run in TF32 even under a NoTF32Guard."""
    return is_overridden() or (matmul_allows_tf32() and internals.prefers_cublaslt())
