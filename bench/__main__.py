"""Measure on this GPU, and write tables, JSON and plots. Needs PyTorch and Matplotlib."""

import argparse
import datetime
import importlib
import importlib.metadata
import importlib.util
import json
import time
from pathlib import Path
from typing import Any

from .means import DETAILS, MEANS
from .migration import VERSION, upgraded
from .tables import table

# name: the function that measures it, and its heading.
SECTIONS = {
    "targets": ("sections.targets.speed", "Speed targets"),
    "shapes": ("shapes.programs", "The shapes of real programs"),
    "data": ("sections.data.speed", "The data of real programs"),
    "drift": ("sections.drift.slopes", "Drift, at tau=0"),
    "programs": ("sections.programs.speed", "Whole PyTorch programs"),
    "attention": ("sections.attention.speed", "Attention"),
    "convolution": ("sections.convolution.speed", "Convolution, forward and both gradients"),
    "search": ("sections.search.speed", "Nearest neighbours"),
    "linalg": ("sections.linalg.speed", "Complex products, Cholesky factors and triangular solves"),
    "flax": ("sections.flax_mlp.speed", "A flax MLP under jit"),
    "special": ("sections.special.speed", "Vectors, tolerances, symmetry and types"),
    "deepbench": ("shapes.deepbench", "A sample of DeepBench's shapes"),
    "shapes_sm80": ("shapes.on_sm80", "The shapes of real programs, on the sm80 backend"),
    "variants": ("sections.targets.variants", "Layouts, odd sizes and epilogues, at 4096³"),
    "fusions": ("sections.fusions.speed", "Fused epilogues against PyTorch"),
    "first_results": ("sections.fusions.first_results", "An epilogue's first result"),
    "ranges": ("sections.ranges.speed", "Wide ranges, inf and NaN, at 8192³"),
    "host": ("sections.overheads.host", "Host time"),
    "torch_host": ("sections.torch_overheads.host", "Host time from PyTorch"),
    "workspace": ("sections.overheads.workspace", "Workspace"),
    "ceilings": ("sections.stages.ceilings", "The first pass and the cast against their ceilings"),
    "stages": ("sections.stages.per_stage", "Time per stage"),
    "model": ("sections.overheads.model", "The model's choice against tuning"),
    "paper": ("sections.paper.claims", "The paper's claims"),
    "scores": ("sections.sweeps.scores", "Score against true tile error"),
    "taus": ("sections.sweeps.taus", "Error against speed, as tau falls"),
    "sizes": ("sections.sweeps.sizes", "Speed and error against size"),
    "sustained": ("sections.sustained.speed", "Under a sustained load, at 8192³"),
}


def _machine() -> dict[str, str]:
    import torch

    import tsr_cutlass
    from tsr_cutlass._runtime import driver
    from tsr_cutlass._runtime.jit import toolchain

    found = {
        "GPU": torch.cuda.get_device_name(),
        "date": datetime.date.today().isoformat(),
        "tsr_cutlass": tsr_cutlass.__version__,
        "driver's CUDA": driver.version(),
        "nvcc": toolchain.find().version,
    }
    for package in "nvidia-cutlass", "nvidia-cublas", "torch", "triton", "jax":
        for distribution in importlib.metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    return found


def _means(name: str, rows: list[dict[str, Any]]) -> str:
    return f"{table(MEANS[name](rows))}\n" if name in MEANS else ""


def _tables(name: str, rows: list[dict[str, Any]]) -> str:
    details = DETAILS[name](rows) if name in DETAILS else []
    return "\n".join(table(x) for x in (rows, details) if x)


def render(results: dict[str, Any], folder: Path) -> None:
    from .plots import PLOTS

    text = "# Benchmark results\n\nWritten by `python -m bench`. The method is in "
    text += "[docs/reference/benchmark.md](../../docs/reference/benchmark.md).\n\n"
    text += table([results["machine"]])
    for name, rows in results["sections"].items():
        text += f"\n## {SECTIONS[name][1]}\n\n"
        machine = results.get("earlier", {}).get(name, results["machine"])
        if machine != results["machine"]:
            text += "Measured with version {tsr_cutlass}, on an {GPU}, on {date}.\n\n".format_map(
                machine
            )
        text += _means(name, rows)
        if name in PLOTS:
            figure = PLOTS[name](rows)
            figure.suptitle(f"{SECTIONS[name][1]}: {machine['GPU']}")
            figure.savefig(folder / f"{name}.png", dpi=110)
            text += f"![{SECTIONS[name][1]}]({name}.png)\n\n"
        text += _tables(name, rows)
    (folder / "README.md").write_text(text, encoding="utf-8")


def _measure(names: list[str], path: Path, before: dict[str, Any]) -> dict[str, Any]:
    """The sections of `before` that are not measured again stay, with the machine that they had."""
    sections = before.get("sections", {})
    earlier = {name: before["machine"] for name in sections} | before.get("earlier", {})
    results = {"version": VERSION, "machine": _machine(), "earlier": earlier, "sections": {}}
    for name in names:
        where, heading = SECTIONS[name]
        module, function = where.rsplit(".", 1)
        started = time.perf_counter()
        rows = list(getattr(importlib.import_module(f"bench.{module}"), function)())
        print(f"\n{heading} ({time.perf_counter() - started:.0f} s)\n")
        print(f"{_means(name, rows)}{_tables(name, rows)}", end="", flush=True)
        sections[name] = rows
        earlier.pop(name, None)
        results["sections"] = {x: sections[x] for x in SECTIONS if x in sections}
        path.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="(build/bench)")
    parser.add_argument("--redraw", action="store_true", help="from OUT's results, with no GPU")
    arguments = parser.parse_args()
    path = arguments.out / "results.json"
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()}: choose from {', '.join(SECTIONS)}")
    for package in "matplotlib", *(() if arguments.redraw else ("torch",)):
        if not importlib.util.find_spec(package):
            parser.error(f"the benchmark needs {package}: pip install {package}")
    try:
        reads = arguments.redraw or path.exists()
        results = upgraded(json.loads(path.read_bytes())) if reads else {}
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {path}: {error}")
    if not arguments.redraw:
        if not importlib.import_module("torch").cuda.is_available():
            parser.error("PyTorch sees no GPU: run the benchmark on a machine that has one")
        arguments.out.mkdir(parents=True, exist_ok=True)
        results = _measure(arguments.sections or list(SECTIONS), path, results)
    render(results, arguments.out)
    print(f"\nThe report is {arguments.out / 'README.md'}")


if __name__ == "__main__":
    main()
