"""Calls under tracers or on tensors without storage return the correct result or raise."""

from functools import partial

import pytest

import graphconv
from graphconv import InvalidTypeError, InvalidValueError
from graphconv.planning.planner import PLANNER

torch = pytest.importorskip("torch")
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
TwoTensor = pytest.importorskip("torch.testing._internal.two_tensor").TwoTensor

TRACERS = {
    "jit": lambda function, *inputs: torch.jit.trace(function, inputs, check_trace=False),
    "make_fx": lambda function, *inputs: make_fx(function)(*inputs),
    "pre-dispatch": lambda function, *inputs: make_fx(function, pre_dispatch=True)(*inputs),
}
if not hasattr(torch.jit, "trace"):  # torch 2.16 no longer has it.
    del TRACERS["jit"]
with_each_tracer = pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.trace")


@pytest.fixture
def operands():
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    return {"x": normal(2, 4, 6, 6), "w": normal(3, 4, 3, 3), "bias": normal(3)}


def compute_reference(x, w, bias):
    return torch.conv2d(x, w, bias)


def make_wrapper_subclass(tensor):
    """Return a wrapper with a storage offset, which makes its `data_ptr()` nonzero."""
    doubled = torch.cat([tensor, tensor])
    return TwoTensor(doubled, doubled.clone())[len(tensor) :]


def make_freed_tensor(tensor):
    copy = torch.cat([tensor, tensor])[len(tensor) :]
    copy.untyped_storage().resize_(0)
    return copy


@with_each_tracer
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_traced_function_computes_result_for_new_inputs(operands, trace):
    x, w, bias = operands.values()
    traced = trace(lambda x: graphconv.conv2d(x, w, bias), torch.zeros_like(x))

    torch.testing.assert_close(traced(x), compute_reference(**operands))


@with_each_tracer
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_plan_and_call_with_out_are_rejected_under_tracing(operands, trace):
    x, w, bias = operands.values()
    plan, out = graphconv.plan(graphconv.conv_graph(x, w, bias)), compute_reference(**operands)

    for function in (lambda x: plan(x, w, bias), lambda x: graphconv.conv2d(x, w, bias, out=out)):
        with pytest.raises(InvalidValueError, match="a trace cannot record"):
            trace(function, x)


@pytest.mark.parametrize("first_call", ["on NumPy arrays", "of a plan", "of a named plan"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_planning_works_inside_a_compiled_function(operands, first_call):
    arrays = [tensor.numpy() for tensor in operands.values()]

    def run_layer():
        if first_call == "on NumPy arrays":
            return torch.from_numpy(graphconv.conv2d(*arrays))
        candidate = "cpu:matmul" if first_call == "of a named plan" else None
        plan = graphconv.plan(graphconv.conv_graph(**operands), candidate=candidate)
        return plan(*operands.values())

    torch.compiler.reset()
    result = torch.compile(lambda: run_layer() + 1, backend="eager")()

    torch.testing.assert_close(result, compute_reference(**operands) + 1)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_plan_of_numpy_arrays_works_inside_a_compiled_function(operands):
    x, w, bias = (tensor.numpy() for tensor in operands.values())

    def run_layer():
        plan = graphconv.plan(graphconv.conv_graph(x, w, bias))
        return torch.from_numpy(plan(x, w, bias)) + torch.from_numpy(plan.freeze(w)(x, bias))

    torch.compiler.reset()
    result = torch.compile(run_layer, backend="eager")()

    torch.testing.assert_close(result, 2 * compute_reference(**operands))


def test_plan_runs_under_non_tracing_dispatch_mode(operands):
    plan = graphconv.plan(graphconv.conv_graph(**operands))

    with pytest.importorskip("torch.utils.flop_counter").FlopCounterMode(display=False):
        result = plan(*operands.values())

    torch.testing.assert_close(result, compute_reference(**operands))


@pytest.mark.parametrize("name", ["x", "w", "bias"])
def test_wrapper_subclass_receives_call_as_any_operand(operands, name):
    result = graphconv.conv2d(**operands | {name: make_wrapper_subclass(operands[name])})

    torch.testing.assert_close(result.b, compute_reference(**operands))


def test_functionalized_call_is_correct(operands):
    result = torch.func.functionalize(graphconv.conv2d)(*operands.values())

    torch.testing.assert_close(result, compute_reference(**operands))


@pytest.mark.parametrize("name", ["x", "w", "bias"])
@pytest.mark.parametrize("make_invalid", [make_wrapper_subclass, make_freed_tensor])
def test_tensor_without_storage_is_rejected(operands, make_invalid, name):
    plan, out = graphconv.plan(graphconv.conv_graph(**operands)), compute_reference(**operands)
    invalid_operands = operands | {name: make_invalid(operands[name])}
    calls = [
        partial(plan, *invalid_operands.values()),
        partial(graphconv.conv2d, **invalid_operands, out=out),
    ]

    for call in calls + [partial(graphconv.conv2d, **invalid_operands)] * (
        make_invalid is make_freed_tensor
    ):
        with pytest.raises(InvalidTypeError, match="no memory of its own"):
            call()


def test_plan_allocates_real_memory_under_fake_tensor_mode(operands):
    graph = graphconv.conv_graph(**operands)
    plan = graphconv.plan(graph)

    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        results = [
            p(*operands.values()) for p in (plan, graphconv.plan(graph, candidate=plan.name))
        ]

    assert all(torch.equal(result, plan(*operands.values())) for result in results)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_warm_call_rejects_nested_tensor():
    x, w, residual = torch.ones(2, 3, 4, 4), torch.ones(3, 3, 1, 1), torch.ones(2, 3, 4, 4)
    plan = graphconv.plan(graphconv.conv_graph(x, w, residual=residual))
    for call in (lambda z: graphconv.conv2d(x, w, residual=z), partial(plan, x, w)):
        call(residual)
        with pytest.raises(InvalidTypeError, match="not plain, strided memory"):
            call(torch.nested.nested_tensor([*residual]))


@pytest.mark.parametrize("options", ["", "True,False,None,heuristic", "False,True,64,quick,cudnn"])
def test_operator_call_exported_by_the_first_release_keeps_its_options(options, monkeypatch):
    keys = []
    monkeypatch.setattr(PLANNER, "observers", [keys.append])
    x = torch.tensor([[[1.0, 2.0]]], requires_grad=True)
    tensors, window = (x, x, None, None, None, None), ([], [1], [0, 0], [1], 1, False)

    y = torch.ops.graphconv.conv(
        *tensors, *window, "relu", [], False, 1.0, 1.0, None, None, options
    )
    y.backward()

    assert (y.item(), x.grad.tolist()) == (5, [[[2, 4]]])
    expected = (False, 64, ("cudnn",)) if "cudnn" in options else (True, None, ())
    assert {(k.deterministic, k.workspace_limit, k.exclude_engines) for k in keys} == {expected}
