"""Timing programs on the device's clock."""

import math

from graphconv.devices import Device
from graphconv.runtime.program import Program
from graphconv.validation import Validator

_MAX_BUFFER_SETS = 8


class Profiler:
    """Times programs on a validator's buffers, which rotate so that they do not stay in L2."""

    def __init__(self, validator: Validator) -> None:
        self._validator = validator

    def time_program(self, program: Program, repetitions: int, rounds: int) -> list[float]:
        """Return the seconds per run in each of `rounds` rounds of `repetitions` runs."""
        validator, suite = self._validator, self._validator.suite
        nbytes = sum(tensor.nbytes for tensor in suite.signature.tensors.values())
        buffer_sets = validator.get_buffer_sets(count_buffer_sets(nbytes, validator.device))
        with validator.create_arena() as arena:
            workspace = arena.allocate_workspace(program.workspace_size)
            addresses = [[b.address for b in (*buffers, workspace)] for buffers in buffer_sets]

            def run_once(repetition: int, stream: int) -> None:
                program.run(addresses[repetition % len(addresses)], suite.probes[0].scales, stream)

            validator.device.synchronize_stream(validator.stream)
            return validator.device.time_function(run_once, repetitions, rounds)


def count_buffer_sets(nbytes: int, device: Device) -> int:
    """Return how many sets of `nbytes` bytes a timing must rotate among to miss L2."""
    return min(max(math.ceil(1.5 * device.l2_bytes / nbytes), 1), _MAX_BUFFER_SETS)
