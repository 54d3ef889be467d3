"""Vectorizing a copy: 32-bit words are faster to copy than narrower elements."""

from graphconv.graph.dtypes import DType
from graphconv.graph.tensor import TensorDesc

_WORD = DType.INT32


def view_as_int32(*tensors: TensorDesc) -> tuple[TensorDesc, ...]:
    """Return int32 views of `tensors` if every layout allows one, else `tensors` unchanged.

    In such views, a copy to or from NCHW4 is a plain transposition.
    """
    lanes = _WORD.itemsize // tensors[0].dtype.itemsize
    if lanes < 2 or not all(_can_view_as_int32(tensor, lanes) for tensor in tensors):
        return tensors
    return tuple(
        TensorDesc(
            (*tensor.shape[:-1], tensor.shape[-1] // lanes),
            _WORD,
            (*(stride // lanes for stride in tensor.strides[:-1]), 1),
            tensor.alignment,
        ).canonical()
        for tensor in tensors
    )


def _can_view_as_int32(tensor: TensorDesc, lanes: int) -> bool:
    *outer_strides, inner_stride = tensor.strides
    is_divisible = not any(value % lanes for value in (*outer_strides, tensor.shape[-1]))
    return is_divisible and inner_stride == 1 and tensor.alignment >= _WORD.itemsize
