"""Keeping objects alive until a stream's pending work completes, without blocking the caller."""

import atexit
import threading
from functools import cache
from queue import SimpleQueue
from typing import Any

from graphconv.devices.base import Device
from graphconv.devices.driver import check_cuda, cuda

# With BLOCKING_SYNC, the release thread sleeps in cuEventSynchronize instead of spinning.
_EVENT_FLAGS = (
    cuda.CUevent_flags.CU_EVENT_BLOCKING_SYNC | cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING
)

# Each item is a CUDA event and the object to release after it. None stops the thread.
type _ReleaseQueue = SimpleQueue[tuple[Any, object] | None]


def release_after_stream(resource: object, device: Device, stream: int) -> None:
    """Keep `resource` alive until the work now on `stream` completes. `device` must be current."""
    if device.is_capturing(stream):
        return  # The owner of a CUDA graph must keep its operands alive for every replay.
    event = check_cuda(cuda.cuEventCreate(_EVENT_FLAGS))
    check_cuda(cuda.cuEventRecord(event, stream))
    _get_release_queue(device).put((event, resource))


@cache
def _get_release_queue(device: Device) -> _ReleaseQueue:
    queue: _ReleaseQueue = SimpleQueue()
    name = f"graphconv deferred release on {device}"
    thread = threading.Thread(
        target=_run_release_loop, args=(device, queue), name=name, daemon=True
    )
    thread.start()

    @atexit.register
    def stop_thread() -> None:
        """Join the thread now, so that no library's deleter runs during interpreter shutdown."""
        queue.put(None)
        thread.join()

    return queue


def _run_release_loop(device: Device, queue: _ReleaseQueue) -> None:
    device.push_context()
    # In the default capture mode, this thread's waits would invalidate another thread's capture.
    relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    check_cuda(cuda.cuThreadExchangeStreamCaptureMode(relaxed))
    for event, resource in iter(queue.get, None):
        cuda.cuEventSynchronize(event)  # The caller's own CUDA calls report any device error.
        cuda.cuEventDestroy(event)
        del resource
