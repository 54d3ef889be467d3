"""Running programs on seeded data in private buffers, and checking what they write."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphconv.arrays import ArrayBackend
from graphconv.devices import Device
from graphconv.errors import ValidationError
from graphconv.graph import TensorDesc
from graphconv.runtime.program import Program
from graphconv.validation.buffers import POISON_BYTE, Arena, GuardedBuffer
from graphconv.validation.data import Pattern
from graphconv.validation.probes import Probe, ProbeSuite

# The bytes that are read on either side of a sample.
_CONTEXT_BYTES = 256
# Up to this distance between samples, one copy to the host is cheaper than two.
_MAX_GAP_BYTES = 64 << 10


class Validator(Arena):
    """Validates programs of one signature. As a context manager, it frees its buffers on exit.

    Attributes:
        suite: The probes that each program must pass.
    """

    def __init__(
        self, suite: ProbeSuite, backend: ArrayBackend, device: Device, stream: int
    ) -> None:
        super().__init__(backend, device, stream)
        self.suite = suite
        (self._output,) = suite.signature.outputs.values()
        self._sample_offsets = suite.sample_offsets * self._output.dtype.itemsize
        self._spans = _merge_into_spans(self._sample_offsets, self._output)
        self._buffer_sets: list[list[GuardedBuffer]] = []
        self._loaded_patterns = suite.probes[0].patterns

    def validate_program(self, program: Program) -> None:
        """Raise ValidationError if a sample is wrong, or if memory outside the output changed."""
        (buffers,) = self.get_buffer_sets(1)
        with self.create_arena() as arena:
            workspace = arena.allocate_workspace(program.workspace_size)
            try:
                for probe in self.suite.probes:
                    self._run_probe(program, probe, buffers, workspace)
            finally:
                # A faulty program may have overwritten any input, so all are restored.
                self._load_patterns(self.suite.probes[0].patterns, buffers, reload_all=True)

    def get_buffer_sets(self, set_count: int) -> list[list[GuardedBuffer]]:
        """Return buffers for the signature's tensors, whose inputs contain ordinary data."""
        inputs, patterns = self.suite.signature.inputs.values(), self.suite.probes[0].patterns
        while len(self._buffer_sets) < set_count:
            span_edges = np.array([(start, stop - 1) for start, stop in self._spans])
            input_buffers = [*map(self.allocate_input, inputs, patterns)]
            output = self.allocate_output(self._output, np.append(span_edges, self._sample_offsets))
            self._buffer_sets.append([*input_buffers, output])
        return self._buffer_sets[:set_count]

    def _load_patterns(
        self, patterns: list[Pattern], buffers: list[GuardedBuffer], reload_all: bool = False
    ) -> None:
        for buffer, pattern, loaded in zip(buffers, patterns, self._loaded_patterns, strict=False):
            if reload_all or pattern is not loaded:
                buffer.fill_with_pattern(pattern)
        self._loaded_patterns = patterns

    def _run_probe(
        self, program: Program, probe: Probe, buffers: list[GuardedBuffer], workspace: GuardedBuffer
    ) -> None:
        output, addresses = buffers[-1], [buffer.address for buffer in (*buffers, workspace)]
        self._load_patterns(probe.patterns, buffers)
        output.poison_all()
        workspace.poison_all()
        if probe.in_place:
            (aliased_name, _), *_ = self.suite.signature.aliases
            aliased_index = self.suite.signature.get_index(aliased_name)
            for start, stop in self._spans:
                source = addresses[aliased_index] + start
                self.device.copy_memory(output.address + start, source, stop - start, self.stream)
            addresses[aliased_index] = output.address
        program.run(addresses, probe.scales, self.stream)
        spans = [output.read_range(output.address + a, output.address + b) for a, b in self._spans]
        if not output.has_intact_guards() or not (probe.in_place or self._has_intact_gaps(spans)):
            raise ValidationError("writes outside its output")
        if not workspace.has_intact_guards():
            raise ValidationError("writes outside its workspace")
        if error_message := probe.find_error(self._gather_samples(spans)):
            raise ValidationError(probe.label + error_message)

    def _gather_samples(self, spans: Sequence[NDArray[np.uint8]]) -> NDArray[Any]:
        starts = np.array([start for start, _ in self._spans])
        concatenated_starts = np.cumsum([0, *map(len, spans)])
        span_indices = np.searchsorted(starts, self._sample_offsets, side="right") - 1
        offsets = concatenated_starts[span_indices] + self._sample_offsets - starts[span_indices]
        dtype = self._output.dtype
        return np.asarray(np.concatenate(spans).view(dtype.numpy)[offsets // dtype.itemsize])

    def _has_intact_gaps(self, spans: Sequence[NDArray[np.uint8]]) -> bool:
        """Return whether the memory between the elements of a strided output is unchanged."""
        output = self._output
        (low, high), itemsize = output.extent, output.dtype.itemsize
        if high - low == output.nbytes:
            return True
        remainders = np.concatenate([np.arange(a - low, b - low, itemsize) for a, b in self._spans])
        remainders //= itemsize
        for axis in output.order:
            if stride := abs(output.strides[axis]):
                remainders -= np.minimum(remainders // stride, output.shape[axis] - 1) * stride
        return bool(
            (np.concatenate(spans).reshape(-1, itemsize)[remainders != 0] == POISON_BYTE).all()
        )


def _merge_into_spans(sample_offsets: NDArray[Any], tensor: TensorDesc) -> list[tuple[int, int]]:
    """Return a few byte ranges that cover the samples and their surroundings."""
    low, high = tensor.extent
    offsets = np.unique(sample_offsets)
    breaks = np.flatnonzero(np.diff(offsets) > _MAX_GAP_BYTES)
    first_offsets, last_offsets = offsets[np.append(0, breaks + 1)], offsets[np.append(breaks, -1)]
    starts = np.maximum(first_offsets - _CONTEXT_BYTES, low)
    return list(
        zip(starts.tolist(), np.minimum(last_offsets + _CONTEXT_BYTES, high).tolist(), strict=True)
    )
