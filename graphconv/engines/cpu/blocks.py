"""Partitioning a correlation into blocks of bounded size."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphconv.engines.cpu.correlation import Correlation, CorrelationAxis
from graphconv.graph.tensor import Shape

type Slices = tuple[slice, ...]

# The size of an array that stays in the CPU's cache, and of the largest copy of an input.
CACHE_ELEMENTS = 1 << 18
MAX_COPY_ELEMENTS = 1 << 21


class BlockLimits(NamedTuple):
    """The constraints on the size of a block.

    Attributes:
        window_elements: The maximum number of elements of x, counted once per tap that reads them.
        accumulator_elements: The maximum number of outputs.
        reduction_size: The maximum GEMM K.
        preferred_groups: The group count below which other dimensions are split first.
        preferred_output_shape: The sizes below which other output axes are split first.
        packing_ratio: The size of the packed filter, relative to that of the filter.
    """

    window_elements: int
    accumulator_elements: int
    reduction_size: int
    preferred_groups: int = 1
    preferred_output_shape: Shape = ()
    packing_ratio: int = 1


class BlockShape(NamedTuple):
    """The size of a block along each index of a correlation."""

    groups: int
    filters: int
    output_shape: Shape  # [b, *o]
    reduction_shape: Shape  # [c, *t]

    def get_patch_size(self, axes: Sequence[CorrelationAxis]) -> int:
        """Return the number of elements in the region of x that the block spans."""
        spans = map(CorrelationAxis.get_span, axes, self.output_shape[1:], self.reduction_shape[1:])
        return self.groups * self.output_shape[0] * self.reduction_shape[0] * math.prod(spans)


def get_full_block(correlation: Correlation) -> BlockShape:
    """Return the block that covers the entire correlation."""
    groups, batch, filters, *outputs = correlation.y.shape
    return BlockShape(groups, filters, (batch, *outputs), correlation.w.shape[2:])


def count_blocks(correlation: Correlation, block: BlockShape) -> int:
    """Return the number of blocks that cover y."""
    steps = (block.groups, block.output_shape[0], block.filters, *block.output_shape[1:])
    return math.prod(
        -(-size // step) for size, step in zip(correlation.y.shape, steps, strict=True)
    )


def choose_block(correlation: Correlation, limits: BlockLimits) -> BlockShape:
    """Return a large block that satisfies `limits`."""
    block = get_full_block(correlation)
    if not all(block.reduction_shape):
        block = block._replace(reduction_shape=(1,) * len(block.reduction_shape))
    while smaller_block := _split_block(block, correlation.axes, limits):
        block = smaller_block
    return block


def _split_block(
    block: BlockShape, axes: Sequence[CorrelationAxis], limits: BlockLimits
) -> BlockShape | None:
    """Halve the dimension that is cheapest to split, or return None if `block` fits `limits`."""
    groups, filters = block.groups, block.filters
    output_size, reduction_size = math.prod(block.output_shape), math.prod(block.reduction_shape)
    if reduction_size > limits.reduction_size:
        return block._replace(reduction_shape=_split_outermost_axis(block.reduction_shape))
    # Splitting the longer dimension of a matrix repeats the least work.
    if groups * output_size * reduction_size > limits.window_elements:
        dimension = (
            "output" if output_size > 1 and output_size * 4 > reduction_size else "reduction"
        )
    elif block.get_patch_size(axes) > MAX_COPY_ELEMENTS:
        # Strides and dilations leave gaps, so dimensions are compared by the region that they span.
        ones = (1,) * len(block.output_shape)
        output_span = block._replace(reduction_shape=ones).get_patch_size(axes)
        reduction_span = block._replace(output_shape=ones).get_patch_size(axes)
        dimension = "output" if output_span > reduction_span else "reduction"
    elif groups * filters * output_size > limits.accumulator_elements:
        dimension = "output" if output_size > 1 and output_size * 4 > filters else "filters"
    elif groups * filters * reduction_size > max(MAX_COPY_ELEMENTS // limits.packing_ratio, 1):
        dimension = "reduction" if reduction_size > filters else "filters"
    else:
        return None
    if groups > limits.preferred_groups or output_size * reduction_size * filters == 1:
        return block._replace(groups=_ceil_half(groups))
    if dimension == "filters" or output_size * reduction_size == 1:
        return block._replace(filters=_ceil_half(filters))
    if dimension == "output":
        return block._replace(
            output_shape=_split_outermost_axis(block.output_shape, limits.preferred_output_shape)
        )
    return block._replace(reduction_shape=_split_outermost_axis(block.reduction_shape))


def _ceil_half(size: int) -> int:
    return (size + 1) // 2


def _split_outermost_axis(shape: Shape, preferred: Shape = ()) -> Shape:
    """Halve one axis. Inner axes are split last, because long contiguous runs copy fastest."""
    splittable = [axis for axis, size in enumerate(shape) if size > 1]
    oversized = (
        axis for axis in splittable if axis >= len(preferred) or shape[axis] > preferred[axis]
    )
    axis = next(oversized, splittable[0])
    return (*shape[:axis], _ceil_half(shape[axis]), *shape[axis + 1 :])


def iter_slices(shape: Shape, block_shape: Shape) -> Iterator[Slices]:
    """Yield the slices of each block of `shape`."""
    return itertools.product(*map(_list_axis_slices, shape, block_shape))


def _list_axis_slices(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]
