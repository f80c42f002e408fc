"""Arrays from CuPy, JAX and other producers come back in their own type, on their own device."""

import itertools

import numpy as np
import pytest
from cases import CASES
from helpers import operands, partly_cancelling
from producers import HOLD, DLPackOnly, InterfaceOnly

from tsr_cutlass import Plan, epilogues
from tsr_cutlass.errors import OutOfMemoryError
from tsr_cutlass.testing import assert_close

gpu = pytest.mark.gpu


@pytest.fixture(scope="module")
def planted():
    return CASES["planted"](np.random.default_rng(0))


@gpu
def test_every_framework_gives_the_same_bits(planted, torch, cupy):
    plan = Plan(2e-3)
    expected = plan.run(*planted)
    assert type(expected) is np.ndarray
    assert_close(expected, *planted)
    d = plan.run(*map(cupy.asarray, planted))
    assert type(d) is cupy.ndarray and np.array_equal(d.get(), expected)
    for device in "cpu", "cuda":
        d = plan.run(*(torch.from_numpy(x).to(device) for x in planted))
        assert d.device.type == device and np.array_equal(d.cpu(), expected)
    mixed = plan.run(cupy.asarray(planted[0]), torch.from_numpy(planted[1]).cuda())
    assert np.array_equal(mixed.get(), expected)


@gpu
@pytest.mark.parametrize("wrap", [DLPackOnly, InterfaceOnly, lambda x: InterfaceOnly(x, version=2)])
def test_other_producers_on_the_gpu(wrap, planted, torch, cupy):
    a, b = map(cupy.asarray, planted)
    d, expected = Plan(2e-3).run(wrap(a.T), wrap(b[:, 3:])), Plan(2e-3).run(a.T, b[:, 3:]).get()
    assert np.array_equal(cupy.asarray(d).get(), expected)
    assert np.array_equal(torch.from_dlpack(d).cpu(), expected)


def test_other_producers_on_the_host(planted, backend):
    plan, (a, b) = Plan(2e-3, backend=backend), (x[:200, :200] for x in planted)
    assert np.array_equal(plan.run(DLPackOnly(a), DLPackOnly(b)), plan.run(a, b))


def test_the_checker_reads_other_producers_in_their_real_layout():
    a, b = np.random.default_rng(0).standard_normal((2, 70, 70), np.float32)
    x, y = DLPackOnly(np.asfortranarray(a)), DLPackOnly(np.repeat(b, 2, axis=1)[:, ::2])
    assert_close(DLPackOnly(a @ b), x, y, tau=0)
    with pytest.raises(AssertionError, match="break the promise"):
        assert_close(a.T @ b, x, y, tau=0)


@gpu
@pytest.mark.parametrize("as_argument", [False, True])
def test_cupy_calls_are_ordered_in_their_stream(as_argument, planted, torch, cupy):
    plan, (a, b), side = Plan(2e-3), map(cupy.asarray, planted), cupy.cuda.Stream(non_blocking=True)
    expected, late = plan.run(a, b).get(), cupy.zeros_like(a)
    cupy.cuda.Device().synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
        torch.cuda._sleep(HOLD)
    with side:
        late.data.copy_from_device_async(a.data, a.nbytes, side)
        d = None if as_argument else plan.run(late, b)
    if as_argument:
        d = plan.run(late, b, stream=side)
    side.synchronize()
    assert np.array_equal(d.get(), expected)


@gpu
@pytest.mark.parametrize("on_host", [False, True])
def test_out_of_memory_is_the_same_error_everywhere(on_host, cupy):
    column = (np if on_host else cupy).ones((500_000, 64), np.float32)
    with pytest.raises(OutOfMemoryError, match=r"needs 100\d{10} bytes"):
        Plan(2e-3).run(column, column.T)


@gpu
def test_operands_on_different_devices_are_refused(planted, cupy):
    a, b = planted
    with pytest.raises(ValueError, match="B is on the host but A is on GPU 0"):
        Plan(2e-3).run(cupy.asarray(a), b)
    with pytest.raises(ValueError, match="takes host arrays"):
        Plan(2e-3, backend="numpy").run(cupy.asarray(a), cupy.asarray(b))


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=gpu)])
def test_jax(platform, planted):
    jax = pytest.importorskip("jax")
    if platform not in ("cpu", jax.default_backend()):
        pytest.skip("needs JAX with CUDA")
    device = jax.devices(platform)[0]
    planted = partly_cancelling(256, 256, 256) if platform == "cpu" else planted
    a, b = (jax.device_put(x, device) for x in planted)
    backend = "numpy" if platform == "cpu" else "auto"
    plan = Plan(2e-3, backend=backend)
    d, other = plan.run(a, b), plan.run(b, a)
    assert isinstance(d, jax.Array) and d.device == device
    assert np.array_equal(d, plan.run(*planted))
    assert_close(other, b, a)
    fused = Plan(2e-3, epilogue=epilogues.bias_gelu, backend=backend).run(a, b, bias=b[0])
    assert np.allclose(fused, epilogues.gelu(np.asarray(d) + planted[1][0]), 1e-5, 1e-5)
    with pytest.raises(ValueError, match="out is read-only"):
        plan.run(a, b, out=d)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(plan.run)(a, b)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda: plan.run(a, b))()


@gpu
def test_weights_prepared_from_jax_outlive_their_use_by_pytorch(planted, torch):
    """XLA's pool gives freed memory out again at once, whatever is still reading it."""
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX with CUDA")
    plan, a, b = Plan(2e-3), torch.from_numpy(planted[0]).cuda(), jax.numpy.asarray(planted[1])
    expected = plan.run(*planted)
    for hold in False, True:  # the first round fills the pools, since a new allocation may wait
        weights = plan.prepare(b)
        torch.cuda.synchronize()
        torch.cuda._sleep(HOLD * hold)
        d = plan.run(a, weights)
        del weights
        litter = jax.block_until_ready([b * 0 for _ in range(6)])
        assert np.array_equal(d.cpu(), expected)
        del litter


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=gpu)])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_jax_arrays_are_read_in_their_real_layout(platform, order):
    jax = pytest.importorskip("jax")
    from jax.experimental.layout import Format, Layout

    if platform not in ("cpu", jax.default_backend()):
        pytest.skip("needs JAX with CUDA")
    arrays = np.random.default_rng(0).standard_normal((3, 5, 70, 70), np.float32)
    sharding = jax.sharding.SingleDeviceSharding(jax.devices(platform)[0])
    a, b, c = (
        jax.device_put(jax.device_put(x, sharding), Format(Layout(order), sharding)) for x in arrays
    )
    assert a.format.layout.major_to_minor == order
    plan = Plan(0, backend="numpy" if platform == "cpu" else "auto")
    for weights in b, plan.prepare(b):
        assert_close(np.asarray(plan.run(a, weights, c)), *arrays, tau=0)
    assert_close(arrays[0] @ arrays[1], a, b, tau=0)
    with pytest.raises(AssertionError, match="break the promise"):
        assert_close(arrays[0].mT @ arrays[1].mT, a, b, tau=0)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "bfloat16", "int8"])
def test_narrow_types_through_dlpack(device, dtype):
    torch = pytest.importorskip("torch")
    a, b = (torch.from_numpy(9 * x).to(device).to(getattr(torch, dtype)) for x in operands())
    plan = Plan(0, backend="numpy" if device == "cpu" else "auto")
    d = plan.run(DLPackOnly(a), DLPackOnly(b))
    assert torch.equal(torch.from_dlpack(d), plan.run(a, b))
    assert_close(d, DLPackOnly(a), b, tau=0)


def test_an_unsupported_type_through_dlpack_is_named():
    torch = pytest.importorskip("torch")
    x = DLPackOnly(torch.ones(3, 3).to(torch.float8_e4m3fnuz))
    with pytest.raises(TypeError, match="A has dtype float8_e4m3fnuz"):
        Plan(2e-3, backend="numpy").run(x, x)


@gpu
def test_a_bfloat16_result_through_dlpack(torch):
    a, b = (torch.from_numpy(x).cuda() for x in operands())
    plan = Plan(2e-3, out_dtype="bfloat16")
    assert torch.equal(torch.from_dlpack(plan.run(DLPackOnly(a), DLPackOnly(b))), plan.run(a, b))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 1}, "version 1"),
        ({"mask": object()}, "masked"),
        ({"typestr": ">f4"}, "byte order"),
        ({"strides": (18, 4)}, "not aligned"),
    ],
)
def test_an_interface_that_cannot_be_honoured_is_refused(change, cause):
    class Described:
        def __init__(self):
            plain = {"version": 3, "shape": (4, 4), "typestr": "<f4", "data": (256, False)}
            self.__cuda_array_interface__ = plain | change

    with pytest.raises((TypeError, ValueError), match=f"A.* {cause}"):
        Plan(2e-3).run(Described(), Described())


class Copying(DLPackOnly):
    """Exports a new copy unless that is forbidden."""

    def __init__(self, x):
        self.x, self.__dlpack_device__ = x, x.__dlpack_device__

    def __dlpack__(self, *, copy=None, **options):
        return self.x.__dlpack__(copy=copy is not False, **options)


class OnlyCopying(Copying):
    def __dlpack__(self, *, copy=None, **options):
        if copy is False:
            raise BufferError("it must be copied")
        return super().__dlpack__(**options)


class SilentlyCopying(Copying):
    """Of the time before DLPack could mark a copy."""

    def __dlpack__(self, stream=None):
        return self.x.copy().__dlpack__()


class IgnoringCopy(Copying):
    def __dlpack__(self, *, copy=None, **options):
        return super().__dlpack__(**options)


def test_an_out_is_asked_for_its_own_memory():
    a, out = np.ones((3, 3), np.float32), np.zeros((3, 3), np.float32)
    Plan(backend="numpy").run(a, a, out=Copying(out))
    assert (out == 3).all()


@pytest.mark.parametrize("producer", [OnlyCopying, SilentlyCopying, IgnoringCopy])
def test_a_copy_serves_as_an_operand_but_not_as_out(producer):
    a, plan = np.ones((3, 3), np.float32), Plan(backend="numpy")
    assert (plan.run(a, producer(a)) == 3).all()
    with pytest.raises(ValueError, match=r"^out .*cop"):
        plan.run(a, a, out=producer(a.copy()))
