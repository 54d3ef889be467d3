"""An NVIDIA GPU as a device."""

import os
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import numpy as np

from graphconv.devices.base import ByteArray, Device, TimedFunction
from graphconv.devices.driver import check_cuda, cuda, initialize_driver
from graphconv.errors import InvalidValueError


class CudaDevice(Device):
    """A GPU, used through its primary context, which CuPy, torch and JAX share."""

    def __init__(self, ordinal: int) -> None:
        initialize_driver()
        if ordinal >= (count := check_cuda(cuda.cuDeviceGetCount())):
            raise InvalidValueError(f"device is cuda:{ordinal}, but this machine has {count} GPUs")
        self.ordinal = ordinal
        self._device = check_cuda(cuda.cuDeviceGet(ordinal))
        self._context = check_cuda(cuda.cuDevicePrimaryCtxRetain(self._device))
        self._context_id = int(self._context)
        self.model = (
            check_cuda(cuda.cuDeviceGetName(256, self._device)).partition(b"\0")[0].decode()
        )
        major, minor = (
            self._get_attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR")
        )
        self.capability = 10 * major + minor
        self.sm_count = self._get_attribute("MULTIPROCESSOR_COUNT")
        self.max_shared_bytes = self._get_attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.l2_bytes = self._get_attribute("L2_CACHE_SIZE")
        self.driver_version = int(check_cuda(cuda.cuDriverGetVersion()))
        # In a forked child no context matches, so `push_context` raises the error about forking.
        os.register_at_fork(after_in_child=lambda: setattr(self, "_context_id", -1))

    def _get_attribute(self, name: str) -> int:
        attribute = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check_cuda(cuda.cuDeviceGetAttribute(attribute, self._device)))

    def push_context(self) -> bool:
        status, current = cuda.cuCtxGetCurrent()
        if not status and int(current) == self._context_id:
            return False
        initialize_driver()
        check_cuda(cuda.cuCtxPushCurrent(self._context))
        return True

    def pop_context(self) -> None:
        check_cuda(cuda.cuCtxPopCurrent())

    def is_capturing(self, stream: int) -> bool:
        status, capture_status = cuda.cuStreamIsCapturing(stream)
        # The legacy default stream returns this error while a blocking stream is being captured.
        if status == cuda.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
            return True
        return bool(check_cuda((status, capture_status)))

    def get_free_bytes(self) -> int:
        return int(check_cuda(cuda.cuMemGetInfo()))

    def synchronize_stream(self, stream: int) -> None:
        check_cuda(cuda.cuStreamSynchronize(stream))

    def write_memory(self, address: int, data: ByteArray, stream: int) -> None:
        # The driver stages pageable memory before returning, so the caller may free `data`.
        check_cuda(cuda.cuMemcpyHtoDAsync(address, data.ctypes.data, data.nbytes, stream))

    def read_memory(self, address: int, nbytes: int, stream: int) -> ByteArray:
        data = np.empty(nbytes, np.uint8)
        check_cuda(cuda.cuMemcpyDtoHAsync(data.ctypes.data, address, nbytes, stream))
        self.synchronize_stream(stream)
        return data

    def copy_memory(self, target: int, source: int, nbytes: int, stream: int) -> None:
        check_cuda(cuda.cuMemcpyDtoDAsync(target, source, nbytes, stream))

    def fill_memory(self, address: int, value: int, nbytes: int, stream: int) -> None:
        check_cuda(cuda.cuMemsetD8Async(address, value, nbytes, stream))

    def time_function(self, function: TimedFunction, repetitions: int, rounds: int) -> list[float]:
        """Replay the repetitions as a CUDA graph, which excludes the host's launch overhead."""
        stream = self._timing_stream
        with ExitStack() as cleanup:
            graph = self._capture_graph(function, repetitions)
            cleanup.callback(cuda.cuGraphDestroy, graph)
            graph_exec = check_cuda(cuda.cuGraphInstantiate(graph, 0))
            cleanup.callback(cuda.cuGraphExecDestroy, graph_exec)
            events = [check_cuda(cuda.cuEventCreate(0)) for _ in range(rounds + 1)]
            # The first replay warms up, and keeps the GPU busy while the others are enqueued.
            for event in events:
                cleanup.callback(cuda.cuEventDestroy, event)
                check_cuda(cuda.cuGraphLaunch(graph_exec, stream))
                check_cuda(cuda.cuEventRecord(event, stream))
            self.synchronize_stream(stream)
            intervals = map(cuda.cuEventElapsedTime, events, events[1:])
            return [check_cuda(milliseconds) / 1e3 / repetitions for milliseconds in intervals]

    def _capture_graph(self, function: TimedFunction, repetitions: int) -> Any:
        stream = self._timing_stream
        relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        check_cuda(cuda.cuStreamBeginCapture(stream, relaxed))
        try:
            for repetition in range(repetitions):
                function(repetition, stream)
        finally:
            capture_result = cuda.cuStreamEndCapture(stream)
        return check_cuda(capture_result)

    def is_captured_by_caller(self, stream: int) -> bool:
        """Return whether a user's CUDA graph, which may outlive the program, captures `stream`."""
        return stream != self.__dict__.get("_timing_stream") and self.is_capturing(stream)

    @cached_property
    def _timing_stream(self) -> int:
        return int(check_cuda(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)))
