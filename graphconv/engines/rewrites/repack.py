"""Copying the convolution's operands to the layouts that the fast kernels require."""

from collections.abc import Iterator
from dataclasses import replace

from graphconv.devices import Device
from graphconv.engines.base import Candidate, Engine, Target
from graphconv.engines.priority import STEM_CHANNELS
from graphconv.engines.rewrites.base import Rewrite, RewriteSchedule
from graphconv.engines.triton.arguments import Kernel
from graphconv.engines.triton.pointwise import build_pointwise_kernel
from graphconv.engines.vectorized_copy import view_as_int32
from graphconv.errors import UnsupportedError
from graphconv.graph import ConvKind, DType, PackedDesc, Problem, TensorDesc
from graphconv.graph.tensor import (
    FULL_ALIGNMENT,
    Shape,
    get_channels_last_order,
    get_filters_last_order,
)
from graphconv.runtime.schedule import BufferRef, Schedule, Stage, make_stage


class RepackRewrite(Rewrite):
    """Makes both operands aligned, dense and channels-last, and pads their channels with zeros.

    The copies are made on every call, so they are never stale. With `crsk_filter`, the filter's
    output channels are innermost instead (CRSK order), as some kernels read them.
    """

    prefix = "repack"

    def __init__(self, inner: Engine, crsk_filter: bool = False) -> None:
        self.prefix += "-crsk" * crsk_filter
        super().__init__(inner)
        self._crsk_filter = crsk_filter

    def build_schedule(self, problem: Problem, device: Device) -> RewriteSchedule:
        signature, stride = problem.signature, problem.stride
        tensors, temporaries = dict(signature.inputs), {}
        buffers = {name: BufferRef(name) for name in tensors}
        copies: list[Stage[Kernel | Problem]] = []
        subsampling = (_get_subsampling_steps(problem), (1,) * len(stride))
        for name, layout, steps in zip(
            tensors, self._get_target_layouts(problem), subsampling, strict=False
        ):
            if layout == tensors[name] or not layout.size:
                continue
            stride = tuple(
                axis_stride // step for axis_stride, step in zip(stride, steps, strict=True)
            )
            kernel, tensors[name] = _build_copy_kernel(device, tensors[name], layout, steps)
            buffers[name] = BufferRef(f"repacked_{name}")
            temporaries[buffers[name].name] = tensors[name].nbytes
            # Operand a is the larger one. It is copied last, so that the convolution hits in L2.
            copies.insert(0, Stage(kernel, [BufferRef(name)], [buffers[name]]))
        if not copies:
            raise UnsupportedError("both operands already have the repacked layout")
        subproblem = replace(problem, inputs=tuple(tensors.values()), stride=stride)
        stage: Stage[Kernel | Problem] = make_stage(subproblem, signature)
        return Schedule(
            signature, [*copies, replace(stage, inputs=[*buffers.values()])], temporaries
        )

    def _get_target_layouts(self, problem: Problem) -> tuple[TensorDesc, TensorDesc]:
        a_shape, b_shape = (list(tensor.shape) for tensor in (problem.a, problem.b))
        can_pad = problem.kind is not ConvKind.WGRAD and not isinstance(problem.a, PackedDesc)
        if can_pad and problem.groups == 1 and a_shape[1] > 1:
            multiple = FULL_ALIGNMENT // problem.dtype.itemsize
            if a_shape[1] <= STEM_CHANNELS:
                multiple = min(multiple, STEM_CHANNELS)
            a_shape[1] += -a_shape[1] % multiple
            b_shape[1 if problem.kind is ConvKind.FORWARD else 0] = a_shape[1]
        order = get_channels_last_order(len(a_shape))
        filter_order = get_filters_last_order(len(a_shape)) if self._crsk_filter else order
        return _make_dense_desc(a_shape, problem, order), _make_dense_desc(
            b_shape, problem, filter_order
        )


class UpcastRewrite(RepackRewrite):
    """Repacks 16-bit operands as float32, for an engine that cannot store their accumulator."""

    prefix = "repack-float32"

    def build_schedule(self, problem: Problem, device: Device) -> RewriteSchedule:
        if problem.dtype.itemsize != 2:
            raise UnsupportedError(f"upcasting requires float16 or bfloat16, got {problem.dtype}")
        if problem.is_packed:
            raise UnsupportedError("upcasting requires unpacked tensors, got a packed tensor")
        return super().build_schedule(problem, device)

    def iter_candidates(self, problem: Problem, target: Target) -> Iterator[Candidate]:
        for candidate in super().iter_candidates(problem, target):
            yield replace(candidate, is_fallback=True)

    def _get_target_layouts(self, problem: Problem) -> tuple[TensorDesc, TensorDesc]:
        a, b = super()._get_target_layouts(problem)
        return replace(a, dtype=DType.FLOAT32), replace(b, dtype=DType.FLOAT32)


def _make_dense_desc(shape: list[int], problem: Problem, order: Shape) -> TensorDesc:
    return TensorDesc.dense(shape, problem.dtype, order).canonical()


def _get_subsampling_steps(problem: Problem) -> Shape:
    """Return, for each spatial axis of operand a, the step between the positions that are read."""
    is_x = problem.kind is not ConvKind.DGRAD
    return tuple(a.stride if is_x and (a.taps, a.pad_before) == (1, 0) else 1 for a in problem.axes)


def _build_copy_kernel(
    device: Device, source: TensorDesc, layout: TensorDesc, steps: Shape
) -> tuple[Kernel, TensorDesc]:
    """Return the kernel that copies positions `steps` apart, and the layout of its output."""
    sizes = (-(-size // step) for size, step in zip(layout.shape[2:], steps, strict=True))
    target = TensorDesc.dense((*layout.shape[:2], *sizes), layout.dtype, layout.order).canonical()
    pair = [source, target]
    if isinstance(source, PackedDesc):
        pair = [source.to_blocked_view(tensor) for tensor in pair]
    for axis, step in enumerate(steps, 2):
        pair[0], _ = pair[0].sliced(axis, 0, pair[0].shape[axis], step)
    is_bitwise_copy = pair[0].nbytes == target.nbytes
    return build_pointwise_kernel(device, view_as_int32(*pair) if is_bitwise_copy else pair), target
