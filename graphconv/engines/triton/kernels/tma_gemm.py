"""An implicit GEMM that loads its tiles with the Tensor Memory Accelerator (TMA, sm_90 and later).

The M rows of a tile are a TMA box of images x spatial positions. Each filter tap loads that box at
its own offset, and the hardware fills the padding with zeros, so the mainloop needs no pointer
arithmetic and no masks.
"""

from typing import Any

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
    decode_float8,
    divide_index,
    get_slice_range,
    make_true_mask,
    multiply_sizes,
    unravel_index,
    unravel_inner_axes,
)
from graphconv.engines.triton.kernels.mma import create_accumulator, has_nonfinite, multiply_add
from graphconv.engines.triton.kernels.tma_tiling import (
    compute_box_start,
    compute_input_position,
    get_phase_taps,
    offset_within_phase,
)


@triton.jit
def tma_gemm(
    settings: KernelSettings,
    a_map: tl.tensor,
    b_map: tl.tensor,
    tiling: TmaTiling,
    channel_count: tl.tensor,
    n_size: tl.tensor,
    epilogue: EpilogueParams,
    slice_count: tl.tensor,
    tile: TileConfig,
    PERSISTENT: tl.constexpr,
) -> None:
    """Compute one tile for one split-K slice, or many tiles if PERSISTENT.

    A persistent CTA overlaps the loads of each tile with the epilogue of the previous one.
    """
    wait_for_previous_kernel(settings)
    if PERSISTENT:
        tile_count = multiply_sizes(tiling.box_counts) * tl.cdiv(n_size, tile.n)
        for index in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), flatten=True):
            _compute_tile(
                index, a_map, b_map, tiling, channel_count, n_size, epilogue, 1, tile, True
            )
    else:
        index = tl.program_id(0)
        _compute_tile(
            index, a_map, b_map, tiling, channel_count, n_size, epilogue, slice_count, tile, False
        )


@triton.jit
def _compute_tile(
    tile_index: tl.tensor,
    a_map: tl.tensor,
    b_map: tl.tensor,
    tiling: TmaTiling,
    channel_count: tl.tensor,
    n_size: tl.tensor,
    epilogue: EpilogueParams,
    slice_count: tl.tensor,
    tile: TileConfig,
    PERSISTENT: tl.constexpr,
) -> None:
    index, n_tile = divide_index(tile_index, tl.cdiv(n_size, tile.n))
    index, k_slice = divide_index(index, slice_count)
    index, phase = unravel_inner_axes(index, tiling.phase_counts)
    box_start = offset_within_phase(
        phase, compute_box_start(unravel_index(index, tiling.box_counts), tiling), tiling
    )
    if tile.preload_operands:
        output_row, n, m_mask = _compute_output_index(k_slice, box_start, n_tile, tiling, tile)
        operands = load_operands(epilogue, output_row, n, m_mask, n < n_size)

    work = (box_start, n_tile, phase, channel_count, k_slice)
    accumulator = _run_mainloop(a_map, b_map, tiling, tile, *work, slice_count, PERSISTENT, False)
    if a_map.dtype == tl.float32:
        if has_nonfinite(accumulator):
            accumulator = _run_mainloop(
                a_map, b_map, tiling, tile, *work, slice_count, PERSISTENT, True
            )

    if not tile.preload_operands:
        output_row, n, m_mask = _compute_output_index(k_slice, box_start, n_tile, tiling, tile)
        operands = load_operands(epilogue, output_row, n, m_mask, n < n_size)
    result = apply_epilogue(epilogue, accumulator, operands)
    store_output(epilogue.output, result, output_row, n, m_mask, n < n_size)


@triton.jit
def _run_mainloop(
    a_map: tl.tensor,
    b_map: tl.tensor,
    tiling: TmaTiling,
    tile: TileConfig,
    box_start: tl.tuple,
    n_tile: tl.tensor,
    phase: tl.tuple,
    channel_count: tl.tensor,
    k_slice: tl.tensor,
    slice_count: tl.tensor,
    PERSISTENT: tl.constexpr,
    IS_RETRY: tl.constexpr,
) -> Any:
    first_tap, tap_counts = get_phase_taps(phase, tiling)
    start, end = 0, tl.cdiv(channel_count, tile.k) * multiply_sizes(tap_counts)
    if not PERSISTENT:
        start, end = get_slice_range(end, k_slice, slice_count)
    accumulator = create_accumulator(tile)
    for step in tl.range(start, end, num_stages=1 if IS_RETRY else None):
        # With the taps innermost, most divisors are compile-time constants.
        channel_tile, tap = unravel_inner_axes(step, [tl.maximum(count, 1) for count in tap_counts])
        tap = offset_within_phase(first_tap, tap, tiling)
        coordinates = compute_input_position(box_start, tap, tiling) + (channel_tile * tile.k,)
        a = a_map.load(coordinates).reshape(tile.m, tile.k)
        b = _load_b(b_map, tap[1:], channel_tile, n_tile, tiling, tile)
        accumulator = multiply_add(decode_float8(a), b, accumulator, tile, IS_RETRY)
    return accumulator


@triton.jit
def _load_b(
    b_map: tl.tensor,
    tap: tl.tuple,
    channel_tile: tl.tensor,
    n_tile: tl.tensor,
    tiling: TmaTiling,
    tile: TileConfig,
) -> Any:
    """Load a K x N tile. The axes of `b_map` are the taps, followed by K and N in memory order."""
    if not tiling.b_has_tap_axes:
        tap = ()
    if tiling.b_has_n_innermost:
        b = b_map.load(tap + (channel_tile * tile.k, n_tile * tile.n))
        return decode_float8(b.reshape(tile.k, tile.n))
    else:
        b = b_map.load(tap + (n_tile * tile.n, channel_tile * tile.k))
        return decode_float8(b.reshape(tile.n, tile.k)).T


@triton.jit
def _compute_output_index(
    k_slice: tl.tensor, box_start: tl.tuple, n_tile: tl.tensor, tiling: TmaTiling, tile: TileConfig
) -> Any:
    """Return the epilogue's row index, column index and row mask."""
    m_index = offset_within_phase(
        box_start, unravel_index(tl.arange(0, tile.m)[:, None], tiling.box_shape), tiling
    )
    m_mask = make_true_mask()
    for axis in tl.static_range(len(m_index)):
        m_mask = m_mask & (m_index[axis] < tiling.output_sizes[axis])
    return (k_slice,) + m_index, n_tile * tile.n + tl.arange(0, tile.n)[None, :], m_mask
