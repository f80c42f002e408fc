"""A program that a plan has kept gives the driver what a new one would."""

import copy
import random
from unittest import mock

import fake_driver
import pytest
from planning import H100, planned

from tsr_cutlass import Plan, epilogues
from tsr_cutlass._arrays import Framework, View
from tsr_cutlass._gemm import assembly, routes, tuning
from tsr_cutlass._gemm.backends.cuda import Cuda
from tsr_cutlass._gemm.backends.request import Request
from tsr_cutlass._gemm.builds import Epilogue
from tsr_cutlass._gemm.first_pass import first_pass
from tsr_cutlass._gemm.problem import analyse
from tsr_cutlass._gemm.routes.query import most_bytes
from tsr_cutlass._runtime.layout import Layout
from tsr_cutlass._runtime.target import Target

APART = 1 << 44  # bytes between arrays that must not overlap
STREAM = 77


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


@pytest.fixture
def gpu(monkeypatch):
    return fake_driver.install(monkeypatch)


class Checked:
    """Runs calls as a plan does, and compares each with the same call on a new plan."""

    def __init__(self, gpu, plan):
        self.gpu, self.options, self.arrays = gpu, plan._options, Arrays()
        self.backend = Cuda(self.options)

    def __call__(self, views, alpha=1.0, scalars=None):
        """Whether it was run with no planning."""
        beta, scalars, fresh = 0.5 * ("C" in views), scalars or {}, copy.copy(self.arrays)
        request = Request(fresh, views, alpha, beta, scalars, STREAM, None, False)
        if views["A"].pointer == views["B"].pointer and self.options.may_mirror and not beta:
            request.symmetric = views["B"].layout.is_transpose_of(views["A"].layout)
        self.gpu.launches, fresh.made, self.arrays.made = [], [], []
        Cuda(self.options).run(request)

        expected, self.gpu.launches, request.framework = self.gpu.launches, [], self.arrays
        with mock.patch.object(assembly, "assemble", wraps=assembly.assemble) as assemble:
            is_quick = self.backend.repeat(self.arrays, views, alpha, beta, scalars) is not None
            if not is_quick:
                self.backend.run(request)
        assert self.arrays.made == fresh.made and self.gpu.launches == expected
        return is_quick and not assemble.called

    @property
    def kernels(self):
        """The last call's."""
        return [x.kernel for x in self.gpu.launches]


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
def test_a_repeated_shape_launches_as_a_new_one_does(gpu, kind):
    (plan, layouts), dice = KINDS[kind], random.Random(kind)
    run, scalars = Checked(gpu, plan), {"scale": 3.0} if plan.epilogue else {}
    centres = (40, 50, 24), (12, 3000, 900), (100, 100, 40000), (1500, 2500, 2000)
    shapes = [[x + dice.randrange(x // 8) for x in one] for one in centres for _ in range(4)]
    edges = [dice.choices((0, 1, 2, 128, 129, 1024), k=3) for _ in range(12)]
    for shape in shapes:
        run(placed(layouts(*shape), 16 * dice.randrange(99)), dice.random(), scalars)
    for shape in edges:
        run(placed(layouts(*shape)), 1.0, scalars)

    for shape in shapes[::3]:
        assert run(placed(layouts(*shape), 16 * dice.randrange(99)), dice.random(), scalars)


@pytest.mark.parametrize("tau", [2e-3, 0])
@pytest.mark.parametrize(("n", "k"), [(1024, 1024), (768, 768), (24, 900), (200, 4096), (900, 33)])
def test_a_remembered_route_is_the_one_that_a_new_plan_takes(gpu, tau, n, k):
    run = Checked(gpu, Plan(tau))
    for m in 1152, 1025, 1100, 1153, 9000, 8961, 9088:
        run(placed(plain(m, n, k)))
        run(placed(plain(m, n, k), shift=4))
        run(placed(plain(m, n, k, "bfloat16")))


def test_heights_with_the_same_tiles_share_one_search(monkeypatch):
    searches, search, known = [], routes.fastest, {}
    monkeypatch.setattr(routes, "fastest", lambda x: searches.append(x.problem.m) or search(x))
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
    assert [run(x) for x, _ in calls] == [False, False, False, True, False, False, False]
    for x, aliased in calls:
        assert run(x)
        assert (run.kernels[0].name == "convert") == bool(aliased)


def test_a_new_shape_is_checked_on_the_quick_path_too(gpu):
    backend, layouts = Cuda(Plan(0)._options), plain(64, 64, 64)
    assert backend.repeat(Arrays(), placed(layouts), 1.0, 0.0, {})
    with pytest.raises(ValueError, match="B has 65 rows"):
        backend.repeat(Arrays(), placed(layouts | {"B": plain(64, 64, 65)["B"]}), 1.0, 0.0, {})


def test_a_new_height_reuses_the_tensor_maps_of_b(gpu):
    backend = Cuda(Plan(0)._options)
    for m in 2000, 2001:
        gpu.encoded = 0
        backend.repeat(Arrays(), placed(plain(m, 1024, 1024)), 1.0, 0.0, {})
    assert gpu.encoded == 2  # A's, for the split engine and for the BF16 engine


@pytest.mark.parametrize("tau", [2e-3, 0])
def test_the_quick_bound_on_the_workspace_holds(force, tau):
    dice, plan = random.Random(0), Plan(tau)
    for kind in "auto", "scored":
        force(route=kind)
        for _ in range(400):
            sizes, batch = [int(2 ** dice.uniform(0, 14)) for _ in "mnk"], (dice.choice((1, 9)),)
            problem, route, _ = planned(plan, H100, *sizes, batch)
            problem = routes.computed(route, problem, plan._options)
            assert route.divides_k or route.workspace_bytes(problem) <= most_bytes(problem), sizes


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
    run, target = Checked(gpu, Plan(2e-3)), Target.of(90, "auto", 132, fake_driver.Gpu.name)
    tuned = first_pass.candidates(target)[0]
    kernel = first_pass.kernel(target, Epilogue.of(run.options), tuned)
    tuning.store(target, 2005, 2048, 1024, 1, tuned)
    for m in range(2000, 2008):
        run(placed(plain(m, 2048, 1024)))
        assert (kernel in run.kernels) == (m == 2005)
