"""The CPU and the GPUs: their memory, streams and timers."""

import copyreg
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from graphconv.devices.base import Device
from graphconv.devices.host import CPU, HostDevice
from graphconv.errors import DeviceError, InvalidValueError

if TYPE_CHECKING:
    from graphconv.devices.cuda import CudaDevice

__all__ = [
    "CPU",
    "Device",
    "get_default_device",
    "get_gpu",
    "gpu_count",
    "make_gpu_extra_error",
    "parse_device",
]

_gpus: dict[int, "CudaDevice"] = {}


def make_gpu_extra_error(cause: Exception) -> DeviceError:
    """Return the error for a GPU package that is not installed."""
    return DeviceError(
        f"running on a GPU needs graphconv's GPU extra ({cause}). In graphconv's source "
        'directory, run pip install ".[cu13]", or pip install ".[cu12]" for CUDA 12'
    )


def get_gpu(ordinal: int) -> "CudaDevice":
    if ordinal not in _gpus:
        try:
            from graphconv.devices.cuda import CudaDevice
        except ImportError as cause:
            raise make_gpu_extra_error(cause) from cause
        copyreg.pickle(CudaDevice, _reduce_device)
        _gpus.setdefault(ordinal, CudaDevice(ordinal))  # Racing threads all return one instance.
    return _gpus[ordinal]


def gpu_count() -> int:
    """Return the number of usable GPUs, which is 0 without an NVIDIA driver or the GPU extra.

    Example:
        >>> device = "cuda" if gpu_count() else "cpu"
    """
    try:
        from graphconv.devices.driver import get_device_count
    except ImportError:
        return 0
    return get_device_count()


def get_default_device() -> Device:
    """Return the current GPU, or the CPU if there is no usable GPU."""
    if not gpu_count():
        return CPU
    from graphconv.devices.driver import get_current_ordinal

    return get_gpu(get_current_ordinal())


def parse_device(device: Any) -> Device:
    """Return the Device for "cpu", "cuda", "cuda:1", a GPU ordinal, or a torch or CuPy device."""
    if isinstance(device, Device):
        return device
    name = str(getattr(device, "id", device))
    if name == "cpu":
        return CPU
    if name == "cuda":
        default_device = get_default_device()
        return get_gpu(0) if default_device is CPU else default_device
    if not (ordinal := name.removeprefix("cuda:")).isdecimal():
        raise InvalidValueError(f"device is {device!r}; use 'cpu', 'cuda' or 'cuda:N'")
    return get_gpu(int(ordinal))


def _reduce_device(device: Device) -> tuple[Callable[[str], Any], tuple[str]]:
    """Pickle and copy a device by name, so that each process has one instance per device."""
    return parse_device, (repr(device),)


copyreg.pickle(HostDevice, _reduce_device)
