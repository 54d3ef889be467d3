"""CUDA driver calls, with error statuses converted to exceptions."""

import os
from functools import cache
from typing import Any

from cuda.bindings import driver as cuda

from graphconv.errors import DeviceError

__all__ = ["check_cuda", "cuda", "get_current_ordinal", "get_device_count", "initialize_driver"]

_FORK_ERROR_MESSAGE = (
    "CUDA cannot be used in a process that was forked after its parent used the GPU; "
    "start worker processes with the 'spawn' or 'forkserver' method"
)
_initialized_pid: int | None = None


def check_cuda(result: tuple[Any, ...]) -> Any:
    """Return the value from a driver call's `(status, value)` tuple, or raise for its status."""
    status = result[0]
    if not status:
        return result[1] if len(result) > 1 else None
    if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the CUDA driver ran out of GPU memory")
    if status == cuda.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise DeviceError(_FORK_ERROR_MESSAGE)
    raise DeviceError(f"the CUDA driver failed with {status.name}")


def initialize_driver() -> None:
    """Call cuInit. Raise DeviceError if there is no driver, or if CUDA was used before a fork."""
    global _initialized_pid
    if _initialized_pid not in (None, os.getpid()):
        raise DeviceError(_FORK_ERROR_MESSAGE)
    try:
        result = cuda.cuInit(0)
    except RuntimeError as cause:
        raise DeviceError(f"no NVIDIA driver was found: {cause}") from cause
    check_cuda(result)
    _initialized_pid = os.getpid()


@cache
def get_device_count() -> int:
    try:
        initialize_driver()
    except DeviceError as cause:
        if str(cause) == _FORK_ERROR_MESSAGE:
            raise
        return 0
    return int(check_cuda(cuda.cuDeviceGetCount()))


def get_current_ordinal() -> int:
    """Return the ordinal of the GPU whose context is current in this thread, or 0 if none is."""
    has_context = int(check_cuda(cuda.cuCtxGetCurrent()))
    return int(check_cuda(cuda.cuCtxGetDevice())) if has_context else 0
