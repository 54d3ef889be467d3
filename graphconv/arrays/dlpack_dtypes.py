"""DLPack import of the dtypes that NumPy supports only through ml_dtypes."""

import ctypes
from typing import Any

from graphconv.graph import DType

_DLPACK_UINT = 1
# By DLDataTypeCode (kDLBfloat, kDLFloat8_e4m3fn) and bit width.
_EXTENSION_DTYPES = {(4, 16): DType.BFLOAT16, (10, 8): DType.FLOAT8}
# The offset of the DLTensor in DLManagedTensor and in DLManagedTensorVersioned, by capsule name.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}

_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensorHeader(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("dtype_code", ctypes.c_uint8),
        ("dtype_bits", ctypes.c_uint8),
    )


class UnsignedExporter:
    """Exports a bfloat16 or float8 array as unsigned integers of the same width, without a copy.

    Attributes:
        dtype: The array's own dtype, once an export has replaced it.
    """

    def __init__(self, array: Any) -> None:
        self._array = array
        self.dtype: DType | None = None

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __dlpack__(self, **keywords: Any) -> Any:
        # Each export creates a DLTensor of its own, so the producer's array is unaffected.
        capsule = self._array.__dlpack__(**keywords)
        name = _get_capsule_name(capsule)
        if (offset := _TENSOR_OFFSETS.get(name)) is not None:
            header = _DLTensorHeader.from_address(_get_capsule_pointer(capsule, name) + offset)
            self.dtype = _EXTENSION_DTYPES.get((header.dtype_code, header.dtype_bits))
            if self.dtype:
                header.dtype_code = _DLPACK_UINT
        return capsule
