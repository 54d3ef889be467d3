"""Memory layouts of tensors that may be fake, and whose sizes may be symbolic."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from graphconv.cache.keys import MAX_MEMORY_ENTRIES
from graphconv.graph import DType, TensorDesc
from graphconv.graph.formats import DataFormat
from graphconv.graph.tensor import Shape


def get_size_hints(sizes: Sequence[Any]) -> Shape:
    """Return the concrete sizes in the call being traced. Unlike `int`, this adds no guard."""
    hints = (size.node.hint if isinstance(size, torch.SymInt) else None for size in sizes)
    return tuple(int(s if hint is None else hint) for s, hint in zip(sizes, hints, strict=True))


def describe_tensor(tensor: Tensor, argument: str) -> TensorDesc:
    dtype = DType.from_dtype_like(tensor.dtype, argument)
    return TensorDesc(get_size_hints(tensor.shape), dtype, get_size_hints(tensor.stride()))


def get_memory_order(tensor: Tensor) -> Shape:
    """Return the memory order, outermost axis first, of an output whose input is `tensor`."""
    if type(tensor) is Tensor:
        try:
            return _get_cached_memory_order(tensor.shape, tensor.stride())
        except TypeError:
            pass  # Like a subclass, a wrapper of torch.func may have unhashable symbolic sizes.
    return _infer_memory_order(get_size_hints(tensor.shape), get_size_hints(tensor.stride()))


def _infer_memory_order(shape: Shape, strides: Shape) -> Shape:
    desc = TensorDesc(shape, DType.INT8, strides)
    return DataFormat(desc.ndim, is_channels_last=False).infer_memory_order(desc)


_get_cached_memory_order = lru_cache(MAX_MEMORY_ENTRIES)(_infer_memory_order)


def invert_permutation(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def make_dense(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Return `tensor` if it is dense with the memory order `order`, else a copy that is."""
    permuted = tensor.permute(order)
    if permuted.is_contiguous():
        return tensor
    return permuted.contiguous().permute(invert_permutation(order))


def broadcast_per_channel(scale: Tensor | float, ndim: int) -> Tensor | float:
    """Reshape a per-channel tensor to broadcast against N, C, spatial. A scalar is unchanged."""
    return scale.reshape(-1, *[1] * (ndim - 2)) if isinstance(scale, Tensor) else scale
