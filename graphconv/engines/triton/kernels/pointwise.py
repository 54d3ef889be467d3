"""A standalone epilogue. This kernel also copies, transposes, pads and reduces split-K slices."""

import triton
import triton.language as tl

from graphconv.engines.triton.kernel_params import EpilogueParams, KernelSettings, TensorView
from graphconv.engines.triton.kernels.dependent_launch import wait_for_previous_kernel
from graphconv.engines.triton.kernels.epilogue import (
    apply_epilogue,
    compute_pointers,
    load_operands,
    store_output,
)
from graphconv.engines.triton.kernels.indexing import divide_index, get_cta_index, unravel_index

# The number of slice loads that each thread keeps in flight.
_UNROLL_FACTOR = tl.constexpr(8)


@triton.jit
def pointwise(
    settings: KernelSettings,
    row_sizes: tl.tuple,
    column_count: tl.tensor,
    source: TensorView,
    source_row_limits: tl.tuple,
    source_column_count: tl.tensor,
    slice_count: tl.tensor,
    slice_stride: tl.tensor,
    epilogue: EpilogueParams,
    BLOCK_SLICES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Apply the epilogue to one tile of `source`.

    The source reads as zero past `source_column_count`, and past the (axis, size) pairs of
    `source_row_limits`. Unless `slice_count` is None, its slices are summed in a fixed order.
    """
    row_tile, column_tile = divide_index(
        get_cta_index(settings), tl.cdiv(column_count, BLOCK_COLUMNS)
    )
    row = unravel_index(row_tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None], row_sizes)
    column = column_tile * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    row_mask, column_mask = row[0] < row_sizes[0], column < column_count
    source_mask = row_mask
    for index in tl.static_range(len(source_row_limits)):
        source_mask = source_mask & (row[source_row_limits[index][0]] < source_row_limits[index][1])
    pointers, mask = compute_pointers(
        source, row, column, source_mask, column < source_column_count
    )

    wait_for_previous_kernel(settings)
    operands = load_operands(epilogue, row, column, row_mask, column_mask)
    if slice_count is None:
        value = tl.load(pointers, mask, other=0.0)
    else:
        accumulator = tl.zeros((BLOCK_SLICES, BLOCK_ROWS, BLOCK_COLUMNS), pointers.dtype.element_ty)
        for start in tl.range(0, slice_count, _UNROLL_FACTOR * BLOCK_SLICES):
            for step in tl.static_range(_UNROLL_FACTOR):
                k_slice = start + step * BLOCK_SLICES + tl.arange(0, BLOCK_SLICES)[:, None, None]
                accumulator += tl.load(
                    pointers + k_slice * slice_stride, mask & (k_slice < slice_count), other=0.0
                )
        value = tl.sum(accumulator, 0)
    result = apply_epilogue(epilogue, value, operands)
    store_output(epilogue.output, result, row, column, row_mask, column_mask)
