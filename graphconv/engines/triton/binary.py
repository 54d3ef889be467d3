"""A compiled kernel, and its encoding in the disk cache."""

import json
from typing import Any, NamedTuple

# Triton appends this many scratch pointers to a kernel's parameters. These kernels use none.
HIDDEN_PARAMETER_COUNT = 2


class Binary(NamedTuple):
    """`tensor_maps` contains the swizzle mode and the innermost box size of each tensor map."""

    cubin: bytes
    entry_name: str
    shared_bytes: int
    thread_count: int
    tensor_maps: list[Any]

    def to_bytes(self) -> bytes:
        return json.dumps(self[1:]).encode() + b"\n" + self.cubin

    @classmethod
    def from_bytes(cls, data: bytes) -> "Binary":
        header, _, cubin = data.partition(b"\n")
        return cls(cubin, *json.loads(header))
