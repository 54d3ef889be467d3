"""Device buffers with guard bands, for validation and timing."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphconv.arrays import ArrayBackend
from graphconv.devices import Device
from graphconv.devices.base import PAGE_BYTES
from graphconv.graph import TensorDesc
from graphconv.graph.tensor import FULL_ALIGNMENT
from graphconv.validation.data import Pattern

GUARD_BYTES = 64 << 10
# This byte forms a NaN in every float dtype, which exposes stray reads and missing writes.
POISON_BYTE = 0xFF
# On a GPU, the address range of a larger tensor maps a ring of physical pages repeatedly.
_MAX_UNALIASED_BYTES = 256 << 20
_OUTPUT_RING_PAGES = 32


@dataclass(frozen=True, slots=True)
class GuardedBuffer:
    """The memory from `start` to `stop`, with a guard band on either side.

    Attributes:
        address: The address of the tensor's first element.
        physical_bytes: The length of the distinct memory from `start`. The rest aliases it.
    """

    device: Device
    stream: int
    start: int
    stop: int
    address: int
    physical_bytes: int

    def poison_range(self, start: int, stop: int) -> None:
        self.device.fill_memory(start, POISON_BYTE, stop - start, self.stream)

    def poison_all(self) -> None:
        self.poison_range(self.start - GUARD_BYTES, self.stop + GUARD_BYTES)

    def iter_guard_ranges(self) -> Iterator[tuple[int, int]]:
        yield self.start - GUARD_BYTES, self.start
        yield self.stop, self.stop + GUARD_BYTES

    def has_intact_guards(self) -> bool:
        return all(
            (self.read_range(start, stop) == POISON_BYTE).all()
            for start, stop in self.iter_guard_ranges()
        )

    def read_range(self, start: int, stop: int) -> NDArray[np.uint8]:
        return self.device.read_memory(start, stop - start, self.stream)

    def fill_with_pattern(self, pattern: Pattern) -> None:
        """Set the element at offset `i` from `address` to `pattern[i % period]`."""
        data = np.roll(pattern.stored.view(np.uint8), self.address - self.start)[
            : self.physical_bytes
        ]
        if filled_bytes := data.nbytes:
            self.device.write_memory(self.start, data, self.stream)
        while filled_bytes < self.physical_bytes:
            copy_bytes = min(filled_bytes, self.physical_bytes - filled_bytes)
            self.device.copy_memory(self.start + filled_bytes, self.start, copy_bytes, self.stream)
            filled_bytes += copy_bytes


class Arena(ExitStack):
    """Allocates buffers with the array backend's allocator, and frees them all on exit."""

    def __init__(self, backend: ArrayBackend, device: Device, stream: int) -> None:
        super().__init__()
        self._backend, self.device, self.stream = backend, device, stream
        self._owners: list[Any] = []
        self.callback(self._owners.clear)

    def create_arena(self) -> "Arena":
        """Return an empty arena with the same allocator, for buffers with a shorter lifetime."""
        return Arena(self._backend, self.device, self.stream)

    def allocate_input(self, tensor: TensorDesc, pattern: Pattern) -> GuardedBuffer:
        buffer = self._allocate_tensor(tensor, pattern.prime, None)
        if buffer.physical_bytes == buffer.stop - buffer.start:
            for guard in buffer.iter_guard_ranges():
                buffer.poison_range(*guard)
        buffer.fill_with_pattern(pattern)
        return buffer

    def allocate_output(self, tensor: TensorDesc, preserved_offsets: NDArray[Any]) -> GuardedBuffer:
        """Only bytes at `preserved_offsets` from the first element are guaranteed unaliased."""
        return self._allocate_tensor(tensor, _OUTPUT_RING_PAGES, preserved_offsets)

    def allocate_workspace(self, nbytes: int) -> GuardedBuffer:
        start = self._allocate_bytes(nbytes + 2 * GUARD_BYTES) + GUARD_BYTES
        return GuardedBuffer(self.device, self.stream, start, start + nbytes, start, nbytes)

    def _allocate_tensor(
        self, tensor: TensorDesc, ring_pages: int, preserved_offsets: NDArray[Any] | None
    ) -> GuardedBuffer:
        low, high = tensor.extent
        # The first element has only the alignment that the problem guarantees.
        first_offset = GUARD_BYTES - low + low % 256 + tensor.alignment % FULL_ALIGNMENT
        nbytes, physical_bytes = first_offset + high + GUARD_BYTES, high - low
        if self.device.is_gpu and nbytes > _MAX_UNALIASED_BYTES:
            private_pages = set()
            if preserved_offsets is not None:
                edges = [low - GUARD_BYTES, low - 1, high, high + GUARD_BYTES - 1]
                private_pages = set(
                    ((first_offset + np.append(preserved_offsets, edges)) // PAGE_BYTES).tolist()
                )
            base, physical_bytes = (
                self._map_aliased_bytes(nbytes, ring_pages, private_pages),
                ring_pages * PAGE_BYTES,
            )
        else:
            base = self._allocate_bytes(nbytes)
        address = base + first_offset
        return GuardedBuffer(
            self.device, self.stream, address + low, address + high, address, physical_bytes
        )

    def _allocate_bytes(self, nbytes: int) -> int:
        owner, address = self._backend.allocate_scratch(nbytes, self.device, self.stream)
        self._owners.append(owner)
        return address

    def _map_aliased_bytes(self, nbytes: int, ring_pages: int, private_pages: set[int]) -> int:
        from graphconv.devices.aliased_mapping import map_aliased_range

        base = map_aliased_range(self, self.device.ordinal, nbytes, ring_pages, private_pages)
        self.callback(self.device.synchronize_stream, self.stream)
        return base
