"""An einsum kernel for depthwise convolutions, whose GEMMs are too small for BLAS."""

import math

import numpy as np

from graphconv.engines.cpu import blocks
from graphconv.engines.cpu.blocks import BlockLimits, Slices
from graphconv.engines.cpu.correlation import Correlation
from graphconv.engines.cpu.kernel import CpuKernel
from graphconv.engines.host_epilogue import Array

# An inner einsum loop of this length amortizes its startup overhead.
_EFFICIENT_LOOP_LENGTH = 512
# Replicating the filter along a row is profitable if at least this many rows reuse the copy.
_MIN_ROWS = 8


class DirectKernel(CpuKernel):
    """Reduces the windows without an im2col copy, with the groups as the innermost loop.

    If there are few groups and a row of the patch is read contiguously, that loop also covers the
    row: its outputs or, in a wgrad, its taps.
    """

    is_single_threaded = True

    def __init__(self, correlation: Correlation) -> None:
        super().__init__(correlation, innermost_axis=0)
        # The windows are never copied, so their limit only bounds the replicated filter.
        window_elements = _MIN_ROWS * blocks.MAX_COPY_ELEMENTS
        limits = BlockLimits(
            window_elements,
            blocks.CACHE_ELEMENTS // 2,
            self._max_k,
            preferred_groups=2 * _EFFICIENT_LOOP_LENGTH,
        )
        self.block = block = blocks.choose_block(correlation, limits)
        axis = correlation.axes[-1]
        has_few_groups = block.groups < _EFFICIENT_LOOP_LENGTH
        is_output_longer = block.output_shape[-1] >= block.reduction_shape[-1]
        longer_shape = block.output_shape if is_output_longer else block.reduction_shape
        should_merge = has_few_groups and math.prod(longer_shape[:-1]) >= _MIN_ROWS
        self._merges_outputs = should_merge and is_output_longer and axis.stride == 1
        self._merges_taps = should_merge and not is_output_longer and axis.dilation == 1
        self._can_skip_copy &= not (self._merges_outputs or self._merges_taps)

    def pack_filter(self, w: Array) -> Array:
        return self._patch_order.as_contiguous(w, self.dtype)

    def compute_block(self, x: Array, packed_w: Array, outputs: Slices, taps: Slices) -> Array:
        windows, groups, last_axis = self._view_windows(x, outputs, taps), len(x), x.ndim - 1
        if self._merges_outputs:
            tiled_w = np.tile(packed_w.transpose(self._patch_order.axes), windows.shape[last_axis])
            accumulator = self._reduce_windows(
                _merge_into_groups(windows, last_axis), tiled_w.transpose(self._patch_order.inverse)
            )
            return _split_from_groups(accumulator, groups).swapaxes(0, -1).squeeze(0)
        if self._merges_taps:
            accumulator = self._reduce_windows(
                _merge_into_groups(windows, -1), _merge_into_groups(packed_w, -1)
            )
            return np.asarray(_split_from_groups(accumulator, groups).sum(axis=0))
        return self._reduce_windows(windows, packed_w)


def _merge_into_groups(array: Array, axis: int) -> Array:
    """Merge `axis` into the group axis as its outer part, and leave `axis` with size 1."""
    swapped = array[np.newaxis].swapaxes(0, axis % array.ndim + 1)
    return swapped.reshape(-1, *swapped.shape[2:])


def _split_from_groups(array: Array, groups: int) -> Array:
    """Split the first axis into the axis that was merged into it and the group axis."""
    return array.reshape(-1, groups, *array.shape[1:])
