"""The documented error bounds, and assertions that enforce them."""

import math

import numpy as np

# Bounds on norm(y - reference) / norm(reference), by dtype.
ERROR_BOUNDS = {
    "float64": 1e-12,
    "float32": 1e-5,
    "float16": 1e-3,
    "bfloat16": 6e-3,
    "float8_e4m3fn": 2e-3,
}
TF32_ERROR_BOUND = 1e-3


def get_error_bound(dtype, result_dtype, reduction_size=1):
    bound = ERROR_BOUNDS[result_dtype]
    if result_dtype == "float32":
        bound *= math.sqrt(max(reduction_size / 100_000, 1))
    return max(bound, ERROR_BOUNDS[dtype]) if dtype == "float8_e4m3fn" else bound


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected)


def assert_close(actual, expected, bound=None, sensitivity=0.0):
    """Assert a relative error within `bound`, by default the one for the dtype of `actual`.

    NaNs and infinities must match exactly. The bounds are statistical, and in a small output all
    values may cancel to nearly zero. Two allowances cover that, and both are negligible for a large
    output: `sensitivity`, the change in each value if its summands are off by `bound`, and the
    largest tolerance of a single value.
    """
    assert actual.shape == expected.shape
    bound = bound or ERROR_BOUNDS[actual.dtype.name]
    actual, is_finite = actual.astype(np.float64), np.isfinite(expected)
    if not is_finite.all():
        np.testing.assert_array_equal(
            actual[~is_finite], expected[~is_finite], "an expected NaN or infinity is missing"
        )
    sensitivity, actual, expected = (
        np.broadcast_to(sensitivity, expected.shape)[is_finite],
        actual[is_finite],
        expected[is_finite],
    )
    nonfinite_count = np.count_nonzero(~np.isfinite(actual))
    assert nonfinite_count == 0, "NaN or infinity where a finite value is expected"
    scales = (bound * np.abs(expected), sensitivity)
    tolerance = max(map(np.linalg.norm, scales)) + max(scale.max(initial=0) for scale in scales)
    error = float(np.linalg.norm(actual - expected))
    assert error <= tolerance, (
        f"relative error {compute_relative_error(actual, expected):.1e}, bound {bound:.0e}"
    )
