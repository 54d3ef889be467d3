"""Matrix multiply-accumulate (MMA) on tensor cores.

A float32 product is three TF32 products of high and low parts. TF32 cannot hold the lowest bits of
a subnormal, so both operands are first scaled into the normal range. That overflows for very large
values, so a tile with a non-finite accumulator reruns its mainloop, with scales that cancel.
"""

from typing import Any

import triton
import triton.language as tl

from graphconv.engines.triton.kernel_params import TileConfig

_OPERAND_SCALE = tl.constexpr(2.0**23)
# An operand tile below this magnitude may depend on its subnormals.
_TINY_MAGNITUDE = tl.constexpr(2.0**-64)


@triton.jit
def create_accumulator(tile: TileConfig) -> Any:
    return tl.zeros((tile.m, tile.n), tl.int32 if tile.is_integer else tl.float32)


@triton.jit
def has_nonfinite(accumulator: tl.tensor) -> Any:
    """Return whether any element is NaN or infinite, or the sum of the elements overflows."""
    return not tl.abs(tl.sum(accumulator)) < float("inf")


@triton.jit
def multiply_add(
    a: tl.tensor, b: tl.tensor, accumulator: tl.tensor, tile: TileConfig, IS_RETRY: tl.constexpr
) -> Any:
    if a.dtype == tl.float32:
        if IS_RETRY:
            scale = tl.where(
                _is_tiny(a), _OPERAND_SCALE, tl.where(_is_tiny(b), 1 / _OPERAND_SCALE, 1.0)
            )
            return accumulator + _multiply_float32(a * scale, b * (1 / scale), IS_RETRY)
        else:
            product = _multiply_float32(a * _OPERAND_SCALE, b * _OPERAND_SCALE, IS_RETRY)
            return accumulator + product * (1 / (_OPERAND_SCALE * _OPERAND_SCALE))
    elif tile.promote_accumulator:
        return tl.fma(tl.dot(a, b), tl.full((), 1.0, tl.float32), accumulator)
    else:
        return tl.dot(a, b, accumulator, out_dtype=accumulator.dtype)


@triton.jit
def _multiply_float32(a: tl.tensor, b: tl.tensor, IS_RETRY: tl.constexpr) -> Any:
    a_high, b_high = _truncate_to_tf32(a), _truncate_to_tf32(b)
    cross = tl.dot(a - a_high, b_high, input_precision="tf32")
    cross = tl.dot(a_high, b - b_high, cross, input_precision="tf32")
    if IS_RETRY:  # The low part of an infinity is NaN. The high parts propagate both.
        cross = tl.where(cross == cross, cross, 0.0)
    return tl.dot(a_high, b_high, cross, input_precision="tf32")


@triton.jit
def _is_tiny(tile: tl.tensor) -> Any:
    """Return whether the largest finite magnitude in `tile` is tiny, but not zero."""
    largest = tl.max(tl.where(tl.abs(tile) < float("inf"), tl.abs(tile), 0.0))
    return (largest > 0.0) & (largest < _TINY_MAGNITUDE)


@triton.jit
def _truncate_to_tf32(value: tl.tensor) -> Any:
    """Truncate, because rounding to nearest would turn the largest finite values into infinity."""
    return (value.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
