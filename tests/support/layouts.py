"""Memory layouts for test arrays."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

# Fills the memory between elements. As a float of any width it is NaN.
POISON_BYTE = 0xFF


def get_numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


class Layout(NamedTuple):
    """The memory layout of an N, C, spatial array. Its repr is part of the seed of a Case.

    Attributes:
        order: "first" or "last" for channels-first or channels-last, or the axes, outermost first.
        sliced: An axis that is a slice of a longer one.
        stepped: An axis that takes every second element of a longer one.
        reversed: An axis with a negative stride.
        repeated: An axis with stride 0.
        shift: The array's offset from a 16-byte aligned address, in elements.
    """

    order: str | tuple[int, ...] = "first"
    sliced: int | None = None
    stepped: int | None = None
    reversed: int | None = None
    repeated: int | None = None
    shift: int = 0

    def copy_array(self, values):
        """Return a copy of `values` in this layout. A repeated axis broadcasts its index 0."""
        axes = range(values.ndim)
        order = {"first": axes, "last": (0, *axes[2:], 1)}.get(self.order, self.order)
        strides, stride = [0] * values.ndim, values.itemsize
        for axis in [axis for axis in order if axis < values.ndim][::-1]:
            stride *= 1 + (axis == self.stepped)
            strides[axis] = 0 if axis == self.repeated else stride
            stride *= max(values.shape[axis], 1) + 8 * (axis == self.sliced)
        offset = self.shift * values.itemsize
        memory = np.full(offset + stride + 16, POISON_BYTE, np.uint8)
        offset += -memory.ctypes.data % 16
        array = np.ndarray(values.shape, values.dtype, memory, offset, strides)
        if self.reversed is not None and self.reversed < values.ndim:
            array = np.flip(array, self.reversed)
        array[...] = values[tuple(slice(1 if a == self.repeated else None) for a in axes)]
        return array

    def __repr__(self):
        fields = self._asdict().items()
        arguments = [f"{name}={v!r}" for name, v in fields if v != self._field_defaults[name]]
        return f"Layout({', '.join(arguments)})"


CHANNELS_FIRST, CHANNELS_LAST = Layout("first"), Layout("last")


def has_unmodified_gaps(array):
    """Return whether the gaps in a result of `Backend.to_numpy` contain only POISON_BYTE."""
    if not array.size:
        return True
    memory, offset = array.base.copy(), array.ctypes.data - array.base.ctypes.data
    elements = np.ndarray(array.shape, f"i{array.itemsize}", memory, offset, array.strides)
    elements[...] = -1
    return bool((memory == POISON_BYTE).all())
