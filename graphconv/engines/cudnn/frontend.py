"""Every private API of nvidia-cudnn-frontend that graphconv uses.

`cudnn.pygraph` is a Python layer over the compiled graph class used here. That layer adds about
11 ms to each plan and 25 us to each call, and cannot flip a filter. pyproject.toml pins the
versions that have these private names, and tests/test_cudnn.py exercises them.
"""

import threading
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from graphconv.devices import Device, make_gpu_extra_error
from graphconv.errors import UnsupportedError

try:
    import cudnn
    from cuda import pathfinder
except ImportError as cause:
    raise make_gpu_extra_error(cause) from cause

# The frontend calls dlopen without a path, so pip's copies of these must already be loaded.
try:
    for _library_name in ("cudart", "nvrtc"):
        pathfinder.load_nvidia_dynamic_lib(_library_name)
except pathfinder.DynamicLibNotFoundError as cause:
    raise make_gpu_extra_error(cause) from cause

__all__ = ["cudnn"]

_bindings = cudnn._pybind_module
BackendGraph = _bindings.backend_graph
# By `Problem.flip`.
CONVOLUTION_MODES = {
    False: _bindings.convolution_mode.CROSS_CORRELATION,
    True: _bindings.convolution_mode.CONVOLUTION,
}
FRONTEND_ERRORS = (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError)

# cuDNN reports out-of-memory with many statuses, so any error with less free memory counts as one.
_LOW_MEMORY_BYTES = 128 << 20


def translate_error(error: Exception, device: Device) -> Exception:
    """Return UnsupportedError, or MemoryError if memory ran out, which is not a rejection."""
    reason = " ".join(str(error).split())[:240]
    is_memory_low = (
        not isinstance(error, FRONTEND_ERRORS[0]) and device.get_free_bytes() < _LOW_MEMORY_BYTES
    )
    if is_memory_low or "ALLOC" in reason:
        return MemoryError(f"cuDNN ran out of GPU memory: {reason}")
    return UnsupportedError(f"cuDNN: {reason}")


@contextmanager
def translate_errors(device: Device) -> Iterator[None]:
    try:
        yield
    except FRONTEND_ERRORS as error:
        raise translate_error(error, device) from None


@cache
def get_planning_handle(device: Device) -> int:
    """Return the handle for all planning on `device`. A lock serializes the searches."""
    return int(_bindings.create_handle())


class CudnnExecutor:
    """Launches plans on one device. Neither handles nor plans are thread-safe, hence the lock."""

    def __init__(self) -> None:
        self._handle = _bindings.create_handle()
        self._stream = 0
        self._lock = threading.Lock()

    def execute(self, graph: Any, addresses: "array[int]", stream: int) -> None:
        """`addresses` contains the tensors' addresses in UID order, then the workspace's."""
        pointer, length = addresses.buffer_info()
        with self._lock:
            if stream != self._stream:
                _bindings._raw_set_stream(self._handle, stream)
                self._stream = stream
            graph._execute_with_raw_ptrs(pointer, length - 1, addresses[-1], self._handle)


@cache
def get_executor(device: Device) -> CudnnExecutor:
    return CudnnExecutor()
