"""The wgrad of a depthwise filter over two spatial axes.

Each thread keeps one accumulator per filter tap of its channels, and loops over thread tiles of dy.
"""

from typing import Any

import triton
import triton.language as tl

from graphconv.engines.triton.kernel_params import (
    EpilogueParams,
    ImageOperands,
    KernelSettings,
    ThreadTileAxis,
)
from graphconv.engines.triton.kernels.dependent_launch import wait_for_previous_kernel
from graphconv.engines.triton.kernels.epilogue import apply_epilogue, load_operands, store_output
from graphconv.engines.triton.kernels.indexing import (
    compute_offset,
    divide_index,
    get_cta_index,
    multiply_sizes,
    unravel_index,
)
from graphconv.engines.triton.kernels.thread_tiles import (
    compute_input_start,
    find_tap,
    load_input_row,
    stack_tensors,
    to_accumulator_dtype,
)


@triton.jit
def depthwise_wgrad(
    settings: KernelSettings,
    images: ImageOperands,
    h_axis: ThreadTileAxis,
    w_axis: ThreadTileAxis,
    dy_pointer: tl.tensor,
    dy_strides: tl.tuple,
    epilogue: EpilogueParams,
    slice_count: tl.tensor,
    BLOCK_TILES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    FLIP: tl.constexpr,
) -> None:
    """Compute the filter rows of one pass for BLOCK_CHANNELS channels and one split-K slice.

    The axes of `dy_strides` are image, row, column and channel. The row indices of the epilogue's
    views are the slice, the filter row and the filter column.
    """
    cta, channel_tile = divide_index(
        get_cta_index(settings), tl.cdiv(images.channel_count, BLOCK_CHANNELS)
    )
    k_slice, filter_pass = divide_index(cta, images.pass_count)
    channel = channel_tile * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    first_filter_row, channel_mask = filter_pass * h_axis.tap_count, channel < images.channel_count
    tile_counts = (
        images.image_count,
        tl.cdiv(h_axis.output_size, h_axis.tile_size),
        tl.cdiv(w_axis.output_size, w_axis.tile_size),
    )
    accumulators = ()
    for _ in tl.static_range(h_axis.tap_count * w_axis.tap_count):
        accumulators = accumulators + (tl.zeros((BLOCK_TILES, BLOCK_CHANNELS), tl.float32),)

    wait_for_previous_kernel(settings)
    for first_tile in tl.range(
        k_slice * BLOCK_TILES, multiply_sizes(tile_counts), slice_count * BLOCK_TILES
    ):
        image, top, left = unravel_index(
            first_tile + tl.arange(0, BLOCK_TILES)[:, None], tile_counts
        )
        tile_start = (image, top * h_axis.tile_size, left * w_axis.tile_size)
        mask = channel_mask & (image < tile_counts[0])
        dy_pointers = dy_pointer + compute_offset(tile_start + (channel,), dy_strides)
        dy = _load_dy(dy_pointers, dy_strides, mask, tile_start, h_axis, w_axis)
        x_pointers, h, w = compute_input_start(tile_start, channel, images, h_axis, w_axis)
        x_pointers = x_pointers + first_filter_row * h_axis.tap_step * h_axis.input_stride
        h = h + first_filter_row * h_axis.tap_step
        for row in tl.static_range(h_axis.input_span):
            x = [
                to_accumulator_dtype(value)
                for value in load_input_row(x_pointers, row, mask, h, w, h_axis, w_axis)
            ]
            for i in tl.static_range(h_axis.tile_size):
                if find_tap(row - i * h_axis.output_step, h_axis.tap_step, h_axis.tap_count) >= 0:
                    accumulators = _accumulate_filter_row(
                        accumulators, x, dy[i], tile_start, row, i, h_axis, w_axis
                    )

    dw = _reduce_accumulators(accumulators)
    tap = tl.arange(0, dw.shape[0])[:, None]
    filter_index = first_filter_row * w_axis.tap_count + tap
    if FLIP:
        filter_index = images.pass_count * len(accumulators) - 1 - filter_index
    output_row = (k_slice, filter_index // w_axis.tap_count, filter_index % w_axis.tap_count)
    tap_mask = tap < len(accumulators)
    operands = load_operands(epilogue, output_row, channel, tap_mask, channel_mask)
    result = apply_epilogue(epilogue, dw, operands)
    store_output(epilogue.output, result, output_row, channel, tap_mask, channel_mask)


@triton.jit
def _load_dy(
    pointers: tl.tensor,
    strides: tl.tuple,
    tile_mask: tl.tensor,
    tile_start: tl.tuple,
    h_axis: ThreadTileAxis,
    w_axis: ThreadTileAxis,
) -> Any:
    rows = ()
    for i in tl.static_range(h_axis.tile_size):
        row = ()
        for j in tl.static_range(w_axis.tile_size):
            mask = (
                tile_mask
                & (tile_start[1] + i < h_axis.output_size)
                & (tile_start[2] + j < w_axis.output_size)
            )
            value = tl.load(pointers + i * strides[1] + j * strides[2], mask, 0)
            row = row + (to_accumulator_dtype(value),)
        rows = rows + (row,)
    return rows


@triton.jit
def _accumulate_filter_row(
    accumulators: tl.tuple,
    x: tl.tuple,
    dy: tl.tuple,
    tile_start: tl.tuple,
    x_row: tl.constexpr,
    dy_row: tl.constexpr,
    h_axis: ThreadTileAxis,
    w_axis: ThreadTileAxis,
) -> Any:
    """Accumulate the products of one row of x and one row of dy into the filter row between them.

    Products past the last output are discarded: dy is zero there, but x may be NaN.
    """
    first_tap: tl.constexpr = (
        find_tap(x_row - dy_row * h_axis.output_step, h_axis.tap_step, h_axis.tap_count)
        * w_axis.tap_count
    )
    updated = ()
    for s in tl.static_range(w_axis.tap_count):
        accumulator = accumulators[first_tap + s] + x[s * w_axis.tap_step] * dy[0]
        for j in tl.static_range(1, w_axis.tile_size):
            with_product = accumulator + x[j * w_axis.output_step + s * w_axis.tap_step] * dy[j]
            accumulator = tl.where(
                tile_start[2] + j < w_axis.output_size, with_product, accumulator
            )
        if dy_row > 0:
            accumulator = tl.where(
                tile_start[1] + dy_row < h_axis.output_size,
                accumulator,
                accumulators[first_tap + s],
            )
        updated = updated + (accumulator,)
    return accumulators[:first_tap] + updated + accumulators[first_tap + w_axis.tap_count :]


@triton.jit
def _reduce_accumulators(accumulators: tl.tuple) -> Any:
    """Sum over the thread tiles to (taps, channels), in one cross-thread reduction for all taps."""
    for _ in tl.static_range(triton.next_power_of_2(len(accumulators)) - len(accumulators)):
        accumulators = accumulators + accumulators[:1]
    # With the taps innermost, the reduction would have shared memory bank conflicts.
    by_tap = stack_tensors(accumulators).permute(0, 2, 1)
    flat = by_tap.reshape(by_tap.shape[0], by_tap.shape[1] * by_tap.shape[2])
    return tl.sum(flat, 0).reshape(by_tap.shape[1], by_tap.shape[2])
