"""Loads and stores of rows x channels tiles. The channel stride is an integer or a PackedStride."""

from typing import Any

import triton
import triton.language as tl

from graphconv.engines.triton.kernel_params import PackedStride


@triton.constexpr_function
def is_packed(stride: Any) -> bool:
    return isinstance(stride, tuple | tl.tuple)


@triton.jit
def load_tile(pointers: tl.tensor, mask: tl.tensor, stride: tl.tensor, other: tl.constexpr) -> Any:
    if is_packed(stride) and stride.is_scattered and pointers.shape[1] > stride.lanes:
        coalesced, mask = _coalesce_pointers(pointers, mask, stride)
        tile = tl.load(coalesced, mask, other)
        tile = tile.reshape(tile.shape[0], pointers.shape[0], stride.lanes)
        return tile.permute(1, 0, 2).reshape(pointers.shape)
    else:
        return tl.load(pointers, mask, other)


@triton.jit
def store_tile(pointers: tl.tensor, tile: tl.tensor, mask: tl.tensor, stride: tl.tensor) -> None:
    if is_packed(stride) and stride.is_scattered and pointers.shape[1] > stride.lanes:
        pointers, mask = _coalesce_pointers(pointers, mask, stride)
        tile = _to_memory_order(tile, stride)
    tl.store(pointers, tile, mask)


@triton.jit
def _to_memory_order(tile: tl.tensor, stride: PackedStride) -> Any:
    """Reshape `tile` to one row per channel block, with its elements in memory order."""
    block_count: tl.constexpr = tile.shape[1] // stride.lanes
    by_block = tile.reshape(tile.shape[0], block_count, stride.lanes).permute(1, 0, 2)
    return by_block.reshape(block_count, tile.shape[0] * stride.lanes)


@triton.jit
def _coalesce_pointers(pointers: tl.tensor, mask: tl.tensor, stride: PackedStride) -> Any:
    """Return the pointers and the mask in memory order, with vectorization hints.

    Triton loses contiguity and alignment in a reshape, and keeps hints only on the results of
    arithmetic. Both values are therefore recomputed after the reshape.
    """
    mask = _to_memory_order(tl.broadcast_to(mask, pointers.shape), stride)
    starts = _to_memory_order(
        pointers - tl.arange(0, pointers.shape[1])[None, :] % stride.lanes, stride
    )
    lane = tl.arange(0, starts.shape[1])[None, :] % stride.lanes
    alignment: tl.constexpr = stride.vector_width * starts.dtype.element_ty.primitive_bitwidth // 8
    pointers = tl.max_contiguous(
        tl.multiple_of(starts + lane, (1, alignment)), (1, stride.vector_width)
    )
    return pointers, tl.max_constancy(mask & (lane >= 0), (1, stride.vector_width))
