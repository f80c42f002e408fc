"""Finds builds that are ready, and compiles the others into the cache, in parallel."""

import contextlib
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

from ...errors import BuildError
from . import cache, toolchain

MAIN = "kernel.cu"
FLAGS = ("-cubin", "-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-Xptxas=-v")
_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")  # nvcc reads these by itself
# conda's nvcc names its host compiler in those variables. That changes no cubin.
_HOST_COMPILER = re.compile(r"(?:-ccbin|--compiler-bindir)[= ]+\S+")
_BYTES_PER_JOB = 2 << 30


@dataclass(frozen=True)
class Build:
    name: str
    arch: str  # such as sm_90a
    files: tuple[tuple[str, str], ...]  # (name, text), MAIN among them
    headers: tuple[Path, ...]  # folders whose headers count towards the key by their text
    libraries: tuple[tuple[str, Path], ...] = ()  # (version, folder): these count by their version
    generator: Path | None = None  # a Python script that runs in the build's folder before nvcc

    def __hash__(self) -> int:
        """Each new shape looks up its kernels, and paths are slow to hash."""
        return hash(self.files)


@functools.cache
def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _key(build: Build, flags: tuple[str, ...]) -> str:
    texts, unread = dict(build.files), [text for _, text in build.files]
    while unread:
        for name in re.findall(r'#include "([\w.]+)"', unread.pop()):
            found = [folder / name for folder in build.headers if (folder / name).is_file()]
            if found and name not in texts:
                texts[name] = _text(found[0])
                unread.append(texts[name])
    versions = [version for version, _ in build.libraries]
    script = _text(build.generator) if build.generator else ""
    inputs = sorted(texts.items()), versions, script, flags, build.arch
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]


@functools.lru_cache(maxsize=512)
def _name(build: Build, flags: tuple[str, ...]) -> str:
    return f"{build.name}-{build.arch}-{_key(build, flags)}"


def name_of(build: Build) -> str:
    """It changes with all that goes into the cubin, but for the compiler's version."""
    before, after = (_HOST_COMPILER.sub("", os.environ.get(x, "")) for x in _FLAG_VARIABLES)
    return _name(build, (*before.split(), *FLAGS, *after.split()))


def _ready(build: Build, this_compiler: bool) -> Path | None:
    """The newest compiler's entry that the driver loads."""
    found = cache.entries(name_of(build))
    if this_compiler:
        with contextlib.suppress(BuildError):  # with none that works, any entry will have to do
            version = toolchain.find(build.arch).version
            found = {path: x for path, x in found.items() if x == version}
    for path in sorted(found, key=lambda path: toolchain.numbers(found[path]), reverse=True):
        if toolchain.suits_driver(found[path]) and cache.is_whole(path):
            return path
    return None


def _why_missing(build: Build) -> str:
    found = cache.entries(name_of(build))
    if newer := [x for x in found.values() if not toolchain.suits_driver(x)]:
        return f"was built by nvcc {newer[0]}, for a newer driver"
    if found:
        return f"is damaged or unreadable in {next(iter(found)).parents[1]}"
    carried = sorted({arch for arch, _ in cache.packaged()})
    if carried and build.arch not in carried:
        return f"is not built yet in {cache.root()} (the package has only {', '.join(carried)})"
    return f"is not built yet in {cache.root()}"


def _compiler_for(build: Build) -> toolchain.Toolchain:
    try:
        return toolchain.find(build.arch)
    except BuildError as error:
        kernel = f"the kernel {build.name} for {build.arch}"
        raise BuildError(f"{kernel} {_why_missing(build)}, and {error}") from None


def _failure(build: Build, log: str, path: Path) -> BuildError:
    """The first error, and for choice the first in one of the build's own headers."""
    errors = re.findall(r"^(.*\berror\b.*(?:\n .*){0,2})", log, re.MULTILINE)
    own = tuple(name for name, _ in build.files if name != MAIN)
    errors.sort(key=lambda error: not error.removeprefix("./").startswith(own))
    first = errors[0] if errors else "\n".join(log.splitlines()[-3:])
    if "gcc" in first and "No such file" in log:
        first += "\nnvcc needs a host C++ compiler: install g++"
    return BuildError(f"{first}\nBuilding {build.name} failed. The full log is {path}")


def _make(build: Build, nvcc: Path, target: Path, folder: Path) -> None:
    started = time.monotonic()
    print(f"tsr_cutlass: building {build.name} for {build.arch}\n", end="", file=sys.stderr)
    for name, text in build.files:
        (folder / name).write_text(text, encoding="utf-8")
    scratch = folder / "tmp"
    scratch.mkdir()
    includes = [f"-I{path}" for path in (".", *build.headers, *(p for _, p in build.libraries))]
    gencode = f"-gencode=arch={build.arch.replace('sm', 'compute')},code={build.arch}"
    commands = [[str(nvcc), *FLAGS, gencode, *includes, MAIN, "-o", cache.BINARY]]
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


def _fill(build: Build, compiler: toolchain.Toolchain) -> Path:
    entry = cache.entry(name_of(build), compiler.version)
    cache.fill(entry, functools.partial(_make, build, compiler.nvcc, entry))
    return entry


def ensure(builds: Iterable[Build], this_compiler: bool = False) -> dict[Build, Path]:
    """Each build's folder, building those that are missing or damaged.

    Another compiler's entry will do, unless `this_compiler` is set or the user has named one.
    """
    this_compiler = this_compiler or bool(toolchain.named())
    ready = {build: _ready(build, this_compiler) for build in builds}
    missing = [build for build, path in ready.items() if not path]
    missing.sort(key=lambda build: build.generator is None)  # the slow ones first
    compilers = [_compiler_for(build) for build in missing]
    made = {}
    if missing:
        with ThreadPoolExecutor(_jobs()) as pool:
            made = dict(zip(missing, pool.map(_fill, missing, compilers), strict=True))
    return {build: path or made[build] for build, path in ready.items()}
