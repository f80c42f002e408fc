"""Under PyTorch's tracers a Plan refuses, while the operators and `intercept` work."""

import subprocess
import sys
from pathlib import Path

import pytest
from torch_cases import calls, randn, same, torch, tsr, watch

import tsr_cutlass
from tsr_cutlass import Plan

forward_ad = torch.autograd.forward_ad
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
pytestmark = pytest.mark.filterwarnings("ignore:no GPU", "ignore:.*torch.jit")

CURE = r"tsr_cutlass\.torch"
PLAN, BIASED = Plan(0), Plan(0, epilogue=lambda x, bias: x + bias)


class Wrapper(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, A, B):
        return self.function(A, B)


def compiled(function, *inputs):
    function = torch.compile(function, fullgraph=True, backend="aot_eager")
    function(*inputs)
    return function


TRACERS = {
    "make_fx": lambda f, *x: make_fx(f)(*x),
    "make_fx fake": lambda f, *x: make_fx(f, tracing_mode="fake")(*x),
    "make_fx symbolic": lambda f, *x: make_fx(f, tracing_mode="symbolic")(*x),
    "make_fx pre_dispatch": lambda f, *x: make_fx(f, pre_dispatch=True)(*x),
    "export": lambda f, *x: torch.export.export(Wrapper(f), x, strict=False).module(),
    "strict export": lambda f, *x: torch.export.export(Wrapper(f), x, strict=True).module(),
    "fullgraph": compiled,
}
HAS_JIT = hasattr(torch.jit, "trace")  # later releases have dropped it
if HAS_JIT:
    TRACERS["jit.trace"] = lambda f, *x: torch.jit.trace(f, x)
ENTRIES = {
    "run": lambda A, B: PLAN.run(A, B),
    "new plan": lambda A, B: Plan(0, epilogue=lambda x: x * 1).run(A, B),
    "run_with_report": lambda A, B: PLAN.run_with_report(A, B)[0],
    "prepare": lambda A, B: PLAN.run(A, PLAN.prepare(B)),
    "matmul": lambda A, B: tsr_cutlass.matmul(A, B, 0),
    "out": lambda A, B: PLAN.run(A, B, out=torch.empty_like(A)),
    "operand": lambda A, B: BIASED.run(A, B, bias=A) - A,
}
POSITIONS = {
    "A": lambda x, other: PLAN.run(x, other),
    "B": lambda x, other: PLAN.run(other, x),
    "C": lambda x, other: PLAN.run(other, other, x),
    "out": lambda x, other: PLAN.run(other, other, out=x),
    "bias": lambda x, other: BIASED.run(other, other, bias=x),
    "prepared B": lambda x, other: PLAN.prepare(x),
}


@pytest.fixture
def inputs(device):
    return randn(device, (48, 48), (48, 48))


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_plan_refuses_to_be_traced(inputs, tracer, entry):
    with pytest.raises(Exception, match=CURE):
        TRACERS[tracer](ENTRIES[entry], *inputs)
    same(ENTRIES[entry](*inputs), inputs[0] @ inputs[1])


@pytest.mark.parametrize("position", POSITIONS)
@pytest.mark.parametrize("tracer", ["make_fx", "make_fx pre_dispatch", *["jit.trace"] * HAS_JIT])
def test_one_tensor_among_numpy_arrays_is_refused(tracer, position):
    x, other = torch.ones(8, 8), torch.ones(8, 8).numpy()
    with pytest.raises(TypeError, match=f"^{position.split()[-1]} is .*{CURE}"):
        TRACERS[tracer](lambda x: POSITIONS[position](x, other), x)


@pytest.mark.parametrize("position", POSITIONS)
def test_a_tangent_is_refused(inputs, position):
    (x, other), call = inputs, POSITIONS[position]
    with forward_ad.dual_level():
        with pytest.raises(ValueError, match=f"^{position.split()[-1]} has a .*tangent.*{CURE}"):
            call(forward_ad.make_dual(x, other), other)
        same(PLAN.run(forward_ad.make_dual(x, other).detach(), other), x @ other)
    with pytest.raises((TypeError, ValueError), match=CURE):
        torch.func.jvp(lambda x: call(x, other), (x,), (other,))


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.functionalize])
def test_constants_under_a_transform_are_right_or_refused(inputs, transform):
    A, B = inputs

    def outcome(product):
        return transform(lambda x: (x * product(A, B)).sum())(A)

    try:
        same(outcome(PLAN.run), outcome(torch.matmul), 1e-4)
    except TypeError as error:
        assert "tsr_cutlass.torch" in str(error)


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.release_for(entry=["new plan", "run_with_report", "out", "operand"])
def test_plain_compile_breaks_the_graph_and_compiles_none_of_the_library(inputs, entry):
    operations = []

    def backend(graph, _):
        operations.extend(n.name for n in graph.graph.nodes if n.op.startswith("call"))
        return graph

    function = torch.compile(lambda A, B: ENTRIES[entry](A.sin(), B).neg(), backend=backend)
    for A, B in inputs, inputs[::-1]:
        same(function(A, B), -(A.sin() @ B))
    assert {"sin", "neg"} <= set(operations) <= {"sin", "neg", "empty_like", "sub"}


@pytest.mark.parametrize("entry", [PLAN.run, tsr_cutlass.matmul])
def test_compiling_an_entry_point_itself(inputs, entry):
    with pytest.raises(Exception, match=CURE):
        compiled(entry, *inputs)
    torch.compiler.reset()
    assert torch.equal(torch.compile(entry, backend="aot_eager")(*inputs), entry(*inputs))


@pytest.mark.parametrize("tracer", TRACERS)
def test_the_operators_are_traced(inputs, tracer):
    def function(A, B):
        return tsr.linear(tsr.matmul(A, B, 2e-3), B, A[0], 2e-3) + 1

    traced, (B, A) = TRACERS[tracer](function, *inputs), inputs
    assert torch.equal(traced(A, B), function(A, B))
    if tracer != "fullgraph":  # PyTorch refuses a transform around a compiled function
        same(*(torch.func.jvp(f, (A, B), (B, A))[1] for f in (traced, function)))


@pytest.mark.parametrize("inside", [False, True], ids=["block around", "block inside"])
@pytest.mark.parametrize("tracer", [x for x in TRACERS if x not in ("strict export", "fullgraph")])
def test_a_trace_with_intercept_holds_pytorchs_operator(inputs, tracer, inside):
    def block(A, B):
        with tsr.intercept(0):
            return A @ B + 1

    if inside:
        traced = TRACERS[tracer](block, *inputs)
    else:
        with tsr.intercept(0):
            traced = TRACERS[tracer](lambda A, B: A @ B + 1, *inputs)
    B, A = inputs
    same(traced(A, B), A @ B + 1)
    with watch() as log:
        traced(A, B)
    assert calls(log) == 1


def test_a_plan_works_where_a_tracer_will_call_it_again(inputs):
    @torch.library.custom_op("test_torch_tracing::product", mutates_args=())
    def operator(A: torch.Tensor, B: torch.Tensor) -> torch.Tensor:
        return PLAN.run(A, B)

    class Function(torch.autograd.Function):
        forward = staticmethod(lambda ctx, A, B: PLAN.run(A, B))

    operator.register_fake(lambda A, B: torch.empty_like(A))
    B, A = inputs
    for tracer in TRACERS.values():
        same(tracer(lambda A, B: operator(A, B), *inputs)(A, B), A @ B)
    if HAS_JIT:
        same(torch.jit.trace(lambda A, B: Function.apply(A, B), tuple(inputs))(A, B), A @ B)


@pytest.mark.skipif(not HAS_JIT, reason="needs torch.jit.trace")
def test_a_trace_that_begins_inside_a_function_is_refused(inputs):
    class Function(torch.autograd.Function):
        forward = staticmethod(lambda ctx, A, B: torch.jit.trace(ENTRIES["run"], (A, B))(A, B))

    with pytest.raises(TypeError, match=CURE):
        Function.apply(*inputs)


def test_numpy_users_do_not_import_torch():
    program = (
        "import sys, numpy, tsr_cutlass; x = numpy.eye(2, dtype='f');"
        "tsr_cutlass.matmul(x, x, backend='numpy'); print('torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2])
    assert output.strip() == b"False"
