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
"""


@pytest.mark.parametrize("words", [["app/__main__.py"], ["app"], ["-m", "app"]], ids=" ".join)
def test_a_script_has_the_surroundings_that_python_gives_it(folder, words):
    (folder / "app").mkdir()
    (folder / "app" / "__main__.py").write_text(SURROUNDINGS)
    expected = python(*words, "word").stdout
    assert "Own" in expected
    assert python("-m", "tsr_cutlass", "exec", *words, "word").stdout == expected


def test_a_scripts_error_keeps_its_traceback(tmp_path):
    (script := tmp_path / "fails.py").write_text(
        "import torch\nprint(torch.cuda.is_initialized())\nraise ValueError('its own')"
    )
    done = python("-m", "tsr_cutlass", "exec", script)
    assert (done.returncode, done.stdout) == (1, "False\n")
    assert 'fails.py", line 3' in done.stderr and done.stderr.endswith("ValueError: its own\n")
