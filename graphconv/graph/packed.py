"""Tensors with a blocked channel layout, such as NCHW4 and NCHW32."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from graphconv.errors import InvalidValueError
from graphconv.graph.tensor import (
    FULL_ALIGNMENT,
    TensorDesc,
    compute_dense_strides,
    get_channels_last_order,
)


@dataclass(frozen=True, slots=True, init=False)
class PackedDesc(TensorDesc):
    """A tensor of shape (N, C, *spatial), stored densely as (N, C / lanes, *spatial, lanes).

    The channel stride of 1 is valid only within a block. Blocks are `block_stride` elements apart.
    """

    lanes: int

    def __init__(
        self, shape: Iterable[int], dtype: Any, lanes: int, alignment: int = FULL_ALIGNMENT
    ) -> None:
        batch_size, channels, *spatial_sizes = shape = tuple(shape)
        if lanes < 2 or lanes.bit_count() != 1:
            raise InvalidValueError(f"lanes is {lanes}, but must be a power of two and at least 2")
        if channels % lanes or channels == lanes:
            raise InvalidValueError(
                f"the channel count is {channels}, but must be a multiple of lanes={lanes} and "
                "greater than lanes"
            )
        _, _, *strides = compute_dense_strides(
            (batch_size, lanes, *spatial_sizes), get_channels_last_order(len(shape))
        )
        strided = TensorDesc(
            shape, dtype, (channels * math.prod(spatial_sizes), 1, *strides)
        ).canonical()
        TensorDesc.__init__(self, shape, dtype, strided.strides, alignment)
        object.__setattr__(self, "lanes", lanes)

    @property
    def block_stride(self) -> int:
        return self.lanes * math.prod(self.shape[2:])

    @property
    def extent(self) -> tuple[int, int]:
        return 0, self.nbytes

    @property
    def may_overlap_itself(self) -> bool:
        return False

    def is_dense_in(self, order: Iterable[int]) -> bool:
        return False

    def canonical(self) -> "PackedDesc":
        return self

    def permuted(self, axes: Sequence[int]) -> NoReturn:
        raise NotImplementedError("a packed tensor cannot be permuted; use to_blocked_view")

    def sliced(self, axis: int, start: int, stop: int, step: int = 1) -> NoReturn:
        raise NotImplementedError("a packed tensor cannot be sliced; use to_blocked_view")

    def to_blocked_view(self, tensor: TensorDesc) -> TensorDesc:
        """View `tensor` as (N, C / lanes, *spatial, lanes).

        `tensor` is either this tensor or an unpacked tensor of the same shape.
        """
        batch_size, channels, *spatial_sizes = tensor.shape
        batch_stride, channel_stride, *spatial_strides = tensor.strides
        block_stride = self.block_stride if tensor is self else self.lanes * channel_stride
        shape = (batch_size, channels // self.lanes, *spatial_sizes, self.lanes)
        strides = (batch_stride, block_stride, *spatial_strides, channel_stride)
        return TensorDesc(shape, tensor.dtype, strides, tensor.alignment)

    def __str__(self) -> str:
        return f"{TensorDesc.__str__(self)}, in blocks of {self.lanes} channels"
