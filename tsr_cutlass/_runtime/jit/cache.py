"""Where built kernels lie: in the user's cache, and in the package if its wheel carried some.

An entry is a folder, named for its build and its compiler. It appears whole or not at all.
"""

import contextlib
import fcntl
import glob
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import platformdirs

from ...errors import BuildError

BINARY, LOG, _DIGEST = "kernel.cubin", "build.log", "sha256"
PACKAGED = Path(__file__).with_name("built")  # laid out as a cache is
_KERNELS, _BY = "kernels", "-nvcc"


def root() -> Path:
    chosen = os.environ.get("TSR_CUTLASS_CACHE") or platformdirs.user_cache_dir("tsr_cutlass")
    return Path(chosen).expanduser().absolute()


def entry(name: str, compiler: str) -> Path:
    """In the user's cache, whether or not it exists yet. `compiler` is a version."""
    return root() / _KERNELS / f"{name}{_BY}{compiler}"


def compiler_of(entry: Path) -> str:
    return entry.name.rpartition(_BY)[2]


def entries(name: str) -> dict[Path, str]:
    """One build's entries, whole or not, each with its compiler's version."""
    paths = (
        folder / found
        for folder in (root() / _KERNELS, PACKAGED / _KERNELS)
        for found in glob.glob(f"{glob.escape(name)}{_BY}*", root_dir=folder)
    )
    versions = {path: compiler_of(path) for path in paths}
    return {path: x for path, x in versions.items() if x.replace(".", "").isdecimal()}


def _seal(folder: Path, name: str, files: Sequence[bytes]) -> bytes:
    """A digest of these files, and then their names, one a line. The entry's name counts too, so
    that its files cannot pass for another build's."""
    digest = hashlib.sha256(name.encode())
    for file in files:
        digest.update(file + (folder / os.fsdecode(file)).read_bytes())
    return b"\n".join([digest.hexdigest().encode(), *files])


def is_whole(entry: Path) -> bool:
    """Whether the files that its build wrote are unchanged. Any others are ignored."""
    try:
        seal = (entry / _DIGEST).read_bytes()
        return seal == _seal(entry, entry.name, seal.split(b"\n")[1:])
    except (OSError, ValueError):  # a damaged name may hold a null byte
        return False


def export(source: Path, folder: Path) -> Path:
    """Copy an entry into `folder`, which can then serve as a cache."""
    target = folder.absolute() / _KERNELS / source.name
    if not is_whole(target):
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(source, target)
    return target


def packaged() -> list[tuple[str, str]]:
    """The architecture and the compiler's version of each kernel that came with the package."""
    names = glob.glob(f"*{_BY}*[0-9]", root_dir=PACKAGED / _KERNELS)
    return [(name.split("-")[-3], compiler_of(Path(name))) for name in names]


def fill(entry: Path, make: Callable[[Path], None]) -> None:
    """Run `make` in a new folder and rename that to `entry`, unless another process gets there
    first. The lock dies with its holder, so a killed build blocks nobody."""
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{entry}.lock", "w") as lock:
            with contextlib.suppress(OSError):  # without locks, at worst a kernel is built twice
                fcntl.flock(lock, fcntl.LOCK_EX)
                for abandoned in entry.parent.glob(f"{entry.name}.build-*"):
                    shutil.rmtree(abandoned, ignore_errors=True)
            if is_whole(entry):
                return
            folder = Path(tempfile.mkdtemp(prefix=f"{entry.name}.build-", dir=entry.parent))
            try:
                make(folder)
                files = sorted(os.listdir(os.fsencode(folder)))
                (folder / _DIGEST).write_bytes(_seal(folder, entry.name, files))
                folder.chmod(0o755)
                shutil.rmtree(entry, ignore_errors=True)
                folder.rename(entry)
            finally:
                shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise BuildError(
            f"cannot write the kernel cache {entry.parent} ({error.strerror}): make room, or set "
            "TSR_CUTLASS_CACHE to a writable folder"
        ) from error
