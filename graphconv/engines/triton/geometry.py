"""Forward, dgrad and wgrad as one implicit GEMM, so that one kernel computes all three."""

from dataclasses import dataclass
from typing import NamedTuple

from graphconv.engines.triton.arguments import IntArg
from graphconv.engines.triton.iteration_space import (
    A_SLOT,
    B_SLOT,
    Dim,
    IterationSpace,
    count_elements,
    merge_dims,
)
from graphconv.engines.triton.kernel_params import EpilogueParams, GemmParams, WindowParams
from graphconv.graph import ConvKind, PackedDesc, Problem, TensorDesc
from graphconv.graph.convolution import Axis

# A K size up to this is a compile-time constant. It is a filter size or a stem's channel count, so
# it identifies a class of layer, not one shape.
_MAX_CONSTANT_K_SIZE = 16


class WindowAxis(NamedTuple):
    """A spatial axis of A.

    The indices m and k read the position `(m * m_step + k * k_step + origin) / divisor`, if that
    is an integer in `range(input_size)`.
    """

    m_dim: Dim
    k_dim: Dim
    m_step: int
    k_step: int
    origin: int
    divisor: int
    input_size: int
    input_stride: int

    @property
    def is_always_in_bounds(self) -> bool:
        spans = (self.m_dim.size - 1) * self.m_step, (self.k_dim.size - 1) * self.k_step
        min_position = self.origin + sum(min(span, 0) for span in spans)
        max_position = self.origin + sum(max(span, 0) for span in spans)
        return self.divisor == 1 and min_position >= 0 and max_position < self.input_size

    @property
    def has_one_tap_per_phase(self) -> bool:
        """Whether each filter tap computes its own stride phase of a strided dgrad's output."""
        expected = (-1, 0, self.divisor, self.input_size * self.divisor)
        actual = (self.k_step, self.origin, self.k_dim.size, self.m_dim.size)
        return self.divisor > 1 and actual == expected


@dataclass(slots=True)
class ImplicitGemm:
    """The host-side form of `GemmParams`. `outer_dims[0]` is the group.

    Attributes:
        a_offset: The offset of A where all indices are zero. Padding makes it negative.
    """

    problem: Problem
    outer_dims: list[Dim]
    m_dims: list[Dim]
    n_dim: Dim
    k_dims: list[Dim]
    windows: list[WindowAxis]
    a_offset: int = 0

    @classmethod
    def from_problem(cls, problem: Problem) -> "ImplicitGemm":
        """Return the GEMM with one dim per axis of `problem`.

        M is the batch followed by the output's spatial axes, and K is B's spatial axes followed by
        the channel. In a wgrad, the batch and the channel change roles.
        """
        a, b, *epilogue_tensors = problem.tensors
        is_wgrad, is_dgrad = problem.kind is ConvKind.WGRAD, problem.kind is ConvKind.DGRAD
        m_axis, k_axis = (1, 0) if is_wgrad else (0, 1)
        b_k_axis, b_n_axis = (0, 1) if is_wgrad or is_dgrad else (1, 0)

        def make_dim(size: int, a_stride: int, b_stride: int, output_axis: int | None) -> Dim:
            strides = (
                0 if output_axis is None else t.strides[output_axis] for t in epilogue_tensors
            )
            return Dim(size, (a_stride, b_stride, *strides))

        groups, channels = problem.groups, a.shape[1] // problem.groups
        n_size = problem.output.shape[k_axis] // groups
        m_size, k_size = (channels, a.shape[0]) if is_wgrad else (a.shape[0], channels)
        n_dim = make_dim(n_size, 0, b.strides[b_n_axis], k_axis)
        m_dim = make_dim(m_size, a.strides[m_axis], 0, m_axis)
        k_dim = make_dim(k_size, a.strides[k_axis], b.strides[b_k_axis], None)
        b_group_stride = channels * b.strides[0] if is_dgrad else n_size * n_dim.strides[B_SLOT]
        epilogue_strides = (n_size * stride for stride in n_dim.strides[2:])
        group_dim = Dim(groups, (channels * a.strides[1], b_group_stride, *epilogue_strides))
        if groups == 1:
            group_dim.strides = (0,) * len(group_dim.strides)

        gemm = cls(problem, [group_dim], [m_dim], n_dim, [], [])
        for index, axis in enumerate(problem.axes, 2):
            output_dim = make_dim(problem.output.shape[index], 0, 0, index)
            tap_dim = make_dim(b.shape[index], 0, b.strides[index], None)
            gemm._add_axis(axis, output_dim, tap_dim, a, index)
        gemm.k_dims.append(k_dim)
        # Packed channels have a nominal stride of 1, so a dilated tap could merge with them.
        k_dim.is_fixed = isinstance(a, PackedDesc) and max(b.shape[2:]) > 1
        return gemm

    def _add_axis(self, axis: Axis, m_dim: Dim, k_dim: Dim, a: TensorDesc, index: int) -> None:
        kind, input_size, input_stride = self.problem.kind, a.shape[index], a.strides[index]
        # x_position = y_position * axis.stride + tap * tap_step + shift
        tap_step, shift = axis.dilation, -axis.pad_before
        if self.problem.flip:
            tap_step, shift = -tap_step, shift + axis.dilated_size - 1
        if kind is ConvKind.FORWARD:
            coefficients = axis.stride, tap_step, shift, 1
        elif kind is ConvKind.WGRAD:
            coefficients = tap_step, axis.stride, shift, 1
        else:
            coefficients = 1, -tap_step, -shift, axis.stride
        window = WindowAxis(m_dim, k_dim, *coefficients, input_size, input_stride)
        if window.divisor == 1:
            for dim, step in ((m_dim, window.m_step), (k_dim, window.k_step)):
                dim.strides = (step * input_stride * (dim.size > 1), *dim.strides[1:])
            self.a_offset += window.origin * input_stride
        m_dim.is_fixed = k_dim.is_fixed = not window.is_always_in_bounds
        self.m_dims.append(m_dim)
        self.k_dims.append(k_dim)
        self.windows.append(window)

    def coalesce_dims(self) -> "ImplicitGemm":
        """Return the GEMM with A's contiguous axis innermost, and with contiguous dims merged."""
        outer_dims, m_dims, k_dims, windows = [*self.outer_dims], [*self.m_dims], [*self.k_dims], []
        for window in self.windows:
            if window.has_one_tap_per_phase:  # The taps become an outer dim, with no bounds check.
                output_strides = window.m_dim.strides[2:]
                b_stride = window.k_dim.strides[B_SLOT]
                outer_dims.append(Dim(window.divisor, (0, b_stride, *output_strides)))
                strides = (window.input_stride, 0, *(window.divisor * s for s in output_strides))
                m_dims[m_dims.index(window.m_dim)] = Dim(window.input_size, strides)
                k_dims.remove(window.k_dim)
            elif not window.is_always_in_bounds:
                windows.append(window)
        if self.problem.kind is ConvKind.WGRAD:
            k_dims = [k_dims[-1], *k_dims[:-1]]
            if m_dims[0].strides[A_SLOT] == 1:
                m_dims = [*m_dims[1:], m_dims[0]]
        m_dims, k_dims = merge_dims(m_dims), merge_dims(k_dims)
        return ImplicitGemm(
            self.problem, outer_dims, m_dims, self.n_dim, k_dims, windows, self.a_offset
        )

    def make_iteration_space(self, slice_count: int = 1, flatten_m: bool = False) -> IterationSpace:
        """With `flatten_m`, the rows of a tile are a consecutive range of the flattened M index."""
        slice_dim = self.make_slice_dim(slice_count)
        dims = [slice_dim, *self.outer_dims, *self.m_dims, self.n_dim, *self.k_dims]
        # The stride of a window with a divisor belongs to no dim, but also limits the alignment.
        zeros = (0,) * (len(self.n_dim.strides) - 1)
        dims += [Dim(1, (w.input_stride, *zeros)) for w in self.windows if w.divisor > 1]
        max_index = max(
            count_elements(self.m_dims),
            count_elements(self.k_dims),
            slice_count * self.problem.output.size,
            self.compute_max_a_offset(),
        )
        row_dim = self.m_dims[-1] if flatten_m else None
        return IterationSpace(self.problem.tensors, dims, max_index, row_dim)

    def compute_max_a_offset(self) -> int:
        """Return a bound on the offsets of A's pointers. With padding, it exceeds A's extent."""
        dims = (*self.outer_dims, *self.m_dims, *self.k_dims)
        offsets = [(dim.size - 1) * dim.strides[A_SLOT] for dim in dims]
        for window in self.windows:
            if window.divisor > 1:
                k_span = window.k_dim.size * abs(window.k_step)
                span = abs(window.origin) + window.m_dim.size + k_span
                offsets.append(span // window.divisor * window.input_stride)
        return abs(self.a_offset) + sum(map(abs, offsets))

    def make_params(self, space: IterationSpace) -> GemmParams:
        window_dim_ids = {id(window.k_dim) for window in self.windows}
        has_tap_dims = self.problem.kind is not ConvKind.WGRAD and len(self.k_dims) > 1

        def make_k_size(dim: Dim) -> IntArg | int:
            is_constant = dim.size <= _MAX_CONSTANT_K_SIZE or id(dim) in window_dim_ids
            return dim.size if has_tap_dims and is_constant and dim.size else space.make_size(dim)

        return GemmParams(
            outer_sizes=tuple(space.make_divisor(dim.size) for dim in self.outer_dims),
            m_sizes=tuple(map(space.make_size, self.m_dims)),
            n_size=space.make_size(self.n_dim),
            k_sizes=tuple(map(make_k_size, self.k_dims)),
            windows=tuple(self._make_window_params(window, space) for window in self.windows),
            window_count=len(self.windows),
            a=space.make_pointer(A_SLOT, self.a_offset),
            a_m_strides=space.make_strides([*self.outer_dims, *self.m_dims], A_SLOT),
            a_k_strides=space.make_strides(self.k_dims, A_SLOT),
            b=space.make_pointer(B_SLOT),
            b_outer_strides=space.make_strides(self.outer_dims, B_SLOT),
            b_n_stride=space.make_stride(self.n_dim, B_SLOT),
            b_k_strides=space.make_strides(self.k_dims, B_SLOT),
        )

    def make_epilogue(self, space: IterationSpace, slice_count: int) -> EpilogueParams:
        """Return the epilogue, whose row indices are the split-K slice, the outer dims and M."""
        problem = self.problem
        outer_dims = [self.make_slice_dim(slice_count), *self.outer_dims]
        return space.make_epilogue(
            problem.steps, problem.epilogue_dtype, outer_dims, self.m_dims, self.n_dim
        )

    def make_slice_dim(self, slice_count: int) -> Dim:
        """Return the dim of the split-K slices, along which only the output has a stride."""
        stride = self.problem.output.size if slice_count > 1 else 0
        return Dim(slice_count, (0,) * len(self.problem.inputs) + (stride,))

    def _make_window_params(self, window: WindowAxis, space: IterationSpace) -> WindowParams:
        input_dim = Dim(1, (window.input_stride,))
        return WindowParams(
            m_axis=len(self.outer_dims) + self.m_dims.index(window.m_dim),
            k_axis=self.k_dims.index(window.k_dim),
            m_step=space.make_int(window.m_step),
            k_step=space.make_int(window.k_step),
            origin=space.make_int(window.origin),
            divisor=window.divisor,
            input_size=space.make_int(window.input_size),
            input_stride=space.make_stride(input_dim, A_SLOT) if window.divisor > 1 else 0,
        )
