"""Conversion of a `stream` argument to a CUDA stream handle."""

import operator
import sys
from typing import Any

from graphconv.devices import Device
from graphconv.errors import InvalidTypeError, InvalidValueError


def get_stream_handle(stream: Any, device: Device) -> int:
    """Return the handle of `stream`, for work on `device`."""
    if type(stream) is int and stream >= 0:
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if (torch := sys.modules.get("torch")) and isinstance(stream, (torch.Stream, torch.cpu.Stream)):
        return _get_torch_handle(torch, stream, device)
    try:
        handle = operator.index(stream)
    except TypeError:
        raise InvalidTypeError(
            f"stream is {stream!r}; use a stream of CuPy or torch, or its handle"
        ) from None
    if handle < 0:
        raise InvalidValueError(f"stream is {handle}, but a handle must not be negative")
    return handle


def _get_torch_handle(torch: Any, stream: Any, device: Device) -> int:
    """torch's device-independent and CPU streams lack the `__cuda_stream__` protocol."""
    stream_device = str(getattr(stream, "device", "cpu"))
    if not device.is_gpu:
        return 0  # CPU work is synchronous, so any stream is ignored.
    if stream_device != str(device):
        raise InvalidValueError(f"stream is on {stream_device}, but the arrays are on {device}")
    cuda_stream = torch.cuda.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )
    return int(cuda_stream.cuda_stream)
