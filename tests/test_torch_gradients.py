"""graphconv's functions under autograd, autocast and torch's tracers."""

import io
from functools import partial

import pytest

import graphconv
from graphconv import InvalidTypeError, InvalidValueError, Options, PointwiseDesc
from graphconv.graph.activations import ACTIVATIONS
from tests.support import backends

torch = pytest.importorskip("torch")
F = torch.nn.functional
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint

TORCH_ACTIVATIONS = {
    "identity": lambda v: v,
    "gelu_tanh": lambda v: F.gelu(v, approximate="tanh"),
    PointwiseDesc("clamp", low=-1, high=3): lambda v: F.hardtanh(v, -1, 3),
    PointwiseDesc("clamp", low=-1, high=0): lambda v: F.hardtanh(v, -1, 0),
    PointwiseDesc("elu", alpha=0.5): lambda v: F.elu(v, 0.5),
} | {name: getattr(F, name) for name in ACTIVATIONS if hasattr(F, name)}

# A function, the shapes of its two operands, and its other arguments.
LAYERS = {
    "1d": ("conv1d", (2, 2, 6), (3, 2, 3), {"stride": 2, "padding": [(2, 0)], "flip": True}),
    "2d": ("conv2d", (1, 4, 4, 3), (2, 2, 2, 2), {"groups": 2, "padding": "same", "stride": 2}),
    "3d": ("conv3d", (1, 1, 3, 2, 3), (2, 1, 2, 1, 2), {"dilation": (2, 1, 1)}),
    "depthwise": ("conv2d", (1, 2, 3, 3), (2, 1, 3, 3), {"groups": 2, "padding": 1}),
    "nhwc": ("conv2d", (1, 3, 4, 2), (3, 2, 2, 2), {"data_format": "NHWC"}),
    "transposed": ("conv_transpose2d", (1, 2, 2, 2), (2, 1, 2, 3), {"stride": 2, "padding": 1}),
    "output_padding": (
        "conv_transpose1d",
        (1, 2, 3),
        (2, 2, 2),
        {"dilation": 3, "output_padding": 2},
    ),
    "stride_exceeds_filter": (
        "conv_transpose1d",
        (1, 2, 3),
        (2, 2, 1),
        {"stride": 3, "padding": "same"},
    ),
    "dgrad": ("conv_dgrad", (1, 2, 2), (2, 3, 2), {"input_shape": (1, 3, 5), "stride": 2}),
    "wgrad": (
        "conv_wgrad",
        (2, 4, 2),
        (2, 3, 3),
        {"weight_shape": (3, 2, 2), "data_format": "NWC"},
    ),
}


def make_leaves(*shapes, dtype=torch.float64, device="cpu"):
    torch.manual_seed(0)
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def make_layer(name):
    """Return a fused layer as a function of its tensors, and inputs that all require grad."""
    function, a_shape, b_shape, keywords = LAYERS[name]
    function = getattr(graphconv, function)
    output_shape = function(*make_leaves(a_shape, b_shape), **keywords).shape
    channels = output_shape[-1:] if "data_format" in keywords else output_shape[1:2]

    def run_fused(x, w, bias, residual):
        return function(x, w, bias=bias, residual=residual, activation="silu", **keywords)

    return run_fused, make_leaves(a_shape, b_shape, channels, output_shape)


def assert_differentiable_twice(function, inputs):
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def compute_result_and_gradients(function, inputs):
    result = function(*inputs)
    weights = torch.arange(result.numel(), device=result.device).reshape(result.shape) % 5 - 2
    return [result, *torch.autograd.grad(result, inputs, weights.to(result.dtype))]


@pytest.mark.parametrize("name", LAYERS)
def test_every_kind_of_layer_has_first_and_second_derivatives(name):
    assert_differentiable_twice(*make_layer(name))


@pytest.mark.parametrize("name", LAYERS)
def test_result_is_identical_with_and_without_grad_mode(name):
    run_fused, inputs = make_layer(name)
    with torch.no_grad():
        no_grad_result = run_fused(*inputs)
    torch.testing.assert_close(run_fused(*inputs), no_grad_result, rtol=0, atol=0)


@pytest.mark.parametrize("add_after_activation", [False, True])
@pytest.mark.parametrize("activation", TORCH_ACTIVATIONS, ids=str)
def test_every_activation_has_first_and_second_derivatives(activation, add_after_activation):
    def run_fused(x, w, bias, residual):
        epilogue = {"activation": activation, "add_after_activation": add_after_activation}
        return graphconv.conv1d(x, w, bias, residual=residual, alpha=0.5, beta=2, **epilogue)

    assert_differentiable_twice(run_fused, make_leaves((2, 2, 5), (3, 2, 2), (3,), (3, 1)))


def test_per_channel_scales_have_first_and_second_derivatives():
    def run_fused(x, w, alpha, out_scale):
        return graphconv.conv1d(x, w, alpha=alpha, out_scale=out_scale, activation="relu")

    assert_differentiable_twice(run_fused, make_leaves((2, 2, 5), (3, 2, 2), (3,), (3,)))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("activation", TORCH_ACTIVATIONS, ids=str)
def test_derivatives_match_torch_at_breakpoints_and_large_inputs(activation, create_graph):
    points = [-1e4, -100, -12, -3, -1, 0, 1, 3, 6, 12, 100, 1e4]
    x = torch.tensor([[points]], requires_grad=True)
    y = graphconv.conv1d(x, torch.ones(1, 1, 1), activation=activation)

    (actual,) = torch.autograd.grad(y.sum(), x, create_graph=create_graph)

    torch.testing.assert_close(
        actual, *torch.autograd.grad(TORCH_ACTIVATIONS[activation](x).sum(), x)
    )
    assert not actual.requires_grad or torch.autograd.grad(actual.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("activation", ["sigmoid", "tanh"])
def test_derivative_of_saturated_activation_is_accurate_in_bfloat16(activation):
    x = torch.tensor([[[-8, -4, 3, 4, 6, 8]]], dtype=torch.bfloat16, requires_grad=True)
    reference = x.detach().double().requires_grad_()

    graphconv.conv1d(x, x.new_ones(1, 1, 1), activation=activation).sum().backward()
    TORCH_ACTIVATIONS[activation](reference).sum().backward()

    torch.testing.assert_close(x.grad.double(), reference.grad, rtol=2e-2, atol=0)


def test_float64_out_scale_with_float32_operands_has_correct_gradients():
    inputs = make_leaves((2, 4, 6), (4, 4, 3), dtype=torch.float32)
    out_scale = torch.full((4,), 2.0, dtype=torch.float64)

    actual = compute_result_and_gradients(
        partial(graphconv.conv1d, activation="gelu", out_scale=out_scale), inputs
    )

    torch.testing.assert_close(
        actual, compute_result_and_gradients(lambda *xw: F.gelu(F.conv1d(*xw)) / 2, inputs)
    )


@pytest.mark.parametrize("operands", ["NumPy", "torch", "with gradients"])
@pytest.mark.parametrize(
    "make_stride", [lambda t: t, lambda t: (t[0],)], ids=["tensor", "tuple of tensors"]
)
def test_tensor_stride_is_read_on_every_call(operands, make_stride):
    x, w = inputs = make_leaves((1, 2, 6), (2, 2, 3))
    if operands != "with gradients":
        inputs = [t.detach() if operands == "torch" else t.detach().numpy() for t in inputs]
    stride = make_stride(stride_tensor := torch.tensor([1]))

    for step in (1, 2, 3):
        stride_tensor.fill_(step)
        result = torch.as_tensor(graphconv.conv1d(*inputs, stride=stride))
        torch.testing.assert_close(result, F.conv1d(x, w, stride=step))


@backends.on_torch
@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-5), ("bfloat16", 1.5e-2)])
def test_gradients_are_accurate_in_each_dtype(backend, groups, dtype, bound):
    shapes = (2, 8, 8, 16), (16, 3, 3, 16 // groups), (16,), (2, 8, 8, 16)
    inputs = make_leaves(*shapes, dtype=getattr(torch, dtype), device=backend.device)

    def run_graphconv(x, w, bias, residual):
        epilogue = {"residual": residual, "activation": "silu", "data_format": "NHWC"}
        return graphconv.conv2d(x, w, bias, 1, 1, 1, groups, **epilogue)

    def run_torch(x, w, bias, residual):
        y = F.conv2d(x.movedim(3, 1), w.movedim(3, 1), bias, 1, 1, 1, groups)
        return F.silu(y.movedim(1, 3) + residual)

    reference = compute_result_and_gradients(
        run_torch, [t.detach().cpu().double().requires_grad_() for t in inputs]
    )
    for actual, expected in zip(
        compute_result_and_gradients(run_graphconv, inputs), reference, strict=True
    ):
        assert actual.dtype == inputs[0].dtype
        assert (actual.cpu() - expected).norm() <= bound * expected.norm()


@backends.on_torch
def test_autocast_computes_in_bfloat16_with_float32_gradients(backend):
    inputs = make_leaves(
        (2, 8, 6, 6), (8, 8, 1, 1), (8,), dtype=torch.float32, device=backend.device
    )
    expected = graphconv.conv2d(*(tensor.detach().bfloat16() for tensor in inputs))

    with torch.autocast(backend.device, torch.bfloat16):
        result = graphconv.conv2d(*inputs)
        with torch.no_grad():
            assert graphconv.conv2d(*inputs).dtype == torch.bfloat16
    result.sum().backward()

    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    assert [tensor.grad.dtype for tensor in inputs] == [torch.float32] * 3


def test_autocast_does_not_cast_float64():
    with torch.autocast("cpu"):
        assert graphconv.conv1d(*make_leaves((1, 1, 3), (1, 1, 1))).dtype == torch.float64


@pytest.mark.parametrize("name", ["2d", "nhwc", "transposed", "dgrad", "wgrad"])
def test_operators_pass_opcheck(name):
    run_fused, inputs = make_layer(name)
    calls = []

    class CallRecorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if getattr(function, "namespace", None) == "graphconv":
                calls.append((function, arguments))
            return function(*arguments, **keywords or {})

    with CallRecorder():
        run_fused(*inputs)
    ((operator, arguments),) = calls
    arguments = [a.detach().requires_grad_() if torch.is_tensor(a) else a for a in arguments]

    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", ["2d", "transposed", "wgrad"])
def test_dynamo_traces_functions_without_graph_break(name):
    run_fused, inputs = make_layer(name)
    torch.compiler.reset()
    compiled = torch.compile(run_fused, backend="aot_eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(
        compute_result_and_gradients(compiled, inputs),
        compute_result_and_gradients(run_fused, inputs),
    )


def test_exported_model_keeps_options_and_accepts_dynamic_batch():
    options, activation = Options(tune="quick"), PointwiseDesc("leaky_relu", slope=0.2)

    class Model(torch.nn.Module):
        def forward(self, x, w):
            return graphconv.conv1d(x, w, activation=activation, options=options)

    x, w, larger_x = (tensor.detach() for tensor in make_leaves((2, 2, 5), (3, 2, 2), (7, 2, 5)))
    for strict in (False, True):
        sizes = [{0: torch.export.Dim.DYNAMIC}, None]
        exported = torch.export.export(Model(), (x, w), dynamic_shapes=sizes, strict=strict)
        expected = F.leaky_relu(F.conv1d(larger_x, w), 0.2)
        torch.testing.assert_close(exported.module()(larger_x, w), expected)
    assert graphconv.cache_info().tunings == 1


def test_saved_program_passes_every_option_to_the_operator():
    options = Options(False, True, 1 << 20, "quick", ["a,b", "cudnn"])

    class Model(torch.nn.Module):
        def forward(self, x, w):
            return graphconv.conv1d(x, w, options=options)

    x, w, file = torch.ones(2, 2, 5), torch.ones(3, 2, 2), io.BytesIO()
    torch.export.save(torch.export.export(Model(), (x, w)), file)
    file.seek(0)
    graph = torch.export.load(file).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.graphconv.conv.default)

    assert graphconv.torch.convolution.Convolution("conv", *node.args).get_options(x) == options


@pytest.mark.parametrize("autocast", [False, True])
def test_plain_tensors_bypass_dispatcher_with_identical_gradients(autocast):
    run_fused, inputs = make_layer("2d")
    inputs = [tensor.detach().float().requires_grad_() for tensor in inputs]

    def run_profiled():
        with torch.autograd.profiler.profile() as profile, torch.autocast("cpu", enabled=autocast):
            results = compute_result_and_gradients(run_fused, inputs)
        return results, {e.name for e in profile.function_events if "graphconv::" in e.name}

    direct, direct_operators = run_profiled()
    with torch.overrides.BaseTorchFunctionMode():
        dispatched, operators = run_profiled()

    assert not direct_operators and operators == {
        f"graphconv::{name}" for name in ("conv", "dgrad", "wgrad")
    }
    torch.testing.assert_close(direct, dispatched, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_negated_and_batched_output_gradients_match_torch():
    x, w, dy = make_leaves((1, 2, 4), (2, 2, 1), (3, 1, 2, 4))
    graphconv_result, torch_result = graphconv.conv1d(x, w), F.conv1d(x, w)

    def compute_gradients(y):
        compute_vjp = partial(torch.autograd.grad, y, (x, w), retain_graph=True)
        return (
            compute_vjp(torch._neg_view(dy[0])),
            compute_vjp(dy, is_grads_batched=True),
            torch.vmap(compute_vjp)(dy),
        )

    torch.testing.assert_close(compute_gradients(graphconv_result), compute_gradients(torch_result))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layer_has_identical_gradients(reentrant):
    run_fused, inputs = make_layer("2d")
    expected = torch.autograd.grad(run_fused(*inputs).sum(), inputs)

    checkpoint(run_fused, *inputs, use_reentrant=reentrant).sum().backward()

    torch.testing.assert_close(tuple(tensor.grad for tensor in inputs), expected, rtol=0, atol=0)


def test_tensors_that_backward_does_not_read_can_be_mutated():
    x, w, residual = make_leaves((1, 1, 3), (1, 1, 1), (1, 1, 3))
    skip = residual.clone()
    y = graphconv.conv1d(x, w, residual=skip)

    skip.zero_()
    y.mul_(2).sum().backward()

    assert residual.grad.tolist() == [[[2, 2, 2]]]


def test_invalid_arguments_raise_graphconv_errors_under_autograd():
    x, w = make_leaves((1, 2, 3), (1, 3, 1))
    with pytest.raises(InvalidValueError, match="x has 2 channels"):
        graphconv.conv1d(x, w)
    with pytest.raises(InvalidValueError, match="2-D convolution needs 4 axes"):
        graphconv.conv2d(x, w)
    with pytest.raises(InvalidTypeError, match="w is a NumPy array"):
        graphconv.conv1d(x, w.detach().numpy())


@backends.on_torch
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    "activation",
    [
        "silu",
        "gelu",
        "gelu_tanh",
        "hardswish",
        PointwiseDesc("softplus", beta=2e-5),
        PointwiseDesc("clamp", low=-7e4, high=1e5),
        PointwiseDesc("clamp", low=0, high=1e300),
    ],
    ids=str,
)
def test_gradient_is_correct_if_activation_input_overflows_float16(
    backend, activation, create_graph
):
    def compute_gradient(dtype):
        x = torch.tensor([[[-300, 300]]], dtype=dtype, device=backend.device, requires_grad=True)
        y = graphconv.conv1d(x, x.new_full((1, 1, 1), 300), activation=activation, out_scale=4.0)
        return torch.autograd.grad(y.sum(), x, create_graph=create_graph)[0]

    expected = compute_gradient(torch.float64).half()
    torch.testing.assert_close(compute_gradient(torch.float16), expected, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_excluded_name_with_a_comma_is_one_name_with_and_without_autograd(requires_grad):
    x = torch.ones(1, 1, 3, requires_grad=requires_grad)
    assert graphconv.conv1d(x, x, options=Options(exclude_engines="cpu,triton")).item() == 3
