"""Sequences of stages over named buffers, and the programs that run them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from graphconv.graph import Signature
from graphconv.runtime.program import Prepack, Program
from graphconv.runtime.workspace import WorkspaceAllocator


class BufferRef(NamedTuple):
    """A byte offset into a tensor of the schedule's signature, or into one of its temporaries."""

    name: str
    offset: int = 0


@dataclass(frozen=True, slots=True)
class Stage[Work]:
    """`work` takes the addresses of `inputs`, then those of `outputs`, and all the scales."""

    work: Work
    inputs: Sequence[BufferRef]
    outputs: Sequence[BufferRef]

    @property
    def buffers(self) -> tuple[BufferRef, ...]:
        return (*self.inputs, *self.outputs)


def make_stage[Work](
    work: Work, signature: Signature, offsets: Sequence[int] | None = None
) -> Stage[Work]:
    """Return a stage over all the tensors of `signature`, each at its byte offset."""
    buffers = [*map(BufferRef, signature.tensors, offsets or [0] * len(signature.tensors))]
    return Stage(work, buffers[: len(signature.inputs)], buffers[len(signature.inputs) :])


@dataclass(frozen=True, slots=True)
class Schedule[Work]:
    """Stages that run in order on one stream.

    `Work` describes a stage before compilation (a kernel, a subproblem or a copy), and is `Program`
    after it.

    Attributes:
        temporaries: The size in bytes of each buffer that is not in `signature`, by name.
    """

    signature: Signature
    stages: Sequence[Stage[Work]]
    temporaries: Mapping[str, int] = field(default_factory=dict)

    def map_work[Result](self, function: Callable[[Work], Result]) -> "Schedule[Result]":
        stages = [Stage(function(stage.work), stage.inputs, stage.outputs) for stage in self.stages]
        return Schedule(self.signature, stages, self.temporaries)

    def allocate_workspace(
        self, get_scratch_size: Callable[[Work], int] = lambda work: 0
    ) -> tuple[dict[str | int, int], int]:
        """Return the offsets in the workspace, and its size.

        The offsets are those of each temporary by name, and of each stage's scratch by stage index.
        """
        allocator = WorkspaceAllocator()
        offsets: dict[str | int, int] = {}
        names = [{buffer.name for buffer in stage.buffers} for stage in self.stages]
        for name, nbytes in self.temporaries.items():
            uses = [index for index, used in enumerate(names) if name in used]
            offsets[name] = allocator.allocate_buffer(nbytes, uses[0], uses[-1])
        for index, stage in enumerate(self.stages):
            offsets[index] = allocator.allocate_buffer(get_scratch_size(stage.work), index, index)
        return offsets, allocator.nbytes

    def extract_copy(self, name: str) -> "tuple[Work, int, Schedule[Work]] | None":
        """Remove the stage that copies the input `name` to a temporary, if there is one.

        Returns:
            That stage's work, the size of the copy, and a schedule that takes the copy as `name`.
        """
        source = BufferRef(name)
        copy = next((stage for stage in self.stages if [*stage.inputs] == [source]), None)
        if copy is None:
            return None
        (target,) = copy.outputs
        rest = [stage for stage in self.stages if stage is not copy]
        if any(target in stage.outputs for stage in rest):  # Each run overwrites this copy.
            return None
        stages = [
            replace(stage, inputs=[source if ref == target else ref for ref in stage.inputs])
            for stage in rest
        ]
        temporaries = dict(self.temporaries)
        return (
            copy.work,
            temporaries.pop(target.name),
            Schedule(self.signature, stages, temporaries),
        )


def link_schedule(schedule: Schedule[Program]) -> Program:
    """Return the program that runs `schedule`. A single pass-through stage needs no wrapper."""
    first, *rest = schedule.stages
    if not rest and first.buffers == make_stage(None, schedule.signature).buffers:
        return first.work
    return _ScheduledProgram(schedule)


class _ScheduledProgram(Program):
    def __init__(self, schedule: Schedule[Program]) -> None:
        self._schedule = schedule
        offsets, self.workspace_size = schedule.allocate_workspace(lambda p: p.workspace_size)

        def resolve_buffer(buffer: BufferRef) -> tuple[int, int]:
            if buffer.name in offsets:
                return -1, offsets[buffer.name] + buffer.offset
            return schedule.signature.get_index(buffer.name), buffer.offset

        self._launches = [
            (stage.work.run, [*map(resolve_buffer, stage.buffers), (-1, offsets[index])])
            for index, stage in enumerate(schedule.stages)
        ]

    def run(self, addresses: Sequence[int], scales: Sequence[float], stream: int) -> None:
        for run_stage, buffers in self._launches:
            run_stage([addresses[index] + offset for index, offset in buffers], scales, stream)

    def export_code(self) -> dict[str, bytes]:
        codes = (stage.work.export_code() for stage in self._schedule.stages)
        return {key: blob for code in codes for key, blob in code.items()}

    def extract_prepack(self, input_index: int) -> Prepack | None:
        name = list(self._schedule.signature.inputs)[input_index]
        if extracted := self._schedule.extract_copy(name):
            copy, nbytes, remainder = extracted
            return Prepack(copy, nbytes, link_schedule(remainder))
        return None
