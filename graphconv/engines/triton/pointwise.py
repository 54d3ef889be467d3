"""The arguments and launch configuration of the pointwise kernel."""

from collections.abc import Sequence

from graphconv.devices import Device
from graphconv.engines.triton.arguments import Kernel
from graphconv.engines.triton.iteration_space import Dim, IterationSpace, count_elements, merge_dims
from graphconv.engines.triton.prefetch import plan_streaming_prefetches
from graphconv.graph import DType, EpilogueOp, TensorDesc

# Elements per CTA: 16 per thread, or 4 if a thread also loops over split-K slices.
_TILE_SIZE, _REDUCTION_TILE_SIZE = 2048, 512
# Above this slice count a CTA reduces 8 slices in parallel, and above four times as many, 32.
MAX_SERIAL_SLICES = 16


def ceil_to_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def select_block_size(size: int, choices: Sequence[int]) -> int:
    """Return the first of `choices` that pads `size` only slightly, or else the last one."""
    if size <= choices[-1]:
        return ceil_to_power_of_two(size)
    return next((block for block in choices if -size % block <= size // 7), choices[-1])


def build_pointwise_kernel(
    device: Device,
    tensors: Sequence[TensorDesc],
    steps: Sequence[EpilogueOp] = (),
    dtype: DType = DType.FLOAT32,
    slice_count: int | None = None,
) -> Kernel:
    """Return the kernel that applies `steps` to a source tensor, computing in `dtype`.

    `tensors` are the source, the operands of `steps` and the output. Where the source is smaller
    than the output, it is padded with zeros. With `slice_count`, that many dense sources are
    consecutive in memory, and the kernel sums them first.
    """
    source, output = tensors[0], tensors[-1]
    dims = [
        Dim(size, tuple(tensor.strides[axis] for tensor in tensors), source.shape[axis] < size)
        for axis, size in enumerate(output.shape)
    ]
    limits = {id(dim): size for dim, size in zip(dims, source.shape, strict=True) if dim.is_fixed}
    *row_dims, column_dim = merge_dims([dims[axis] for axis in output.order])
    # The source's innermost axis comes next, so that a transposition accesses whole cache lines.
    row_dims = sorted(row_dims, key=lambda d: d.strides[0] == 1) or [Dim(1, (0,) * len(tensors))]
    space = IterationSpace(tensors, [*row_dims, column_dim], output.size * (slice_count or 1))

    block_slices = _select_block_slices(slice_count or 0)
    tile_size = _REDUCTION_TILE_SIZE // block_slices if slice_count else _TILE_SIZE
    if count_elements(row_dims) == 1:
        block_columns = tile_size
    else:
        block_columns = select_block_size(
            column_dim.size, (64, 32) if row_dims[-1].strides[0] == 1 else (128, 64, 32)
        )
    block_columns = min(block_columns, tile_size)
    block_rows = tile_size // block_columns
    cta_count = -(-count_elements(row_dims) // block_rows) * -(-column_dim.size // block_columns)
    source_column_dim = Dim(limits.get(id(column_dim), column_dim.size), column_dim.strides)
    prefetches = () if slice_count else plan_streaming_prefetches(tensors[:-1], device, cta_count)
    arguments = (
        space.make_settings(device, prefetches),
        tuple(map(space.make_size, row_dims)),
        space.make_size(column_dim),
        space.make_view(0, (), row_dims, column_dim, is_full_tile=True),
        tuple((i, space.make_int(limits[id(d)])) for i, d in enumerate(row_dims) if d.is_fixed),
        space.make_size(source_column_dim),
        slice_count and space.make_int(slice_count),
        space.make_int(source.size, 4) if slice_count else 0,
        space.make_epilogue(steps, dtype, (), row_dims, column_dim),
        block_slices,
        block_rows,
        block_columns,
    )
    return Kernel("pointwise", arguments, cta_count)


def _select_block_slices(slice_count: int) -> int:
    """A small output with many slices leaves the GPU idle, unless threads divide the slices too."""
    if slice_count <= MAX_SERIAL_SLICES:
        return 1
    return 8 if slice_count <= 4 * MAX_SERIAL_SLICES else 32
