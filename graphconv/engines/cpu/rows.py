"""A row-wise im2col kernel for small groups, where a full im2col takes longer than the GEMM."""

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided

from graphconv.engines.cpu import blocks
from graphconv.engines.cpu.blocks import BlockLimits, Slices
from graphconv.engines.cpu.correlation import Correlation, CorrelationAxis
from graphconv.engines.cpu.kernel import CpuKernel
from graphconv.engines.cpu.windows import AxisOrder
from graphconv.engines.host_epilogue import Array

# With more channels or filters, a larger GEMM K or fewer outputs per row, one large GEMM is faster.
_MAX_CHANNELS, _MAX_K, _MIN_ROW_OUTPUTS = 16, 4096, 24
# In a channels-last x, a block spans this many channels to use whole cache lines.
_ADJACENT_CHANNELS = 64


class RowKernel(CpuKernel):
    """Copies the windows of each input row once, and runs one small GEMM per output row.

    The rows that a filter covers are adjacent in the copy, so they form a matrix without a second
    copy. Rows are indexed by the first spatial axis, whose dilation must be 1 or -1.
    """

    is_single_threaded = True

    @staticmethod
    def is_suitable(correlation: Correlation) -> bool:
        axis, (_, filters, channels, taps, *inner_taps) = correlation.axes[0], correlation.w.shape
        _, batch, _, height, *row_shape = correlation.y.shape
        reuses_rows = abs(axis.dilation) == 1 and axis.stride < taps <= height
        has_long_rows = bool(inner_taps) and batch * math.prod(row_shape) >= _MIN_ROW_OUTPUTS
        reduction_size = channels * taps * math.prod(inner_taps)
        is_small = max(filters, channels) <= _MAX_CHANNELS and reduction_size <= _MAX_K
        return reuses_rows and has_long_rows and is_small

    def __init__(self, correlation: Correlation) -> None:
        x, rank = correlation.x, len(correlation.axes)
        super().__init__(correlation, innermost_axis=x.ndim - 1)
        filter_height, is_channels_last = correlation.w.shape[3], x.strides[2] == 1
        window_elements = 2 * blocks.CACHE_ELEMENTS * filter_height // correlation.axes[0].stride
        limits = BlockLimits(
            min(window_elements, 4 * blocks.MAX_COPY_ELEMENTS),
            blocks.CACHE_ELEMENTS // 2,
            self._max_k,
            preferred_groups=max(_ADJACENT_CHANNELS // max(x.shape[2], 1) * is_channels_last, 1),
            # Adjacent blocks both copy their halo.
            preferred_output_shape=(1, 4 * filter_height),
        )
        self.block = blocks.choose_block(correlation, limits)
        output_axes, tap_axes = range(4, 3 + rank), range(3 + rank, 3 + 2 * rank)
        self._window_order = AxisOrder(0, 3, 2, *tap_axes, 1, *output_axes)
        self._y_order = AxisOrder(0, 3, 2, 1, *output_axes)

    def pack_filter(self, w: Array) -> Array:
        filter_rows = w[:, :, :, :: self.correlation.axes[0].dilation].swapaxes(2, 3)
        return np.ascontiguousarray(filter_rows, self.dtype).reshape(len(w), 1, w.shape[1], -1)

    def compute_block(self, x: Array, packed_w: Array, outputs: Slices, taps: Slices) -> Array:
        axis, *inner_axes = self.correlation.axes
        height, filter_height = (bounds.stop - bounds.start for bounds in (outputs[0], taps[0]))
        windows = self._view_windows(
            x,
            (slice(0, axis.get_span(height, filter_height)), *outputs[1:]),
            (slice(0, 1), *taps[1:]),
            (CorrelationAxis(axis.get_min_position(outputs[0], taps[0]), 1, 1), *inner_axes),
        )
        groups, batch, _, _, *row_shape = windows.shape[: x.ndim]
        rows = np.ascontiguousarray(windows.transpose(self._window_order.axes))
        rows = rows.reshape(*rows.shape[:2], -1, batch * math.prod(row_shape))
        group_stride, row_stride, *inner_strides = rows.strides
        matrices = as_strided(
            rows,
            (groups, height, filter_height * rows.shape[2], rows.shape[3]),
            (group_stride, axis.stride * row_stride, *inner_strides),
        )
        shape = self._y_order.permute_shape((groups, batch, packed_w.shape[2], height, *row_shape))
        return np.reshape(packed_w @ matrices, shape).transpose(self._y_order.inverse)
