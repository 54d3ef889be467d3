"""The stream on which programs are validated and timed."""

from collections.abc import Iterator
from contextlib import contextmanager

from graphconv.arrays import ArrayBackend
from graphconv.devices import Device
from graphconv.errors import DeviceError


@contextmanager
def acquire_planning_stream(
    backend: ArrayBackend, device: Device, subject: object
) -> Iterator[int]:
    """Yield the backend's current stream, and convert MemoryError to the backend's own error.

    `device` must be current. `subject` describes what is planned, for the error message.
    """
    stream = backend.get_current_stream(device)
    if device.is_capturing(stream):
        raise DeviceError(
            "this convolution has no plan in memory, and planning is impossible during CUDA "
            f"graph capture; make the same call once before the capture\n{subject}"
        )
    try:
        yield stream
    except MemoryError as cause:
        raise backend.convert_memory_error(cause) from cause
