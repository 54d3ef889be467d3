"""Sliding-window views of the region of x that a block reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from graphconv.engines.cpu.blocks import Slices
from graphconv.engines.cpu.correlation import CorrelationAxis
from graphconv.engines.host_epilogue import Array
from graphconv.graph.tensor import Shape


class AxisOrder:
    """An order of axes in memory, outermost first."""

    def __init__(self, *axes: int) -> None:
        self.axes = axes
        self.inverse = tuple(map(axes.index, range(len(axes))))

    def permute_shape(self, shape: Sequence[int]) -> Shape:
        return tuple([shape[axis] for axis in self.axes])

    def allocate_zeros(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        return np.zeros(self.permute_shape(shape), dtype).transpose(self.inverse)

    def as_contiguous(self, array: Array, dtype: np.dtype[Any]) -> Array:
        """Return `array` in this memory order and `dtype`, copying only if necessary."""
        return np.ascontiguousarray(array.transpose(self.axes), dtype).transpose(self.inverse)


def view_windows(
    x: Array,
    axes: Sequence[CorrelationAxis],
    outputs: Slices,
    taps: Slices,
    dtype: np.dtype[Any],
    order: AxisOrder,
    can_skip_copy: bool,
) -> Array:
    """View x[g, b, c, *positions] as [g, b, c, *outputs, *taps].

    The result views a zero-padded copy, in `dtype` and `order`, of the patch that the windows span.
    With `can_skip_copy` it views `x` itself, unless the patch extends into the padding.
    """
    spans, x_slices, patch_slices, origin_slices = [], [], [], []
    for axis, size, output, tap in zip(axes, x.shape[3:], outputs, taps, strict=True):
        origin = axis.origin + output.start * axis.stride + tap.start * axis.dilation
        low = axis.get_min_position(output, tap)
        span = axis.get_span(output.stop - output.start, tap.stop - tap.start)
        start = max(low, 0)
        stop = max(min(low + span, size), start)
        spans.append(span)
        x_slices.append(slice(start, stop))
        patch_slices.append(slice(start - low, stop - low))
        origin_slices.append(slice(origin - low, None))
    patch = x[:, :, :, *x_slices]
    if list(patch.shape[3:]) != spans:
        padded = order.allocate_zeros((*patch.shape[:3], *spans), dtype)
        padded[:, :, :, *patch_slices] = patch
        patch = padded
    elif not can_skip_copy:
        patch = order.as_contiguous(patch, dtype)
    axis_strides = list(zip(patch.strides[3:], axes, strict=True))
    return as_strided(
        patch[:, :, :, *origin_slices],
        (*patch.shape[:3], *[bounds.stop - bounds.start for bounds in outputs + taps]),
        (
            *patch.strides[:3],
            *[byte_stride * axis.stride for byte_stride, axis in axis_strides],
            *[byte_stride * axis.dilation for byte_stride, axis in axis_strides],
        ),
    )
