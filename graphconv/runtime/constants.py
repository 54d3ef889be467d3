"""Private copies of constant inputs, prepacked once for a program."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from graphconv.arrays import ArrayBackend
from graphconv.arrays.base import WORKSPACE_ALIGNMENT
from graphconv.devices import Device
from graphconv.graph import Signature
from graphconv.runtime.program import Program, captured_programs


class PrepackedConstant(NamedTuple):
    """`program` takes `address` in place of the constant's address, and keeps that memory alive."""

    program: Program
    address: int


class _OwningProgram(Program):
    def __init__(self, program: Program, owner: Any, device: Device) -> None:
        self.workspace_size = program.workspace_size
        self._program, self._owner, self._device = program, owner, device

    def run(self, addresses: Sequence[int], scales: Sequence[float], stream: int) -> None:
        if self._device.is_capturing(stream):
            captured_programs.add(self)
        self._program.run(addresses, scales, stream)


def prepack_constant(
    program: Program,
    signature: Signature,
    name: str,
    address: int,
    backend: ArrayBackend,
    device: Device,
) -> PrepackedConstant:
    """Copy the input `name` from `address`, in the layout that `program`'s kernels read.

    This synchronizes the current stream, so any other stream may then use the copy.
    """
    owners = []
    with device.as_current():
        stream = backend.get_current_stream(device)
        while prepack := program.extract_prepack(signature.get_index(name)):
            owner, target = backend.allocate_scratch(prepack.nbytes, device, stream)
            owners.append(owner)
            prepack.copy.run([address, target, 0], (), stream)
            program, address = prepack.remainder, target
        if not owners:
            low, high = signature.inputs[name].extent
            offset = -low + low % WORKSPACE_ALIGNMENT
            owner, target = backend.allocate_scratch(offset + high, device, stream)
            device.copy_memory(target + offset + low, address + low, high - low, stream)
            address = target + offset
        device.synchronize_stream(stream)
    return PrepackedConstant(_OwningProgram(program, owner, device), address)
