"""What reaches the driver from a kept or replayed program is what planning afresh would give."""

import contextlib
import ctypes
import functools
import itertools
import math
import random
import struct
from types import SimpleNamespace

import pytest
from cuda.bindings import driver as cu

from tsr_cutlass import Plan, epilogues
from tsr_cutlass._arrays import Framework, View
from tsr_cutlass._backends import programs
from tsr_cutlass._backends.cuda import Cuda
from tsr_cutlass._backends.request import Request
from tsr_cutlass._model import formulas
from tsr_cutlass._model.problem import Layout
from tsr_cutlass._model.target import Target
from tsr_cutlass._planner import assembly, routes, tuning
from tsr_cutlass._program import abi
from tsr_cutlass._program.arguments import MAP_BYTES
from tsr_cutlass._program.memory import SLOT_SHIFT
from tsr_cutlass._runtime import driver, graphs, launch
from tsr_cutlass._stages import first_pass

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


def descriptor(address, *lists):
    numbers = [int(x) for one in lists for x in one]
    return struct.pack(f"{1 + len(numbers)}Q", address, *numbers).ljust(MAP_BYTES, b"\0")


def attributes_of(config):
    """The bindings list only those that were set through them. The numbers are cuda.h's."""
    start = ctypes.c_uint64.from_address(config.getPtr() + 40).value
    return [cu.CUlaunchAttribute(_ptr=start + 72 * i) for i in range(config.numAttrs)]


@pytest.fixture
def gpu(monkeypatch):
    """A driver that notes each launch, and a planner that counts its runs."""
    gpu = SimpleNamespace(launches=[], runs=0, kernels=[], pending=[], graphs=[], green=0, id=1)

    def encode(dtype, rank, address, dims, strides, box, *rest):
        made = cu.CUtensorMap()
        ctypes.memmove(made.getPtr(), descriptor(address, dims, strides, box), MAP_BYTES)
        return *SUCCESS, made

    def described(sizes, kernel, arguments, stream, early, cluster):
        step = gpu.steps[len(gpu.launches) + len(gpu.pending)]
        job, maps = (ctypes.c_uint64 * 2).from_address(arguments)
        return {
            "kernel": gpu.kernels[int(kernel) - 1],
            "grid": (sizes.gridDimX, sizes.gridDimY, sizes.gridDimZ),
            "block": (sizes.blockDimX, sizes.blockDimY, sizes.blockDimZ),
            "shared": sizes.sharedMemBytes,
            "stream": stream,
            "early": early,
            "cluster": cluster,
            "job": ctypes.string_at(job, abi.shape_of(type(step.job)).size),
            "maps": ctypes.string_at(maps, MAP_BYTES * len(step.maps)),
        }

    def function(_, kernel):
        if kernel not in gpu.kernels:
            gpu.kernels.append(kernel)
        return cu.CUfunction(gpu.kernels.index(kernel) + 1)

    def launch_kernel(config, kernel, arguments, extra):
        attributes = attributes_of(config)
        early = any(
            x.value.programmaticStreamSerializationAllowed for x in attributes if x.id == EARLY
        )
        cluster = math.prod(x.value.clusterDim.x for x in attributes if x.id != EARLY)
        gpu.launches.append(
            described(config, kernel, arguments, int(config.hStream), early, cluster)
        )
        return SUCCESS

    def add_node(graph, before, count, parameters):
        assert before == graph[-1:] and count == len(before)
        graph.append(SimpleNamespace(number=len(graph), cluster=1))
        return *SUCCESS, graph[-1]

    def set_cluster(node, which, value):
        node.cluster = value.clusterDim.x
        return SUCCESS

    def rewrite(graph, node, own):
        assert graph[len(gpu.pending)] is node
        gpu.pending.append(described(own, own.func, own.kernelParams, None, False, node.cluster))
        return SUCCESS

    def launch_graph(graph, stream):
        assert len(gpu.pending) == len(graph)
        gpu.launches += [x | {"stream": int(stream)} for x in gpu.pending]
        gpu.pending = []
        gpu.graphs.append(graph)
        return SUCCESS

    def counted(*arguments):
        gpu.runs += 1
        return routes.choose(*arguments)

    monkeypatch.setattr(driver, "gpu", lambda _, one=Gpu(): one)  # noqa: B008
    monkeypatch.setattr(driver, "capture_of", lambda _: None)
    monkeypatch.setattr(launch, "load", lambda _: None)
    monkeypatch.setattr(launch, "function", function)
    monkeypatch.setattr(cu, "cuTensorMapEncodeTiled", encode)
    monkeypatch.setattr(formulas, "COMPILED_AFTER", 10)
    monkeypatch.setattr(graphs, "chain", functools.cache(graphs.Chain))
    monkeypatch.setattr(graphs, "_attempts", itertools.count())
    monkeypatch.setattr(graphs, "outside_capture", contextlib.nullcontext)
    monkeypatch.setattr(cu, "cuKernelGetFunction", lambda x: (*SUCCESS, cu.CUfunction(int(x))))
    monkeypatch.setattr(cu, "cuStreamGetId", lambda _: (*SUCCESS, gpu.id))
    monkeypatch.setattr(cu, "cuStreamGetGreenCtx", lambda _: (*SUCCESS, gpu.green))
    monkeypatch.setattr(cu, "cuGraphCreate", lambda _: (*SUCCESS, []))
    monkeypatch.setattr(cu, "cuGraphAddKernelNode", add_node)
    monkeypatch.setattr(cu, "cuGraphKernelNodeSetAttribute", set_cluster)
    monkeypatch.setattr(cu, "cuGraphInstantiate", lambda graph, _: (*SUCCESS, graph))
    monkeypatch.setattr(cu, "cuGraphExecKernelNodeSetParams", rewrite)
    monkeypatch.setattr(cu, "cuGraphLaunch", launch_graph)
    monkeypatch.setattr(cu, "cuLaunchKernelEx", launch_kernel)
    monkeypatch.setattr(programs, "routes", SimpleNamespace(choose=counted))
    return gpu


def expected_launch(step, slots, first, in_graph):
    def bound(symbol):
        slot = round(symbol / 2**SLOT_SHIFT)
        offset = symbol - (slot << SLOT_SHIFT)
        return slots[slot - 1] + offset if slot else offset

    job = bytearray(abi.pack(step.job))
    for at in abi.shape_of(type(step.job)).late:
        struct.pack_into("Q", job, at, bound(*struct.unpack_from("Q", job, at)))
    maps = [descriptor(bound(x.address), *x[2:5]) if x else descriptor(0) for x in step.maps]
    overlaps = step.kernel.overlaps_when_first if first else step.kernel.overlaps
    return {
        "kernel": step.kernel,
        "grid": (*step.grid, 1),
        "block": (step.kernel.threads, 1, 1),
        "shared": step.kernel.shared_bytes,
        "stream": STREAM,
        "early": overlaps and not in_graph,
        "cluster": step.cluster,
        "job": job,
        "maps": b"".join(maps),
    }


class Checked:
    """Runs calls as a plan does, and compares each with a new program."""

    def __init__(self, gpu, plan):
        self.gpu, self.options, self.arrays = gpu, plan._options, Arrays()
        self.backend, self.target = Cuda(self.options), Target.of(90, plan.backend, 132, Gpu.name)

    def __call__(self, views, alpha=1.0, scalars=None, endangered=(), tuned=None):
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
        traits = assembly.Traits(beta != 0, False, *request.folded(), frozenset(endangered))
        program = assembly.assemble(route, problem, options, self.target, layouts, traits)
        new += [Layout.dense((n,), "int8") for n in [program.workspace_bytes] if n]

        self.gpu.steps, self.gpu.launches, self.arrays.made = program.steps, [], []
        graphs_before = len(self.gpu.graphs)
        repeated = self.backend.repeat(self.arrays, views, alpha, beta, scalars) is not None
        if not repeated:
            self.backend.run(request)

        assert [x.layout for x in self.arrays.made] == new
        slots = [x.pointer for x in (*views.values(), *self.arrays.made)]
        slots += [] if program.workspace_bytes else [0]
        for number in 1.0 if alpha.imag else alpha, beta, *scalars.values():
            slots += struct.unpack("Q", struct.pack("d", number))
        steps, in_graph = enumerate(program.steps), len(self.gpu.graphs) > graphs_before
        assert self.gpu.launches == [expected_launch(x, slots, not i, in_graph) for i, x in steps]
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
def test_a_replayed_program_is_the_one_that_planning_gives(gpu, kind):
    (plan, layouts), dice = KINDS[kind], random.Random(kind)
    run, scalars = Checked(gpu, plan), {"scale": 3.0} if plan.epilogue else {}
    centres = (40, 50, 24), (12, 3000, 900), (100, 100, 40000), (1500, 2500, 2000)
    shapes = [[x + dice.randrange(x // 8) for x in one] for one in centres for _ in range(16)]
    edges = [dice.choices((0, 1, 2, 128, 129, 1024), k=3) for _ in range(12)]
    for shape in shapes:
        run(placed(layouts(*shape), 16 * dice.randrange(99)), dice.random(), scalars)
    assert gpu.runs < len(shapes) * 0.9, "the planner pins its sizes: see sizes.py"
    for shape in edges:
        run(placed(layouts(*shape)), 1.0, scalars)

    gpu.runs = 0
    for shape in shapes[::7]:
        assert run(placed(layouts(*shape), 16 * dice.randrange(99)), dice.random(), scalars)
    assert not gpu.runs


@pytest.mark.parametrize("tau", [2e-3, 0])
@pytest.mark.parametrize("least", [40, 1100])
def test_few_of_a_range_of_shapes_run_the_planner(gpu, tau, least):
    run = Checked(gpu, Plan(tau))
    for i in range(0, 48, 4):
        for j in range(0, 20, 4):
            run(placed(plain(least + i, least + j, least + i + j)))
    assert gpu.runs <= 20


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
    firsts = [run(x, endangered=names) for x, names in calls]
    assert firsts == [False, False, False, True, False, False, False]
    assert all(run(x, endangered=names) for x, names in calls)


def test_each_stream_of_the_primary_context_has_one_graph_for_a_chain(gpu, monkeypatch):
    def graph_of(run, m, stream_id, green=0):
        gpu.graphs, gpu.id, gpu.green = [], stream_id, green
        for _ in range(2):
            run(placed(plain(m, 2048, 2048)))
        return gpu.graphs[-1] if gpu.graphs else None

    monkeypatch.setattr(graphs, "MOST_GRAPHS", 3)
    run = Checked(gpu, Plan(2e-3))
    first = graph_of(run, 2040, stream_id=1)
    assert len(first) == len(gpu.steps) >= graphs.LEAST_STEPS
    assert graph_of(Checked(gpu, Plan(2e-3)), 2044, stream_id=1) is first
    assert graph_of(run, 2040, stream_id=2, green=5) is None
    other = graph_of(run, 2040, stream_id=3)
    assert other and other is not first
    assert graph_of(run, 2040, stream_id=4) is None  # there are enough
    assert graph_of(run, 2040, stream_id=1) is first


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
    assert gpu.runs == 3


def test_a_cycle_that_does_not_fit_loses_only_some_of_its_programs(gpu, monkeypatch):
    monkeypatch.setattr(programs, "MOST_KEPT", 50)
    run = Checked(gpu, Plan(2e-3))
    for _ in range(3):
        repeats = sum(run(placed(plain(m, 16, 16))) for m in range(100, 160))
        assert len(run.backend._programs._kept) <= 50 + gpu.runs < 60
    assert repeats >= 30
