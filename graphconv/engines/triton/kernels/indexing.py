"""Index arithmetic that all kernels share. A multi-axis index is a tuple, outermost axis first."""

from typing import Any

import triton
import triton.language as tl

from graphconv.engines.triton.kernel_params import GemmParams, KernelSettings, WindowParams
from graphconv.engines.triton.kernels.access import is_packed, load_tile


@triton.jit
def get_cta_index(settings: KernelSettings) -> Any:
    index = tl.program_id(0)
    if settings.use_int64_offsets:
        index = index.to(tl.int64)
    return index


@triton.jit
def divide_index(index: tl.tensor, size: tl.tensor) -> Any:
    """Return `divmod(index, size)` for nonnegative operands. Unsigned division is cheaper."""
    if index.dtype == tl.int32:
        dividend, divisor = index.to(tl.uint32), tl.cast(size, tl.uint32)
        return (dividend // divisor).to(tl.int32), (dividend % divisor).to(tl.int32)
    else:
        return index // size, index % size


@triton.jit
def unravel_index(flat_index: tl.tensor, sizes: tl.tuple) -> Any:
    """Return one index per axis. Past the end, only the outermost index is out of range."""
    outermost, index = unravel_inner_axes(flat_index, sizes[1:])
    return (outermost,) + index


@triton.jit
def unravel_inner_axes(flat_index: tl.tensor, sizes: tl.tuple) -> Any:
    """Return the quotient of `flat_index` by all `sizes`, and the indices along those axes."""
    index = ()
    for axis in tl.static_range(len(sizes) - 1, -1, -1):
        flat_index, remainder = divide_index(flat_index, sizes[axis])
        index = (remainder,) + index
    return flat_index, index


@triton.jit
def multiply_sizes(sizes: tl.tuple) -> Any:
    product = sizes[0]
    for axis in tl.static_range(1, len(sizes)):
        product = product * sizes[axis]
    return product


@triton.jit
def get_slice_range(step_count: tl.tensor, k_slice: tl.tensor, slice_count: tl.tensor) -> Any:
    """Return the start and the end of the steps that belong to one split-K slice."""
    step_count += tl.zeros_like(k_slice)
    slice_size = tl.cdiv(step_count, slice_count)
    return k_slice * slice_size, tl.minimum(k_slice * slice_size + slice_size, step_count)


@triton.jit
def compute_offset(index: tl.tuple, strides: tl.tuple) -> Any:
    """Return the offset of `index`. Trailing indices that have no stride are ignored."""
    offset = compute_axis_offset(index[0], strides[0])
    for axis in tl.static_range(1, len(strides)):
        offset = offset + compute_axis_offset(index[axis], strides[axis])
    return offset


@triton.jit
def compute_axis_offset(index: tl.tensor, stride: tl.tensor) -> Any:
    """Return the offset along one axis, whose `stride` is an integer or a PackedStride."""
    if is_packed(stride):
        return index // stride.lanes * stride.block_stride + index % stride.lanes
    else:
        return index * stride


@triton.jit
def decode_float8(values: tl.tensor) -> Any:
    """Convert float8 e4m3 bytes to float16, which is exact. Other dtypes are returned unchanged."""
    if values.dtype == tl.uint8:
        bits = values.to(tl.uint16)
        magnitude = bits & 0x7F
        half = tl.where(magnitude == 0x7F, 0x7E00, (magnitude << 7) | ((bits & 0x80) << 8))
        return half.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    else:
        return values


@triton.jit
def gather_a(
    problem: GemmParams, pointers: tl.tensor, m_index: tl.tuple, k_index: tl.tuple, mask: tl.tensor
) -> Any:
    """Load A, with zeros in the padding. `pointers` already include the offset of `m_index`."""
    pointers = pointers + compute_offset(k_index, problem.a_k_strides)
    for axis in tl.static_range(problem.window_count):
        pointers, mask = _apply_window(problem.windows[axis], pointers, m_index, k_index, mask)
    if len(k_index[len(k_index) - 1].shape) == 0:
        return decode_float8(tl.load(pointers, mask, other=0.0))
    else:
        return decode_float8(load_tile(pointers, mask, problem.a_k_strides[len(k_index) - 1], 0.0))


@triton.jit
def _apply_window(
    window: WindowParams, pointers: tl.tensor, m_index: tl.tuple, k_index: tl.tuple, mask: tl.tensor
) -> Any:
    position = m_index[window.m_axis] * window.m_step + window.origin
    position = position + k_index[window.k_axis] * window.k_step
    if window.divisor > 1:
        mask = mask & (position % window.divisor == 0)
        position = position // window.divisor
        pointers = pointers + position * window.input_stride
    return pointers, mask & is_in_bounds(position, window.input_size)


@triton.jit
def make_true_mask() -> Any:
    """Return a constant mask, which the compiler eliminates."""
    return tl.full((1, 1), 1, tl.int1)


@triton.jit
def is_in_bounds(position: tl.tensor, size: tl.tensor) -> Any:
    if position.dtype == tl.int32:
        return position.to(tl.uint32) < tl.cast(size, tl.uint32)
    else:
        return (position >= 0) & (position < size)
