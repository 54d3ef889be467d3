"""Validation of scales and activation parameters against the range of the epilogue's dtype."""

import sys
from numbers import Real
from typing import Any, NamedTuple

from graphconv.errors import InvalidTypeError, InvalidValueError
from graphconv.graph.dtypes import DType

# The min and max nonzero magnitude. float32 rounds the values between them with full precision:
# neither to a subnormal nor to infinity. float64 represents every Python float exactly.
_MAGNITUDE_RANGES = {
    DType.FLOAT32: (2.0**-126 - 2.0**-150, 2.0**128 - 2.0**103 - 2.0**75),
    DType.FLOAT64: (5e-324, sys.float_info.max),
}


def read_float(value: Any, argument: str) -> float:
    """Convert a real number to float, and reject it if that overflows or underflows."""
    if isinstance(value, float):
        return float(value)
    if not isinstance(value, Real):
        raise InvalidTypeError(f"{argument} must be a number, not {value!r}")
    try:
        number = float(value)
    except OverflowError:
        number = float("inf")
    if (abs(number) > sys.float_info.max or abs(number) < sys.float_info.min) and number != value:
        # The value is omitted because Python cannot format an int of over 4300 digits.
        raise InvalidValueError(f"{argument} is outside the range of float64")
    return number


def is_representable(value: float, dtype: DType) -> bool:
    """Return whether `value` is finite and keeps full precision in the epilogue dtype `dtype`."""
    min_magnitude, max_magnitude = _MAGNITUDE_RANGES[dtype]
    return value == 0 or min_magnitude <= abs(value) <= max_magnitude


def read_scalar(
    value: Any, argument: str, dtype: DType = DType.FLOAT64, *, nonzero: bool = False
) -> float:
    """Return `value` as a finite float that the epilogue dtype `dtype` can represent."""
    number = read_float(value, argument)
    if not is_representable(number, DType.FLOAT64):
        raise InvalidValueError(f"{argument} is {number}, but must be finite")
    if nonzero and not number:
        raise InvalidValueError(f"{argument} is {number}, but a divisor must be nonzero")
    if not is_representable(number, dtype):
        min_magnitude, max_magnitude = _MAGNITUDE_RANGES[dtype]
        raise InvalidValueError(
            f"{argument} is {number}, but the epilogue computes in {dtype}, which requires a "
            f"magnitude from {min_magnitude:.2g} to {max_magnitude:.2g}"
        )
    return number


class ScaleSpec(NamedTuple):
    """The constraints on one of a graph's scales, precomputed for warm calls."""

    name: str
    dtype: DType
    is_divisor: bool
    min_magnitude: float
    max_magnitude: float

    @classmethod
    def from_dtype(cls, name: str, dtype: DType, is_divisor: bool) -> "ScaleSpec":
        return cls(name, dtype, is_divisor, *_MAGNITUDE_RANGES[dtype])

    def read_value(self, value: Any) -> float:
        if type(value) is float and self.min_magnitude <= abs(value) <= self.max_magnitude:
            return value
        return read_scalar(value, self.name, self.dtype, nonzero=self.is_divisor)
