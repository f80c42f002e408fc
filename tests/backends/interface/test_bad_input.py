"""Bad input raises an error that names the cause, before anything is overwritten."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
from helpers import Reference, operands

import tsr_cutlass
from tsr_cutlass import Plan, errors
from tsr_cutlass._runtime import driver


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def huge(*shape):
    return np.broadcast_to(np.float32(1), shape)


@pytest.mark.parametrize("name", ["tau", "atol"])
@pytest.mark.parametrize(
    ("value", "error"),
    [
        (-1e-3, ValueError),
        (np.nan, ValueError),
        (-np.inf, ValueError),
        ("1e-3", TypeError),
        (True, TypeError),
        (1j, TypeError),
        ([1e-3], TypeError),
        (ones(2, 2), TypeError),
    ],
)
def test_tolerances(name, value, error):
    with pytest.raises(error, match=f"{name} must be"):
        Plan(**{name: value})
    with pytest.raises(error, match=f"{name} must be"):
        tsr_cutlass.matmul(ones(2, 2), ones(2, 2), **{name: value})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"score": "norm"}, "score must be one of 'error', 'instability', not 'norm'"),
        ({"recovery": "tf32"}, "recovery must be one of 'auto', 'fp32', 'fp64', not 'tf32'"),
        ({"recovery": None}, "recovery must be one of"),
        ({"backend": "cuda"}, "backend must be one of .*'numpy', not 'cuda'"),
        ({"out_dtype": np.int8}, "out_dtype must be one of .*not 'int8'"),
        ({"score": "instability"}, "needs tau"),
        ({"score": "instability", "tau": 50, "atol": 1}, "atol belongs to"),
    ],
)
def test_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        Plan(**settings)


BAD_CALLS = {  # changes to a good (4, 5) @ (5, 6)
    "depths": ({"B": ones(7, 6)}, ValueError, "B has 7 rows but A has 5 columns"),
    "vector": ({"B": ones(7)}, ValueError, "B has 7 rows but A has 5 columns"),
    "batches": ({"A": ones(2, 4, 5), "B": ones(3, 5, 6)}, ValueError, "do not broadcast"),
    "scalar_a": ({"A": np.float32(2)}, ValueError, "A is a scalar"),
    "scalar_b": ({"B": 2.0}, ValueError, "B is a scalar"),
    "none": ({"B": None}, TypeError, "B is of type NoneType"),
    "text": ({"A": "weights.npy"}, TypeError, "A is of type str"),
    "sparse": ({"A": scipy.sparse.csr_array(ones(4, 5))}, TypeError, "csr_array.*toarray"),
    "tau_as_c": ({"C": 1e-3}, TypeError, "C must be an array.*tau"),
    "tau_by_name": ({"tau": 0}, TypeError, r"use Plan\(tau="),
    "masked": ({"A": np.ma.masked_array(ones(4, 5))}, TypeError, "A is a masked array"),
    "c_shape": ({"C": ones(6, 4)}, ValueError, r"C has shape \(6, 4\).*\(4, 6\)"),
    "c_batch": ({"C": ones(2, 4, 6)}, ValueError, "C has shape"),
    "beta_alone": ({"beta": 2}, ValueError, "there is no C"),
    "alpha_array": ({"alpha": ones(4)}, TypeError, "alpha must be a .*number"),
    "beta_text": ({"C": ones(6), "beta": "1"}, TypeError, "beta must be a .*number"),
    "alpha_complex": ({"alpha": 1j}, TypeError, "operands are real"),
    "alpha_huge": ({"alpha": 1e39}, ValueError, "alpha is .*outside FP32's range"),
    "beta_tiny": ({"C": ones(6), "beta": 1e-50}, ValueError, "beta is .*outside FP32's range"),
    "stream": ({"stream": "default"}, TypeError, "stream must be a CUDA stream"),
    "keyword": ({"bias": ones(6)}, errors.EpilogueError, "unexpected operand bias"),
    "extent": ({"A": huge(4, 2**31), "B": huge(2**31, 6)}, ValueError, "K is .*past the limit"),
    "tiles": ({"A": huge(2**21, 5), "B": huge(5, 2**21)}, ValueError, "tiles .*past the limit"),
}


@pytest.mark.parametrize("kind", BAD_CALLS)
def test_a_bad_call_leaves_out_and_the_plan_intact(backend, kind):
    changes, error, message = BAD_CALLS[kind]
    plan, good = (
        Plan(2e-3, backend=backend),
        {"A": ones(4, 5), "B": ones(5, 6), "out": 7 * ones(4, 6)},
    )
    with pytest.raises(error, match=message):
        plan.run(**good | changes)
    assert (good["out"] == 7).all()
    assert (plan.run(**good) == 5).all()


BAD_OUTS = {
    "shape": (lambda: ones(6, 4), ValueError, r"out has shape \(6, 4\).*\(4, 6\)"),
    "batch": (lambda: ones(1, 4, 6), ValueError, "out has shape"),
    "wider": (lambda: ones(4, 6, dtype=float), TypeError, "out has dtype float64"),
    "narrower": (lambda: ones(4, 6, dtype=np.float16), TypeError, "out_dtype"),
    "integer": (lambda: ones(4, 6, dtype=np.int32), TypeError, "out has dtype int32"),
    "read_only": (lambda: huge(4, 6), ValueError, "out is read-only"),
    "list": (lambda: ones(4, 6).tolist(), ValueError, "not a plain array"),
    "byte_swapped": (lambda: ones(4, 6, dtype=">f4"), ValueError, "not a plain array"),
    "overlapping": (
        lambda: np.lib.stride_tricks.as_strided(ones(9), (4, 6), (4, 4)),
        ValueError,
        "out may overlap itself",
    ),
}


@pytest.mark.parametrize("kind", BAD_OUTS)
def test_a_bad_out_is_not_written(backend, kind):
    make, error, message = BAD_OUTS[kind]
    out = make()
    with pytest.raises(error, match=message):
        Plan(2e-3, backend=backend).run(ones(4, 5), ones(5, 6), out=out)
    assert (np.asarray(out) == 1).all()


def test_a_complex_product_has_no_real_out_dtype(backend):
    with pytest.raises(TypeError, match="complex product cannot be stored as float16"):
        Plan(2e-3, out_dtype="float16", backend=backend).run(*operands(4, 4, 4, "complex64"))


def test_prepare(backend):
    plan = Plan(2e-3, backend=backend)
    with pytest.raises(ValueError, match="B is a scalar"):
        plan.prepare(np.float32(1))
    with pytest.raises(TypeError, match="B has dtype int64"):
        plan.prepare(ones(5, 6, dtype=np.int64))
    weights = plan.prepare(ones(5, 6))
    with pytest.raises(TypeError, match="only B can be"):
        plan.run(weights, ones(6, 2))
    with pytest.raises(ValueError, match="B has 5 rows but A has 3 columns"):
        plan.run(ones(4, 3), weights)


def test_a_copy_of_prepared_weights_outlives_them_and_a_pickle_is_refused(backend, scored):
    plan, (a, b) = Plan(2e-3, backend=backend), operands()
    for duplicate in copy.copy, copy.deepcopy:
        weights = duplicate(plan.prepare(b))
        plan.prepare(0 * b)  # would reuse the memory, had it been freed
        d, report = plan.run_with_report(a, weights)
        Reference(a, b).check(d, report)
        assert not report.recovered.any()  # so it was the stored cast that was read
    with pytest.raises(TypeError, match="save B, and prepare it again"):
        pickle.dumps(weights)


def test_assert_close_does_not_take_a_tau_for_c():
    with pytest.raises(TypeError, match="C must be an array"):
        tsr_cutlass.testing.assert_close(ones(1, 1), ones(1, 1), ones(1, 1), 1e-3)


@pytest.mark.filterwarnings("ignore:.*(nested tensors|data pointer)")
def test_tensors_with_no_memory_of_their_own():
    torch = pytest.importorskip("torch")
    plan, x, freed = Plan(2e-3, backend="numpy"), torch.ones(4, 4), torch.ones(5, 4)[1:]
    freed.untyped_storage().resize_(0)
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(4, 4)
    for bad in freed, fake, torch.nested.nested_tensor([x, x]):
        with pytest.raises(TypeError, match="A has no dense memory"):
            plan.run(bad, x)
    with pytest.raises(TypeError, match=r"tsr_cutlass\.torch"):
        torch.vmap(plan.run)(x, x)


def test_tensors_that_cannot_be_read():
    torch = pytest.importorskip("torch")
    plan, x = Plan(2e-3, backend="numpy"), torch.ones(4, 4)
    with pytest.raises(ValueError, match=r"B needs a gradient.*tsr_cutlass\.torch"):
        plan.run(x, x.clone().requires_grad_())
    for bad in x.to_sparse(), x.to("meta"):
        with pytest.raises(TypeError, match=r"A is a .*pass a dense tensor"):
            plan.run(bad, x)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["B", "C", "out"])
def test_mismatched_devices(torch, name):
    arrays = {x: torch.ones(4, 4, device="cuda") for x in ("A", "B", "C", "out")}
    with pytest.raises(ValueError, match=f"{name} is on the host but A is on GPU"):
        Plan(2e-3).run(**arrays | {name: torch.ones(4, 4)})
    with pytest.raises(ValueError, match="takes host arrays"):
        Plan(2e-3, backend="numpy").run(**arrays)
    assert (arrays["out"] == 1).all()


@pytest.fixture
def no_gpu():
    if not driver.why_no_gpu():
        pytest.skip("needs a machine with no GPU")


@pytest.mark.parametrize("name", ["sm90", "sm80"])
def test_a_gpu_backend_never_falls_back(no_gpu, name):
    with pytest.raises(errors.DeviceError, match="GPU"):
        Plan(2e-3, backend=name).run(ones(4, 5), ones(5, 6))


@pytest.mark.parametrize("first", [Plan(2e-3).run, tsr_cutlass.matmul])
def test_auto_warns_once_that_it_runs_numpy(no_gpu, first):
    tsr_cutlass.plan._lacks_gpu.cache_clear()
    a, b = operands()
    with pytest.warns(RuntimeWarning, match="no GPU") as caught:
        first(a, b)
        d, report = Plan(2e-3).run_with_report(a, b)
    assert [warning.filename for warning in caught] == [__file__]
    assert report.backend == "numpy"
    Reference(a, b).check(d, report)
