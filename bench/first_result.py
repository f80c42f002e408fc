"""Time a wheel's first result with no compiler, for each route and type. Needs a GPU.

The wheel is unpacked into a folder of its own, and uses this environment's dependencies.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .tables import table

LIMIT = 2.0  # seconds from CUDA's start
_LARGE, _THIN, _VECTOR = (1024, 1024, 1024), (64, 2048, 2048), (1, 2048, 2048)


class Case(NamedTuple):
    shape: tuple[int, int, int] = _LARGE
    plan: Mapping[str, Any] = {}
    dtype: str = "float32"
    prepared: bool = False


CASES = {
    "scored": Case(),
    "tau=0": Case(plan={"tau": 0}),
    "fp32 recovery": Case(plan={"tau": 1e-5, "recovery": "fp32"}),
    "fp64 recovery": Case(plan={"tau": 1e-8, "recovery": "fp64"}),
    "instability": Case(plan={"tau": 1, "score": "instability"}),
    "prepared": Case(prepared=True),
    "split_fused": Case((16384, 256, 1024), {"tau": 0}),
    "fused first pass": Case((16384, 256, 2048), {}),
    "thin": Case(_THIN),
    "deep": Case((128, 128, 65536)),
    "shallow": Case((512, 512, 8)),
    "vector": Case(_VECTOR),
    "thin, bfloat16": Case(_THIN, dtype="bfloat16"),
    "vector, float16": Case(_VECTOR, dtype="float16"),
    **{x: Case(dtype=x) for x in ("float64", "float8_e4m3fn", "int8", "complex64", "complex128")},
    "to bfloat16": Case(plan={"out_dtype": "bfloat16"}),
    "float64 to float16": Case(plan={"out_dtype": "float16"}, dtype="float64"),
}


def first_result(case: Case) -> dict[str, Any]:
    """In a new process. The time includes the package's import, and the copies of host arrays."""
    import ml_dtypes  # noqa: F401  (teaches NumPy its types' names)
    import numpy as np
    from cuda.bindings import driver as cu

    (m, n, k), rng = case.shape, np.random.default_rng(0)
    a, b = ((4 * rng.standard_normal(x, np.float32)).astype(case.dtype) for x in ((m, k), (k, n)))
    cu.cuInit(0)
    cu.cuDevicePrimaryCtxRetain(0)

    started = time.perf_counter()
    import tsr_cutlass

    plan = tsr_cutlass.Plan(**{"tau": 2e-3, **case.plan})
    d, report = plan.run_with_report(a, plan.prepare(b) if case.prepared else b)
    seconds = time.perf_counter() - started

    wide = np.complex128 if "complex" in case.dtype else np.float64
    exact = a.astype(wide) @ b.astype(wide)
    error = float(np.linalg.norm(d.astype(wide) - exact) / np.linalg.norm(exact))
    is_right = error < 2**-8 and report.backend != "numpy"  # bfloat16's rounding is the coarsest
    is_wheels = Path(tsr_cutlass.__file__).is_relative_to(Path.cwd())
    return {
        "engines": ", ".join(np.unique(report.engine)),
        "error": error,
        "seconds": round(seconds, 2),
        "met": is_right and is_wheels and seconds <= LIMIT,
    }


def measure(name: str, site: Path) -> dict[str, Any]:
    nowhere = str(site / "absent")
    hidden = dict.fromkeys(("PATH", "TSR_CUTLASS_NVCC", "TSR_CUTLASS_CACHE"), nowhere)
    search = os.pathsep.join([str(site), *map(os.path.abspath, sys.path)])
    environment = os.environ | hidden | {"PYTHONPATH": search, "TSR_CUTLASS_TUNING": nowhere}
    code = f"from bench.first_result import *; print(json.dumps(first_result(CASES[{name!r}])))"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=site, env=environment, stdout=subprocess.PIPE
    )
    failed = {"engines": None, "error": None, "seconds": None, "met": False}
    return {"case": name} | (failed if done.returncode else json.loads(done.stdout))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.first_result", description=__doc__)
    parser.add_argument("wheel", type=Path, help="from scripts/wheel")
    parser.add_argument("cases", nargs="*", help=f"of {'; '.join(CASES)} (default: all)")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(arguments.wheel) as wheel:
        wheel.extractall(folder)
        subprocess.run(
            [sys.executable, "-m", "compileall", "-q", folder], check=True
        )  # as pip does
        rows = [measure(name, Path(folder).resolve()) for name in arguments.cases or CASES]
    print(table(rows))
    sys.exit(not all(row["met"] for row in rows))


if __name__ == "__main__":
    main()
