"""The interface of a device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

# The granularity of a GPU's virtual memory mappings.
PAGE_BYTES = 2 << 20

type ByteArray = NDArray[np.uint8]
# Enqueues the work to be timed, given the repetition index and a stream handle.
type TimedFunction = Callable[[int, int], None]


class Device(ABC):
    """The CPU or one GPU. There is one instance per device, so devices compare by identity.

    Attributes:
        ordinal: The CUDA device ordinal, or -1 for the CPU.
        model: The product name, which a stored record must match.
        capability: The compute capability, such as 90 for sm_90.
        sm_count: The number of streaming multiprocessors.
        max_shared_bytes: The maximum shared memory per CTA, with opt-in.
        l2_bytes: The size of the L2 cache.
        driver_version: The latest CUDA version that the driver supports, such as 13010 for 13.1.

    The last five attributes are 0 for the CPU.
    """

    ordinal: int
    model: str
    capability: int = 0
    sm_count: int = 0
    max_shared_bytes: int = 0
    l2_bytes: int = 0
    driver_version: int = 0

    @property
    def is_gpu(self) -> bool:
        return self.ordinal >= 0

    def __repr__(self) -> str:
        return f"cuda:{self.ordinal}" if self.is_gpu else "cpu"

    @abstractmethod
    def push_context(self) -> bool:
        """Make the device current in this thread. Return True if `pop_context` must follow."""

    @abstractmethod
    def pop_context(self) -> None: ...

    @contextmanager
    def as_current(self) -> Iterator[None]:
        """Wrap `push_context` and `pop_context`. Warm paths call them directly, which is faster."""
        was_pushed = self.push_context()
        try:
            yield
        finally:
            if was_pushed:
                self.pop_context()

    @abstractmethod
    def is_capturing(self, stream: int) -> bool:
        """Return whether `stream` is being captured into a CUDA graph."""

    def get_free_bytes(self) -> float:
        """Return the free device memory in bytes. The CPU reports infinity."""
        return math.inf

    @abstractmethod
    def synchronize_stream(self, stream: int) -> None: ...

    @abstractmethod
    def write_memory(self, address: int, data: ByteArray, stream: int) -> None: ...

    @abstractmethod
    def read_memory(self, address: int, nbytes: int, stream: int) -> ByteArray:
        """Copy `nbytes` at `address` to the host, and synchronize `stream`."""

    @abstractmethod
    def copy_memory(self, target: int, source: int, nbytes: int, stream: int) -> None: ...

    @abstractmethod
    def fill_memory(self, address: int, value: int, nbytes: int, stream: int) -> None: ...

    @abstractmethod
    def time_function(self, function: TimedFunction, repetitions: int, rounds: int) -> list[float]:
        """Return the seconds per repetition of `function` in each round, on the device's clock."""
