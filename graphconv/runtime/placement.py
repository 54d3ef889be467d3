"""The array backend and the device of a call."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from graphconv.arrays import ArrayBackend, ArrayLayout
from graphconv.arrays.streams import get_stream_handle
from graphconv.devices import Device
from graphconv.errors import InvalidTypeError, InvalidValueError


class Placement(NamedTuple):
    """The backend that provides a call's allocator and current stream, and the call's device."""

    backend: ArrayBackend
    device: Device

    @classmethod
    def from_layouts(cls, layouts: Mapping[str, ArrayLayout]) -> "Placement":
        """Return the placement of the arrays with these `layouts`, which must all share it."""
        (first_name, first), *others = layouts.items()
        placement = cls(first.backend, first.get_device(first_name))
        for name, layout in others:
            placement.check_layout(layout, name, first_name)
        return placement

    def check_layout(self, layout: ArrayLayout, name: str, reference_name: str) -> None:
        """Raise unless the array `name` has this placement, which is that of `reference_name`."""
        if (device := layout.get_device(name)) is not self.device:
            raise InvalidValueError(
                f"{name} is on {device}, but {reference_name} is on {self.device}"
            )
        if layout.backend is not self.backend:
            # Each backend has its own current stream, so the call would race with one of them.
            raise InvalidTypeError(
                f"{name} is a {layout.backend} array, but {reference_name} is a {self.backend} "
                "array; convert it with from_dlpack"
            )

    @contextmanager
    def make_current(self, stream: Any) -> Iterator[None]:
        """Make the device and `stream` (unless None) current, so that allocations follow them."""
        backend, device = self
        handle = None if stream is None else get_stream_handle(stream, device)
        with device.as_current():
            is_current = handle is None or handle == backend.get_current_stream(device)
            with nullcontext() if is_current else backend.make_stream_current(handle or 0, device):
                yield
