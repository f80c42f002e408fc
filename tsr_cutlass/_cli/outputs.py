"""Writes files whole or not at all, and finds out beforehand whether it can."""

import contextlib
import math
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import numpy as np

from .._runtime.layout import Layout
from . import formats


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from None


@contextlib.contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A new file beside `path`, which takes its place if the block succeeds."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".tsr-cutlass-{secrets.token_hex(4)}{path.suffix}"
    with writing(path):
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise OSError("it exists, and is not a writable file")
        draft.touch(exist_ok=False)
    try:
        yield draft
        with writing(path):
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def format_of(path: Path) -> ModuleType:
    if not (name := formats.named_by(path) if path.suffix else "npy"):
        raise ValueError(f"cannot tell a format from {path}: end it in {formats.USUAL_SUFFIXES}")
    try:
        return formats.module(name)
    except ModuleNotFoundError as error:
        raise formats.missing(error, f"writing {path}") from None


def require_room(path: Path, draft: Path, result: Layout) -> None:
    """Refuse a result that the format cannot hold, by writing a tiny one of its type and rank."""
    module = format_of(path)
    refusal = f"{path} cannot hold a {result.dtype} result of shape {result.shape}"
    if result.nbytes > getattr(module, "MOST_BYTES", math.inf):
        raise ValueError(f"{refusal}, which is too large for its format: use .npy")
    with writing(path):
        try:
            module.write(draft, np.zeros((1,) * len(result.shape), result.dtype))
        except OSError:
            raise
        except Exception as error:  # each library has its own
            raise ValueError(f"{refusal} ({error}): use .npy") from None
