"""The arguments and results of the public convolutions."""

import re
from fractions import Fraction
from functools import partial

import numpy as np
import pytest

import graphconv
from graphconv import GraphconvError, InvalidTypeError, Options
from tests.support import backends, processes
from tests.support.accuracy import ERROR_BOUNDS, TF32_ERROR_BOUND, compute_relative_error
from tests.support.cases import Case, Example
from tests.support.layers import FUSED, PLAIN
from tests.support.layouts import CHANNELS_FIRST, CHANNELS_LAST, get_numpy_dtype


@pytest.mark.parametrize("indexed_last", [False, True])
@pytest.mark.parametrize("layout", [CHANNELS_FIRST, CHANNELS_LAST], ids=["nchw", "nhwc"])
def test_result_has_the_type_and_memory_order_of_x(backend, layout, indexed_last):
    example = Example(PLAIN.with_changes(layout=layout, indexed_last=indexed_last), backend)
    operands = example.make_operands()

    result = example.call_function(operands)

    example.verify_result(result)
    assert type(result) is type(operands["x"])
    assert backend.to_numpy(result).strides == backend.to_numpy(operands["x"]).strides


def test_out_is_filled_and_returned(backend):
    example = Example(FUSED.with_changes(out=CHANNELS_LAST), backend)
    operands = example.make_operands()
    assert example.call_function(operands) is operands["out"]
    example.verify_result(operands["out"])


@pytest.mark.parametrize("function", ["conv2d", "conv_transpose2d"])
def test_positional_arguments_match_torch(function):
    torch = pytest.importorskip("torch")
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 6, 9, 9), (6, 3, 3, 3), (6,)]
    tensors = [torch.randn(shape, generator=generator) for shape in shapes]
    remaining_arguments = ((1, 3), 2) if function == "conv2d" else ((1, 0), 2, (1, 3))
    arguments = (*tensors, (2, 1), (0, 1), *remaining_arguments)

    expected = getattr(torch.nn.functional, function)(*arguments)

    torch.testing.assert_close(getattr(graphconv, function)(*arguments), expected)


@pytest.mark.parametrize(
    ("kind", "padding_argument", "pairs"),
    [
        ("forward", "valid", ((0, 0), (0, 0))),
        ("forward", "same", ((0, 1), (1, 1))),
        ("forward", [1, 2], ((1, 1), (2, 2))),
        ("forward", np.array([[1, 0], [0, 2]]), ((1, 0), (0, 2))),
        ("transposed", "same", ((0, 1), (0, 1))),
    ],
)
def test_padding_argument_matches_equivalent_explicit_pairs(
    host_backend, kind, padding_argument, pairs
):
    example = Example(Case((1, 2, 8, 7), (2, 2, 3, 3), kind, stride=2, padding=pairs), host_backend)
    example.verify_result(example.call_function(padding=padding_argument))


@pytest.mark.parametrize(
    ("dtype", "keywords", "expected_dtype"),
    [
        ("int8", {}, "int32"),
        ("int8", {"activation": "relu"}, "int32"),
        ("int8", {"alpha": 0.5}, "float32"),
        ("int8", {"out_scale": 2.0}, "int8"),
        ("float8_e4m3fn", {}, "float16"),
    ],
)
def test_quantized_result_dtype_is_inferred_from_epilogue(
    host_backend, dtype, keywords, expected_dtype
):
    result = Example(PLAIN.with_changes(dtype=dtype), host_backend).call_function(**keywords)
    assert result.dtype == expected_dtype


@backends.on_each_device
def test_float32_is_rounded_to_tf32_only_when_allowed(backend):
    example = Example(
        Case((8, 128, 28, 28), (128, 128, 3, 3), padding=1, layout=CHANNELS_LAST), backend
    )

    tf32_result = backend.to_numpy(example.call_function(options=Options(allow_tf32=True)))
    default_result = backend.to_numpy(example.call_function())

    assert compute_relative_error(default_result, example.expected) < ERROR_BOUNDS["float32"]
    assert compute_relative_error(tf32_result, example.expected) < TF32_ERROR_BOUND
    assert (tf32_result != default_result).any() == backend.is_gpu


def make_zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


INVALID_ARGUMENTS = [
    ("x", make_zeros(2, 8, 10), ValueError),
    ("x", make_zeros(2, 5, 10, 10), ValueError),
    ("x", make_zeros(2, 8, 0, 10), ValueError),
    ("x", make_zeros(2, 8, 10, 10, dtype=np.uint8), TypeError),
    ("x", [[1.0]], TypeError),
    ("w", None, TypeError),
    ("w", make_zeros(8, 8, 3), ValueError),
    ("w", make_zeros(8, 8, 3, 3, dtype=np.float16), TypeError),
    ("bias", make_zeros(7), ValueError),
    ("bias", make_zeros(8, dtype=np.float64), TypeError),
    ("bias", 1.0, TypeError),
    ("residual", make_zeros(2, 8, 9, 10), ValueError),
    ("residual", make_zeros(2, 8, 10, 10, dtype=np.float16), TypeError),
    ("out", make_zeros(2, 8, 10, 9), ValueError),
    ("out", make_zeros(2, 8, 10, 10, dtype=np.float16), TypeError),
    ("out", np.broadcast_to(make_zeros(10), (2, 8, 10, 10)), ValueError),
    ("stride", 0, ValueError),
    ("stride", (1, 1, 1), ValueError),
    ("stride", 1.5, TypeError),
    ("dilation", 0, ValueError),
    ("padding", -1, ValueError),
    ("padding", "full", ValueError),
    ("padding", [(1, 2, 3)], ValueError),
    ("groups", 0, ValueError),
    ("groups", 3, ValueError),
    ("activation", "rellu", ValueError),
    ("alpha", np.nan, ValueError),
    ("alpha", "2", TypeError),
    ("alpha", make_zeros(3), ValueError),
    ("beta", np.inf, ValueError),
    ("out_scale", 0.0, ValueError),
    ("out_dtype", "complex64", TypeError),
    ("data_format", "NWC", ValueError),
    ("flip", "yes", TypeError),
    ("add_after_activation", "no", TypeError),
    ("options", {"tune": "full"}, TypeError),
]


@pytest.mark.parametrize(("name", "value", "error"), INVALID_ARGUMENTS)
def test_invalid_argument_is_named_in_an_error_before_planning(backend, name, value, error):
    value = backend.from_numpy(value) if isinstance(value, np.ndarray) else value
    with pytest.raises(error, match=rf"\b{name}\b") as exc_info:
        Example(PLAIN.with_changes(residual=True), backend).call_function(**{name: value})

    assert isinstance(exc_info.value, GraphconvError)
    assert graphconv.cache_info().misses == 0


@pytest.mark.parametrize("name", ["x", "w", "bias", "residual", "out"])
def test_masked_array_is_rejected_after_warm_call_with_same_layout(name):
    inputs = {
        "x": make_zeros(1, 2, 5),
        "w": make_zeros(2, 2, 3),
        "bias": make_zeros(2),
        "residual": make_zeros(3),
    }
    unmasked = inputs | {"out": make_zeros(1, 2, 3)}
    plan = graphconv.plan(graphconv.conv_graph(**unmasked))

    def call_plan(out, **inputs):
        plan(*inputs.values(), out=out)

    for call in (graphconv.conv1d, graphconv.conv_graph, call_plan):
        call(**unmasked)
        with pytest.raises(InvalidTypeError, match=rf"{name} is a masked array.* pass {name}\."):
            call(**unmasked | {name: np.ma.masked_equal(unmasked[name], 0)})


def test_memmap_subclass_of_ndarray_is_accepted(tmp_path):
    w = np.memmap(tmp_path / "w", np.float64, "w+", shape=(1, 1, 3))
    w[:] = 1
    assert graphconv.conv1d(np.ones((1, 1, 4)), w).tolist() == [[[3, 3]]]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tune", "fast"),
        ("deterministic", 1),
        ("allow_tf32", "no"),
        ("workspace_limit", -1),
        ("workspace_limit", 1.5),
        ("exclude_engines", [28]),
    ],
)
def test_invalid_option_is_named_in_the_error(name, value):
    with pytest.raises(GraphconvError, match=name):
        Options(**{name: value})


def call_with_geometry(backend, name, value):
    """Return the result's shape or the error's type, for a call that takes the argument `name`."""
    x = backend.from_numpy(make_zeros(1, 1, 1, 1))
    function = {
        "output_padding": graphconv.conv_transpose2d,
        "input_shape": graphconv.conv_dgrad,
        "weight_shape": graphconv.conv_wgrad,
    }.get(name, graphconv.conv2d)
    try:
        return tuple(function(x, x, **{name: value}).shape)
    except GraphconvError as error:
        assert name in str(error)
        return type(error)


def convert_entries(value, convert, container):
    if not isinstance(value, tuple):
        return convert(value)
    return container(convert_entries(entry, convert, tuple) for entry in value)


@backends.run_on("numpy", "torch_cpu")
@pytest.mark.parametrize("container", [tuple, list, iter])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("stride", 1),
        ("stride", (1, 1)),
        ("dilation", (1, 1)),
        ("padding", (1, 1)),
        ("padding", ((1, 0), 1)),
        ("groups", 1),
        ("output_padding", (0, 0)),
        ("input_shape", (1, 1, 1, 1)),
        ("weight_shape", (1, 1, 1, 1)),
    ],
)
def test_equal_argument_of_another_type_has_same_result_cold_and_warm(
    backend, name, value, container
):
    for convert in (float, Fraction, complex, np.float32, np.bool_, np.int8, bool):
        graphconv.clear_cache()
        cold_result = call_with_geometry(backend, name, convert_entries(value, convert, container))
        graphconv.clear_cache()
        assert isinstance(call_with_geometry(backend, name, value), tuple)
        warm_result = call_with_geometry(backend, name, convert_entries(value, convert, container))

        assert warm_result == cold_result, convert
        assert (cold_result is InvalidTypeError) == (convert not in (np.int8, bool))


@backends.run_on("torch_cpu")
@pytest.mark.parametrize("has_out", [False, True])
def test_float_padding_is_rejected_warm_under_autocast(backend, has_out):
    x, w = backend.from_numpy(make_zeros(1, 1, 3, 3)), backend.from_numpy(make_zeros(1, 1, 3, 3))
    out = x.clone() if has_out else None
    with backend.module.autocast("cpu"):
        graphconv.conv2d(x, w, padding=(1, 1), out=out)
        with pytest.raises(InvalidTypeError, match="padding must contain only integers"):
            graphconv.conv2d(x, w, padding=(1.0, 1.0), out=out)


def get_advised_dtypes(call):
    with pytest.raises(InvalidTypeError, match="one of") as exc_info:
        call()
    return str(exc_info.value).partition("one of ")[2].split(", ")


@pytest.mark.parametrize("dtype", ["int16", "int32"])
def test_every_advised_input_dtype_is_accepted(dtype):
    def run_conv(dtype):
        return graphconv.conv1d(*[np.ones((1, 1, 1), get_numpy_dtype(dtype))] * 2)

    for advised_dtype in get_advised_dtypes(lambda: run_conv(dtype)):
        assert run_conv(advised_dtype).item() == 1


@pytest.mark.parametrize("dtype", ["uint8", "float8_e4m3fn"])
def test_every_advised_result_dtype_is_accepted(dtype):
    x = graphconv.TensorDesc((1, 1, 1), "float32")
    for build in (
        lambda dtype: graphconv.GraphBuilder().conv(x, x).cast(dtype).build(),
        lambda dtype: graphconv.conv_graph(x, x, out_dtype=dtype),
    ):
        for advised_dtype in get_advised_dtypes(partial(build, dtype)):
            assert build(advised_dtype).output.dtype == advised_dtype


@pytest.mark.parametrize("name", ["bias", "residual", "out"])
def test_unsupported_epilogue_dtype_advises_the_result_dtype(name):
    x = make_zeros(1, 1, 1, dtype=np.float64)
    with pytest.raises(InvalidTypeError, match=f"{name} has dtype int16; use the dtype of the res"):
        graphconv.conv1d(x, x, **{name: make_zeros(1, dtype=np.int16)})


def test_unsupported_plan_input_dtype_advises_the_planned_dtype():
    x = make_zeros(1, 1, 1)
    with pytest.raises(InvalidTypeError, match="x has dtype int16; the plan requires float32"):
        graphconv.plan(graphconv.conv_graph(x, x))(x.astype(np.int16), x)


@pytest.mark.parametrize(
    ("sides", "pairs"), [((1, 0), [(1, 0)]), ((1, 0, 2, 3), [(1, 0), (2, 3)])], ids=["1d", "2d"]
)
def test_flat_asymmetric_padding_error_advises_pairs(sides, pairs):
    x, run_conv = make_zeros(*[1] * (2 + len(pairs))), getattr(graphconv, f"conv{len(pairs)}d")
    with pytest.raises(graphconv.InvalidValueError, match=re.escape(str(pairs))):
        run_conv(x, x, padding=sides)
    assert run_conv(x, x, padding=pairs).shape[2:] == tuple(1 + sum(pair) for pair in pairs)


@pytest.mark.parametrize(("package", "name"), [("torch", "fusions"), ("megengine", "Param")])
def test_documented_subpackage_is_imported_on_attribute_access(package, name):
    def get_attribute_name(package, name):
        import graphconv

        return getattr(getattr(graphconv, package), name).__name__

    if package == "torch":
        pytest.importorskip("torch")
    assert processes.run_function(get_attribute_name, package, name) == name
