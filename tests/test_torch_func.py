"""torch.func's transforms of the functions agree with those of torch.nn.functional."""

import itertools
from functools import partial

import pytest

import graphconv
from graphconv import InvalidValueError

torch = pytest.importorskip("torch")
F, func = torch.nn.functional, torch.func
assert_close = torch.testing.assert_close

WINDOW = {"stride": 2, "padding": 1, "groups": 2}
X_SHAPE, W_SHAPE, Y_SHAPE = (2, 4, 5), (6, 2, 3), (2, 6, 3)
# The function, its reference, and the shapes of the two operands and the result.
LAYERS = {
    "conv": (graphconv.conv1d, F.conv1d, X_SHAPE, W_SHAPE, Y_SHAPE),
    "transposed": (graphconv.conv_transpose1d, F.conv_transpose1d, Y_SHAPE, W_SHAPE, X_SHAPE),
    "dgrad": (
        partial(graphconv.conv_dgrad, input_shape=X_SHAPE), F.conv_transpose1d,
        Y_SHAPE, W_SHAPE, X_SHAPE,
    ),
    "wgrad": (
        partial(graphconv.conv_wgrad, weight_shape=W_SHAPE),
        lambda x, dy, **window: torch.nn.grad.conv1d_weight(x, W_SHAPE, dy, **window),
        X_SHAPE, Y_SHAPE, W_SHAPE,
    ),
}  # fmt: skip
ALL_ARGUMENTS = tuple(range(6))


def make_tensors(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(shape, generator=generator).to(dtype) for shape in shapes)


def make_layer(name):
    """Return a fused layer, its reference, and the shapes of their arguments."""
    function, reference, a_shape, b_shape, shape = LAYERS[name]

    def run_fused(a, b, bias, residual, alpha, out_scale):
        scales = {"alpha": alpha, "beta": 0.5, "out_scale": out_scale}
        return function(a, b, bias=bias, residual=residual, activation="silu", **scales, **WINDOW)

    def run_reference(a, b, bias, residual, alpha, out_scale):
        value = alpha[:, None] * reference(a, b, **WINDOW) + 0.5 * residual + bias[:, None]
        return value * value.sigmoid() / out_scale[:, None]

    channels = shape[1:2]
    return run_fused, run_reference, (a_shape, b_shape, channels, shape[2:], channels, channels)


def make_loss(function):
    return lambda *inputs: function(*inputs).sin().sum()


def make_jvp(function):
    return lambda *inputs: func.jvp(function, inputs, tuple(t.cos() for t in inputs))[1]


def make_per_sample_gradients(function):
    mapped = func.vmap(func.grad(make_loss(function), ALL_ARGUMENTS), (0, *[None] * 5))
    return lambda a, *others: mapped(torch.stack([a, a.cos(), -a]), *others)


def make_gradient_of_vmap(function):
    gradient = func.grad(make_loss(func.vmap(function)), ALL_ARGUMENTS)
    return lambda *inputs: gradient(*(torch.stack([t, 2 * t]) for t in inputs))


TRANSFORMS = {
    "grad": lambda f: func.grad_and_value(make_loss(f), ALL_ARGUMENTS),
    "jvp": make_jvp,
    "jacrev": lambda f: func.jacrev(f, ALL_ARGUMENTS),
    "jacfwd": lambda f: func.jacfwd(f, ALL_ARGUMENTS),
    "jacfwd of one operand": lambda f: func.jacfwd(f, 1),
    "vmap(grad)": make_per_sample_gradients,
    "grad(vmap)": make_gradient_of_vmap,
    "hessian": lambda f: func.hessian(make_loss(f), (0, 1)),
    "jvp(jvp)": lambda f: make_jvp(make_jvp(f)),
    "grad(jvp)": lambda f: func.grad(make_loss(make_jvp(f)), ALL_ARGUMENTS),
    "grad(grad)": lambda f: func.grad(make_loss(func.grad(make_loss(f))), ALL_ARGUMENTS),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("name", LAYERS)
def test_transform_of_fused_layer_matches_torch(name, transform):
    run_fused, run_reference, shapes = make_layer(name)
    *inputs, out_scale = make_tensors(*shapes)
    inputs.append(out_scale.abs() + 1)

    assert_close(transform(run_fused)(*inputs), transform(run_reference)(*inputs))


@pytest.mark.parametrize("mapped", [*itertools.combinations(range(6), 1), (0, 3), ALL_ARGUMENTS])
@pytest.mark.parametrize("name", LAYERS)
def test_vmap_over_last_axis_matches_loop_and_supports_backward(name, mapped):
    run_fused, run_reference, shapes = make_layer(name)
    inputs = make_tensors(*((*s, 3) if i in mapped else s for i, s in enumerate(shapes)))
    inputs = [tensor.requires_grad_() for tensor in inputs]

    actual = func.vmap(run_fused, tuple(-1 if i in mapped else None for i in range(6)))(*inputs)

    samples = [[t[..., s] if i in mapped else t for i, t in enumerate(inputs)] for s in range(3)]
    expected = torch.stack([run_reference(*sample) for sample in samples])
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (actual, expected)))


@pytest.mark.parametrize("in_dims", [(0, None), (None, 0)])
def test_vmap_over_no_samples_returns_empty_result(in_dims):
    shapes = [(0, *s) if d == 0 else s for s, d in zip((X_SHAPE, W_SHAPE), in_dims, strict=True)]

    result = func.vmap(partial(graphconv.conv1d, **WINDOW), in_dims)(*make_tensors(*shapes))

    assert result.shape == (0, *Y_SHAPE)


def test_vmap_error_names_the_shapes_of_one_sample():
    with pytest.raises(InvalidValueError, match="x has 4 channels"):
        func.vmap(graphconv.conv1d)(*make_tensors((3, *X_SHAPE), (3, *W_SHAPE)))


@pytest.mark.parametrize("name", ["relu", "relu6", "leaky_relu", "elu", "gelu", "hardswish"])
def test_activation_before_residual_has_torchs_derivative_at_zero_too(name):
    x, w = torch.tensor([[[-4.0, -1, 0, 1, 7]]]), torch.ones(1, 1, 1)

    def run_fused(x):
        return graphconv.conv1d(x, w, residual=x, activation=name, add_after_activation=True)

    for transform in (func.jacrev, func.jacfwd):
        assert_close(transform(run_fused)(x), transform(lambda x: getattr(F, name)(x) + x)(x))


def test_per_sample_gradients_of_unbatched_channels_last_input_with_padding_mode():
    def run_fused(w, x):
        return graphconv.conv1d(x.T, w.mT, padding=1, padding_mode="reflect", data_format="NWC")

    def run_reference(w, x):
        return F.conv1d(F.pad(x, (1, 1), "reflect"), w)

    inputs = make_tensors((3, 4, 3), X_SHAPE)
    assert_close(
        *(
            func.vmap(func.grad(make_loss(f)), (None, 0))(*inputs)
            for f in (run_fused, run_reference)
        )
    )


def test_grad_follows_autocast():
    inputs = [t.round() for t in make_tensors(X_SHAPE, (3, 4, 3), dtype=torch.float32)]

    def compute_gradients(function):
        with torch.autocast("cpu", torch.bfloat16):
            return func.grad_and_value(lambda x, w: function(x, w).sum(), (0, 1))(*inputs)

    assert_close(compute_gradients(graphconv.conv1d), compute_gradients(F.conv1d))


def test_integer_result_is_a_constant_under_grad():
    x, w = make_tensors(X_SHAPE, (3, 4, 3), dtype=torch.int8)

    gradient = func.grad(lambda scale: (scale * graphconv.conv1d(x, w)).sum())(torch.tensor(1.0))

    assert gradient == F.conv1d(x.float(), w.float()).sum()


@pytest.mark.parametrize("transform", ["grad", "jvp", "vmap(grad)"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_transform_compiles_without_graph_break(transform, dynamic):
    run_fused, run_reference, shapes = make_layer("conv")
    inputs = make_tensors(*shapes)
    torch.compiler.reset()

    compiled = torch.compile(
        TRANSFORMS[transform](run_fused), backend="aot_eager", fullgraph=True, dynamic=dynamic
    )

    assert_close(compiled(*inputs), TRANSFORMS[transform](run_reference)(*inputs))


def test_jvp_of_an_exported_program_raises_instead_of_returning_zeros():
    class Layer(torch.nn.Module):
        def forward(self, x, w):
            return graphconv.conv1d(x, w)

    x, w = torch.randn(1, 2, 5), torch.randn(2, 2, 3)
    exported = torch.export.export(Layer(), (x, w)).module()

    with pytest.raises(InvalidValueError, match="cannot differentiate the operator"):
        func.jvp(lambda x: exported(x, w), (x,), (x,))
    _, tangent = func.jvp(
        lambda scale: scale * exported(x, w), (torch.ones(()),), (torch.ones(()),)
    )
    assert_close(tangent, F.conv1d(x, w))
