"""Channels-last convolution with small groups over two spatial axes, on tensor cores.

The filters of a bundle of groups form a block-diagonal matrix, which one warp keeps in registers.
The bundles of a CTA together read whole cache lines. A CTA iterates over the rows of several
vertical strips of the image, and accumulates each input row into all output rows in flight. Tensors
have the shape (bundles, strips, channels).
"""

from typing import Any

import triton
import triton.language as tl

from graphconv.engines.triton.kernel_params import (
    EpilogueParams,
    ImageOperands,
    KernelSettings,
    MergedGroups,
    ThreadTileAxis,
)
from graphconv.engines.triton.kernels.dependent_launch import wait_for_previous_kernel
from graphconv.engines.triton.kernels.epilogue import apply_epilogue, load_operands, store_output
from graphconv.engines.triton.kernels.indexing import (
    divide_index,
    get_cta_index,
    is_in_bounds,
    make_true_mask,
)
from graphconv.engines.triton.kernels.mma import has_nonfinite
from graphconv.engines.triton.kernels.thread_tiles import (
    accumulate_input_row,
    compute_input_start,
    fill_thread_tile,
    load_input_row,
)


@triton.jit
def grouped(
    settings: KernelSettings,
    images: ImageOperands,
    h_axis: ThreadTileAxis,
    w_axis: ThreadTileAxis,
    epilogue: EpilogueParams,
    groups: MergedGroups,
    strip_height: tl.tensor,
    STRIP_COUNT: tl.constexpr,
) -> None:
    """Compute STRIP_COUNT strips of `strip_height` x `w_axis.tile_size` outputs.

    `h_axis.tile_size` output rows are in flight at a time.
    """
    cta, channel_tile = divide_index(
        get_cta_index(settings),
        images.channel_count // (groups.bundle_count * groups.bundle_channels),
    )
    strip_tile, row_tile = divide_index(cta, tl.cdiv(h_axis.output_size, strip_height))
    top = row_tile * strip_height
    bundle = channel_tile * groups.bundle_count + tl.arange(0, groups.bundle_count)
    channel = (
        bundle[:, None, None] * groups.bundle_channels
        + tl.arange(0, groups.bundle_channels)[None, None, :]
    )
    row_count = tl.minimum(strip_height, h_axis.output_size - top)
    first_strip = strip_tile * STRIP_COUNT
    image, left, strip_mask = _compute_output_index(first_strip, images, w_axis, STRIP_COUNT, 1)
    pointers, h, w = compute_input_start((image, top, left), channel, images, h_axis, w_axis)
    image, left, output_mask = _compute_output_index(
        first_strip, images, w_axis, STRIP_COUNT, w_axis.tile_size
    )
    weight_pointers, diagonal_mask = _compute_weight_pointers(channel, images, groups)
    zeros = tl.zeros((groups.bundle_count, STRIP_COUNT, groups.bundle_channels), tl.float32)
    accumulators = fill_thread_tile(h_axis, w_axis, zeros)
    checksum, k_slice = zeros, tl.zeros_like(top)

    wait_for_previous_kernel(settings)
    weights = ()
    for r in tl.static_range(h_axis.tap_count):
        filter_row = ()
        for s in tl.static_range(w_axis.tap_count):
            tap_pointers = weight_pointers + r * h_axis.weight_stride + s * w_axis.weight_stride
            filter_row = filter_row + (tl.load(tap_pointers, diagonal_mask, 0),)
        weights = weights + (filter_row,)
    for oldest_row in tl.range(1 - h_axis.tile_size, row_count):
        output_row = (k_slice, image, top + oldest_row, left)
        store_mask = output_mask & (oldest_row >= 0)
        operands = load_operands(epilogue, output_row, channel, store_mask, make_true_mask())
        for row in tl.static_range(
            (h_axis.tile_size - 1) * h_axis.output_step, h_axis.tile_size * h_axis.output_step
        ):
            inputs = load_input_row(
                pointers, oldest_row * h_axis.output_step + row, strip_mask, h, w, h_axis, w_axis
            )
            accumulators = accumulate_input_row(accumulators, inputs, weights, row, h_axis, w_axis)
        result = apply_epilogue(epilogue, _concat_strips(accumulators[0]), operands)
        store_output(epilogue.output, result, output_row, channel, store_mask, make_true_mask())
        for j in tl.static_range(w_axis.tile_size):
            checksum += accumulators[0][j]
        accumulators = accumulators[1:] + fill_thread_tile(h_axis, w_axis, zeros)[:1]

    # The off-diagonal zeros spread a NaN or an infinity to the bundle's other groups. In that rare
    # case, a slow path recomputes the strips, one row and one group at a time.
    if groups.group_channels < groups.bundle_channels:
        if has_nonfinite(checksum):
            tl.debug_barrier()  # The stores below overwrite those of other threads.
            for index in tl.range(row_count * (groups.bundle_channels // groups.group_channels)):
                group, i = divide_index(index, row_count)
                group_mask = channel % groups.bundle_channels // groups.group_channels == group
                loads = (pointers, h, w, strip_mask & group_mask, weight_pointers, diagonal_mask)
                retry_row = (k_slice, image, top + i, left)
                retry_operands = load_operands(
                    epilogue, retry_row, channel, output_mask, group_mask
                )
                accumulator = _recompute_row(loads, i, zeros, h_axis, w_axis)
                result = apply_epilogue(epilogue, accumulator, retry_operands)
                store_output(epilogue.output, result, retry_row, channel, output_mask, group_mask)


@triton.jit
def _compute_output_index(
    first_strip: tl.tensor,
    images: ImageOperands,
    w_axis: ThreadTileAxis,
    STRIP_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> Any:
    """Return the image, column and mask of each strip's first WIDTH outputs.

    Their order is that of `_concat_strips`.
    """
    j, strip = divide_index(tl.arange(0, WIDTH * STRIP_COUNT)[None, :, None], STRIP_COUNT)
    image, left = divide_index(first_strip + strip, tl.cdiv(w_axis.output_size, w_axis.tile_size))
    left = left * w_axis.tile_size + j
    return image, left, (image < images.image_count) & (left < w_axis.output_size)


@triton.jit
def _concat_strips(tensors: tl.tuple) -> Any:
    """Concatenate tensors along the strip axis, which moves no data and saves barriers."""
    if len(tensors) == 1:
        return tensors[0]
    else:
        pair = tl.join(
            _concat_strips(tensors[: len(tensors) // 2]),
            _concat_strips(tensors[len(tensors) // 2 :]),
        )
        return pair.permute(0, 3, 1, 2).reshape(pair.shape[0], 2 * pair.shape[1], pair.shape[2])


@triton.jit
def _compute_weight_pointers(
    channel: tl.tensor, images: ImageOperands, groups: MergedGroups
) -> Any:
    """Return pointers to the first filter tap's matrices, and the mask of their diagonal blocks."""
    n = tl.arange(0, groups.bundle_channels)[None, None, :]
    k = tl.arange(0, groups.bundle_channels)[None, :, None]
    pointers = images.weight + channel // groups.group_channels * images.weight_group_stride
    pointers += n % groups.group_channels * groups.weight_n_stride
    pointers += k % groups.group_channels * groups.weight_k_stride
    return pointers, k // groups.group_channels == n // groups.group_channels


@triton.jit
def _recompute_row(
    loads: tl.tuple, i: tl.tensor, zeros: tl.tensor, h_axis: ThreadTileAxis, w_axis: ThreadTileAxis
) -> Any:
    pointers, start_h, start_w, mask, weight_pointers, diagonal_mask = loads
    accumulators = ()
    for j in tl.static_range(w_axis.tile_size):
        accumulator = zeros
        for tap in tl.range(h_axis.tap_count * w_axis.tap_count, num_stages=1):
            r, s = divide_index(tap, w_axis.tap_count)
            h = i * h_axis.output_step + r * h_axis.tap_step
            w = j * w_axis.output_step + s * w_axis.tap_step
            input_mask = (
                mask
                & is_in_bounds(start_h + h, h_axis.input_size)
                & is_in_bounds(start_w + w, w_axis.input_size)
            )
            inputs = tl.load(
                pointers + h * h_axis.input_stride + w * w_axis.input_stride, input_mask, 0
            )
            weights = tl.load(
                weight_pointers + r * h_axis.weight_stride + s * w_axis.weight_stride,
                diagonal_mask,
                0,
            )
            accumulator = tl.dot(inputs, weights, accumulator)
        accumulators = accumulators + (accumulator,)
    return _concat_strips(accumulators)
