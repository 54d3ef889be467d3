"""The wgrad of a dense filter, with TMA loads (sm_90 and later).

A TMA box of images x spatial positions is one K step. GEMM M runs over the channels of dy, and
GEMM N over the channels of x.
"""

import triton
import triton.language as tl

from graphconv.engines.triton.kernel_params import (
    EpilogueParams,
    KernelSettings,
    TileConfig,
    TmaTiling,
)
from graphconv.engines.triton.kernels.dependent_launch import wait_for_previous_kernel
from graphconv.engines.triton.kernels.epilogue import apply_epilogue, load_operands, store_output
from graphconv.engines.triton.kernels.indexing import (
    divide_index,
    get_slice_range,
    multiply_sizes,
    unravel_index,
    unravel_inner_axes,
)
from graphconv.engines.triton.kernels.mma import create_accumulator, multiply_add
from graphconv.engines.triton.kernels.tma_tiling import compute_box_start, compute_input_position


@triton.jit
def tma_wgrad(
    settings: KernelSettings,
    x_map: tl.tensor,
    dy_map: tl.tensor,
    tiling: TmaTiling,
    m_size: tl.tensor,
    n_size: tl.tensor,
    epilogue: EpilogueParams,
    slice_count: tl.tensor,
    tile: TileConfig,
) -> None:
    """Compute one tile of one filter tap, for one split-K slice."""
    cta, n_tile = divide_index(tl.program_id(0), tl.cdiv(n_size, tile.n))
    cta, m_tile = divide_index(cta, tl.cdiv(m_size, tile.m))
    k_slice, tap = unravel_inner_axes(cta, tiling.tap_counts)
    m_start, n_start = m_tile * tile.m, n_tile * tile.n
    start, end = get_slice_range(multiply_sizes(tiling.box_counts), k_slice, slice_count)
    accumulator = create_accumulator(tile)

    wait_for_previous_kernel(settings)
    for step in tl.range(start, end):
        box_start = compute_box_start(unravel_index(step, tiling.box_counts), tiling)
        dy = dy_map.load(box_start + (m_start,))
        x = x_map.load(compute_input_position(box_start, tap, tiling) + (n_start,))
        dy = dy.reshape(tile.k, tile.m).T
        accumulator = multiply_add(dy, x.reshape(tile.k, tile.n), accumulator, tile, False)

    m = m_start + tl.arange(0, tile.m)[:, None]
    n = n_start + tl.arange(0, tile.n)[None, :]
    output_row = (k_slice,) + tap + (m,)
    operands = load_operands(epilogue, output_row, n, m < m_size, n < n_size)
    result = apply_epilogue(epilogue, accumulator, operands)
    store_output(epilogue.output, result, output_row, n, m < m_size, n < n_size)
