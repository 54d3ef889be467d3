"""Any convolution as an implicit GEMM on tensor cores, which gathers A with masked loads."""

from typing import Any

import triton
import triton.language as tl

from graphconv.engines.triton.kernel_params import (
    EpilogueParams,
    GemmParams,
    KernelSettings,
    MainloopConfig,
    TileConfig,
)
from graphconv.engines.triton.kernels.dependent_launch import wait_for_previous_kernel
from graphconv.engines.triton.kernels.epilogue import apply_epilogue, load_operands, store_output
from graphconv.engines.triton.kernels.indexing import (
    compute_offset,
    decode_float8,
    divide_index,
    gather_a,
    get_cta_index,
    get_slice_range,
    make_true_mask,
    multiply_sizes,
    unravel_index,
    unravel_inner_axes,
)
from graphconv.engines.triton.kernels.mma import create_accumulator, has_nonfinite, multiply_add


@triton.jit
def gemm(
    settings: KernelSettings,
    problem: GemmParams,
    epilogue: EpilogueParams,
    slice_count: tl.tensor,
    tile: TileConfig,
    mainloop: MainloopConfig,
) -> None:
    """Compute one tile of one group, for one split-K slice.

    Adjacent CTAs read the same rows of A, which therefore hit in L2. The slice is the first row
    index of the epilogue's views.
    """
    cta, n_tile = divide_index(get_cta_index(settings), tl.cdiv(problem.n_size, tile.n))
    cta, outer_index = unravel_inner_axes(cta, problem.outer_sizes)
    m_tile, k_slice = divide_index(cta, slice_count)
    m = m_tile * tile.m + tl.arange(0, tile.m)[:, None]
    n = n_tile * tile.n + tl.arange(0, tile.n)[None, :]
    m_mask, n_mask = m < multiply_sizes(problem.m_sizes), n < problem.n_size
    output_row = (k_slice,) + outer_index + unravel_index(m, problem.m_sizes)
    a_mask, b_mask = m_mask, n_mask
    if mainloop.clamp_m_index:  # Clamp the M index to M - 1, so mainloop loads need no row mask.
        m, a_mask = tl.minimum(m, multiply_sizes(problem.m_sizes) - 1), make_true_mask()
    if mainloop.is_n_divisible:
        b_mask = make_true_mask()
    m_index = outer_index + unravel_index(m, problem.m_sizes)
    a_pointers = problem.a + compute_offset(m_index, problem.a_m_strides)
    b_pointers = (
        problem.b + compute_offset(m_index, problem.b_outer_strides) + n * problem.b_n_stride
    )
    inputs = (a_pointers, a_mask, b_pointers, b_mask, m_index)

    wait_for_previous_kernel(settings)
    if tile.preload_operands:
        operands = load_operands(epilogue, output_row, n, m_mask, n_mask)
    accumulator = _run_mainloop(problem, tile, mainloop, inputs, k_slice, slice_count, False)
    if a_pointers.dtype.element_ty == tl.float32:
        if has_nonfinite(accumulator):
            accumulator = _run_mainloop(problem, tile, mainloop, inputs, k_slice, slice_count, True)
    if not tile.preload_operands:
        operands = load_operands(epilogue, output_row, n, m_mask, n_mask)
    result = apply_epilogue(epilogue, accumulator, operands)
    store_output(epilogue.output, result, output_row, n, m_mask, n_mask)


@triton.jit
def _run_mainloop(
    problem: GemmParams,
    tile: TileConfig,
    mainloop: MainloopConfig,
    inputs: tl.tuple,
    k_slice: tl.tensor,
    slice_count: tl.tensor,
    IS_RETRY: tl.constexpr,
) -> Any:
    accumulator = create_accumulator(tile)
    if mainloop.is_single_step:
        accumulator = _run_k_step(
            problem, tile, mainloop, inputs, tl.zeros_like(k_slice), accumulator, IS_RETRY
        )
    else:
        start, end = get_slice_range(
            _count_k_steps(problem.k_sizes, tile, mainloop), k_slice, slice_count
        )
        for step in tl.range(start, end, num_stages=1 if IS_RETRY else None):
            accumulator = _run_k_step(problem, tile, mainloop, inputs, step, accumulator, IS_RETRY)
    return accumulator


@triton.jit
def _count_k_steps(k_sizes: tl.tuple, tile: TileConfig, mainloop: MainloopConfig) -> Any:
    if mainloop.flatten_k:
        return tl.cdiv(multiply_sizes(k_sizes), tile.k)
    else:
        return (
            multiply_sizes(k_sizes)
            // k_sizes[len(k_sizes) - 1]
            * tl.cdiv(k_sizes[len(k_sizes) - 1], tile.k)
        )


@triton.jit
def _compute_k_index(
    k_sizes: tl.tuple, tile: TileConfig, mainloop: MainloopConfig, step: tl.tensor, lane: tl.tensor
) -> Any:
    """Return the K index of one step, and its mask.

    With `flatten_k`, a step spans several filter taps, so a small channel count wastes no work.
    Otherwise a step stays within one tap, whose index and bounds are computed once, not per lane.
    """
    if mainloop.flatten_k or len(k_sizes) == 1:
        k_index = unravel_index(step * tile.k + lane, k_sizes)
    else:
        tap, channel_tile = divide_index(step, tl.cdiv(k_sizes[len(k_sizes) - 1], tile.k))
        k_index = unravel_index(tap, k_sizes[:-1]) + (channel_tile * tile.k + lane,)
    if mainloop.is_k_divisible:
        return k_index, make_true_mask()
    else:
        return k_index, k_index[0] < k_sizes[0]


@triton.jit
def _run_k_step(
    problem: GemmParams,
    tile: TileConfig,
    mainloop: MainloopConfig,
    inputs: tl.tuple,
    step: tl.tensor,
    accumulator: tl.tensor,
    IS_RETRY: tl.constexpr,
) -> Any:
    a_pointers, a_mask, b_pointers, b_mask, m_index = inputs
    k_index, k_mask = _compute_k_index(
        problem.k_sizes, tile, mainloop, step, tl.arange(0, tile.k)[None, :]
    )
    a = gather_a(problem, a_pointers, m_index, k_index, a_mask & k_mask)
    k_index, k_mask = _compute_k_index(
        problem.k_sizes, tile, mainloop, step, tl.arange(0, tile.k)[:, None]
    )
    b = tl.load(
        b_pointers + compute_offset(k_index, problem.b_k_strides), b_mask & k_mask, other=0.0
    )
    return multiply_add(a, decode_float8(b), accumulator, tile, IS_RETRY)
