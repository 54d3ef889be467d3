"""Any convolution, one K index at a time and without tensor cores. This is the fallback kernel."""

import triton
import triton.language as tl

from graphconv.engines.triton.kernel_params import EpilogueParams, GemmParams, KernelSettings
from graphconv.engines.triton.kernels.dependent_launch import wait_for_previous_kernel
from graphconv.engines.triton.kernels.epilogue import (
    apply_epilogue,
    get_triton_dtype,
    load_operands,
    store_output,
)
from graphconv.engines.triton.kernels.indexing import (
    compute_offset,
    decode_float8,
    divide_index,
    gather_a,
    get_cta_index,
    get_slice_range,
    multiply_sizes,
    unravel_index,
    unravel_inner_axes,
)


@triton.jit
def direct(
    settings: KernelSettings,
    problem: GemmParams,
    epilogue: EpilogueParams,
    slice_count: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ACCUMULATOR_DTYPE: tl.constexpr,
) -> None:
    """Compute one tile for one split-K slice.

    The tile's columns span groups, so that depthwise layers fill it. The slice is the first row
    index of the epilogue's views.
    """
    channel_count = problem.outer_sizes[0] * problem.n_size
    cta, n_tile = divide_index(get_cta_index(settings), tl.cdiv(channel_count, BLOCK_N))
    cta, k_slice = divide_index(cta, slice_count)
    m_tile, phase = unravel_inner_axes(cta, problem.outer_sizes[1:])
    channel = n_tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    group, n = divide_index(channel, problem.n_size)
    m = unravel_index(m_tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], problem.m_sizes)
    m_index = (group,) + phase + m
    m_mask, n_mask = m[0] < problem.m_sizes[0], channel < channel_count
    a_pointers = problem.a + compute_offset(m_index, problem.a_m_strides)
    b_pointers = (
        problem.b + compute_offset(m_index, problem.b_outer_strides) + n * problem.b_n_stride
    )
    start, end = get_slice_range(multiply_sizes(problem.k_sizes), k_slice, slice_count)

    wait_for_previous_kernel(settings)
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), get_triton_dtype(ACCUMULATOR_DTYPE))
    for k in tl.range(start, end):
        k_index = unravel_index(k, problem.k_sizes)
        a = gather_a(problem, a_pointers, m_index, k_index, m_mask & n_mask)
        b = decode_float8(
            tl.load(b_pointers + compute_offset(k_index, problem.b_k_strides), n_mask, other=0.0)
        )
        accumulator += a.to(accumulator.dtype) * b.to(accumulator.dtype)
    output_row = (k_slice, tl.zeros_like(k_slice)) + m_index[1:]
    operands = load_operands(epilogue, output_row, channel, m_mask, n_mask)
    result = apply_epilogue(epilogue, accumulator, operands)
    store_output(epilogue.output, result, output_row, channel, m_mask, n_mask)
