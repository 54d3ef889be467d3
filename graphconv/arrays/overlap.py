"""Detection of memory overlap between strided tensors."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from graphconv.devices.host import view_host_memory
from graphconv.errors import InvalidValueError
from graphconv.graph import Signature, TensorDesc

# The views in `has_overlap` are never read, so any address far from both 0 and 2**64 works.
_DUMMY_ADDRESS = 1 << 60


class OverlapChecker:
    """Rejects outputs and workspaces that overlap another tensor of a signature.

    Methods take the tensors' addresses in the signature's order.
    """

    __slots__ = ("_aliases", "_distance_ranges", "_extents", "_names", "_tensors")

    def __init__(self, signature: Signature) -> None:
        self._names, self._tensors = zip(*signature.tensors.items(), strict=True)
        self._aliases = signature.aliases
        extents = self._extents = [tensor.extent for tensor in self._tensors]
        # For each output and each earlier tensor, the distances at which their extents intersect.
        self._distance_ranges = [
            (
                output_index,
                [(i, a - high, b - low) for i, (a, b) in enumerate(extents[:output_index])],
            )
            for output_index, (low, high) in enumerate(extents)
            if self._names[output_index] in signature.outputs
        ]

    def check_outputs(self, addresses: Sequence[int]) -> None:
        """Raise if an output overlaps another tensor, unless the two are an exact alias."""
        for output_index, ranges in self._distance_ranges:
            output_address = addresses[output_index]
            for index, min_distance, max_distance in ranges:
                if min_distance < output_address - addresses[index] < max_distance:
                    self._check_elements(index, output_index, addresses)

    def check_workspace(self, addresses: Sequence[int], start: int, nbytes: int) -> None:
        """Raise if `nbytes` bytes at `start` overlap a tensor. `addresses` may omit the outputs."""
        for name, address, (low, high) in zip(self._names, addresses, self._extents, strict=False):
            if nbytes and start < address + high and address + low < start + nbytes:
                raise InvalidValueError(f"workspace overlaps {name}; pass a separate buffer")

    def _check_elements(self, index: int, output_index: int, addresses: Sequence[int]) -> None:
        distance = addresses[output_index] - addresses[index]
        name, output_name = self._names[index], self._names[output_index]
        may_alias = (name, output_name) in self._aliases
        if may_alias and not distance:
            return
        if has_overlap(self._tensors[index], self._tensors[output_index], distance):
            alias_note = " without being an exact alias" if may_alias else ""
            raise InvalidValueError(
                f"{output_name} overlaps {name}{alias_note}; pass a separate buffer"
            )


@lru_cache(maxsize=1024)
def has_overlap(a: TensorDesc, b: TensorDesc, distance: int) -> bool:
    """Return whether `a` and `b` share a byte, if `b` starts `distance` bytes after `a`.

    Interleaved tensors, such as two channel ranges of one array, do not overlap. The problem is
    NP-complete, so the result is conservatively True if NumPy exceeds its work limit.
    """
    views = view_host_memory(a, _DUMMY_ADDRESS), view_host_memory(b, _DUMMY_ADDRESS + distance)
    try:
        return bool(np.shares_memory(*views, max_work=100_000))
    except np.exceptions.TooHardError:
        return True
