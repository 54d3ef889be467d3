"""Computing a wgrad with small groups as a wgrad with fewer, larger groups."""

from dataclasses import replace

from graphconv.devices import Device
from graphconv.engines.rewrites.base import Rewrite, RewriteSchedule
from graphconv.engines.triton.arguments import Kernel
from graphconv.engines.triton.pointwise import build_pointwise_kernel
from graphconv.errors import UnsupportedError
from graphconv.graph import ConvKind, Problem, TensorDesc
from graphconv.graph.tensor import get_channels_last_order
from graphconv.runtime.schedule import BufferRef, Schedule, Stage

# This many channels per group fill a tensor core tile.
_MAX_MERGED_CHANNELS = 64


class MergeGroupsRewrite(Rewrite):
    """Merges adjacent groups, then copies their gradients from the result's diagonal blocks."""

    prefix = "diagonal"

    def build_schedule(self, problem: Problem, device: Device) -> RewriteSchedule:
        if problem.kind is not ConvKind.WGRAD:
            raise UnsupportedError(f"merging groups requires wgrad, got {problem.kind}")
        if problem.steps:
            raise UnsupportedError("merging groups does not support an epilogue")
        groups, dw = problem.groups, problem.output
        filters, channels, *taps = dw.shape
        max_factor = _MAX_MERGED_CHANNELS // max(filters // groups, channels)
        merge_factor = max((n for n in range(2, max_factor + 1) if groups % n == 0), default=None)
        if merge_factor is None:
            raise UnsupportedError(
                f"no divisor of groups={groups} merges groups of {channels} input and "
                f"{filters // groups} output channels into at most {_MAX_MERGED_CHANNELS} channels"
            )
        shape = (filters, merge_factor * channels, *taps)
        merged_dw = TensorDesc.dense(shape, dw.dtype, get_channels_last_order(dw.ndim)).canonical()

        def view_by_group(tensor: TensorDesc, channel_offset: int) -> TensorDesc:
            group_filters, (filter_stride, *inner_strides) = filters // groups, tensor.strides
            strides = (
                merge_factor * group_filters * filter_stride,
                group_filters * filter_stride + channel_offset,
                filter_stride,
                *inner_strides,
            )
            sizes = (groups // merge_factor, merge_factor, group_filters, channels, *taps)
            return TensorDesc(sizes, tensor.dtype, strides, tensor.alignment).canonical()

        copy_diagonal = build_pointwise_kernel(
            device, (view_by_group(merged_dw, channels), view_by_group(dw, 0))
        )
        merged_problem = replace(problem, output=merged_dw, groups=groups // merge_factor)
        stages: list[Stage[Kernel | Problem]] = [
            Stage(merged_problem, [BufferRef("x"), BufferRef("dy")], [BufferRef("merged_dw")]),
            Stage(copy_diagonal, [BufferRef("merged_dw")], [BufferRef("dw")]),
        ]
        return Schedule(problem.signature, stages, {"merged_dw": merged_dw.nbytes})
