"""Range validation of scales and activation parameters against the epilogue's dtype."""

import math
import sys
from fractions import Fraction

import numpy as np
import pytest

import graphconv
from graphconv import GraphBuilder, InvalidValueError, PointwiseDesc, TensorDesc
from tests.support import backends

FLOAT32 = np.finfo(np.float32)
OUTSIDE_FLOAT64 = {
    "int": 10**400,
    "unprintable int": -(10**5000),
    "large Fraction": Fraction(10**400, 3),
    "small Fraction": Fraction(1, 10**400),
    "subnormal Fraction": Fraction(1, 10**320),
}
OUTSIDE_FLOAT32 = OUTSIDE_FLOAT64 | {
    "overflow": 1e39,
    "underflow": 1e-50,
    "subnormal": 1e-44,
    "NumPy scalar": np.float64(1e39),
}
parametrize_outside_float32 = pytest.mark.parametrize(
    "value", OUTSIDE_FLOAT32.values(), ids=OUTSIDE_FLOAT32
)
parametrize_scale_name = pytest.mark.parametrize("name", ["alpha", "beta", "out_scale"])


def make_operands(backend, x_value=1e-10, dtype="float32"):
    values = {"x": x_value, "w": 1, "residual": 0}
    return {
        name: backend.from_numpy(np.full((1, 1, 1), value, dtype)) for name, value in values.items()
    }


def make_conv_builder(dtype="float32"):
    return GraphBuilder().conv(*[TensorDesc((1, 1, 1), dtype)] * 2)


@backends.run_on("numpy", "torch_cpu")
@parametrize_scale_name
@parametrize_outside_float32
def test_out_of_range_scale_is_rejected_cold_and_warm(backend, name, value):
    operands = make_operands(backend)
    plan = graphconv.plan(graphconv.conv_graph(**operands, **{name: 2.0}))
    calls = [
        lambda scale: graphconv.conv1d(**operands, **{name: scale}),
        lambda scale: graphconv.conv_graph(**operands, **{name: scale}),
        lambda scale: plan(*operands.values(), **{name: scale}),
    ]
    for call in calls * 2:
        with pytest.raises(InvalidValueError, match=f"^{name} is"):
            call(value)
        call(2.0)


@backends.run_on("torch_cpu")
@parametrize_scale_name
@parametrize_outside_float32
def test_out_of_range_scale_is_rejected_under_autograd_and_autocast(backend, name, value):
    operands = make_operands(backend)
    operands["x"].requires_grad_()
    for use_autocast in (False, True):
        autocast = backend.module.autocast("cpu", enabled=use_autocast)
        with autocast, pytest.raises(InvalidValueError, match=f"^{name} is"):
            graphconv.conv1d(**operands, **{name: value})


@pytest.mark.parametrize("method", ["add", "multiply", "divide", "scale"])
@parametrize_outside_float32
def test_out_of_range_builder_number_is_rejected(method, value):
    with pytest.raises(InvalidValueError, match=r"^gain is"):
        getattr(make_conv_builder(), method)(value, "gain").build()


@pytest.mark.parametrize(
    ("activation", "key"), [("leaky_relu", "slope"), ("elu", "alpha"), ("softplus", "beta")]
)
@parametrize_outside_float32
def test_out_of_range_activation_parameter_is_rejected(host_backend, activation, key, value):
    with pytest.raises(InvalidValueError, match=f"^{key} of {activation} is"):
        function = PointwiseDesc(activation, **{key: value})
        graphconv.conv1d(**make_operands(host_backend), activation=function)


@pytest.mark.parametrize(
    ("key", "value"), [("low", 1e39), ("high", -1e39), ("low", 1e-50), ("high", 10**400)]
)
def test_out_of_range_clamp_bound_is_rejected(key, value):
    with pytest.raises(InvalidValueError, match=f"^{key} of clamp is"):
        make_conv_builder().clamp(**{key: value}).build()


def test_unreachable_clamp_bound_is_removed_only_in_float32():
    high = sys.float_info.max
    assert make_conv_builder().clamp(0, high).build() == make_conv_builder().clamp(0).build()
    assert (
        make_conv_builder("float64").clamp(0, high).build()
        != make_conv_builder("float64").clamp(0).build()
    )


@backends.on_each_device
@pytest.mark.parametrize(
    ("x_value", "dtype", "keywords", "expected"),
    [
        (1e-10, "float32", {"alpha": 3.4028235e38}, 3.4028235e28),
        (1e10, "float32", {"alpha": float(FLOAT32.tiny)}, 1e10 * float(FLOAT32.tiny)),
        (3, "float32", {"alpha": Fraction(1, 3)}, 1),
        (3, "float32", {"alpha": 0}, 0),
        (1e-10, "float32", {"alpha": 1e39, "out_dtype": "float64"}, 1e29),
        (1e-10, "float64", {"out_scale": 1e-50}, 1e40),
        (1e-10, "float64", {"alpha": 10**300}, 1e290),
    ],
)
def test_scale_within_range_returns_expected_value(backend, x_value, dtype, keywords, expected):
    result = graphconv.conv1d(**make_operands(backend, x_value, dtype), **keywords)
    assert backend.to_numpy(result).item() == pytest.approx(expected, rel=1e-6, abs=0)


@backends.on_each_device
def test_float64_scale_array_outside_float32_returns_expected_value(backend):
    operands, alpha = make_operands(backend, 1e-10, "float32"), backend.from_numpy(np.array([1e39]))
    assert backend.to_numpy(graphconv.conv1d(**operands, alpha=alpha)).item() == pytest.approx(1e29)


@pytest.mark.parametrize("value", OUTSIDE_FLOAT64.values(), ids=OUTSIDE_FLOAT64)
def test_scale_outside_float64_is_rejected(host_backend, value):
    with pytest.raises(InvalidValueError, match="alpha is outside the range of float64"):
        graphconv.conv1d(**make_operands(host_backend, dtype="float64"), alpha=value)


def test_sign_of_zero_slope_does_not_depend_on_earlier_calls(host_backend):
    def get_sign(slope):
        activation = PointwiseDesc("leaky_relu", slope=slope)
        result = graphconv.conv1d(**make_operands(host_backend, -1), activation=activation)
        return math.copysign(1, result.item())

    cold_sign = get_sign(-0.0)
    graphconv.clear_cache()
    get_sign(0.0)
    assert get_sign(-0.0) == cold_sign
