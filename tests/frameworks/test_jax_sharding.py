"""tsr_cutlass.jax on several devices, which are those that JAX makes of the CPU."""

import functools

import numpy as np
import pytest
from helpers import Reference, operands, partly_cancelling

from tsr_cutlass import Plan

jax = pytest.importorskip("jax")
tsr = pytest.importorskip("tsr_cutlass.jax")
P, AxisType = jax.P, jax.sharding.AxisType

exactly = functools.partial(tsr.matmul, tau=0)


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("x", "y"), (kind,) * 2, devices=jax.devices("cpu")[:4])


def placed(mesh, arrays, specs):
    pairs = zip(arrays, specs, strict=True)
    return [jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in pairs]


def check_with_gradients(product, a, b):
    def run(a, b):
        d, pull = jax.vjp(product, a, b)
        return d, *pull(d)

    x, y = np.asarray(a, float), np.asarray(b, float)
    results = jax.jit(run)(a, b)
    for ours, exact in zip(results, (x @ y, x @ y @ y.T, x.T @ x @ y), strict=True):
        assert np.linalg.norm(ours - exact) < 1e-6 * np.linalg.norm(exact)
    return results


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(check_vma):
    mesh, specs = mesh_of(AxisType.Auto), (P("x"), P(None, "y"))
    product = jax.shard_map(
        exactly, mesh=mesh, in_specs=specs, out_specs=P("x", "y"), check_vma=check_vma
    )
    a, b = placed(mesh, operands(8, 12, 16), specs)
    assert np.array_equal(product(a, b), check_with_gradients(product, a, b)[0])
    assert "all-gather" not in jax.jit(product).lower(a, b).compile().as_text()


@pytest.mark.gpu
def test_shard_map_on_gpus():
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX with CUDA")
    mesh, specs = jax.make_mesh((jax.device_count(),), ("x",), (AxisType.Auto,)), (P("x"), P())
    product = jax.shard_map(exactly, mesh=mesh, in_specs=specs, out_specs=P("x"))
    check_with_gradients(product, *placed(mesh, operands(8 * mesh.size, 12, 16), specs))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(
    ("specs", "result"),
    [
        ((P("x"), P(None, "y")), P("x", "y")),
        ((P("x"), P(None, "x")), P("x", None)),
        ((P("x", "y"), P("y")), P("x", None)),
    ],
    ids=["rows and columns", "one mesh axis twice", "along K"],
)
def test_sharded_arrays_under_jit(kind, specs, result):
    with jax.set_mesh(mesh := mesh_of(kind)):
        a, b = placed(mesh, operands(8, 12, 16), specs)
        d, da, db = check_with_gradients(exactly, a, b)
        if kind == AxisType.Explicit:
            assert jax.typeof(d).sharding.spec == result
            assert (jax.typeof(da), jax.typeof(db)) == (jax.typeof(a), jax.typeof(b))


def test_explicit_shardings_divide_the_work_but_never_k():
    x, y = partly_cancelling(256, 256, 320)
    mesh, numbers = mesh_of(AxisType.Explicit), (((1,), (0,)), ((), ()))
    a, b = placed(mesh, (x, y), (P("x"), P(None, "y")))
    assert "all-gather" not in jax.jit(tsr.matmul).lower(a, b).compile().as_text()
    a, b = placed(mesh, (x, y), (P(None, "x"), P("x")))
    with jax.set_mesh(mesh):
        d = tsr.dot_general(a, b, numbers, out_sharding=P("y"))
    assert jax.typeof(d).sharding.spec == P("y", None)
    Reference(x, y).check(np.asarray(d))


@pytest.fixture
def products(monkeypatch):
    """The (M, K, N) of each product that a device computes."""
    seen, run = [], Plan.run

    def recording(plan, a, b, **options):
        seen.append((*a.shape, b.shape[-1]))
        return run(plan, a, b, **options)

    monkeypatch.setattr(Plan, "run", recording)
    return seen


def constrained(x, mesh, *spec):
    return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, P(*spec)))


@pytest.mark.parametrize(
    ("specs", "part"),
    [
        ((P("x"), P(None, "y")), (4, 16, 6)),
        ((P(("y", "x")), P()), (2, 16, 12)),
        ((P("x", "y"), P("y")), (4, 16, 12)),
        ((P(None, "x"), P("x")), (8, 16, 12)),
    ],
    ids=["rows and columns", "rows alone", "rows and K", "K alone"],
)
def test_automatic_shardings_divide_the_work_but_never_k(products, specs, part):
    x, y = operands(8, 12, 16)
    Reference(x, y).check(np.asarray(exactly(*placed(mesh_of(AxisType.Auto), (x, y), specs))))
    assert products == [part] * 4


def test_automatic_shardings_divide_the_gradients(products):
    a, b = placed(mesh_of(AxisType.Auto), operands(8, 12, 16), (P("x"), P(None, "y")))
    assert "all-gather" not in jax.jit(exactly).lower(a, b).compile().as_text()
    check_with_gradients(exactly, a, b)
    assert sorted(products) == sorted([(4, 16, 6), (4, 12, 16), (16, 8, 6)] * 4)


@pytest.mark.parametrize("other", [AxisType.Explicit, AxisType.Manual], ids=str)
def test_an_automatic_axis_beside_another_kind(products, other):
    kinds = AxisType.Auto, AxisType.Auto if other == AxisType.Manual else other
    mesh = jax.make_mesh((2, 2), ("x", "y"), kinds, devices=jax.devices("cpu")[:4])
    product, columns, (x, y) = exactly, P(None, "y"), operands(8, 12, 16)
    if other == AxisType.Manual:
        product = jax.shard_map(
            exactly, in_specs=(P(), columns), out_specs=columns, axis_names={"y"}
        )
    with jax.set_mesh(mesh):
        d = jax.jit(product)(*placed(mesh, (x, y), (P("x"), columns)))
    Reference(x, y).check(np.asarray(d))
    assert products == [(4, 16, 6)] * 4


def test_one_function_under_several_shardings_and_meshes(products):
    square, (x, y) = mesh_of(AxisType.Auto), operands(8, 12, 16)
    line = jax.make_mesh((4,), ("z",), (AxisType.Auto,), devices=jax.devices("cpu")[:4])
    shared = jax.jit(exactly)

    @jax.jit
    def both(a, b):
        first = shared(constrained(a, square, "x"), constrained(b, square, None, "y"))
        return first, shared(constrained(-a, line, "z"), constrained(-b, line))

    for d in both(*placed(square, (x, y), (P(), P()))):
        Reference(x, y).check(np.asarray(d))
    assert sorted(products) == [(2, 16, 12)] * 4 + [(4, 16, 6)] * 4


def test_an_uneven_shard_is_never_padded(products):
    mesh, (x, y) = mesh_of(AxisType.Auto), operands(7, 12, 16)
    product = jax.jit(lambda a, b: exactly(constrained(a, mesh, "x"), b))
    Reference(x, y).check(np.asarray(product(*placed(mesh, (x, y), (P(), P(None, "y"))))))
    assert products == [(7, 16, 6)] * 4
