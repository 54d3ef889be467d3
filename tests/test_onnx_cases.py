"""The convolutions in ONNX's backend test suite, and layers checked against onnx.reference."""

import warnings

import numpy as np
import pytest

import graphconv
from tests.support import backends
from tests.support.accuracy import assert_close
from tests.support.failures import add_failure_note, check_each

onnx = pytest.importorskip("onnx")

# The backend suite has no bias, and its Conv cases are 2-D with one channel. These layers add the
# rest: operator, shape of x, shape of w, whether there is a bias, and attributes.
LAYERS = [
    ("Conv", (2, 4, 11), (5, 4, 3), True, {}),
    ("Conv", (2, 4, 11), (5, 4, 3), True, {"dilations": [2]}),
    ("Conv", (2, 4, 11), (5, 4, 3), True, {"strides": [2]}),
    ("Conv", (2, 4, 7), (6, 2, 3), True, {"group": 2}),
    ("Conv", (2, 4, 11), (5, 4, 3), True, {"pads": [1, 1]}),
    ("Conv", (2, 4, 11), (5, 4, 5), True, {"pads": [2, 2]}),
    ("Conv", (1, 4, 1), (6, 4, 3), True, {"pads": [1, 1]}),
    ("Conv", (1, 4, 1), (6, 4, 5), True, {"pads": [2, 2]}),
    ("Conv", (2, 3, 8, 5), (4, 3, 3, 2), True, {}),
    ("Conv", (2, 3, 8, 5), (4, 3, 3, 2), False, {}),
    ("Conv", (20, 16, 48, 41), (13, 16, 3, 3), False, {}),
    ("Conv", (2, 3, 8, 6), (4, 3, 3, 3), True, {"strides": [2, 2]}),
    ("Conv", (2, 3, 8, 6), (4, 3, 3, 3), True, {"strides": [2, 2], "pads": [1] * 4}),
    (
        "Conv",
        (2, 3, 9, 8),
        (2, 3, 3, 3),
        True,
        {"strides": [2, 2], "pads": [1] * 4, "dilations": [2, 2]},
    ),
    ("Conv", (2, 4, 7, 5), (6, 2, 3, 2), True, {"group": 2}),
    ("Conv", (2, 6, 7, 5), (9, 2, 3, 2), True, {"group": 3}),
    ("Conv", (2, 4, 7, 6), (4, 1, 3, 3), True, {"group": 4}),
    ("Conv", (2, 4, 7, 6), (4, 1, 3, 3), True, {"group": 4, "pads": [1] * 4}),
    ("Conv", (2, 4, 7, 6), (4, 1, 3, 3), True, {"group": 4, "strides": [2, 2]}),
    ("Conv", (2, 4, 7, 6), (8, 1, 3, 3), True, {"group": 4}),
    ("Conv", (2, 3, 4, 5, 6), (4, 3, 2, 3, 4), True, {}),
    ("Conv", (2, 3, 4, 5, 6), (4, 3, 2, 3, 4), False, {}),
    ("Conv", (2, 4, 4, 5, 6), (6, 2, 3, 3, 3), True, {"group": 2}),
    ("Conv", (2, 3, 5, 6, 7), (4, 3, 2, 2, 2), True, {"dilations": [2] * 3}),
    ("Conv", (2, 3, 5, 6, 7), (4, 3, 2, 2, 2), True, {"strides": [2] * 3}),
    ("Conv", (2, 3, 5, 6, 7), (4, 3, 2, 2, 2), True, {"strides": [2] * 3, "dilations": [2] * 3}),
    ("Conv", (2, 3, 5, 6, 7), (4, 3, 2, 2, 2), True, {"strides": [2] * 3, "pads": [1] * 6}),
    *[
        ("ConvTranspose", x_shape, (3, 4, 3, 3), has_bias, {"pads": [1] * 4, **attributes})
        for x_shape, has_bias, attributes in [
            ((1, 3, 7, 5), True, {"strides": [3, 2], "output_padding": [1, 1]}),
            ((1, 3, 5, 7), False, {"strides": [2, 3], "output_padding": [1, 1]}),
            ((2, 3, 4, 6), False, {"strides": [3, 3], "output_padding": [2, 2]}),
        ]
    ],
]


@pytest.fixture(scope="module")
def onnx_cases():
    """The name, the node, the node's inputs and the expected output of each case."""
    return [*load_backend_cases(), *(build_layer_case(*layer) for layer in LAYERS)]


def load_backend_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The cases of other operators warn.
        tests = load_model_tests(kind="node")
    for test in tests:
        graph = test.model.graph
        if len(graph.node) == 1 and graph.node[0].op_type in OPERATORS:
            inputs, (expected,) = test.data_sets[0]
            yield test.name, graph.node[0], list(map(np.asarray, inputs)), expected


def build_layer_case(operator, x_shape, w_shape, has_bias, attributes):
    """Return a case with random inputs, whose expected output is computed in float64."""
    from onnx.reference import ReferenceEvaluator

    shapes = {"x": x_shape, "w": w_shape}
    if has_bias:
        shapes["bias"] = w_shape[0 if operator == "Conv" else 1]
    generator = np.random.default_rng(0)
    inputs = {name: generator.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    node = onnx.helper.make_node(operator, list(inputs), ["y"], **attributes)
    feeds = {name: array.astype(np.float64) for name, array in inputs.items()}
    (expected,) = ReferenceEvaluator(node).run(None, feeds)
    return f"{operator} {shapes} {attributes}", node, list(inputs.values()), expected


def run_conv(backend, attributes, x, w, bias=None, *, function="conv", **keywords):
    spatial_ndim, pads = x.ndim - 2, attributes.get("pads")
    padding = [*zip(pads[:spatial_ndim], pads[spatial_ndim:], strict=True)] if pads else 0
    if attributes.get("auto_pad", b"").startswith(b"SAME"):
        padding = "same"  # The total padding is even in every SAME_LOWER case.
    result = getattr(graphconv, f"{function}{spatial_ndim}d")(
        *(None if array is None else backend.from_numpy(array) for array in (x, w, bias)),
        stride=attributes.get("strides", 1),
        padding=padding,
        dilation=attributes.get("dilations", 1),
        groups=attributes.get("group", 1),
        **keywords,
    )
    return backend.to_numpy(result)


def run_conv_transpose(backend, attributes, x, w, bias=None):
    output_padding = attributes.get("output_padding", 0)
    if "output_shape" in attributes:
        full_size = (np.array(x.shape[2:]) - 1) * attributes["strides"] + w.shape[2:]
        output_padding = attributes["output_shape"] - full_size
    return run_conv(
        backend, attributes, x, w, bias, function="conv_transpose", output_padding=output_padding
    )


def run_conv_integer(backend, attributes, x, w, x_zero=0, w_zero=0):
    """A uint8 minus its zero point needs nine bits, so it is split into two int8 digits."""

    def split_digits(values, zero):
        high, low = np.divmod(values.astype(int) - zero, 2)
        return [(2, high.astype(np.int8)), (1, low.astype(np.int8))]

    return sum(
        x_weight * w_weight * run_conv(backend, attributes, x_digit, w_digit)
        for x_weight, x_digit in split_digits(x, x_zero)
        for w_weight, w_digit in split_digits(w, np.reshape(w_zero, (-1, *[1] * (w.ndim - 1))))
    )


def run_qlinear_conv(backend, attributes, x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero):
    accumulators = run_conv_integer(backend, attributes, x, w, x_zero, w_zero)
    return np.clip(np.rint(accumulators * (x_scale * w_scale / y_scale)) + y_zero, 0, 255).astype(
        np.uint8
    )


OPERATORS = {
    "Conv": run_conv,
    "ConvTranspose": run_conv_transpose,
    "ConvInteger": run_conv_integer,
    "QLinearConv": run_qlinear_conv,
}


@backends.on_each_device
def test_all_fifty_cases_match_expected_output(backend, onnx_cases):
    def check_case(case):
        name, node, inputs, expected = case
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        with add_failure_note(name):
            result = OPERATORS[node.op_type](backend, attributes, *inputs)
            if expected.dtype.kind == "f":
                assert_close(result, expected)
            else:
                np.testing.assert_array_equal(result, expected, strict=True)

    assert len(onnx_cases) == 50
    check_each(onnx_cases, check_case)
