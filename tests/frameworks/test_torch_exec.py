"""`tsr-cutlass exec`: a script runs as it would under `python`, with `enable` in force."""

import subprocess
import sys

import pytest
from torch_cases import taken, torch

from tsr_cutlass import Plan
from tsr_cutlass.__main__ import main

pytestmark = pytest.mark.filterwarnings("ignore:no GPU")

SCRIPT = """
import sys, torch, neighbour
A = torch.randn(64, 64, device=neighbour.DEVICE)
torch.save((__name__, sys.argv[1:], A, A @ A), "seen.pt")
sys.exit(7)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    yield tmp_path
    sys.modules.pop("neighbour", None)


@pytest.mark.parametrize(
    ("options", "tau"),
    [(["code/train.py"], 0), (["--tau", "2e-3", "code/train.py"], 2e-3), (["-m", "train"], 0)],
)
def test_arguments_and_status_pass_through(device, replace_on, folder, options, tau):
    home = folder if "-m" in options else folder / "code"
    home.mkdir(exist_ok=True)
    (home / "train.py").write_text(SCRIPT)
    (home / "neighbour.py").write_text(f"DEVICE = {replace_on(device)!r}")
    words = ["--tau", "5", "--", "-h", "two words"]
    with pytest.raises(SystemExit) as ended:
        main(["exec", "--no-hand-back", *options, *words])
    name, given, A, D = torch.load("seen.pt")
    assert (ended.value.code, name, given, taken()) == (7, "__main__", words, 1)
    assert torch.equal(D, Plan(tau).run(A, A))


@pytest.mark.parametrize("between", ["pass", "import tsr_cutlass.torch as t; t.enable()"])
def test_the_report_is_printed_at_exit_even_if_the_script_fails(
    device, replace_on, folder, capsys, monkeypatch, between
):
    handlers = []
    monkeypatch.setattr("atexit.register", lambda *call: handlers.append(call))
    script = f"import torch; A = torch.eye(9, device={replace_on(device)!r}); A @ A"
    (folder / "fails.py").write_text(f"{script}; {between}; A @ A; 1 / 0")
    with pytest.raises(ZeroDivisionError):
        main(["exec", "--report", "fails.py"])
    function, *args = handlers[0]
    function(*args)
    assert " 2      100.0%  went back: PyTorch would finish sooner" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "there is no script to run"),
        (["missing.py"], "there is no script missing.py"),
        (["-m", "missing"], "there is no module missing"),
        (["--tau", "-1", __file__], "tau must be zero or positive"),
    ],
)
def test_bad_commands(folder, capsys, words, message):
    assert main(["exec", *words]) == 1
    assert message in capsys.readouterr().err


def python(*words):
    return subprocess.run([sys.executable, *words], capture_output=True, text=True)


SURROUNDINGS = """
import atexit, pickle, sys
class Own: pass
atexit.register(lambda: print(pickle.dumps(Own())))
print(__file__, __package__, __builtins__, sys.argv, sys.path)
print("torch" in sys.modules and sys.modules["torch"].cuda.is_initialized())
raise ValueError("its own")
"""

# Runs `python -m tsr_cutlass exec` once for each argument, but imports PyTorch only once.
LAUNCHER = """
import gc, os, runpy, sys, tsr_cutlass.torch
gc.freeze()  # or else each exit would walk all of PyTorch
for line in sys.argv[1:]:
    if not os.fork():
        sys.argv[1:] = "exec", *line.split()
        runpy.run_module("tsr_cutlass", run_name="__main__")
        break
    print("status", os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_a_script_has_the_surroundings_and_the_traceback_that_python_gives_it(folder):
    (folder / "app").mkdir()
    (folder / "app" / "__main__.py").write_text(SURROUNDINGS)
    (folder / "launcher.py").write_text(LAUNCHER)
    lines = "app/__main__.py word", "app word", "-m app word"
    expected = "".join(f"{python(*line.split()).stdout}status 1\n" for line in lines)
    assert expected.count("Own") == len(lines)
    done = python("-m", "launcher", *lines)
    assert done.stdout == expected
    traceback = '__main__.py", line 7, in <module>\n    raise ValueError("its own")\nValueError'
    assert done.stderr.count(traceback) == len(lines)
