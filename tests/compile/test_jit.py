"""The compiler, the cache and the builds, on kernels that take a second to compile."""

import dataclasses
import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tsr_cutlass
from tsr_cutlass._gemm.backends import inspection
from tsr_cutlass._runtime.jit import build, cache, toolchain
from tsr_cutlass.errors import BuildError

PACKAGE = Path(tsr_cutlass.__file__).parent
SOURCE = 'extern "C" __global__ void fill(int* x) { *x = 1; }\n'
TINY = build.Build("tiny", "sm_80", ((build.MAIN, SOURCE),), ())
PRELUDE = f"""
from tsr_cutlass._runtime.jit import build, toolchain
from tsr_cutlass._runtime.jit.build import Build
TINY = {TINY!r}
"""
ENSURE = "print(build.ensure([TINY])[TINY])"
WRITES = f"echo cubin > {cache.BINARY}"  # as much of a compiler as the cache's tests need


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TSR_CUTLASS_CACHE", str(tmp_path / "cache"))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Selects an nvcc that reports `version`, and otherwise runs a shell script."""

    def select(script="exit 1", version="12.9.1", knows="sm_80 sm_90"):
        path = tmp_path / f"nvcc-{len(list(tmp_path.glob('nvcc-*')))}"
        answers = {"--version": f"V{version}", "--list-gpu-code": knows}
        lines = [f'[ "$1" = {flag} ] && echo {text} && exit' for flag, text in answers.items()]
        path.write_text("\n".join(["#!/bin/sh", *lines, script]))
        path.chmod(0o755)
        monkeypatch.setenv("TSR_CUTLASS_NVCC", str(path))
        return path

    return select


@pytest.fixture
def driver_runs(monkeypatch):
    return lambda major: monkeypatch.setattr(toolchain, "driver_major", lambda: major)


@pytest.fixture
def installed(monkeypatch):
    """The compilers that there are to find, with none named."""

    def install(*paths):
        monkeypatch.delenv("TSR_CUTLASS_NVCC", raising=False)
        monkeypatch.setattr(toolchain, "_candidates", lambda: iter(paths))

    return install


def start(code, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", code], text=True, **pipes, **options)


def finish(process):
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    return out.strip(), err


def ensure(one=TINY):
    return build.ensure([one])[one]


def entry():
    return cache.entry(build.name_of(TINY), toolchain.find().version)


def folders():
    return [path for path in (cache.root() / "kernels").iterdir() if path.is_dir()]


def with_source(source, **changes):
    return dataclasses.replace(TINY, files=((build.MAIN, source),), **changes)


@pytest.mark.nvcc
def test_a_build_is_made_once_with_progress_on_stderr(capsys):
    folder = ensure()
    assert (folder / cache.BINARY).read_bytes().startswith(b"\x7fELF")
    out, err = capsys.readouterr()
    assert not out and "building tiny for sm_80" in err
    assert ensure() == folder
    assert capsys.readouterr() == ("", "")


@pytest.mark.nvcc
def test_eight_processes_on_an_empty_cache_build_once():
    processes = [start(f"{PRELUDE}print(flush=True); input(); {ENSURE}") for _ in range(8)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    outs, errs = zip(*map(finish, processes), strict=True)
    assert "".join(errs).count("building tiny") == 1
    assert set(outs) == {str(entry())}
    assert folders() == [entry()] and cache.is_whole(entry())


@pytest.mark.nvcc
def test_a_build_killed_half_way_is_redone_and_swept_up(compiler):
    real = toolchain.find()
    compiler(f"echo half > {cache.BINARY}; kill -KILL $PPID", real.version)
    process = start(PRELUDE + ENSURE)
    process.communicate(timeout=600)
    assert process.returncode == -signal.SIGKILL
    (abandoned,) = folders()
    assert (abandoned / cache.BINARY).exists() and not entry().exists()

    compiler(f'exec "{real.nvcc}" "$@"', real.version)
    assert [ensure()] == folders()
    assert (entry() / cache.BINARY).read_bytes().startswith(b"\x7fELF")


@pytest.mark.nvcc
@pytest.mark.parametrize("name", [cache.BINARY, cache.LOG, "sha256"])
def test_a_truncated_entry_is_rebuilt(name):
    folder = ensure()
    size = (folder / cache.BINARY).stat().st_size
    os.truncate(folder / name, (folder / name).stat().st_size // 2)
    assert not cache.is_whole(folder)
    assert cache.is_whole(ensure())
    assert (folder / cache.BINARY).stat().st_size == size


@pytest.mark.nvcc
def test_stray_files_leave_an_entry_whole(compiler, monkeypatch):
    compiler(WRITES)
    folder = ensure()
    for place in folder, folder.parent:
        (place / "Thumbs.db").write_text("stray")
        (place / "__MACOSX").mkdir()
    monkeypatch.setattr(build, "_make", lambda *_: pytest.fail("it was built again"))
    assert ensure() == folder
    monkeypatch.setattr(cache, "PACKAGED", cache.root())
    assert cache.packaged() == [(TINY.arch, "12.9.1")]
    (folder / build.MAIN).unlink()
    assert not cache.is_whole(folder)


def test_a_read_only_home_names_the_cure(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir(0o555)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("TSR_CUTLASS_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    code = f"""{PRELUDE}
import os
found = toolchain.find()
toolchain.find = lambda arch: found
if os.geteuid() == 0:  # permissions do not bind root
    os.seteuid(65534)
try:
    build.ensure([TINY])
except build.BuildError as error:
    print(error)
"""
    message, _ = finish(start(code))
    assert str(tmp_path / "home") in message and "Permission denied" in message
    assert "TSR_CUTLASS_CACHE" in message


@pytest.mark.nvcc
def test_a_warm_cache_is_only_read():
    def state():
        return {path: path.stat().st_mtime_ns for path in cache.root().rglob("*")}

    ensure()
    before = state()
    finish(start(PRELUDE + ENSURE))
    assert state() == before


@pytest.mark.nvcc
@pytest.mark.parametrize("under", ["the compiler", "the digest"])
def test_a_full_disk_is_named_and_leaves_no_entry(under, compiler, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    real = toolchain.find()
    with monkeypatch.context() as patch:
        if under == "the compiler":
            compiler(f"LC_ALL=C cat {build.MAIN} > /dev/full", real.version)
        else:
            patch.setattr(Path, "write_bytes", no_room)
        with pytest.raises(BuildError, match=r"No space left.*TSR_CUTLASS_CACHE"):
            ensure()
    assert not folders()
    monkeypatch.setenv("TSR_CUTLASS_NVCC", str(real.nvcc))
    assert cache.is_whole(ensure())


@pytest.mark.nvcc
def test_a_compile_error_shows_its_line_and_the_log():
    with pytest.raises(BuildError, match="undeclared_name") as caught:
        ensure(with_source(SOURCE.replace("= 1", "= undeclared_name")))
    assert "undeclared_name" in Path(str(caught.value).partition("log is ")[2]).read_text()
    assert not folders()


@pytest.mark.nvcc
def test_spills_are_counted():
    greedy = """
    extern "C" __global__ void __maxnreg__(24) reverse(float volatile* x) {
      float held[64];
      for (int i = 0; i < 64; ++i) held[i] = x[i];
      for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
    }"""
    assert inspection.describe(ensure(with_source(greedy))).spill_bytes > 0
    modest = inspection.describe(ensure())
    assert modest.spill_bytes == 0 < modest.registers


@pytest.mark.nvcc
def test_nothing_is_written_to_the_working_folder(tmp_path, working_folder):
    generator = tmp_path / "generate.py"
    generator.write_text(f"open('made.cuh', 'w').write({SOURCE!r})")
    folder = ensure(with_source('#include "made.cuh"\n', generator=generator))
    assert (folder / "made.cuh").read_text() == SOURCE
    assert not list(working_folder.iterdir())


def test_no_compiler_names_the_kernel_and_the_cure(installed, driver_runs, monkeypatch):
    installed(Path("absent/nvcc"))
    driver_runs(13)
    with pytest.raises(BuildError, match=r"tiny for sm_80 is not built.*not found.*\[nvcc\]"):
        ensure()
    driver_runs(12)
    with pytest.raises(BuildError, match=r"not found: install the CUDA toolkit 12\.9"):
        ensure()
    monkeypatch.setenv("TSR_CUTLASS_NVCC", "absent/nvcc")
    with pytest.raises(BuildError, match=r"cannot run the compiler .*absent/nvcc"):
        ensure()
    assert not cache.root().exists()


@pytest.mark.parametrize(
    ("version", "knows", "reason"),
    [
        ("11.8.89", "sm_90", r"11\.8\.89, older than 12\.8"),
        ("13.0.88", "sm_90", "the driver runs CUDA 12"),
        ("12.8.93", "sm_80 sm_900", "does not know sm_90a"),
    ],
)
def test_an_unfit_compiler_is_refused_or_passed_over(
    version, knows, reason, compiler, installed, driver_runs
):
    driver_runs(12)
    fit, unfit = compiler(version="12.9.86"), compiler(version=version, knows=knows)
    with pytest.raises(BuildError, match=reason):
        toolchain.find("sm_90a")
    installed(unfit, fit)
    assert toolchain.find("sm_90a").nvcc == fit


def test_a_named_compiler_that_will_not_do_is_blamed_on_its_variable(tmp_path, monkeypatch):
    for name, reason in ("absent", "cannot run"), (tmp_path, "is a folder"):
        monkeypatch.setenv("TSR_CUTLASS_NVCC", str(name))
        with pytest.raises(BuildError, match=f"{reason}.*TSR_CUTLASS_NVCC names it, so unset"):
            toolchain.find()


def test_a_named_compiler_may_be_under_the_home_folder(compiler, monkeypatch):
    path = compiler()
    monkeypatch.setenv("HOME", str(path.parent))
    monkeypatch.setenv("TSR_CUTLASS_NVCC", f"~/{path.name}")
    assert toolchain.find().nvcc == path


def test_a_compiler_with_two_names_is_refused_once(compiler, installed, tmp_path):
    old, link = compiler(version="11.8.89"), tmp_path / "link"
    link.symlink_to(old)
    installed(link, old)
    with pytest.raises(BuildError) as caught:
        toolchain.find()
    assert str(caught.value).count("older than") == 1


def test_a_missing_kernel_says_what_the_package_has(compiler, installed, tmp_path, monkeypatch):
    compiler(WRITES)
    packaged = cache.export(ensure(), tmp_path / "built")
    monkeypatch.setattr(cache, "PACKAGED", tmp_path / "built")
    monkeypatch.setenv("TSR_CUTLASS_CACHE", str(tmp_path / "empty"))
    installed()
    with pytest.raises(BuildError, match=r"for sm_86 is not built.*the package has only sm_80"):
        ensure(dataclasses.replace(TINY, arch="sm_86"))
    (packaged / cache.BINARY).unlink()
    with pytest.raises(BuildError, match=r"damaged or unreadable in \S+/built,"):
        ensure()


@pytest.mark.parametrize("place", ["cache", "package"])
def test_a_built_kernel_needs_no_compiler(place, compiler, installed, tmp_path, monkeypatch):
    compiler(WRITES)
    name = cache.export(ensure(), tmp_path / "exported").name
    monkeypatch.setenv("TSR_CUTLASS_CACHE", str(tmp_path / "exported"))
    if place == "package":
        monkeypatch.setattr(cache, "PACKAGED", cache.root())
        monkeypatch.setenv("TSR_CUTLASS_CACHE", str(tmp_path / "empty"))
        assert cache.packaged() == [("sm_80", "12.9.1")]
    monkeypatch.setenv("TSR_CUTLASS_NVCC", "absent/nvcc")
    assert ensure().name == name
    installed()
    assert ensure().name == build.ensure([TINY], this_compiler=True)[TINY].name == name
    assert not (tmp_path / "empty").exists()


def test_another_compilers_kernel_serves_unless_one_is_chosen(compiler, installed):
    compiler(WRITES, "12.9.86")
    first = ensure()
    installed(compiler(WRITES, "12.10.1"))
    assert ensure() == first
    second = build.ensure([TINY], this_compiler=True)[TINY]
    assert first != second == ensure()
    compiler(WRITES, "12.8.93")
    assert ensure() not in (first, second)


def test_a_kernel_for_a_newer_driver_is_never_loaded(compiler, installed, driver_runs):
    driver_runs(13)
    compiler(WRITES, "13.2.86")
    newer = ensure()
    driver_runs(12)
    installed()
    with pytest.raises(BuildError, match=r"built by nvcc 13\.2\.86, for a newer driver"):
        ensure()
    installed(compiler(WRITES, "12.9.86"))
    assert ensure().name.endswith("12.9.86")
    driver_runs(13)
    assert ensure() == newer


def test_a_kernel_from_other_source_is_never_loaded(compiler, installed):
    compiler(WRITES)
    folder, changed = ensure(), with_source(SOURCE.replace("= 1", "= 2"))
    installed()
    with pytest.raises(BuildError, match="not built yet"):
        ensure(changed)
    folder.rename(cache.entry(build.name_of(changed), "12.9.1"))
    with pytest.raises(BuildError, match="damaged"):
        ensure(changed)


@pytest.mark.nvcc
def test_a_copied_cache_serves_a_copied_source_tree(tmp_path):
    code = """
from tsr_cutlass import Plan
from tsr_cutlass._runtime.jit import build
from tsr_cutlass._runtime.target import Target
from tsr_cutlass._gemm import catalog
from tsr_cutlass._gemm.finish import final_reduction
target = Target.of(90, "auto")
build.ensure([final_reduction.kernel(target).build])
print(catalog.__file__)
print(*(build.name_of(x) for x in catalog.builds(target, Plan()._options)))
"""
    out, err = finish(start(code))
    assert "building final_reduction" in err

    tree, copied = tmp_path / "elsewhere", tmp_path / "copied"
    shutil.copytree(PACKAGE, tree / "tsr_cutlass")
    shutil.copytree(cache.root(), copied)
    shutil.rmtree(cache.root())
    paths = os.pathsep.join([str(tree), os.environ["PYTHONPATH"]])
    moved = os.environ | {"PYTHONPATH": paths, "TSR_CUTLASS_CACHE": str(copied)}
    moved_out, err = finish(start(code, env=moved))
    assert moved_out.startswith(str(tree)) and "building" not in err
    assert moved_out.splitlines()[1] == out.splitlines()[1]


def test_the_key_covers_every_input_and_no_path(tmp_path, monkeypatch):
    def key(source="", outer="", inner="", script="", library="1.0", arch="sm_80", unused=""):
        """Each call has a folder of its own."""
        folder = tmp_path / f"tree-{len(list(tmp_path.glob('tree-*')))}"
        folder.mkdir()
        (folder / "outer.cuh").write_text(f'#include "inner.cuh"\n{outer}')
        (folder / "inner.cuh").write_text(inner)
        (folder / "unused.cuh").write_text(unused)
        (folder / "generate.py").write_text(script)
        files = ((build.MAIN, f'#include "outer.cuh"\n{source}'),)
        libraries = ((library, folder),)
        one = build.Build("tiny", arch, files, (folder,), libraries, folder / "generate.py")
        return build.name_of(one).rpartition("-")[2]

    keys = [key()]
    monkeypatch.setenv("NVCC_PREPEND_FLAGS", " -ccbin=/opt/conda/bin/c++")
    assert key() == key(unused="changed") == keys[0]

    keys += [key(**{part: "changed"}) for part in ("source", "outer", "inner", "script")]
    keys += [key(library="2.0"), key(arch="sm_86")]
    monkeypatch.setattr(build, "FLAGS", (*build.FLAGS, "-lineinfo"))
    keys.append(key())
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "--use_fast_math")
    keys.append(key())
    assert len(set(keys)) == len(keys)


def test_import_touches_neither_cuda_nor_the_disk(tmp_path, working_folder):
    code = """
import os, sys
import numpy

def audit(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("os.mkdir", "subprocess.Popen", "sqlite3.connect"):
        print(event, arguments)

sys.dont_write_bytecode = True
sys.addaudithook(audit)
before = set(sys.modules)
import tsr_cutlass
tsr_cutlass.Plan()
heavy = ("cuda", "cutlass", "torch", "cupy", "jax", "matplotlib", "scipy")
print(*(name for name in set(sys.modules) - before if name.startswith(heavy)))
"""
    assert finish(start(code)) == ("", "")
    assert list(tmp_path.rglob("*")) == [working_folder]
