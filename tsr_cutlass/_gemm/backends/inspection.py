"""A plan's kernels as text: the C++ that was compiled, and what ptxas made of it."""

import re
from dataclasses import dataclass
from pathlib import Path

from ..._runtime import driver
from ..._runtime.jit import build, cache
from ..._runtime.target import HOPPER, Target
from .. import catalog
from ..builds import Epilogue
from ..finish import finish
from ..options import Options
from ..recovery import split
from ..scoring import score


@dataclass(frozen=True, repr=False)
class KernelInfo:
    """One build. `source` is its stub, with the emitted C++ and users' sources in place."""

    source: str
    ptxas: str
    registers: int  # per thread, the most among its kernels
    spill_bytes: int
    folder: Path

    def __repr__(self) -> str:
        return f"<{self.registers} registers, {self.spill_bytes} bytes spilled, in {self.folder}>"


def describe(folder: Path) -> KernelInfo:
    def expand(found: re.Match[str]) -> str:
        path = folder / found[1]
        return path.read_text(encoding="utf-8") if path.is_file() else found[0]

    log = (folder / cache.LOG).read_text(encoding="utf-8")
    return KernelInfo(
        re.sub(r'#include "(.+)"', expand, (folder / build.MAIN).read_text(encoding="utf-8")),
        log,
        max(map(int, re.findall(r"Used (\d+) registers", log))),
        sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
        folder,
    )


def target_for(arch: str | None, backend: str) -> Target:
    """The named architecture, or else this machine's first GPU, or else Hopper."""
    if arch is None:
        if not driver.device_count():
            return Target.of(HOPPER, backend)
        gpu = driver.gpu(0)
        return Target.of(gpu.capability, backend, gpu.sms, gpu.name)
    if not (found := re.fullmatch(r"(?:sm_?)?(\d{2,3})a?", str(arch))):
        raise ValueError(f"arch must be a name such as sm_90 or sm_86, not {arch!r}")
    return Target.of(int(found[1]), backend)


def inspect(options: Options, arch: str | None) -> dict[str, KernelInfo]:
    """The kernels that depend on the plan's epilogue or score."""
    target, epilogue = target_for(arch, options.backend), Epilogue.of(options)
    kernels = (
        catalog.first_passes(target, epilogue)[0],
        score.kernel(target, options.score),
        split.kernel(target, epilogue),
        finish.kernel(target, epilogue),
    )
    folders = build.ensure(kernel.build for kernel in kernels)
    return {kernel.name: describe(folders[kernel.build]) for kernel in kernels}
