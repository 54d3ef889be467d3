"""The array backend for NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from graphconv.arrays.base import WORKSPACE_ALIGNMENT, ArrayBackend, ArrayLayout, LayoutKey
from graphconv.devices import CPU, Device
from graphconv.errors import InvalidTypeError
from graphconv.graph import TensorDesc


class NumPyBackend(ArrayBackend):
    name = "NumPy"

    def inspect_array(self, array: Any) -> tuple[LayoutKey, int]:
        address, read_only = array.__array_interface__["data"]
        array_type = type(array)
        layout = self, array_type, array.shape, array.strides, array.dtype, address & 15, read_only
        return layout, address

    def to_tensor_desc(
        self, layout: ArrayLayout, argument: str, advice: str | None = None
    ) -> TensorDesc:
        array_type = layout.location
        # Test for np.ndarray first, because `np.ma` is imported on first use.
        if array_type is not np.ndarray and issubclass(array_type, np.ma.MaskedArray):
            remedy = f"{argument}.data" if argument == "out" else f"{argument}.filled(value)"
            raise InvalidTypeError(
                f"{argument} is a masked array, and its mask would be ignored; pass {remedy}"
            )
        return super().to_tensor_desc(layout, argument, advice)

    def get_device(self, layout: ArrayLayout, argument: str) -> Device:
        return CPU

    def make_allocator(self, tensor: TensorDesc, device: Device) -> Callable[[], tuple[Any, int]]:
        order, dtype = tensor.order, tensor.dtype.numpy
        shape, axes = tensor.permuted(order).shape, tuple(np.argsort(order).tolist())

        def allocate_array() -> tuple[Any, int]:
            array = np.empty(shape, dtype)
            return array.transpose(axes), array.ctypes.data

        return allocate_array

    def allocate_scratch(self, nbytes: int, device: Device, stream: int) -> tuple[Any, int]:
        owner = np.empty(nbytes + WORKSPACE_ALIGNMENT, np.uint8)
        return owner, owner.ctypes.data + -owner.ctypes.data % WORKSPACE_ALIGNMENT

    def is_read_only(self, layout: ArrayLayout) -> bool:
        return bool(layout.flags)


NUMPY = NumPyBackend()
