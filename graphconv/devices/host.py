"""The CPU as a device."""

import ctypes
import platform
import timeit
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphconv.devices.base import ByteArray, Device, TimedFunction
from graphconv.graph import TensorDesc


def view_host_memory(tensor: TensorDesc, address: int) -> NDArray[Any]:
    """Return a non-owning NumPy view of the host memory at `address`."""
    itemsize = tensor.dtype.itemsize
    if not tensor.size:
        return np.empty(tensor.shape, tensor.dtype.numpy)
    interface = {
        "version": 3,
        "shape": tensor.shape,
        "strides": tuple(stride * itemsize for stride in tensor.strides),
        "typestr": f"|V{itemsize}",
        "data": (address, False),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(tensor.dtype.numpy)


class HostDevice(Device):
    """The CPU. All work is synchronous, so `stream` arguments are ignored."""

    ordinal = -1
    model = f"{platform.machine()} CPU"

    def push_context(self) -> bool:
        return False

    def pop_context(self) -> None:
        pass

    def is_capturing(self, stream: int) -> bool:
        return False

    def synchronize_stream(self, stream: int) -> None:
        pass

    def write_memory(self, address: int, data: ByteArray, stream: int) -> None:
        ctypes.memmove(address, data.ctypes.data, data.nbytes)

    def read_memory(self, address: int, nbytes: int, stream: int) -> ByteArray:
        return np.frombuffer(ctypes.string_at(address, nbytes), np.uint8)

    def copy_memory(self, target: int, source: int, nbytes: int, stream: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def fill_memory(self, address: int, value: int, nbytes: int, stream: int) -> None:
        ctypes.memset(address, value, nbytes)

    def time_function(self, function: TimedFunction, repetitions: int, rounds: int) -> list[float]:
        def run_round() -> None:
            for repetition in range(repetitions):
                function(repetition, 0)

        return [
            seconds / repetitions for seconds in timeit.repeat(run_round, repeat=rounds, number=1)
        ]


CPU = HostDevice()
