"""The tiling that the depthwise and grouped engines share: see `kernels.thread_tiles`."""

import math
from typing import Any

from graphconv.engines.triton.geometry import ImplicitGemm, WindowAxis
from graphconv.engines.triton.iteration_space import A_SLOT, B_SLOT, Dim, IterationSpace
from graphconv.engines.triton.kernel_params import ImageOperands, ThreadTileAxis
from graphconv.errors import UnsupportedError
from graphconv.graph import ConvKind, Problem

# Each filter tap needs registers, and each input that a thread tile spans is an unrolled load.
_MAX_TAPS, _MAX_DILATED_SIZE, _MAX_STRIDE = 81, 33, 4
# A filter with more taps is processed one row per pass.
MAX_UNROLLED_TAPS = 25


class ThreadTiling:
    """A problem with equal input and output channel counts, over two spatial axes.

    A 1-D problem gets a height of 1.
    """

    def __init__(self, problem: Problem) -> None:
        _require_thread_tiles(problem)
        self.gemm = gemm = ImplicitGemm.from_problem(problem)
        if len(gemm.windows) == 1:
            unit_dim = Dim(1, (0,) * len(problem.tensors))
            gemm.m_dims.insert(1, unit_dim)
            gemm.windows.insert(0, WindowAxis(unit_dim, unit_dim, 1, 1, 0, 1, 1, 0))
        self.h_window, self.w_window = gemm.windows
        self.tap_count = self.h_window.k_dim.size * self.w_window.k_dim.size
        channel_strides = (
            problem.a.strides[1],
            0,
            *(tensor.strides[1] for tensor in problem.tensors[2:]),
        )
        self.channel_dim = Dim(problem.output.shape[1], channel_strides)
        batch_dim = gemm.m_dims[0]
        # Only the strides of whole pixels and channels limit the vector width.
        dims = [Dim(1, (w.input_stride, *w.m_dim.strides[1:])) for w in gemm.windows]
        dims += [Dim(1, (0, d.strides[B_SLOT], *d.strides[2:])) for d in gemm.k_dims]
        dims += [
            Dim(1, (0, d.strides[B_SLOT], *(0 for _ in d.strides[2:])))
            for d in (gemm.n_dim, *gemm.outer_dims)
        ]
        max_index = max(problem.output.size, gemm.compute_max_a_offset())
        self.space = IterationSpace(
            problem.tensors, [batch_dim, self.channel_dim, *dims], max_index
        )

    def count_tiles(self, height: int, width: int) -> int:
        batch_size, output_height, output_width = (dim.size for dim in self.gemm.m_dims)
        return batch_size * -(-output_height // height) * -(-output_width // width)

    def count_passes(self, is_channels_last: bool) -> int:
        """Return the number of passes over the filter's rows."""
        # In channels-first layout a thread has one channel, so twice the taps fit in registers.
        max_taps = MAX_UNROLLED_TAPS * (1 if is_channels_last else 2)
        # In a strided dgrad, each filter row contributes to different rows of the thread tile.
        is_unrolled = self.tap_count <= max_taps or self.h_window.divisor > 1
        return 1 if is_unrolled else self.h_window.k_dim.size

    def adjust_tile_size(self, height: int, width: int, is_channels_last: bool) -> tuple[int, int]:
        """Flatten the tile for a 1-D problem, and round it up to whole sets of stride phases."""
        if len(self.gemm.problem.axes) == 1:
            height, width = 1, min(height * width, 16) if is_channels_last else width
        return height + -height % self.h_window.divisor, width + -width % self.w_window.divisor

    def make_arguments(self, height: int, width: int, pass_count: int) -> tuple[Any, ...]:
        """Return the kernel arguments `images`, `h_axis`, `w_axis` and `epilogue`."""
        gemm, space, problem = self.gemm, self.space, self.gemm.problem
        h_axis, h_weight_offset = self._make_axis(self.h_window, height, pass_count)
        w_axis, w_weight_offset = self._make_axis(self.w_window, width)
        images = ImageOperands(
            image_count=space.make_int(gemm.m_dims[0].size),
            channel_count=space.make_size(self.channel_dim),
            input=space.make_pointer(A_SLOT),
            image_stride=space.make_stride(gemm.m_dims[0], A_SLOT),
            channel_stride=space.make_stride(self.channel_dim, A_SLOT),
            weight=space.make_pointer(B_SLOT, h_weight_offset + w_weight_offset),
            weight_group_stride=space.make_stride(gemm.outer_dims[0], B_SLOT),
            pass_count=pass_count,
        )
        outer_dims = [gemm.make_slice_dim(1)]
        epilogue = space.make_epilogue(
            problem.steps, problem.epilogue_dtype, outer_dims, gemm.m_dims, self.channel_dim
        )
        return images, h_axis, w_axis, epilogue

    def _make_axis(
        self, window: WindowAxis, tile_size: int, pass_count: int = 1
    ) -> tuple[ThreadTileAxis, int]:
        """Return the axis with taps in ascending input order, and the first tap's weight offset."""
        tap_count, origin = window.k_dim.size, window.origin
        weight_stride, weight_offset = window.k_dim.strides[B_SLOT], 0
        if window.k_step < 0:
            origin += (tap_count - 1) * window.k_step
            weight_stride, weight_offset = -weight_stride, (tap_count - 1) * weight_stride
        space, dim = self.space, Dim(1, (window.input_stride, weight_stride))
        tap_count, tap_step = tap_count // pass_count, abs(window.k_step)
        phase = -origin % window.divisor
        last_position = (tile_size - 1) * window.m_step + (tap_count - 1) * tap_step - phase
        axis = ThreadTileAxis(
            tile_size=tile_size,
            input_span=last_position // window.divisor + 1,
            tap_count=tap_count,
            output_step=window.m_step,
            tap_step=tap_step,
            phase=phase,
            divisor=window.divisor,
            output_size=space.make_int(window.m_dim.size),
            origin=space.make_int((origin + phase) // window.divisor),
            input_size=space.make_int(window.input_size),
            input_stride=space.make_stride(dim, A_SLOT),
            weight_stride=space.make_stride(dim, B_SLOT),
        )
        return axis, weight_offset


def _require_thread_tiles(problem: Problem) -> None:
    axes, in_channels, out_channels = problem.axes, problem.x.shape[1], problem.y.shape[1]
    if problem.kind is ConvKind.WGRAD:
        raise UnsupportedError("the kernel does not support kind=wgrad")
    if len(axes) > 2:
        raise UnsupportedError(f"the kernel requires 1 or 2 spatial axes, got {len(axes)}")
    if in_channels != out_channels:
        raise UnsupportedError(
            "the kernel requires equal input and output channel counts, "
            f"got {in_channels} and {out_channels}"
        )
    if (tap_count := math.prod(axis.taps for axis in axes)) > _MAX_TAPS:
        raise UnsupportedError(f"the kernel requires <= {_MAX_TAPS} filter taps, got {tap_count}")
    if (dilated_size := max(axis.dilated_size for axis in axes)) > _MAX_DILATED_SIZE:
        raise UnsupportedError(
            f"the kernel requires a dilated filter size <= {_MAX_DILATED_SIZE}, got {dilated_size}"
        )
    if any(axis.stride > _MAX_STRIDE for axis in axes):
        raise UnsupportedError(
            f"the kernel requires stride <= {_MAX_STRIDE}, got stride={problem.stride}"
        )
