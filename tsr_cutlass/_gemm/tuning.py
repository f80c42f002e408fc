"""The tuning file: for each GPU, the measured best first pass for some shapes."""

import dataclasses
import fcntl
import functools
import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

import platformdirs

from .._runtime.target import Target
from ..errors import BuildError
from .builds import Epilogue
from .first_pass import first_pass
from .first_pass.first_pass import Config

VERSION = 1
_KEY = re.compile(r"(\d+)x(\d+)x(\d+)x(\d+)")


def covers(epilogue: Epilogue) -> bool:
    """Tuning measures the plain float32 kernel. Any other has its own registers and stores."""
    return epilogue.graph.is_identity and epilogue.real == epilogue.stored == "float32"


def root() -> Path:
    """Beside the user's other settings, since unlike the kernel cache it is not disposable."""
    chosen = os.environ.get("TSR_CUTLASS_TUNING") or platformdirs.user_config_dir("tsr_cutlass")
    return Path(chosen).expanduser()


def path_for(target: Target) -> Path:
    name = re.sub(r"\W+", "-", f"{target.name} {target.sms} {target.family}")
    return root() / f"{name}.json"


class _NewerError(ValueError):
    pass


def _parse(text: bytes, target: Target) -> dict[str, Config]:
    data: Any = json.loads(text)
    if data["version"] != VERSION:
        raise _NewerError(f"it has version {data['version']}, and this release reads {VERSION}")
    known = {
        json.dumps(dataclasses.asdict(x), sort_keys=True): x for x in first_pass.candidates(target)
    }
    return {key: known[json.dumps(x, sort_keys=True)] for key, x in data["shapes"].items()}


_DAMAGED = (ValueError, KeyError, TypeError, AttributeError)


@functools.lru_cache(maxsize=16)
def _read(path: Path, target: Target, _stamp: tuple[int, int]) -> dict[str, Config]:
    try:
        return _parse(path.read_bytes(), target)
    except (OSError, *_DAMAGED) as error:
        message = f"ignoring the tuning file {path} ({error!r}): run tsr-cutlass tune again"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return {}


def _stored(target: Target) -> dict[str, Config]:
    path = path_for(target)
    try:
        status = path.stat()
    except OSError:
        return {}
    return _read(path, target, (status.st_mtime_ns, status.st_size))


def winners(target: Target) -> dict[tuple[int, ...], Config]:
    """By M, N, K and the batch."""
    found = ((_KEY.fullmatch(key), config) for key, config in _stored(target).items())
    return {tuple(map(int, x.group(2, 3, 4, 1))): config for x, config in found if x}


def store(target: Target, m: int, n: int, k: int, batch: int, winner: Config | None) -> Path:
    """Set one shape's winner, or with None drop it, keeping the others.

    A damaged file is set aside, and a newer one refused.
    """
    path, shape = path_for(target), f"{batch}x{m}x{n}x{k}"
    if not winner and shape not in _stored(target):
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                shapes = _parse(path.read_bytes(), target) if path.exists() else {}
            except _NewerError as error:
                raise BuildError(f"will not replace {path}: {error}. Move it away first") from None
            except _DAMAGED:
                path.replace(path.with_suffix(".damaged"))
                shapes = {}
            stored = {
                key: dataclasses.asdict(x) for key, x in (shapes | {shape: winner}).items() if x
            }
            draft = path.with_suffix(".draft")
            draft.write_text(
                json.dumps({"version": VERSION, "gpu": target.name, "shapes": stored}, indent=1)
            )
            draft.replace(path)
    except OSError as error:
        raise BuildError(
            f"cannot write the tuning file {path} ({error.strerror}): make room, or set "
            "TSR_CUTLASS_TUNING to a writable folder"
        ) from error
    return path
