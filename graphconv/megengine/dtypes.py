"""Quantized dtypes, and the valid combinations of dtypes among an operator's tensors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from graphconv.errors import InvalidTypeError, InvalidValueError
from graphconv.graph import ConvKind, DType
from graphconv.graph.scalars import read_float, read_scalar

# Relative, because MegEngine's absolute 1e-6 accepts a twofold mismatch at small scales.
_SCALE_TOLERANCE = 1e-5
_FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True)
class Quantized:
    """Integers that represent `value * scale`. `scale` is positive, and rounded to float32."""

    storage: ClassVar[DType]
    scale: float

    def __post_init__(self) -> None:
        scale = read_float(self.scale, "scale")
        if not float(_FLOAT32.tiny) <= scale <= float(_FLOAT32.max):
            raise InvalidValueError(f"scale is {scale}, but must be a positive, finite float32")
        object.__setattr__(self, "scale", float(np.float32(scale)))


class QuantizedS8(Quantized):
    """int8 values that represent `value * scale`, as in `TensorND(array, QuantizedS8(0.02))`."""

    storage = DType.INT8


class QuantizedS32(Quantized):
    """int32 values that represent `value * scale`: the dtype of accumulators and biases."""

    storage = DType.INT32


type AnyDType = DType | Quantized


def read_dtype(dtype: Any) -> AnyDType:
    """Convert a quantized dtype, a name such as "Float16", or a NumPy, CuPy or torch dtype."""
    if isinstance(dtype, Quantized):
        return dtype
    return DType.from_dtype_like(dtype.lower() if isinstance(dtype, str) else dtype)


def get_storage_dtype(dtype: AnyDType) -> DType:
    return dtype.storage if isinstance(dtype, Quantized) else dtype


def get_scale(dtype: AnyDType) -> float:
    return dtype.scale if isinstance(dtype, Quantized) else 1.0


def deduce_accumulator_dtype(kind: ConvKind, operands: Mapping[str, AnyDType]) -> AnyDType:
    """Validate the two `operands`, and return the output dtype that MegEngine deduces for them."""
    (a_name, a), (b_name, b) = operands.items()
    _require_dtype(b_name, b, [_get_dtype_name(a)], f"{a_name} is {_get_dtype_name(a)}")
    if not get_storage_dtype(a).is_integer:
        return a
    if kind is ConvKind.WGRAD:
        raise InvalidTypeError(
            f"{a_name} has dtype {a}, but the filter gradient requires a floating-point dtype"
        )
    _require_dtype(
        a_name, a, [DType.INT8, "QuantizedS8"], "integer operands must have 8 signed bits"
    )
    if isinstance(a, Quantized):
        product = a.scale * get_scale(b)
        return QuantizedS32(read_scalar(product, f"{a_name}.scale * {b_name}.scale", DType.FLOAT32))
    return DType.INT32


def check_output(kind: ConvKind, name: str, dtype: AnyDType, accumulator: AnyDType) -> None:
    accepted = [_get_dtype_name(accumulator)]
    if isinstance(accumulator, Quantized):
        accepted += ["QuantizedS8", *[DType.FLOAT32] * (kind is ConvKind.FORWARD)]
    _require_accumulator_compatible(name, dtype, accepted, accumulator)


def check_bias(dtype: AnyDType, accumulator: AnyDType) -> None:
    accepted = [_get_dtype_name(accumulator), *[DType.FLOAT32] * (accumulator is not DType.INT32)]
    _require_accumulator_compatible("bias", dtype, accepted, accumulator)


def check_z(dtype: AnyDType, dst: AnyDType) -> None:
    _require_dtype("z", dtype, [_get_dtype_name(dst)], f"dst is {_get_dtype_name(dst)}")


def _require_accumulator_compatible(
    name: str, dtype: AnyDType, accepted: list[str], accumulator: AnyDType
) -> None:
    _require_dtype(
        name, dtype, accepted, f"the convolution accumulates in {_get_dtype_name(accumulator)}"
    )
    product = get_scale(accumulator)
    if isinstance(dtype, QuantizedS32) and not math.isclose(
        dtype.scale, product, rel_tol=_SCALE_TOLERANCE
    ):
        raise InvalidValueError(
            f"{name} has scale {dtype.scale:.8g}, but must have the product of the scales of the "
            f"convolution's operands: {product:.8g}"
        )


def _require_dtype(name: str, dtype: AnyDType, accepted: list[str], reason: str) -> None:
    if _get_dtype_name(dtype) not in accepted:
        alternatives = " or ".join(dict.fromkeys(accepted))
        raise InvalidTypeError(f"{name} has dtype {dtype}, but {reason}; use {alternatives}")


def _get_dtype_name(dtype: AnyDType) -> str:
    """Return the name of `dtype`, without its scale."""
    return type(dtype).__name__ if isinstance(dtype, Quantized) else dtype
