"""Builds a wheel that carries its kernels. Other arguments go to `tsr-cutlass precompile`."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def run(tree: Path, *arguments: str | Path) -> None:
    """A module runs from `tree`, so the kernels come from the very source that is packed."""
    if status := subprocess.run([sys.executable, "-B", "-m", *arguments], cwd=tree).returncode:
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/wheel", description=__doc__, allow_abbrev=False)
    parser.add_argument("--outdir", type=Path, default=ROOT / "dist", help="default: dist")
    own, others = parser.parse_known_args()
    if cache := os.environ.get("TSR_CUTLASS_CACHE"):  # it may be relative to this folder
        os.environ["TSR_CUTLASS_CACHE"] = str(Path(cache).expanduser().absolute())
    if "/" in (compiler := os.environ.get("TSR_CUTLASS_NVCC", "")):  # and so may this
        os.environ["TSR_CUTLASS_NVCC"] = str(Path(compiler).expanduser().absolute())

    # In a copy, so that no binary lands in the clone, where a later install would pick it up.
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder)
        package = shutil.copytree(ROOT / "tsr_cutlass", tree / "tsr_cutlass")
        for name in "pyproject.toml", "README.md":
            shutil.copy(ROOT / name, tree)
        run(tree, "tsr_cutlass", "precompile", *others, "--export", package / "_runtime/jit/built")
        run(tree, "build", "--quiet", "--wheel", "--no-isolation", "-o", own.outdir.absolute())


if __name__ == "__main__":
    main()
