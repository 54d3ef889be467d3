"""The interface of executable code."""

import atexit
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple


class Program(ABC):
    """A built candidate. It references no arrays, and any number of threads may run it at once."""

    workspace_size: int = 0

    @abstractmethod
    def run(self, addresses: Sequence[int], scales: Sequence[float], stream: int) -> None:
        """Enqueue the work on `stream` of the current device, without synchronizing.

        `addresses` contains those of the signature's tensors, then that of the workspace, which is
        aligned to 256 bytes.
        """

    def export_code(self) -> dict[str, bytes]:
        """Return the compiled code that the disk cache stores for this program, by key."""
        return {}

    def extract_prepack(self, input_index: int) -> "Prepack | None":
        """Split off the copy that repacks an input on every run. Return None if there is none."""
        return None


class Prepack(NamedTuple):
    """A copy that can run once if its input is constant.

    Attributes:
        copy: Reads the input, and writes `nbytes` bytes.
        remainder: The rest of the program, which takes the copy in place of that input.
    """

    copy: Program
    nbytes: int
    remainder: Program


# A CUDA graph references the code and constants of the programs that it captured, and does not
# report its destruction. The programs are released at exit, or cuDNN's frontend would report leaks.
captured_programs: set[Program] = set()
atexit.register(captured_programs.clear)
