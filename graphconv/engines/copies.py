"""Programs that copy a tensor to another layout."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphconv.devices import Device
from graphconv.devices.host import view_host_memory
from graphconv.engines.base import Target
from graphconv.engines.triton.engine import build_launcher
from graphconv.engines.triton.pointwise import build_pointwise_kernel
from graphconv.engines.vectorized_copy import view_as_int32
from graphconv.graph import TensorDesc
from graphconv.runtime.program import Program


class Copy(NamedTuple):
    """A copy between two layouts with the same shape and dtype."""

    source: TensorDesc
    target: TensorDesc


def build_copy_program(copy: Copy, device: Device) -> Program:
    if device.is_gpu:
        return build_launcher(build_pointwise_kernel(device, view_as_int32(*copy)), Target(device))
    return _HostCopyProgram(view_as_int32(*copy))


class _HostCopyProgram(Program):
    def __init__(self, tensors: Sequence[TensorDesc]) -> None:
        self._tensors = tensors

    def run(self, addresses: Sequence[int], scales: Sequence[float], stream: int) -> None:
        source, target = map(view_host_memory, self._tensors, addresses)
        np.copyto(target, source)
