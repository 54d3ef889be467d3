"""im2col kernels, which lower a block to one BLAS GEMM per group."""

import itertools
import math
from typing import Any

import numpy as np

from graphconv.engines.cpu import blocks
from graphconv.engines.cpu.blocks import BlockLimits, Slices
from graphconv.engines.cpu.correlation import Correlation, CorrelationAxis
from graphconv.engines.cpu.kernel import CpuKernel
from graphconv.engines.cpu.windows import AxisOrder
from graphconv.engines.host_epilogue import Array
from graphconv.graph import TensorDesc

# Axes of a correlation's x[g, b, c], w[g, k, c] and y[g, b, k].
_B, _C, _W_K, _Y_K = 1, 2, 1, 2

# im2col is fastest in blocks that fit the CPU's cache, but BLAS rereads the filter for each block.
_WINDOW_ELEMENTS_PER_FILTER = 1 << 13
# Shorter contiguous runs are slow to copy.
_MIN_RUN_LENGTH = 16
# Measured times, relative to copying one element of a window.
_MULTIPLY_COST = 1 / 12
_SHIFT_COST = 1.5


def select_matmul_kernel(correlation: Correlation) -> CpuKernel:
    """Return the plain or shifted kernel with the lowest estimated cost per output position."""
    filters, channels, *taps = correlation.w.shape[1:]
    reduction_size = channels * math.prod(taps)
    gemm_cost = filters * reduction_size * _MULTIPLY_COST
    best_kernel, min_cost = MatmulKernel(correlation), reduction_size + gemm_cost
    for axis_count, axis in enumerate(correlation.axes, 1):
        if axis.stride > 1 or not reduction_size:
            break
        shift_count = math.prod(taps[:axis_count])
        cost = reduction_size / shift_count + filters * shift_count * _SHIFT_COST + gemm_cost
        if cost < min_cost:
            kernel = ShiftedMatmulKernel(correlation, axis_count)
            # The limit on the overhead also bounds the memory of a block with its halo.
            if kernel.halo_overhead <= 2 and cost * kernel.halo_overhead < min_cost:
                best_kernel, min_cost = kernel, cost * kernel.halo_overhead
    return best_kernel


class MatmulKernel(CpuKernel):
    """Copies the windows to an im2col matrix, which BLAS multiplies by the filter."""

    def __init__(self, correlation: Correlation) -> None:
        w, y = correlation.w, correlation.y
        rank = len(correlation.axes)
        innermost_axis = _choose_innermost_axis(correlation)
        super().__init__(correlation, innermost_axis)
        self.block = blocks.choose_block(correlation, self._get_block_limits())

        # Each matrix has the layout that needs no copy, or else copies long contiguous runs.
        spatial_axes, tap_axes = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)
        has_long_filter = w.shape[-1] > y.shape[-1]
        is_reduction_inner = innermost_axis == _C or (innermost_axis != _B and has_long_filter)
        is_channel_outer = innermost_axis != _C and (
            innermost_axis == _B or has_long_filter or _has_dense_filters(w)
        )
        output_axes = (*spatial_axes, _B) if innermost_axis == _B else (_B, *spatial_axes)
        window_axes = (_C, *tap_axes) if is_channel_outer else (*tap_axes, _C)
        filter_axes = (_C, *spatial_axes) if is_channel_outer else (*spatial_axes, _C)
        self._x_layout = _MatrixLayout(window_axes, output_axes, is_transposed=is_reduction_inner)
        self._w_layout = _MatrixLayout((_W_K,), filter_axes, _is_inner_axis(w, _W_K, filter_axes))
        self._y_layout = _MatrixLayout((_Y_K,), output_axes, _is_inner_axis(y, _Y_K, output_axes))

    def _get_block_limits(self) -> BlockLimits:
        window_elements = max(
            self.correlation.w.shape[1] * _WINDOW_ELEMENTS_PER_FILTER, 2 * blocks.CACHE_ELEMENTS
        )
        return BlockLimits(
            min(window_elements, blocks.MAX_COPY_ELEMENTS), blocks.CACHE_ELEMENTS, self._max_k
        )

    def pack_filter(self, w: Array) -> Array:
        return self._w_layout.to_matrices(w, self.dtype)

    def compute_block(self, x: Array, packed_w: Array, outputs: Slices, taps: Slices) -> Array:
        windows = self._view_windows(x, outputs, taps)
        columns = self._x_layout.to_matrices(windows, self.dtype)
        # With GEMM K = 1, np.matmul runs a slow loop instead of calling BLAS.
        multiply = np.matmul if columns.shape[1] > 1 else np.multiply
        if self._y_layout.is_transposed:
            product = multiply(columns.mT, packed_w.mT)
        else:
            product = multiply(packed_w, columns)
        shape = (*windows.shape[:2], packed_w.shape[1], *windows.shape[3 : x.ndim])
        order = self._y_layout.order
        return np.reshape(product, order.permute_shape(shape)).transpose(order.inverse)


class ShiftedMatmulKernel(MatmulKernel):
    """Treats the taps of the first `axis_count` axes as extra filters, and sums shifted results.

    This is kn2row: the im2col matrix shrinks by the factor by which the GEMM's output grows. It is
    faster with few filters, where im2col takes longer than the GEMM. Those axes must have stride 1.
    """

    def __init__(self, correlation: Correlation, axis_count: int) -> None:
        self._axis_count = axis_count
        super().__init__(correlation)
        self._y_layout = _MatrixLayout((_Y_K,), self._x_layout.column_axes, is_transposed=False)

    def _get_block_limits(self) -> BlockLimits:
        limits, taps = (
            super()._get_block_limits(),
            self.correlation.w.shape[3 : 3 + self._axis_count],
        )
        shift_count = math.prod(taps)
        # Adjacent blocks both compute their halo, so a block should be much longer than the filter.
        preferred_sizes = [
            6 * axis.get_span(1, tap_count)
            for axis, tap_count in zip(self.correlation.axes, taps, strict=False)
        ]
        return limits._replace(
            window_elements=limits.window_elements * shift_count,
            accumulator_elements=max(limits.accumulator_elements // shift_count, 1),
            preferred_output_shape=(1, *preferred_sizes),
        )

    @property
    def halo_overhead(self) -> float:
        """The ratio of the output positions that a block computes to those that it stores.

        The ratio is infinite if the taps do not fit in one block, where shifting saves little.
        """
        outputs = self.block.output_shape[1 : 1 + self._axis_count]
        taps = self.block.reduction_shape[1 : 1 + self._axis_count]
        if taps != self.correlation.w.shape[3 : 3 + self._axis_count]:
            return math.inf
        spans = map(CorrelationAxis.get_span, self.correlation.axes, outputs, taps)
        return math.prod(spans) / math.prod(outputs)

    def pack_filter(self, w: Array) -> Array:
        end = 3 + self._axis_count
        stacked = w.transpose(0, *range(3, end), 1, 2, *range(end, w.ndim))
        shape = (len(w), -1, w.shape[2], *[1] * self._axis_count, *w.shape[end:])
        return super().pack_filter(stacked.reshape(shape))

    def compute_block(self, x: Array, packed_w: Array, outputs: Slices, taps: Slices) -> Array:
        halo_outputs, gemm_taps, crops = list(outputs), list(taps), []
        for index, axis in enumerate(self.correlation.axes[: self._axis_count]):
            shifts = [tap * axis.dilation for tap in range(taps[index].start, taps[index].stop)]
            low, start, stop = min(shifts), outputs[index].start, outputs[index].stop
            halo_outputs[index] = slice(start + low, stop + max(shifts))
            gemm_taps[index] = slice(0, 1)
            crops.append([slice(shift - low, shift - low + stop - start) for shift in shifts])
        product = super().compute_block(x, packed_w, tuple(halo_outputs), tuple(gemm_taps))
        shift_count = math.prod(map(len, crops))
        tap_products = product.reshape(*product.shape[:2], shift_count, -1, *product.shape[3:])
        pairs = zip(np.moveaxis(tap_products, 2, 0), itertools.product(*crops), strict=True)
        first, *others = [tap_product[:, :, :, *crop] for tap_product, crop in pairs]
        accumulator: Array = first + others.pop() if others else first
        for other in others:
            accumulator += other
        return accumulator


class _MatrixLayout:
    """Maps an array to one matrix per group, by merging its other axes into rows and columns."""

    def __init__(
        self, row_axes: tuple[int, ...], column_axes: tuple[int, ...], is_transposed: bool
    ) -> None:
        self.column_axes, self.is_transposed = column_axes, is_transposed
        self._outer_axes, inner_axes = (
            (column_axes, row_axes) if is_transposed else (row_axes, column_axes)
        )
        self.order = AxisOrder(0, *self._outer_axes, *inner_axes)

    def to_matrices(self, array: Array, dtype: np.dtype[Any]) -> Array:
        """Return matrices that BLAS can read: a view if possible, else a copy."""
        height = math.prod([array.shape[axis] for axis in self._outer_axes])
        matrices = array.transpose(self.order.axes).reshape(len(array), height, -1)
        _, pitch, element_stride = matrices.strides
        has_overlap = height > 1 and pitch < matrices.shape[2] * element_stride
        if matrices.dtype != dtype or element_stride != dtype.itemsize or has_overlap:
            matrices = np.ascontiguousarray(matrices, dtype)
        return matrices.mT if self.is_transposed else matrices


def _choose_innermost_axis(correlation: Correlation) -> int:
    """Return the axis of x along which im2col copies fastest: b, c or the last axis."""
    x = correlation.x
    width = max(correlation.y.shape[-1], correlation.w.shape[-1])
    for axis in (_C, _B):
        if x.strides[axis] == 1 and x.shape[axis] >= min(_MIN_RUN_LENGTH, max(width, 2)):
            return axis
    return x.ndim - 1


def _has_dense_filters(w: TensorDesc) -> bool:
    """Return whether each filter is contiguous, with the channel as its outermost axis."""
    single_filter = TensorDesc(w.shape[2:], w.dtype, w.strides[2:])
    return single_filter.is_dense_in(range(single_filter.ndim))


def _is_inner_axis(tensor: TensorDesc, axis: int, other_axes: tuple[int, ...]) -> bool:
    """Return whether `axis`, and not the last of `other_axes`, is the inner one in `tensor`."""
    nontrivial_axes = [other for other in other_axes if tensor.shape[other] > 1]
    if tensor.shape[axis] == 1 or not nontrivial_axes:
        return not nontrivial_axes
    return abs(tensor.strides[axis]) < abs(tensor.strides[nontrivial_axes[-1]])
