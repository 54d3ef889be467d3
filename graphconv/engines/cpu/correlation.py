"""Lowering forward, dgrad and wgrad problems to one form: a grouped cross-correlation."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphconv.devices.host import view_host_memory
from graphconv.engines.host_epilogue import Array
from graphconv.graph import ConvKind, Problem, TensorDesc
from graphconv.graph.convolution import Axis


class StridedView(NamedTuple):
    """A tensor that starts `offset` bytes from the address of one of a problem's tensors."""

    tensor: TensorDesc
    offset: int = 0

    def to_array(self, address: int) -> Array:
        return view_host_memory(self.tensor, address + self.offset)

    def split_groups(self, axis: int, groups: int) -> "StridedView":
        """Split `axis` into groups, which become the first axis. Size 1 still broadcasts."""
        shape, strides = list(self.tensor.shape), self.tensor.strides
        groups = min(groups, shape[axis])
        shape[axis] //= groups
        strides = (strides[axis] * shape[axis], *strides)
        return StridedView(TensorDesc((groups, *shape), self.tensor.dtype, strides), self.offset)

    def swap_axes(self) -> "StridedView":
        """Swap the two axes that follow the group axis."""
        return StridedView(
            self.tensor.permuted((0, 2, 1, *range(3, self.tensor.ndim))), self.offset
        )

    def select_positions(self, ranges: Sequence[range]) -> "StridedView":
        """Restrict each spatial axis to one of `ranges`. Size 1 still broadcasts."""
        shape, strides, offset = list(self.tensor.shape), list(self.tensor.strides), self.offset
        for axis, positions in enumerate(ranges, 3):
            shape[axis] = min(shape[axis], len(positions))
            offset += positions.start * strides[axis] * self.tensor.dtype.itemsize
            strides[axis] *= positions.step
        return StridedView(TensorDesc(shape, self.tensor.dtype, strides), offset)


class CorrelationAxis(NamedTuple):
    """One spatial axis. Output `o` and tap `t` read position `origin + o * stride + t * dilation`.

    `stride` is positive, but `dilation` may be negative. Positions outside x read as zero.
    """

    origin: int
    stride: int
    dilation: int

    def get_span(self, output_count: int, tap_count: int) -> int:
        """Return the length of the range of positions that consecutive outputs and taps read."""
        return (output_count - 1) * self.stride + (tap_count - 1) * abs(self.dilation) + 1

    def get_min_position(self, outputs: slice, taps: slice) -> int:
        """Return the lowest position that `outputs` and `taps` read."""
        tap = taps.start if self.dilation > 0 else taps.stop - 1
        return int(self.origin + outputs.start * self.stride + tap * self.dilation)


class Correlation(NamedTuple):
    """y[g, b, k, *o] = sum over c and *t of x[g, b, c, *position(o, t)] * w[g, k, c, *t].

    x, w and y are roles in this formula. For a dgrad or a wgrad they are not the problem's tensors
    of the same names.

    Attributes:
        views: x, w, the epilogue's operands and y. Each views the memory of the tensor with the
            same index in `Problem.tensors`.
        axes: The mapping from `o` and `t` to a position, for each spatial axis.
    """

    views: tuple[StridedView, ...]
    axes: tuple[CorrelationAxis, ...]

    @property
    def x(self) -> TensorDesc:
        return self.views[0].tensor

    @property
    def w(self) -> TensorDesc:
        return self.views[1].tensor

    @property
    def y(self) -> TensorDesc:
        return self.views[-1].tensor


def iter_correlations(problem: Problem) -> Iterator[Correlation]:
    """Yield correlations that together compute each output of `problem` exactly once."""
    a, b, *others = map(StridedView, problem.tensors)
    groups = problem.groups
    x = a.split_groups(1, groups)
    if problem.kind is ConvKind.WGRAD:
        # dy is the filter, and the reduction is over the batch.
        taps = [range(axis.taps)[:: -1 if problem.flip else 1] for axis in problem.axes]
        w = b.split_groups(1, groups).swap_axes()
        views = [view.split_groups(0, groups).swap_axes().select_positions(taps) for view in others]
        axes = [
            CorrelationAxis(-axis.pad_before, axis.dilation, axis.stride) for axis in problem.axes
        ]
        yield Correlation((x.swap_axes(), w, *views), tuple(axes))
        return
    w, views = b.split_groups(0, groups), [view.split_groups(1, groups) for view in others]
    axes = [_make_forward_axis(axis, problem.flip) for axis in problem.axes]
    if problem.kind is ConvKind.FORWARD:
        yield Correlation((x, w, *views), tuple(axes))
        return
    phases = map(_iter_stride_phases, axes, problem.w.shape[2:], problem.x.shape[2:])
    for phase in itertools.product(*phases):
        outputs, phase_taps, phase_axes = zip(*phase, strict=True)
        phase_views = [view.select_positions(outputs) for view in views]
        yield Correlation((x, w.swap_axes().select_positions(phase_taps), *phase_views), phase_axes)


def _make_forward_axis(axis: Axis, flip: bool) -> CorrelationAxis:
    # A negative dilation flips the filter without a copy, so BLAS can read the filter directly.
    if flip:
        return CorrelationAxis(axis.dilated_size - 1 - axis.pad_before, axis.stride, -axis.dilation)
    return CorrelationAxis(-axis.pad_before, axis.stride, axis.dilation)


def _iter_stride_phases(
    forward_axis: CorrelationAxis, tap_count: int, size: int
) -> Iterator[tuple[range, range, CorrelationAxis]]:
    """Partition an axis of dx into phases: sets of positions that use the same taps.

    Each phase is a correlation with stride 1, so no zeros are inserted between the elements of dy.
    Yields the positions, the taps and the axis of each phase.
    """
    origin, stride, dilation = forward_axis
    divisor = math.gcd(stride, dilation)
    period = stride // divisor
    first_taps = {(origin + tap * dilation) % stride: tap for tap in range(min(period, tap_count))}
    for start in range(min(stride, size)):
        tap = first_taps.get(start, tap_count)
        axis = CorrelationAxis((start - origin - tap * dilation) // stride, 1, -dilation // divisor)
        yield range(start, size, stride), range(tap, tap_count, period), axis
