"""Convolution of a thread tile in registers, for layers with few channels per group.

A thread tile is a small rectangle of output pixels, and each of its inputs is loaded once. It is
represented as a tuple of rows, each a tuple of tensors of shape (thread tiles, channels). A weight
is an elementwise factor or, if the tensors have a leading axis of bundles, one matrix per bundle.
"""

from typing import Any

import triton
import triton.language as tl

from graphconv.engines.triton.kernel_params import ImageOperands, ThreadTileAxis
from graphconv.engines.triton.kernels.indexing import decode_float8, is_in_bounds


@triton.jit
def fill_thread_tile(h_axis: ThreadTileAxis, w_axis: ThreadTileAxis, value: tl.tensor) -> Any:
    row = ()
    for _ in tl.static_range(w_axis.tile_size):
        row = row + (value,)
    rows = ()
    for _ in tl.static_range(h_axis.tile_size):
        rows = rows + (row,)
    return rows


@triton.jit
def to_accumulator_dtype(values: tl.tensor) -> Any:
    return decode_float8(values).to(tl.int32 if values.dtype == tl.int8 else tl.float32)


@triton.jit
def stack_tensors(tensors: tl.tuple) -> Any:
    """Stack a power-of-two number of tensors along a new last axis. No value changes threads."""
    return _join_interleaved(tensors, 0, 1).reshape(tensors[0].shape + (len(tensors),))


@triton.jit
def _join_interleaved(tensors: tl.tuple, start: tl.constexpr, step: tl.constexpr) -> Any:
    if step == len(tensors):
        return tensors[start]
    else:
        even = _join_interleaved(tensors, start, 2 * step)
        return tl.join(even, _join_interleaved(tensors, start + step, 2 * step))


@triton.jit
def compute_input_start(
    tile_start: tl.tuple,
    channel: tl.tensor,
    images: ImageOperands,
    h_axis: ThreadTileAxis,
    w_axis: ThreadTileAxis,
) -> Any:
    """Return the pointers, row and column of a thread tile's first input, which may be padding.

    `tile_start` is the (image, row, column) of the tile's first output.
    """
    h = tile_start[1] * h_axis.output_step // h_axis.divisor + h_axis.origin
    w = tile_start[2] * w_axis.output_step // w_axis.divisor + w_axis.origin
    offset = tile_start[0] * images.image_stride + h * h_axis.input_stride + w * w_axis.input_stride
    return images.input + offset + channel * images.channel_stride, h, w


@triton.jit
def accumulate_input_row(
    accumulators: tl.tuple,
    inputs: tl.tuple,
    weights: tl.tuple,
    input_row: tl.constexpr,
    h_axis: ThreadTileAxis,
    w_axis: ThreadTileAxis,
) -> Any:
    """Accumulate one row of a thread tile's inputs into every output row that reads it."""
    position: tl.constexpr = input_row * h_axis.divisor + h_axis.phase
    updated = ()
    for i in tl.static_range(h_axis.tile_size):
        if find_tap(position - i * h_axis.output_step, h_axis.tap_step, h_axis.tap_count) >= 0:
            filter_row = weights[
                find_tap(position - i * h_axis.output_step, h_axis.tap_step, h_axis.tap_count)
            ]
            updated = updated + (_accumulate_row(accumulators[i], inputs, filter_row, w_axis),)
        else:
            updated = updated + (accumulators[i],)
    return updated


@triton.constexpr_function
def find_tap(distance: int, tap_step: int, tap_count: int) -> int:
    """Return the index of the filter tap that is `distance` inputs after the first tap, or -1."""
    is_tap = 0 <= distance < tap_step * tap_count and distance % tap_step == 0
    return distance // tap_step if is_tap else -1


@triton.jit
def load_input_row(
    start_pointers: tl.tensor,
    row: tl.tensor,
    mask: tl.tensor,
    start_h: tl.tensor,
    start_w: tl.tensor,
    h_axis: ThreadTileAxis,
    w_axis: ThreadTileAxis,
) -> Any:
    """Load one row of a thread tile's inputs, with zeros in the padding."""
    pointers = start_pointers + row * h_axis.input_stride
    row_mask = mask & is_in_bounds(start_h + row, h_axis.input_size)
    inputs = ()
    for column in tl.static_range(w_axis.input_span):
        pixel_mask = row_mask & is_in_bounds(start_w + column, w_axis.input_size)
        inputs = inputs + (tl.load(pointers + column * w_axis.input_stride, pixel_mask, other=0.0),)
    return inputs


@triton.jit
def _accumulate_row(
    accumulators: tl.tuple, inputs: tl.tuple, weights: tl.tuple, w_axis: ThreadTileAxis
) -> Any:
    updated = ()
    for j in tl.static_range(w_axis.tile_size):
        accumulator = accumulators[j]
        for s in tl.static_range(w_axis.tap_count):
            accumulator = _accumulate_tap(
                accumulator,
                inputs,
                j * w_axis.output_step + s * w_axis.tap_step,
                weights[s],
                w_axis,
            )
        updated = updated + (accumulator,)
    return updated


@triton.jit
def _accumulate_tap(
    accumulator: tl.tensor,
    inputs: tl.tuple,
    position: tl.constexpr,
    weight: tl.tensor,
    w_axis: ThreadTileAxis,
) -> Any:
    if position % w_axis.divisor != w_axis.phase:
        return accumulator
    elif len(accumulator.shape) == 3:
        return tl.dot(inputs[position // w_axis.divisor], weight, accumulator)
    else:
        return accumulator + inputs[position // w_axis.divisor] * weight
