"""Depthwise convolution over two spatial axes.

Each thread computes a thread tile of outputs for a few channels, and keeps their weights in
registers. Threads exchange no data, so the kernel uses no shared memory.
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
from graphconv.engines.triton.kernels.indexing import divide_index, get_cta_index, make_true_mask
from graphconv.engines.triton.kernels.thread_tiles import (
    accumulate_input_row,
    compute_input_start,
    fill_thread_tile,
    load_input_row,
    stack_tensors,
    to_accumulator_dtype,
)


@triton.jit
def depthwise(
    settings: KernelSettings,
    images: ImageOperands,
    h_axis: ThreadTileAxis,
    w_axis: ThreadTileAxis,
    epilogue: EpilogueParams,
    lane_count: tl.tensor,
    THREAD_COUNT: tl.constexpr,
    VECTOR_WIDTH: tl.constexpr,
    CHANNELS_LAST_FILTER: tl.constexpr,
    CHANNELS_FIRST: tl.constexpr,
) -> None:
    """Compute one thread tile of VECTOR_WIDTH channels per thread.

    The thread index runs over `lane_count` channel vectors, then the height, then the other axes.
    A CTA's thread tiles are thus vertically adjacent, and share input rows through L1. With
    CHANNELS_FIRST, the index runs over the width before the height.
    """
    thread = get_cta_index(settings) * THREAD_COUNT + tl.arange(0, THREAD_COUNT)[:, None]
    index, lane = divide_index(thread, lane_count)
    if CHANNELS_FIRST:
        index, left = divide_index(index, tl.cdiv(w_axis.output_size, w_axis.tile_size))
    index, top = divide_index(index, tl.cdiv(h_axis.output_size, h_axis.tile_size))
    image, channel_tile = divide_index(index, images.channel_count // VECTOR_WIDTH // lane_count)
    if not CHANNELS_FIRST:
        image, left = divide_index(image, tl.cdiv(w_axis.output_size, w_axis.tile_size))
    top, left, mask = top * h_axis.tile_size, left * w_axis.tile_size, image < images.image_count
    first_channel = (channel_tile * lane_count + lane) * VECTOR_WIDTH
    channel = first_channel + tl.arange(0, VECTOR_WIDTH)[None, :]
    pointers, start_h, start_w = compute_input_start(
        (image, top, left), channel, images, h_axis, w_axis
    )
    weight_pointer = images.weight
    zeros = to_accumulator_dtype(tl.zeros((THREAD_COUNT, VECTOR_WIDTH), pointers.dtype.element_ty))
    accumulators = fill_thread_tile(h_axis, w_axis, zeros)

    wait_for_previous_kernel(settings)
    for _ in tl.range(images.pass_count):
        weights = ()
        for r in tl.static_range(h_axis.tap_count):
            filter_row = ()
            for s in tl.static_range(w_axis.tap_count):
                weight = _load_weight(
                    weight_pointer + r * h_axis.weight_stride + s * w_axis.weight_stride,
                    images.weight_group_stride,
                    first_channel,
                    VECTOR_WIDTH,
                    CHANNELS_LAST_FILTER,
                )
                filter_row = filter_row + (weight,)
            weights = weights + (filter_row,)
        for row in tl.static_range(h_axis.input_span):
            inputs = load_input_row(pointers, row, mask, start_h, start_w, h_axis, w_axis)
            inputs = [to_accumulator_dtype(value) for value in inputs]
            accumulators = accumulate_input_row(accumulators, inputs, weights, row, h_axis, w_axis)
        weight_pointer += h_axis.tap_count * h_axis.weight_stride
        pointers += h_axis.tap_count * h_axis.tap_step * h_axis.input_stride
        start_h += h_axis.tap_count * h_axis.tap_step
    _store_thread_tile(epilogue, accumulators, (image, top, left), channel, mask, h_axis, w_axis)


@triton.jit
def _store_thread_tile(
    epilogue: EpilogueParams,
    accumulators: tl.tuple,
    tile_start: tl.tuple,
    channel: tl.tensor,
    tile_mask: tl.tensor,
    h_axis: ThreadTileAxis,
    w_axis: ThreadTileAxis,
) -> None:
    """Apply the epilogue and store. All loads precede the first store, so a bias is loaded once."""
    image, top, left = tile_start
    pending = ()
    for i in tl.static_range(h_axis.tile_size):
        for j in tl.static_range(w_axis.tile_size):
            output_row = (tl.zeros_like(tl.program_id(0)), image, top + i, left + j)
            mask = tile_mask & (top + i < h_axis.output_size) & (left + j < w_axis.output_size)
            operands = load_operands(epilogue, output_row, channel, mask, make_true_mask())
            pending = pending + ((accumulators[i][j], operands, output_row, mask),)
    for index in tl.static_range(len(pending)):
        accumulator, operands, output_row, mask = pending[index]
        result = apply_epilogue(epilogue, accumulator, operands)
        store_output(epilogue.output, result, output_row, channel, mask, make_true_mask())


@triton.jit
def _load_weight(
    tap_pointer: tl.tensor,
    stride: tl.tensor,
    first_channel: tl.tensor,
    VECTOR_WIDTH: tl.constexpr,
    CHANNELS_LAST_FILTER: tl.constexpr,
) -> Any:
    if VECTOR_WIDTH == 1 or CHANNELS_LAST_FILTER:
        return to_accumulator_dtype(
            tl.load(tap_pointer + (first_channel + tl.arange(0, VECTOR_WIDTH)[None, :]) * stride)
        )
    else:
        # For a single strided load, Triton would distribute one thread's channels across threads.
        first_channel, weights = tl.reshape(first_channel, (first_channel.shape[0],)), ()
        for index in tl.static_range(VECTOR_WIDTH):
            weights = weights + (tl.load(tap_pointer + first_channel * stride + index * stride),)
        return to_accumulator_dtype(stack_tensors(weights))
