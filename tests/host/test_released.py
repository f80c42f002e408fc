"""What worked with a released version still works: its names, command lines and files.

The folder `released` records them. New names, optional parameters, flags and choices are allowed.
"""

import argparse
import importlib
import inspect
import json
import pickle
import pkgutil
import re
import shutil
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from helpers import Reference, operands
from planning import tuned_to

import bench.__main__
import bench.migration
import bench.real
import tsr_cutlass.__main__
from tsr_cutlass import Plan, epilogues
from tsr_cutlass._runtime.target import Target

RELEASED = Path(__file__).with_name("released")
PYTHON, COMMANDS = (
    tomllib.loads((RELEASED / name).read_text(encoding="utf-8"))
    for name in ("python.toml", "commands.toml")
)


def resolve(name):
    for framework in "torch", "jax":
        if name.startswith(f"tsr_cutlass.{framework}"):
            pytest.importorskip(framework)
    return kernel_info() if name == "KernelInfo" else pkgutil.resolve_name(name)


def kernel_info():
    """What `Plan.inspect` returns. It has no public home, and a real one needs nvcc."""
    assert "KernelInfo" in str(Plan.inspect.__annotations__["return"])
    package = Path(tsr_cutlass.__file__).parent
    (source,) = (x for x in package.rglob("*.py") if b"\nclass KernelInfo" in x.read_bytes())
    module = ".".join(source.relative_to(package.parent).with_suffix("").parts)
    return importlib.import_module(module).KernelInfo


def assert_takes_the_same_calls(function, recorded):
    """Only optional parameters are new, and they move no positional one."""
    stub = eval(f"lambda {recorded[1:-1]}: None", {"nan": np.nan})
    old, new = (inspect.signature(x).parameters for x in (stub, function))
    what = f"{function.__qualname__} was released as {recorded}"

    def described(parameters):
        return [(x.name, x.kind, repr(x.default)) for x in parameters.values() if x.name in old]

    assert described(new) == described(old), what
    positional = [name for name, x in old.items() if x.kind < x.VAR_POSITIONAL]
    assert list(new)[: len(positional)] == positional, what
    for x in (x for name, x in new.items() if name not in old):
        assert x.default is not x.empty or x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD), what


@pytest.mark.parametrize("name", PYTHON["modules"])
def test_a_module(name):
    module, recorded = resolve(name), PYTHON["modules"][name]
    assert [
        x for x in recorded["exports"] if not (x in module.__all__ and hasattr(module, x))
    ] == []
    for function, signature in recorded.get("signatures", {}).items():
        assert_takes_the_same_calls(getattr(module, function), signature)


@pytest.mark.parametrize("name", PYTHON["classes"])
def test_a_class(name):
    cls, recorded = resolve(name), PYTHON["classes"][name]
    assert [x for x in recorded.get("bases", ()) if not issubclass(cls, resolve(x))] == []
    fields = getattr(cls, "__dataclass_fields__", ())  # one with no default is not on the class
    attributes = {x for x in dir(cls) if not callable(getattr(cls, x, None))}.union(fields)
    assert set(recorded.get("attributes", ())) <= attributes
    for method, signature in recorded.get("signatures", {}).items():
        assert_takes_the_same_calls(getattr(cls, method), signature)


def test_the_version():
    assert re.match(r"\d+\.\d+\.\d+", tsr_cutlass.__version__)


def parser_of(command):
    """The parser that a command's `main` builds, caught before it reads any arguments."""

    class Caught(BaseException):
        pass

    def catch(parser, *_):
        raise Caught(parser)

    program = bench if command == "python -m bench" else tsr_cutlass
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Caught) as caught:
        patch.setattr(argparse.ArgumentParser, "parse_args", catch)
        program.__main__.main()
    (parser,) = caught.value.args
    if command.startswith("tsr-cutlass "):
        (commands,) = (x for x in parser._actions if x.nargs == argparse.PARSER)
        return commands.choices[command.split()[1]]
    return parser


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command(command):
    parser = parser_of(command)
    flags = {flag: action for action in parser._actions for flag in action.option_strings}
    for flag, recorded in COMMANDS[command]["flags"].items():
        assert flag in flags
        default = None if flags[flag].default is argparse.SUPPRESS else flags[flag].default
        assert str(default) == str(recorded.get("default")), flag
        if flags[flag].choices is not None:
            assert "choices" in recorded, f"{flag} took any value"
            assert set(recorded["choices"]) <= set(flags[flag].choices), flag
    for example in COMMANDS[command]["examples"]:
        parser.parse_args(example.split())


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A user who has set no variable."""
    ours = ("TSR_CUTLASS_" + x for x in ("CACHE", "TUNING", "NVCC", "REAL_OPERANDS"))
    for name in *ours, "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "CUDA_HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def info(capsys, row):
    assert tsr_cutlass.__main__.main(["info"]) == 0
    return re.search(rf"^{row}  +(.*)$", capsys.readouterr().out, re.MULTILINE)[1]


@pytest.mark.parametrize(
    ("row", "default", "xdg", "variable"),
    [
        ("kernel cache", ".cache", "XDG_CACHE_HOME", "TSR_CUTLASS_CACHE"),
        ("tuning", ".config", "XDG_CONFIG_HOME", "TSR_CUTLASS_TUNING"),
    ],
)
def test_a_folder(home, monkeypatch, capsys, row, default, xdg, variable):
    """Each setting overrides those before it, and an empty one counts as unset."""
    assert info(capsys, row) == f"{home}/{default}/tsr_cutlass"
    for name, value, folder in [
        (xdg, "", f"{default}/tsr_cutlass"),
        (xdg, f"{home}/xdg", "xdg/tsr_cutlass"),
        (variable, "", "xdg/tsr_cutlass"),
        (variable, f"{home}/chosen", "chosen"),
        (variable, "~/mine", "mine"),
    ]:
        monkeypatch.setenv(name, value)
        assert info(capsys, row) == f"{home}/{folder}", f"{name}={value}"


def test_the_compiler(home, monkeypatch, capsys):
    """Each setting overrides those before it."""
    for name, value in ("PATH", "bin"), ("CUDA_HOME", ""), ("TSR_CUTLASS_NVCC", "bin/nvcc"):
        nvcc = home / name / "bin" / "nvcc"
        nvcc.parent.mkdir(parents=True)
        nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 12.8, V12.8.61'\n")
        nvcc.chmod(0o755)
        monkeypatch.setenv(name, str(home / name / value))
        assert info(capsys, "compiler") == f"nvcc 12.8.61, {nvcc}"


@pytest.mark.parametrize(
    ("variable", "value", "file"),
    [
        ("HOME", "", ".cache/tsr_cutlass/real_operands.npz"),
        ("XDG_CACHE_HOME", "xdg", "xdg/tsr_cutlass/real_operands.npz"),
        ("TSR_CUTLASS_REAL_OPERANDS", "mine.npz", "mine.npz"),
    ],
)
def test_the_benchmarks_operands(home, monkeypatch, variable, value, file):
    monkeypatch.setitem(sys.modules, "transformers", None)  # so that a miss downloads nothing
    monkeypatch.setenv(variable, str(home / value))
    layers = ["attention_qkv", "mlp_up", "mlp_down_outliers"]
    (home / file).parent.mkdir(parents=True, exist_ok=True)
    np.savez(home / file, **{f"{x}.{side}": np.eye(2) for x in layers for side in "AB"})
    assert list(bench.real.load()) == layers


PICKLED = {
    "default": {"tau": 2e-3},
    "tolerances": {"tau": 1e-4, "atol": 1e-6, "recovery": "fp64", "backend": "numpy"},
    "others": {
        "tau": 50.0,
        "score": "instability",
        "recovery": "fp32",
        "out_dtype": "float16",
        "backend": "sm80",
    },
    "ready_made": {"tau": 2e-3, "epilogue": epilogues.bias_gelu, "backend": "numpy"},
    "operation": {"tau": 2e-3, "epilogue": epilogues.relu, "backend": "numpy"},
}


def test_pickled_plans():
    """A pickle names its epilogue by the private module that defined it."""
    plans = pickle.loads((RELEASED / "plans.pickle").read_bytes())
    assert list(plans) == list(PICKLED)
    for name, plan in plans.items():
        assert type(plan) is Plan and repr(plan) == repr(Plan(**PICKLED[name]))
    a, b = operands()
    Reference(a, b).check(*plans["tolerances"].run_with_report(a, b), 1e-4, 1e-6)


def assert_read_whole(path, family):
    h100 = Target(90, family, 132, "NVIDIA H100 80GB HBM3")
    shapes = json.loads(path.read_bytes())["shapes"]
    assert shapes
    for shape, stored in shapes.items():
        batch, m, n, k = map(int, shape.split("x"))
        found = tuned_to(h100, m, n, k, batch)
        expected = stored | {"cluster": tuple(stored["cluster"])}
        assert {name: getattr(found, name) for name in stored} == expected


@pytest.mark.filterwarnings("error")
def test_a_tuning_file(home):
    folder = home / ".config" / "tsr_cutlass"
    folder.mkdir(parents=True)
    path = Path(shutil.copy(RELEASED / "NVIDIA-H100-80GB-HBM3-132-sm90.json", folder))
    before = path.read_bytes()
    assert_read_whole(path, "sm90")
    assert path.read_bytes() == before


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("family", "clusters"), [("sm90", [[1, 1], [2, 1], [1, 2]]), ("sm80", [[1, 1]])]
)
def test_a_tuning_file_with_everything_that_tune_could_choose(
    tmp_path, monkeypatch, family, clusters
):
    """One configuration that is no longer known would cost a user the whole file."""
    winners = [
        {"width": width, "cluster": cluster, "stages": stages, "raster": raster}
        for width, stages in [(256, 3), (256, 4), (128, 4), (128, 6)]
        for cluster in clusters
        for raster in (4, 8, 16, 32)
    ]
    shapes = {f"{batch}x1024x2048x4096": winner for batch, winner in enumerate(winners, 1)}
    path = tmp_path / f"NVIDIA-H100-80GB-HBM3-132-{family}.json"
    path.write_text(json.dumps({"version": 1, "gpu": "NVIDIA H100 80GB HBM3", "shapes": shapes}))
    monkeypatch.setenv("TSR_CUTLASS_TUNING", str(tmp_path))
    assert_read_whole(path, family)


def tables_of(markdown):
    """Each table, as a list of rows that map its columns to their cells."""
    for table in re.findall(r"(?:^\|.*\n)+", markdown, re.MULTILINE):
        lines = ([cell.strip() for cell in x[1:-1].split(" | ")] for x in table.splitlines())
        columns, _, *rows = lines
        yield [dict(zip(columns, row, strict=True)) for row in rows]


def shows(cell, value):
    if isinstance(value, bool):
        return ("yes" if value else "no") in cell
    if value is None or isinstance(value, str):
        return cell == (value or "")
    if cell.endswith("%"):
        return float(cell[:-1]) == pytest.approx(100 * value, abs=0.051)
    return float(cell.replace(",", "")) == pytest.approx(value, rel=0.051)  # of two digits


def test_benchmark_results(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    path = Path(shutil.copy(RELEASED / "results.json", tmp_path))
    before = path.read_bytes()
    results = json.loads(before)
    sections = results["sections"]
    monkeypatch.setattr(sys, "argv", ["bench", *sections, "--redraw", "--out", str(tmp_path)])
    bench.__main__.main()

    tables = tables_of((tmp_path / "README.md").read_text(encoding="utf-8"))
    for rows, table in zip([[results["machine"]], *sections.values()], tables, strict=True):
        for row, cells in zip(rows, table, strict=True):
            for column, value in row.items():
                if column == "plan":
                    value = value.replace("default", "tau=2e-3")
                assert isinstance(value, list) or shows(cells[column], value), (column, row)
    assert {"scores", "sizes", "stages", "taus"} <= {x.stem for x in tmp_path.glob("*.png")}
    assert path.read_bytes() == before


def test_measuring_some_sections_keeps_the_others(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    torch = pytest.importorskip("torch")
    path = Path(shutil.copy(RELEASED / "results.json", tmp_path))
    before = bench.migration.upgraded(json.loads(path.read_bytes()))
    before["sections"] = {x: before["sections"][x] for x in ("targets", "host", "workspace")}
    path.write_text(json.dumps(before))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for name, version in ("host", "2"), ("workspace", "3"):
        machine = before["machine"] | {"tsr_cutlass": version}
        monkeypatch.setattr(bench.__main__, "_machine", machine.copy)
        monkeypatch.setattr(f"bench.sections.overheads.{name}", lambda: [{"what": "new"}])
        monkeypatch.setattr(sys, "argv", ["bench", name, "--out", str(tmp_path)])
        bench.__main__.main()

    new = [{"what": "new"}]
    kept = before["sections"] | {"host": new, "workspace": new}
    assert json.loads(path.read_bytes())["sections"] == kept
    report = (tmp_path / "README.md").read_text(encoding="utf-8")
    assert re.findall(r"Measured with version (\S+),", report) == ["0.1.0", "2"]
