"""Seeded input data for validation.

Each input repeats a short pattern throughout its memory. The host can then compute any element from
its offset, so no large array is generated, uploaded or stored.
"""

import math
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphconv.graph import DType, Problem

# A period is a prime times PERIOD_UNIT elements. The prime keeps it from dividing likely strides or
# the other operand's period. The power of two makes it divide a ring of that prime number of pages.
PERIOD_UNIT = 1024
_PRIMES = (61, 59, 53, 47, 43, 41)


@dataclass(frozen=True, slots=True, eq=False)
class Pattern:
    """One period of an input: `stored` in its own dtype, and `exact` in float64.

    The values are about 2**exponent in magnitude.
    """

    stored: NDArray[Any]
    exact: NDArray[np.float64]
    exponent: int

    @property
    def prime(self) -> int:
        return len(self.stored) // PERIOD_UNIT

    def with_values(self, indices: Any, values: Any) -> "Pattern":
        """Return a copy with `values`, rounded to the stored dtype, at `indices`."""
        stored, exact = self.stored.copy(), self.exact.copy()
        stored[indices] = values
        exact[indices] = stored[indices]
        return Pattern(stored, exact, self.exponent)


def make_data(problem: Problem) -> tuple[list[Pattern], list[float]]:
    """Return a pattern for each input, and the scales.

    The accumulators cover the range in which activations and saturation are nonlinear. If the first
    step is a scale, they far exceed the output dtype's range instead, which exposes rounding or
    saturation before that step.
    """
    first_step = problem.steps[0] if problem.steps else None
    starts_with_scale = first_step is not None and first_step.op == "mul" and not first_step.tensor
    output_magnitude = 40.0 if problem.output.dtype.is_integer else 3.0
    sqrt_k = math.sqrt(max(problem.reduction_size, 1))
    if problem.dtype is DType.INT8:
        uses_full_range = starts_with_scale or problem.output.dtype is DType.INT32
        magnitudes = [
            128.0 if uses_full_range else min(math.sqrt(3 * output_magnitude / sqrt_k), 128.0)
        ] * 2
    elif problem.dtype is DType.FLOAT8:
        magnitudes = [1.0, max(output_magnitude / sqrt_k, 2.0**-4)]
    else:
        magnitudes = (
            _get_large_magnitudes(problem)
            if starts_with_scale
            else [1.0, output_magnitude / sqrt_k]
        )
    magnitudes += [8.0 if operand.dtype.is_integer else 1.0 for operand in problem.epilogue_inputs]
    patterns = [
        make_pattern(tensor.dtype, input_index, round(math.log2(magnitude)))
        for input_index, (tensor, magnitude) in enumerate(
            zip(problem.inputs, magnitudes, strict=True)
        )
    ]
    scales = make_unit_scales(problem)
    if starts_with_scale:
        scales[0] = float(np.float32(output_magnitude / (magnitudes[0] * magnitudes[1] * sqrt_k)))
    return patterns, scales


def make_unit_scales(problem: Problem) -> list[float]:
    return [0.625 + index % 3 * 0.25 for index in range(problem.scale_count)]


def make_large_operands(problem: Problem) -> tuple[Pattern, Pattern]:
    """Return convolution operands whose accumulators are near the overflow threshold of float16."""
    a_exponent, b_exponent = (
        round(math.log2(magnitude)) for magnitude in _get_large_magnitudes(problem)
    )
    return make_pattern(problem.dtype, 0, a_exponent), make_pattern(problem.dtype, 1, b_exponent)


@cache
def make_extreme_operands(dtype: DType, subnormal_index: int) -> tuple[Pattern, Pattern]:
    """Return convolution operands from both ends of the range, whose products are about 1.

    One operand is subnormal. The other includes the largest finite values of either sign.
    """
    limits = get_float_limits(dtype)
    subnormal = make_pattern(dtype, subnormal_index, limits.minexp - 1)
    large = make_pattern(dtype, 1 - subnormal_index, limits.maxexp - 1)
    large = large.with_values(np.s_[::7], np.copysign(float(limits.max), large.exact[::7]))
    return (large, subnormal) if subnormal_index else (subnormal, large)


def get_float_limits(dtype: DType) -> Any:
    import ml_dtypes  # Slow to import.

    return ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]


def _get_large_magnitudes(problem: Problem) -> list[float]:
    return [256.0, 256 / math.sqrt(max(problem.reduction_size, 1))]


@lru_cache(maxsize=64)
def make_pattern(dtype: DType, input_index: int, exponent: int) -> Pattern:
    """Return values of both signs with magnitudes of about 2**exponent, none near zero."""
    generator, period = (
        np.random.default_rng(input_index),
        _PRIMES[min(input_index, len(_PRIMES) - 1)] * PERIOD_UNIT,
    )
    if dtype.is_integer:
        magnitudes = generator.integers(1, max(2 ** max(exponent, 0), 2), period).astype(np.float64)
    else:
        magnitudes = generator.uniform(0.25, 1.75, period) * 2.0**exponent
    values = np.copysign(magnitudes, generator.random(period) - 0.5)
    if dtype is DType.INT8:
        values[values == -127] = -128
    stored = values.astype(dtype.numpy)
    return Pattern(stored, stored.astype(np.float64), exponent)
