"""Assigning workspace offsets to temporary buffers."""

from graphconv.arrays.base import WORKSPACE_ALIGNMENT


class WorkspaceAllocator:
    """A first-fit allocator in which buffers share memory unless their lifetimes overlap.

    Attributes:
        nbytes: The workspace size that the allocations so far require.
    """

    def __init__(self) -> None:
        self.nbytes = 0
        self._allocations: list[tuple[int, int, int, int]] = []

    def allocate_buffer(self, nbytes: int, first_stage: int, last_stage: int) -> int:
        """Return the aligned offset of a buffer that is live from `first_stage` to `last_stage`."""
        offset = 0
        for start, stop, first, last in sorted(self._allocations):
            if first <= last_stage and first_stage <= last and start < offset + nbytes:
                offset = max(offset, align_size(stop))
        if nbytes:
            self._allocations.append((offset, offset + nbytes, first_stage, last_stage))
            self.nbytes = max(self.nbytes, offset + nbytes)
        return offset


def align_size(nbytes: int) -> int:
    return nbytes + -nbytes % WORKSPACE_ALIGNMENT
