"""The supported element types and their error bounds."""

from enum import StrEnum
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from graphconv.errors import InvalidTypeError


class DType(StrEnum):
    """An element type, under the name that NumPy, ml_dtypes and torch share."""

    FLOAT64 = "float64"
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT8 = "float8_e4m3fn"
    INT32 = "int32"
    INT8 = "int8"

    @classmethod
    def from_dtype_like(
        cls, dtype: Any, argument: str = "dtype", advice: str | None = None
    ) -> "DType":
        """Convert a dtype name, or a dtype of NumPy, CuPy, JAX or torch.

        The error for an unsupported dtype names `argument` and ends with `advice`.
        """
        name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
        try:
            return cls(name)
        except ValueError:
            advice = advice or get_dtype_advice(argument)
            raise InvalidTypeError(f"{argument} has dtype {name}; {advice}") from None

    @property
    def itemsize(self) -> int:
        return _ITEMSIZES[self]

    @property
    def is_integer(self) -> bool:
        return self in (DType.INT8, DType.INT32)

    @property
    def accumulator(self) -> "DType":
        """The accumulator type for operands of this type."""
        if self.is_integer:
            return DType.INT32
        return DType.FLOAT64 if self is DType.FLOAT64 else DType.FLOAT32

    @property
    def limits(self) -> tuple[int, int]:
        """The minimum and maximum value of an integer type."""
        magnitude = 1 << (8 * self.itemsize - 1)
        return -magnitude, magnitude - 1

    @property
    def numpy(self) -> np.dtype[Any]:
        return _get_numpy_dtype(self)


_ITEMSIZES = {
    DType.FLOAT64: 8,
    DType.FLOAT32: 4,
    DType.FLOAT16: 2,
    DType.BFLOAT16: 2,
    DType.FLOAT8: 1,
    DType.INT32: 4,
    DType.INT8: 1,
}

# Bounds on norm(y - reference) / norm(reference), by dtype.
ERROR_BOUNDS = {
    DType.FLOAT64: 1e-12,
    DType.FLOAT32: 1e-5,
    DType.FLOAT16: 1e-3,
    DType.BFLOAT16: 6e-3,
}
TF32_ERROR_BOUND = 1e-3
# float8 tensor cores accumulate in reduced precision, which costs most on data with outliers.
FLOAT8_ERROR_BOUND = 2e-3
# Above this reduction size, the float32 and float64 bounds grow with its square root.
ERROR_GROWTH_REDUCTION_SIZE = 100_000


def get_dtype_advice(argument: str) -> str:
    """Return the advice for an unsupported dtype, listing only dtypes that `argument` accepts."""
    common_dtypes = ", ".join(dtype for dtype in DType if dtype not in (DType.FLOAT8, DType.INT32))
    match argument:
        case "x" | "w" | "dy":
            return (
                f"both operands of the convolution must have one of {common_dtypes}, {DType.FLOAT8}"
            )
        case "bias" | "residual" | "out":
            return "use the dtype of the result"
        case "alpha" | "out_scale" | "out_dtype" | "cast":
            return f"use one of {common_dtypes}, {DType.INT32}"
    return (
        f"use one of {common_dtypes} (or {DType.FLOAT8} for the operands of the convolution, and "
        f"{DType.INT32} for any other tensor)"
    )


@cache
def _get_numpy_dtype(dtype: DType) -> np.dtype[Any]:
    if dtype in (DType.BFLOAT16, DType.FLOAT8):
        import_module("ml_dtypes")  # Registers these names with NumPy, but imports slowly.
    return np.dtype(dtype.value)
