"""TMA tensor maps in the driver's encoding."""

import ctypes

from graphconv.devices.driver import check_cuda, cuda
from graphconv.engines.triton.arguments import TensorMapArg
from graphconv.errors import UnsupportedError
from graphconv.graph import TensorDesc

_MAP_BYTES, _MAP_ALIGNMENT = 128, 64
# TMA copies bits without conversion, so only the element size matters.
_DATA_TYPES = {
    1: cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT32,
}


class EncodedTensorMap:
    """A `CUtensorMap` that all calls share, since a launch copies it. Not thread-safe."""

    def __init__(
        self, tensor: TensorMapArg, swizzle: int, inner_box_size: int, driver_version: int
    ) -> None:
        self._driver_version = driver_version
        self._tensor, self._swizzle = tensor, swizzle
        self._box_shape = (*tensor.box_shape, inner_box_size)
        # The bindings allocate tensor maps with less alignment than the driver requires.
        self._buffer = ctypes.create_string_buffer(_MAP_BYTES + _MAP_ALIGNMENT)
        start = ctypes.addressof(self._buffer)
        self.host_address = start + -start % _MAP_ALIGNMENT
        self._map = cuda.CUtensorMap(_ptr=self.host_address)
        # The index of the tensor among the program's addresses, and its most recent address.
        self.slot, self.base_address = tensor.pointer.slot, -1

    def set_base_address(self, base_address: int) -> None:
        """Encode on the first call only, because encoding takes far longer than a launch."""
        address = base_address + self._tensor.pointer.offset
        if self.base_address < 0:
            self._encode_map(address)
        else:
            check_cuda(cuda.cuTensorMapReplaceAddress(self._map, address))
        self.base_address = base_address

    def _encode_map(self, address: int) -> None:
        tensor, itemsize = self._tensor, self._tensor.pointer.dtype.itemsize
        box_dims = [
            size * step for size, step in zip(self._box_shape, tensor.element_strides, strict=True)
        ]
        status, encoded = cuda.cuTensorMapEncodeTiled(
            _DATA_TYPES[itemsize],
            len(box_dims),
            address,
            [cuda.cuuint64_t(size) for size in reversed(tensor.shape)],
            [cuda.cuuint64_t(stride * itemsize) for stride in reversed(tensor.strides[:-1])],
            [cuda.cuuint32_t(dim) for dim in reversed(box_dims)],
            [cuda.cuuint32_t(step) for step in reversed(tensor.element_strides)],
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cuda.CUtensorMapSwizzle(self._swizzle),
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        if status:
            raise UnsupportedError(
                f"cuTensorMapEncodeTiled failed with {status.name} for shape={tensor.shape}, "
                f"strides={tensor.strides} and box={self._box_shape}"
            )
        ctypes.memmove(self.host_address, encoded.getPtr(), _MAP_BYTES)
        patch_small_tensor_map(self.host_address, tensor, self._driver_version)


def patch_small_tensor_map(host_address: int, tensor: TensorMapArg, driver_version: int) -> None:
    """Clear the bit that drivers up to CUDA 13.1 wrongly set for tensors under 128 KiB.

    From sm_100 on, it causes illegal accesses. Triton's runtime clears it on every architecture.
    """
    _, extent_bytes = TensorDesc(tensor.shape, tensor.pointer.dtype, tensor.strides).extent
    if driver_version <= 13010 and extent_bytes - tensor.pointer.dtype.itemsize + 1 < 128 << 10:
        ctypes.c_uint64.from_address(host_address + 8).value &= ~(1 << 21)
