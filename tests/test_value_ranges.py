"""Overflow, cancellation and the ends of each dtype's range, on every engine and rewrite."""

import ml_dtypes
import numpy as np
import pytest

from tests.support import backends
from tests.support.accuracy import ERROR_BOUNDS, compute_relative_error
from tests.support.candidates import plan_each_engine_path
from tests.support.cases import Case, Example
from tests.support.failures import check_each
from tests.support.layouts import CHANNELS_FIRST, CHANNELS_LAST

pytestmark = backends.on_each_device

DENSE = Case((32, 512, 14, 14), (512, 512, 3, 3), dtype="float16", padding=1, layout=CHANNELS_LAST)
LAYERS = {
    "dense": DENSE,
    "channels-first": DENSE.with_changes(
        x=(8, 64, 14, 14), w=(64, 64, 3, 3), layout=CHANNELS_FIRST
    ),
    "grouped": DENSE.with_changes(x=(8, 128, 14, 14), w=(128, 4, 3, 3), groups=32),
}
FLOAT32 = Case((8, 64, 28, 28), (64, 64, 3, 3), padding=1)


def make_example(case, backend):
    return Example(case if backend.is_gpu else case.with_changes(x=(1, *case.x[1:])), backend)


def assert_all_engines_within_bound(example):
    """The bound applies to the result itself, with no allowance for cancellation."""
    bound = ERROR_BOUNDS[example.case.dtype]

    def check_plan(plan):
        actual = example.backend.to_numpy(example.run_plan(plan)).astype(np.float64)
        assert np.isfinite(actual).all(), plan.name
        assert compute_relative_error(actual, example.expected) <= bound, plan.name

    check_each(
        [example.make_plan(), *plan_each_engine_path(example, max_attempts=1).values()], check_plan
    )


@pytest.mark.parametrize("activation", ["silu", "relu"])
@pytest.mark.parametrize("name", LAYERS)
def test_accumulator_above_float16_range_is_within_bound_after_bias(backend, name, activation):
    case = LAYERS[name].with_changes(bias=True, residual=name == "grouped", activation=activation)
    example = make_example(case, backend)
    example.values["x"][...] = 100 + example.values["x"]
    example.values["w"][...] = 1000 / case.reduction_size
    example.values["w"][::2] *= -1  # These channels are near -1e5, so their output is 0.
    example.values["bias"][...] = -60000

    assert example.expected.max() == pytest.approx(40000, rel=0.05)
    assert_all_engines_within_bound(example)


@pytest.mark.parametrize("activation", ["silu", "relu"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", LAYERS)
def test_residual_that_cancels_accumulator_is_within_bound(backend, name, dtype, activation):
    case = LAYERS[name].with_changes(dtype=dtype, residual=True, activation=activation)
    example = make_example(case, backend)
    example.values["residual"][...] = -0.99 * example.accumulators

    assert_all_engines_within_bound(example)


@pytest.mark.parametrize("weight_limit", [1 / 16, 1])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_largest_finite_inputs_produce_finite_outputs(backend, dtype, weight_limit):
    example = make_example(FLOAT32.with_changes(dtype=dtype), backend)
    x, w = example.values["x"], example.values["w"]
    w *= w.dtype.type(0.99 * weight_limit / float(np.abs(w).max()))
    x[0, 3, 5, 7], x[0, 60, 20, 11] = ml_dtypes.finfo(x.dtype).max, ml_dtypes.finfo(x.dtype).min

    assert_all_engines_within_bound(example)


@pytest.mark.parametrize("magnitude", [1e-39, 1e-42])
@pytest.mark.parametrize("subnormal_index", [0, 1])
@pytest.mark.parametrize("kind", ["forward", "dgrad", "wgrad"])
def test_subnormal_float32_operand_is_within_bound(backend, kind, subnormal_index, magnitude):
    case = FLOAT32 if backend.is_gpu else FLOAT32.with_changes(x=(1, 64, 6, 6))
    example = Example(case.with_changes(kind=kind), backend)
    for index, values in enumerate(example.values.values()):
        scale = magnitude if index == subnormal_index else 1e36
        values[...] = values.astype(np.float64) / values.std() * scale

    assert_all_engines_within_bound(example)


@pytest.mark.parametrize("is_nonnegative", [False, True])
def test_float8_with_outliers_is_within_bound(backend, is_nonnegative):
    case = DENSE.with_changes(dtype="float8_e4m3fn", out_dtype="float16", alpha=2.0**-6)
    example = make_example(case, backend)
    x = example.values["x"]
    is_outlier = np.random.default_rng(0).random(x.shape) < 0.01
    values = np.where(is_outlier, 64, 1) * x.astype(np.float32)
    x[...] = np.abs(values) if is_nonnegative else values

    assert_all_engines_within_bound(example)
