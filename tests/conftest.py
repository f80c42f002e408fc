"""Fixtures that run one test on every backend, and the skips for what a machine lacks."""

import gc
import importlib.util
import os
from pathlib import Path

import pytest
from fp32_routes import ROUTES, take
from hypothesis import HealthCheck, settings
from places import CuPy, Host, Torch
from planning import Forcing

from tsr_cutlass._runtime import driver
from tsr_cutlass._runtime.jit import toolchain
from tsr_cutlass.errors import BuildError
from tsr_cutlass.plan import _cached_plan

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")  # for the tests of sharding
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # others use the GPU too

# The processes that tests start find this checkout first, and then all that this one was given.
TESTS = Path(__file__).parent
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(TESTS.parent), str(TESTS), os.environ.get("PYTHONPATH")])
)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

GPU_BACKENDS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("sm90", "sm80")]

gc.set_threshold(50_000)  # imports and tracers make millions of objects, and little garbage


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        for mark in item.iter_markers("release_for"):
            if all(item.callspec.params[name] in values for name, values in mark.kwargs.items()):
                item.add_marker(pytest.mark.release)
    yield  # to -m and -k
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if on_gpu and (reason := driver.why_no_gpu()):
        # Even a skip takes milliseconds, so one stands for all.
        first, others = on_gpu[0], set(on_gpu[1:])
        first.add_marker(pytest.mark.skip(f"needs a GPU, as do {len(others)} more: {reason}"))
        config.hook.pytest_deselected(items=on_gpu[1:])
        items[:] = [item for item in items if item not in others]


def pytest_collection_finish():
    """Or else each full garbage collection would walk PyTorch, JAX and every test's parameters."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("nvcc"):
        try:
            toolchain.find()
        except BuildError as error:
            pytest.skip(str(error))


def usable(name):
    if name == "sm90" and driver.gpu(0).capability != 90:
        pytest.skip("needs a Hopper GPU")
    return name


@pytest.fixture(params=["numpy", *GPU_BACKENDS])
def backend(request):
    return usable(request.param)


@pytest.fixture(params=GPU_BACKENDS)
def gpu_backend(request):
    return usable(request.param)


@pytest.fixture
def sm90():
    return usable("sm90")


PLACES = [
    "numpy-host",
    "numpy-torch",
    *(
        pytest.param(name, marks=pytest.mark.gpu)
        for name in ("sm90-host", "sm90-torch", "sm90-cupy", "sm80-torch", "sm80-cupy")
    ),
]


@pytest.fixture(params=PLACES)
def place(request):
    backend, framework = request.param.split("-")
    usable(backend)
    if framework == "host":
        return Host(backend)
    if framework == "cupy":
        return CuPy(backend, pytest.importorskip("cupy"))
    on_gpu = backend != "numpy"
    torch = request.getfixturevalue("torch") if on_gpu else pytest.importorskip("torch")
    return Torch(backend, torch)


@pytest.fixture
def hoppers_truncation():
    if driver.gpu(0).capability < 90:
        pytest.skip("this GPU's bound allows for more truncation than the NumPy backend's")


@pytest.fixture
def force(monkeypatch):
    """`force(route="direct")` and the like hold for all that is planned later in the test."""
    yield Forcing(monkeypatch)
    _cached_plan.cache_clear()


@pytest.fixture
def scored(force):
    """Every backend scores each product with K > 32, however small."""
    force(route="scored")


@pytest.fixture(params=ROUTES)
def fp32_route(request, force, monkeypatch):
    """A function from a backend to the settings of an FP32-accurate plan on that route."""
    return lambda backend: take(ROUTES[request.param], backend, force, monkeypatch)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def torch():
    """PyTorch, for a test that is marked gpu."""
    if not importlib.util.find_spec("torch") or not __import__("torch").cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return __import__("torch")


@pytest.fixture(scope="session", autouse=True)
def no_user_tuning(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TSR_CUTLASS_TUNING", str(tmp_path_factory.mktemp("tuning")))
        yield
