"""What reaches the driver from a new or a kept program is what the planner's steps say."""

import ctypes
import functools
import math
import random
import struct
from types import SimpleNamespace

import pytest
from cuda.bindings import driver as cu
from planning import H100, planned

from tsr_cutlass import Plan, epilogues
from tsr_cutlass._arrays import Framework, View
from tsr_cutlass._gemm import assembly, tuning
from tsr_cutlass._gemm.backends import programs
from tsr_cutlass._gemm.backends.cuda import Cuda
from tsr_cutlass._gemm.backends.request import Request
from tsr_cutlass._gemm.first_pass import first_pass
from tsr_cutlass._gemm.problem import analyse
from tsr_cutlass._gemm.routes import choice as routes
from tsr_cutlass._runtime import abi, driver, eviction, executable, launch
from tsr_cutlass._runtime.layout import Layout
from tsr_cutlass._runtime.program import MAP_BYTES
from tsr_cutlass._runtime.target import Target
from tsr_cutlass._runtime.workspace import SLOT_SHIFT

SUCCESS = (cu.CUresult.CUDA_SUCCESS,)
APART = 1 << 44  # bytes between arrays that must not overlap
STREAM = 77
EARLY = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION


class Gpu:
    number, name, capability, sms = 0, "stand-in", 90, 132

    def is_current(self):
        return True

    def is_ordinary(self, stream):
        return True


class Arrays(Framework):
    """Its arrays are views, at addresses that never repeat."""

    def __init__(self):
        self.made, self._next = [], 16 * APART

    def view(self, name, array, stream):
        return array

    def empty(self, shape, dtype, like, stream):
        self._next += 512
        self.made.append(view := View(self._next, 0, Layout.dense(shape, dtype), None))
        return view, view.pointer

    def glance(self, arrays):
        views = list(arrays)
        return 0, STREAM, [part for x in views for part in x.layout], [x.pointer for x in views]

    def allocate(self, results, workspace_bytes, addresses):
        assert all(x == Layout.dense(x.shape, x.dtype) for x in results)
        made = [self.empty(x.shape, x.dtype, None, None)[0] for x in results]
        addresses += [x.pointer for x in made]
        addresses.append(workspace_bytes and self.workspace(workspace_bytes, None, None)[1])
        return [*made, None]


def descriptor(address, dtype, dims, strides, box, swizzle, promotion):
    """The address comes last, where only the driver's own calls would put it."""
    numbers = map(int, (dtype, *dims, *strides, *box, swizzle, promotion))
    fields = b"".join(struct.pack("Q", x) for x in numbers)
    return fields.ljust(MAP_BYTES - 8, b"\0") + struct.pack("Q", address)


def expected_map(tiled, address):
    dtype = getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{tiled.dtype.upper()}")
    swizzle, promotion = (0, 32, 64, 128).index(tiled.swizzle), (0, 64, 128).index(tiled.promotion)
    return descriptor(address, dtype, tiled.dims, tiled.strides, tiled.box, swizzle, promotion)


def attributes_of(config):
    """The bindings list only those that were set through them. The numbers are cuda.h's."""
    start = ctypes.c_uint64.from_address(config.getPtr() + 40).value
    return [cu.CUlaunchAttribute(_ptr=start + 72 * i) for i in range(config.numAttrs)]


@pytest.fixture
def gpu(monkeypatch):
    """A driver that notes each launch, and a planner that counts its runs."""
    gpu = SimpleNamespace(launches=[], runs=0, kernels=[], encoded=0, replaced=0)

    def encode(dtype, rank, address, dims, strides, box, steps, interleave, swizzle, to_l2, fill):
        assert int(rank) == len(dims) and [*map(int, steps)] == [1] * len(dims)
        assert address and not (address % 16 or interleave or fill)
        made, data = (
            cu.CUtensorMap(),
            descriptor(address, dtype, dims, strides, box, swizzle, to_l2),
        )
        ctypes.memmove(made.getPtr(), data, MAP_BYTES)
        gpu.encoded += 1
        return *SUCCESS, made

    def replace_address(tensor_map, address):
        assert address and not (address % 16 or tensor_map.getPtr() % 64)
        ctypes.c_uint64.from_address(tensor_map.getPtr() + MAP_BYTES - 8).value = address
        gpu.replaced += 1
        return SUCCESS

    def function(_, kernel):
        if kernel not in gpu.kernels:
            gpu.kernels.append(kernel)
        return cu.CUfunction(gpu.kernels.index(kernel) + 1)

    def launch_kernel(config, kernel, arguments, extra):
        attributes, step = attributes_of(config), gpu.steps[len(gpu.launches)]
        early = [x.value for x in attributes if x.id == EARLY]
        job, maps = (ctypes.c_uint64 * 2).from_address(arguments)
        gpu.launches.append(
            {
                "kernel": gpu.kernels[int(kernel) - 1],
                "grid": (config.gridDimX, config.gridDimY, config.gridDimZ),
                "block": (config.blockDimX, config.blockDimY, config.blockDimZ),
                "shared": config.sharedMemBytes,
                "stream": int(config.hStream),
                "early": any(x.programmaticStreamSerializationAllowed for x in early),
                "cluster": math.prod(x.value.clusterDim.x for x in attributes if x.id != EARLY),
                "job": ctypes.string_at(job, abi.shape_of(type(step.job)).size),
                "maps": ctypes.string_at(maps, MAP_BYTES * len(step.maps)),
            }
        )
        return SUCCESS

    def counted(*arguments):
        gpu.runs += 1
        return routes.choose(*arguments)

    monkeypatch.setattr(driver, "gpu", lambda _, one=Gpu(): one)  # noqa: B008
    monkeypatch.setattr(driver, "capture_of", lambda _: None)
    monkeypatch.setattr(launch, "load", lambda _: None)
    monkeypatch.setattr(launch, "function", function)
    monkeypatch.setattr(cu, "cuTensorMapEncodeTiled", encode)
    monkeypatch.setattr(cu, "cuTensorMapReplaceAddress", replace_address)
    monkeypatch.setattr(executable, "_launcher", functools.cache(executable._Launcher))
    monkeypatch.setattr(cu, "cuLaunchKernelEx", launch_kernel)
    monkeypatch.setattr(programs, "routes", SimpleNamespace(choose=counted, Known=routes.Known))
    return gpu


def expected_launch(step, slots, first):
    def bound(symbol):
        slot = round(symbol / 2**SLOT_SHIFT)
        offset = symbol - (slot << SLOT_SHIFT)
        return slots[slot - 1] + offset if slot else offset

    job = bytearray(abi.pack(step.job))
    for at in abi.shape_of(type(step.job)).late:
        struct.pack_into("Q", job, at, bound(*struct.unpack_from("Q", job, at)))
    maps = [expected_map(x, bound(x.address)) if x else bytes(MAP_BYTES) for x in step.maps]
    overlaps = step.kernel.pdl_when_first if first else step.kernel.pdl
    return {
        "kernel": step.kernel,
        "grid": (*step.grid, 1),
        "block": (step.kernel.threads, 1, 1),
        "shared": step.kernel.shared_bytes,
        "stream": STREAM,
        "early": overlaps,
        "cluster": step.cluster,
        "job": job,
        "maps": b"".join(maps),
    }


class Checked:
    """Runs calls as a plan does, and compares each with a new program."""

    def __init__(self, gpu, plan):
        self.gpu, self.options, self.arrays = gpu, plan._options, Arrays()
        self.backend, self.target = Cuda(self.options), Target.of(90, plan.backend, 132, Gpu.name)

    def __call__(self, views, alpha=1.0, scalars=None, aliasing_out=(), tuned=None):
        """Whether it was run as a repeat."""
        beta, scalars, options = 0.5 * ("C" in views), scalars or {}, self.options
        request = Request(self.arrays, views, alpha, beta, scalars, STREAM, None, False)
        if views["A"].pointer == views["B"].pointer and options.may_mirror and not beta:
            request.symmetric = views["B"].layout.is_transpose_of(views["A"].layout)
        problem, layouts = request.problem(options), request.layouts()
        new = [] if "out" in views else [Layout.dense(problem.shape, problem.result)]
        layouts.setdefault("out", Layout.dense(problem.shape, problem.result))
        outputs = options.epilogue.outputs
        new += [problem.layout_of(x) for x in outputs]
        route = routes.choose(problem, options, self.target, tuned)
        traits = assembly.Traits(beta != 0, False, *request.folded(), frozenset(aliasing_out))
        program = assembly.assemble(route, problem, options, self.target, layouts, traits)
        new += [Layout.dense((n,), "int8") for n in [program.workspace_bytes] if n]

        self.gpu.steps, self.gpu.launches, self.arrays.made = program.launches, [], []
        repeated = self.backend.repeat(self.arrays, views, alpha, beta, scalars) is not None
        if not repeated:
            self.backend.run(request)

        assert [x.layout for x in self.arrays.made] == new
        slots = [x.pointer for x in (*views.values(), *self.arrays.made)]
        slots += [] if program.workspace_bytes else [0]
        for number in 1.0 if alpha.imag else alpha, beta, *scalars.values():
            slots += struct.unpack("Q", struct.pack("d", number))
        steps = enumerate(program.launches)
        assert self.gpu.launches == [expected_launch(x, slots, not i) for i, x in steps]
        return repeated


def placed(layouts, shift=0):
    return {
        name: View((1 + i) * APART + shift, 0, layout, None)
        for i, (name, layout) in enumerate(layouts.items())
    }


def plain(m, n, k, dtype="float32"):
    return {"A": Layout.dense((m, k), dtype), "B": Layout.dense((k, n), dtype)}


def strided(m, n, k):
    a, b = Layout((m, k), (1, m + 3), "float32"), Layout((k, n), (2 * n, 2), "float32")
    return {"A": a, "B": b, "C": Layout((n,), (1,), "float32")}


def batched(m, n, k):
    batch = 1 + m % 3, 1 + n % 4
    a, b = Layout.dense((*batch, m, k), "float32"), Layout.dense((batch[1], k, n), "float32")
    return {"A": a, "B": b, "out": Layout.dense((*batch, m, n), "float32")}


def stacked(m, n, k):
    rows = (16, 50)[n % 2]
    return plain(m, n, k) | {"A": Layout.dense((m, rows, k), "float32")}


def with_bias(m, n, k):
    return plain(m, n, k) | {"bias": Layout.dense((n,), "float32")}


def scaled_with_maxima(x, bias, scale):
    return epilogues.abs_max(x * scale + bias)


KINDS = {
    "plain": (Plan(2e-3), plain),
    "tau=0": (Plan(0), plain),
    "sm80": (Plan(2e-3, backend="sm80"), plain),
    "fp32": (Plan(0, recovery="fp32"), plain),
    "strided": (Plan(1e-4), strided),
    "batched": (Plan(2e-3), batched),
    "stacked": (Plan(2e-3), stacked),
    "vector": (Plan(2e-3), lambda m, n, k: plain(m, n, k) | {"B": Layout.dense((k,), "float32")}),
    "bfloat16": (Plan(2e-3, out_dtype="bfloat16"), lambda *sizes: plain(*sizes, "bfloat16")),
    "float64": (Plan(2e-3), lambda *sizes: plain(*sizes, "float64")),
    "complex": (Plan(2e-3), lambda *sizes: plain(*sizes, "complex64")),
    "epilogue": (Plan(2e-3, epilogue=scaled_with_maxima), with_bias),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_driver_gets_what_planning_gives(gpu, kind):
    (plan, layouts), dice = KINDS[kind], random.Random(kind)
    run, scalars = Checked(gpu, plan), {"scale": 3.0} if plan.epilogue else {}
    centres = (40, 50, 24), (12, 3000, 900), (100, 100, 40000), (1500, 2500, 2000)
    shapes = [[x + dice.randrange(x // 8) for x in one] for one in centres for _ in range(16)]
    edges = [dice.choices((0, 1, 2, 128, 129, 1024), k=3) for _ in range(12)]
    for shape in shapes:
        run(placed(layouts(*shape), 16 * dice.randrange(99)), dice.random(), scalars)
    for shape in edges:
        run(placed(layouts(*shape)), 1.0, scalars)

    gpu.runs = 0
    for shape in shapes[::7]:
        assert run(placed(layouts(*shape), 16 * dice.randrange(99)), dice.random(), scalars)
    assert not gpu.runs


def test_a_tensor_map_is_encoded_once_and_changed_only_when_its_array_moves(gpu):
    run, layouts = Checked(gpu, Plan(0)), plain(2048, 2048, 2048)

    def driver_calls(views):
        gpu.encoded = gpu.replaced = 0
        run.arrays._next = 16 * APART  # as a pool would, it gives the same workspace again
        run(views)
        return gpu.encoded, gpu.replaced

    views = placed(layouts)
    assert driver_calls(views) == (sum(len(step.maps) for step in gpu.steps), 0)
    driver_calls(placed(plain(3072, 2048, 2048)))
    assert driver_calls(views) == (0, 0)
    assert driver_calls(views | {"A": placed(layouts, shift=16)["A"]}) == (0, 1)
    assert driver_calls(views) == (0, 1)


@pytest.mark.parametrize("tau", [2e-3, 0])
@pytest.mark.parametrize(("n", "k"), [(1024, 1024), (768, 768), (24, 900), (200, 4096), (900, 33)])
def test_a_remembered_route_is_the_one_that_a_new_plan_takes(gpu, tau, n, k):
    run = Checked(gpu, Plan(tau))
    for m in 1152, 1025, 1100, 1153, 9000, 8961, 9088:
        run(placed(plain(m, n, k)))
        run(placed(plain(m, n, k), shift=4))
        run(placed(plain(m, n, k, "bfloat16")))


def test_heights_with_the_same_tiles_share_one_search(monkeypatch):
    searches, search, known = [], routes._choose, {}
    monkeypatch.setattr(routes, "_choose", lambda *x: searches.append(x[0].m) or search(*x))
    for m in range(2049, 2300, 10):
        routes.choose(analyse(plain(m, 768, 768), None), Plan(2e-3)._options, H100, None, known)
    assert searches == [2176, 2304]


@pytest.mark.parametrize("tau", [2e-3, 0])
def test_a_route_for_rounded_rows_keeps_the_limit_for_the_true_ones(tau):
    dice, plan = random.Random(0), Plan(tau)
    for _ in range(300):
        m, n, k = 128 * dice.randrange(8, 60) + 1, *(int(2 ** dice.uniform(5, 14)) for _ in "nk")
        problem, _, program = planned(plan, H100, m, n, k)
        assert program.workspace_bytes <= problem.workspace_limit, (m, n, k)


def test_addresses_choose_the_program_where_they_matter(gpu):
    run, square = Checked(gpu, Plan(2e-3)), Layout.dense((1024, 1024), "float32")
    layouts = {"A": square, "B": square.transposed(), "C": square, "out": square}
    views = placed(layouts)
    at = {name: views[name]._replace(layout=square) for name in views}
    pair = {name: views[name] for name in "AB"}
    calls = [
        (views, ()),
        (views | {"out": at["C"]}, "C"),
        (views | {"out": at["A"]._replace(pointer=at["A"].pointer + square.nbytes - 4)}, "A"),
        (views | {"out": at["A"]._replace(pointer=at["A"].pointer + square.nbytes)}, ()),
        (placed(layouts, shift=4), ()),
        (pair, ()),
        (pair | {"B": pair["B"]._replace(pointer=pair["A"].pointer)}, ()),
    ]
    firsts = [run(x, aliasing_out=names) for x, names in calls]
    assert firsts == [False, False, False, True, False, False, False]
    assert all(run(x, aliasing_out=names) for x, names in calls)


def test_a_kept_program_still_refuses_a_factor(gpu):
    run, views = Checked(gpu, Plan(2e-3)), placed(plain(64, 64, 64))
    run(views)
    for alpha, error in (1e-40, ValueError), (1e39, ValueError), (2j, TypeError):
        assert run.backend.repeat(run.arrays, views, alpha, 0.0, {}) is None
        with pytest.raises(error, match="alpha is"):
            run.backend.run(Request(run.arrays, views, alpha, 0.0, {}, STREAM, None, False))
    views = placed(plain(64, 64, 64, "complex64"))
    assert [run(views, alpha) for alpha in (1.0, 2j, 3j, 2j, 2.0)] == [False] * 4 + [True]


def test_a_tuned_shape_is_told_from_its_neighbours(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("TSR_CUTLASS_TUNING", str(tmp_path))
    run = Checked(gpu, Plan(2e-3))
    tuned = first_pass.candidates(run.target)[0]
    tuning.store(run.target, 2005, 2048, 1024, 1, tuned)
    for m in range(2000, 2008):
        run(placed(plain(m, 2048, 1024)), tuned=tuned if m == 2005 else None)


def test_a_cycle_that_does_not_fit_loses_only_some_of_its_programs(gpu, monkeypatch):
    monkeypatch.setattr(eviction, "MOST_KEPT", 50)
    run = Checked(gpu, Plan(2e-3))
    for _ in range(3):
        repeats = sum(run(placed(plain(m, 16, 16))) for m in range(100, 160))
        assert len(run.backend._programs._kept) == 50
    assert repeats >= 30
