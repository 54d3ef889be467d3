"""The requirements, box shapes and tensor maps that the TMA engines share."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphconv.devices import Device
from graphconv.engines.triton.arguments import PointerArg, TensorMapArg
from graphconv.engines.triton.geometry import ImplicitGemm
from graphconv.engines.triton.iteration_space import Dim, IterationSpace
from graphconv.engines.triton.kernel_params import TmaTiling
from graphconv.engines.triton.tiles import require_tensor_cores
from graphconv.errors import UnsupportedError
from graphconv.graph import PackedDesc, TensorDesc
from graphconv.graph.tensor import FULL_ALIGNMENT

type BoxShape = tuple[int, ...]

# The hardware's limits on `boxDim` and `elementStrides`.
_MAX_BOX_DIM, _MAX_ELEMENT_STRIDE = 256, 8
# A tap count up to this is a compile-time constant. A larger filter may be an image (see
# `WgradAsFpropRewrite`), whose size must not cause a compilation.
_MAX_CONSTANT_TAP_COUNT = 5


class TmaAxis(NamedTuple):
    """An axis that boxes tile, and the input positions that it reads: see `TmaTiling`."""

    output_dim: Dim
    input_size: int
    input_stride: int
    tap_count: int = 1
    output_step: int = 1
    tap_step: int = 0
    origin: int = 0
    phase_count: int = 1

    @classmethod
    def from_dim(cls, dim: Dim, slot: int) -> "TmaAxis":
        """Return the axis along which index i reads position i of the tensor in `slot`."""
        return cls(dim, dim.size, dim.strides[slot])


def require_tma(gemm: ImplicitGemm, axes: Sequence[TmaAxis], device: Device) -> None:
    problem = gemm.problem
    require_tensor_cores(problem, device)
    if device.capability < 90:
        raise UnsupportedError(
            f"the TMA kernels require sm_90 or later, got sm_{device.capability}"
        )
    if problem.groups > 1:
        raise UnsupportedError(f"the TMA kernels require groups=1, got groups={problem.groups}")
    if gemm.make_iteration_space().use_int64_offsets:
        raise UnsupportedError(
            "the TMA kernels require 32-bit offsets, but this problem needs 64-bit offsets"
        )
    if any(axis.output_step > _MAX_ELEMENT_STRIDE for axis in axes):
        raise UnsupportedError(
            f"the TMA kernels require stride <= {_MAX_ELEMENT_STRIDE}, got stride={problem.stride}"
        )


def require_tma_layout(tensor: TensorDesc, axes: Sequence[TmaAxis], channel_stride: int) -> None:
    if channel_stride != 1:
        raise UnsupportedError(
            f"the TMA kernels require a channel stride of 1, got strides={tensor.strides}"
        )
    if isinstance(tensor, PackedDesc):
        raise UnsupportedError("the TMA kernels do not support packed channels")
    if tensor.alignment < FULL_ALIGNMENT:
        raise UnsupportedError(
            f"the TMA kernels require alignment={FULL_ALIGNMENT}, got alignment={tensor.alignment}"
        )
    strides = (axis.input_stride * tensor.dtype.itemsize for axis in axes if axis.input_size > 1)
    if any(stride <= 0 or stride % FULL_ALIGNMENT for stride in strides):
        raise UnsupportedError(
            "the TMA kernels require outer strides that are positive multiples of "
            f"{FULL_ALIGNMENT} bytes, got strides={tensor.strides} with dtype={tensor.dtype}"
        )


def make_tensor_map(
    pointer: PointerArg,
    axes: Sequence[TmaAxis],
    box_shape: BoxShape,
    channel_count: int,
    box_channels: int,
) -> TensorMapArg:
    # The stride of an axis of size 1 is unused, but the hardware requires a valid one.
    strides = (axis.input_stride if axis.input_size > 1 else FULL_ALIGNMENT for axis in axes)
    return TensorMapArg(
        pointer,
        block_shape=(*(1 for _ in box_shape[1:]), math.prod(box_shape), box_channels),
        box_shape=box_shape,
        shape=(*(axis.input_size for axis in axes), channel_count),
        strides=(*strides, 1),
        element_strides=(*(axis.output_step for axis in axes), 1),
    )


def iter_box_shapes(axes: Sequence[TmaAxis], box_size: int) -> Iterator[BoxShape]:
    """Yield every shape of `box_size` positions that the hardware supports."""
    sizes = [[1 << n for n in range(9) if axis.output_step << n <= _MAX_BOX_DIM] for axis in axes]
    shapes = ((box_size // math.prod(inner), *inner) for inner in itertools.product(*sizes[1:]))
    return (shape for shape in shapes if shape[0] in sizes[0])


def _count_boxes_per_axis(axes: Sequence[TmaAxis], box_shape: BoxShape) -> list[int]:
    """Return the box counts of one stride phase."""
    return [
        -(-axis.output_dim.size // (size * axis.phase_count))
        for axis, size in zip(axes, box_shape, strict=True)
    ]


def count_boxes(axes: Sequence[TmaAxis], box_shape: BoxShape) -> int:
    boxes_per_phase = math.prod(_count_boxes_per_axis(axes, box_shape))
    return boxes_per_phase * math.prod(axis.phase_count for axis in axes)


def make_tma_tiling(
    space: IterationSpace, axes: Sequence[TmaAxis], box_shape: BoxShape
) -> TmaTiling:
    dims, _, _, tap_counts, output_steps, tap_steps, origins, phase_counts = zip(*axes, strict=True)
    return TmaTiling(
        box_shape=tuple(map(space.make_int, box_shape)) if len(box_shape) > 1 else box_shape,
        tap_counts=tuple(
            count if count <= _MAX_CONSTANT_TAP_COUNT else space.make_int(count)
            for count in tap_counts
        ),
        box_counts=tuple(map(space.make_int, _count_boxes_per_axis(axes, box_shape))),
        output_sizes=tuple(map(space.make_size, dims)),
        output_steps=output_steps,
        tap_steps=tap_steps,
        origins=origins,
        phase_counts=phase_counts,
    )
