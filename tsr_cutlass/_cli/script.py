"""Run a PyTorch script with its float32 products on GPUs sent through the library."""

import argparse
import atexit
import builtins
import importlib.util
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder, SourceFileLoader
from types import ModuleType
from typing import TYPE_CHECKING

from .._gemm.options import RECOVERIES

if TYPE_CHECKING:
    from .._torch.policy import Policy


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tau", type=float, default=0.0, help="default: 0, for FP32's accuracy")
    parser.add_argument("--atol", type=float, default=0.0, help="for every product (default: 0)")
    parser.add_argument("--recovery", choices=RECOVERIES, default="auto", help="default: auto")
    parser.add_argument(
        "--no-hand-back",
        action="store_true",
        help="also take the calls that PyTorch would finish sooner",
    )
    parser.add_argument(
        "--report", action="store_true", help="at exit, print which calls were taken, to stderr"
    )
    parser.add_argument("-m", action="store_true", help="SCRIPT names a module, as for python -m")
    # As one argument, or else argparse would drop a -- that follows the script.
    parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="a script and its arguments"
    )


def execute(arguments: argparse.Namespace) -> Callable[[], None]:
    """Returns the script's run."""
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        raise ValueError("there is no script to run: try tsr-cutlass exec train.py")
    script = words[0]
    if arguments.m:
        package = script.partition(".")[0]  # finding a submodule would run its package
        if not (PathFinder.find_spec(package, [os.getcwd()]) or importlib.util.find_spec(package)):
            raise ModuleNotFoundError(f"there is no module {script}")
    elif not os.path.exists(script):
        raise FileNotFoundError(f"there is no script {script}")
    from .._torch.replacement import in_force
    from ..torch import enable

    settings = {"atol": arguments.atol, "recovery": arguments.recovery}
    enable(arguments.tau, hand_back=not arguments.no_hand_back, **settings)
    if arguments.report:
        atexit.register(_report, in_force(), os.getpid())
    return lambda: _run(words, arguments.m)


def _report(first: "Policy | None", process: int) -> None:
    from .._torch.replacement import in_force, summary_of

    if os.getpid() == process:  # a forked child inherits the handler
        policies = {first, in_force()}  # the script may have called `enable` itself
        print(summary_of(*policies), file=sys.stderr)


def _run(words: list[str], is_module: bool) -> None:
    """As Python does. The public functions of `runpy` would leave `__file__` relative, and would
    take `__main__` away from the threads and exit handlers that outlive the script's last line."""
    sys.argv = list(words)
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    if not sys.flags.safe_path:
        del sys.path[0]  # this command's own folder
    path = os.path.join(os.getcwd(), words[0])
    if not is_module and pkgutil.get_importer(path):  # a folder or a zip file
        sys.path.insert(0, path)
        run_as_main("__main__", alter_argv=False)
        return
    if not sys.flags.safe_path:
        sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(path)))
    if is_module:
        run_as_main(words[0])
        return
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
