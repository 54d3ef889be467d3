"""The array backend for CuPy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import cupy

from graphconv.arrays.base import ArrayBackend, ArrayLayout, LayoutKey
from graphconv.devices import Device, get_gpu
from graphconv.graph import TensorDesc


class CuPyBackend(ArrayBackend):
    name = "CuPy"

    def inspect_array(self, array: Any) -> tuple[LayoutKey, int]:
        data = array.data
        address = data.ptr
        layout = (self, data.device_id, array.shape, array.strides, array.dtype, address & 15, None)
        return layout, address

    def get_device(self, layout: ArrayLayout, argument: str) -> Device:
        return get_gpu(layout.location)

    def make_allocator(self, tensor: TensorDesc, device: Device) -> Callable[[], tuple[Any, int]]:
        shape, dtype, nbytes = tensor.shape, tensor.dtype.numpy, tensor.nbytes
        strides = tuple(stride * dtype.itemsize for stride in tensor.strides) if nbytes else None
        alloc, ndarray = cupy.cuda.alloc, cupy.ndarray

        def allocate_array() -> tuple[Any, int]:
            memory = alloc(nbytes)
            return ndarray(shape, dtype, memory, strides), memory.ptr

        return allocate_array

    def allocate_scratch(self, nbytes: int, device: Device, stream: int) -> tuple[Any, int]:
        # CuPy's memory pool is unaware of CUDA graphs, and would reuse a captured block for other
        # arrays. A stream-ordered allocation becomes a graph node, so the graph owns the memory.
        is_capturing = device.is_capturing(stream)
        memory = cupy.cuda.malloc_async(nbytes) if is_capturing else cupy.cuda.alloc(nbytes)
        return memory, memory.ptr

    def get_current_stream(self, device: Device) -> int:
        return cupy.cuda.get_current_stream(device.ordinal).ptr  # type: ignore[no-any-return]

    @contextmanager
    def make_stream_current(self, stream: int, device: Device) -> Iterator[None]:
        # Exiting `with stream:` would not restore a stream that the caller set with `Stream.use`.
        previous_stream = cupy.cuda.get_current_stream(device.ordinal)
        cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream))).use()
        try:
            yield
        finally:
            previous_stream.use()

    def convert_memory_error(self, cause: MemoryError) -> Exception:
        error_type: type[MemoryError] = cupy.cuda.memory.OutOfMemoryError
        if isinstance(cause, error_type):
            return cause
        return error_type(0, cupy.get_default_memory_pool().total_bytes())


CUPY = CuPyBackend()
