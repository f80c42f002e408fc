"""Fixtures that run the tsr-cutlass command in an empty folder."""

import subprocess
import sys

import pytest

from tsr_cutlass.__main__ import main
from tsr_cutlass._runtime import driver


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TSR_CUTLASS_TUNING", str(tmp_path / "tuning"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def succeeds(capsys):
    def run(command):
        status, printed = main(command.split()), capsys.readouterr()
        assert status == 0, printed.err
        return printed

    return run


@pytest.fixture
def fails(capsys):
    """The error, which must be one line."""

    def run(command):
        try:
            status = main(command.split())
        except SystemExit as stop:
            status = stop.code
        (line,) = capsys.readouterr().err.splitlines()
        assert status in (1, 2) and line.startswith("tsr-cutlass: error: ")
        return line

    return run


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(driver, "why_no_gpu", lambda: "none in this test")


@pytest.fixture
def in_new_process():
    def run(*arguments):
        return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)

    return run
