"""Compiles builds into the cache, in parallel."""

import errno
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ..errors import BuildError
from . import cache, toolchain

MAIN = "kernel.cu"
FLAGS = ("-cubin", "-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-Xptxas=-v")
_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")  # nvcc reads these by itself
_BYTES_PER_JOB = 2 << 30


@dataclass(frozen=True)
class Build:
    name: str
    arch: str  # such as sm_90a
    files: tuple[tuple[str, str], ...]  # (name, text), MAIN among them
    headers: tuple[Path, ...]  # folders whose headers count towards the key by their text
    libraries: tuple[tuple[str, Path], ...] = ()  # (version, folder): these count by their version
    generator: Path | None = None  # a Python script that runs in the build's folder before nvcc


@functools.cache
def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _key(build: Build, compiler: str) -> str:
    texts, unread = dict(build.files), [text for _, text in build.files]
    while unread:
        for name in re.findall(r'#include "([\w.]+)"', unread.pop()):
            found = [folder / name for folder in build.headers if (folder / name).is_file()]
            if found and name not in texts:
                texts[name] = _text(found[0])
                unread.append(texts[name])
    versions = [version for version, _ in build.libraries]
    script = _text(build.generator) if build.generator else ""
    inputs = sorted(texts.items()), versions, script, compiler, FLAGS, build.arch
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]


@functools.lru_cache(maxsize=512)
def _entry_name(build: Build, compiler: str) -> str:
    return f"{build.name}-{build.arch}-{_key(build, compiler)}"


def entry(build: Build) -> Path:
    """The build's folder in the cache, whether or not it exists yet."""
    flags = [f"{name}={value}" for name in _FLAG_VARIABLES if (value := os.environ.get(name))]
    compiler = " ".join([toolchain.find().version, *flags])
    return cache.root() / "kernels" / _entry_name(build, compiler)


def _failure(build: Build, log: str, path: Path) -> BuildError:
    """The first error, and for choice the first in one of the build's own headers."""
    errors = re.findall(r"^(.*\berror\b.*(?:\n .*){0,2})", log, re.MULTILINE)
    own = tuple(name for name, _ in build.files if name != MAIN)
    errors.sort(key=lambda error: not error.removeprefix("./").startswith(own))
    first = errors[0] if errors else "\n".join(log.splitlines()[-3:])
    if "gcc" in first and "No such file" in log:
        first += "\nnvcc needs a host C++ compiler: install g++"
    return BuildError(f"{first}\nBuilding {build.name} failed. The full log is {path}")


def _make(build: Build, target: Path, folder: Path) -> None:
    started = time.monotonic()
    print(f"tsr_cutlass: building {build.name} for {build.arch}\n", end="", file=sys.stderr)
    for name, text in build.files:
        (folder / name).write_text(text, encoding="utf-8")
    scratch = folder / "tmp"
    scratch.mkdir()
    includes = [f"-I{path}" for path in (".", *build.headers, *(p for _, p in build.libraries))]
    gencode = f"-gencode=arch={build.arch.replace('sm', 'compute')},code={build.arch}"
    commands = [[str(toolchain.find().nvcc), *FLAGS, gencode, *includes, MAIN, "-o", cache.BINARY]]
    if build.generator:
        commands.insert(0, [sys.executable, "-P", str(build.generator)])
    search = os.pathsep.join(os.path.abspath(path) for path in sys.path if path)
    environment = os.environ | {"TMPDIR": str(scratch), "PYTHONPATH": search}
    log = ""
    for command in commands:
        done = subprocess.run(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True
        )
        log += (done.stdout + done.stderr).decode(errors="replace")
        if done.returncode:
            if os.strerror(errno.ENOSPC) in log or shutil.disk_usage(folder).free < 1 << 20:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            kept = Path(f"{target}.log")
            kept.write_text(f"{' '.join(command)}\n{log}", encoding="utf-8")
            raise _failure(build, log, kept)
    shutil.rmtree(scratch)
    (folder / cache.LOG).write_text(log, encoding="utf-8")
    seconds = time.monotonic() - started
    print(f"tsr_cutlass: built {build.name} in {seconds:.0f} s\n", end="", file=sys.stderr)


def _jobs() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(len(os.sched_getaffinity(0)), memory // _BYTES_PER_JOB))


def ensure(builds: Iterable[Build]) -> dict[Build, Path]:
    """Each build's folder, building those that are missing or damaged."""
    entries = {build: entry(build) for build in builds}
    if missing := [build for build, path in entries.items() if not cache.is_whole(path)]:
        missing.sort(key=lambda build: build.generator is None)  # the slow ones first

        def fill(build: Build) -> None:
            cache.fill(entries[build], functools.partial(_make, build, entries[build]))

        with ThreadPoolExecutor(_jobs()) as pool:
            list(pool.map(fill, missing))
    return entries
