"""Schedules that stage tensors through channels-last buffers in the workspace.

A tensor needs a staging buffer if its channels have no single stride and no engine supports its
format.
"""

from collections.abc import Mapping

from graphconv.engines.copies import Copy
from graphconv.graph import Problem, Signature, TensorDesc
from graphconv.runtime.schedule import BufferRef, Schedule, Stage


def build_staging_schedule(
    signature: Signature, staging_buffers: Mapping[str, TensorDesc], problem: Problem
) -> Schedule[Copy | Problem]:
    """Return `problem` between the copies of the tensors that `staging_buffers` names."""
    buffer_names = {name: f"staged_{name}" for name in staging_buffers}
    for input_name, output_name in signature.aliases[:1]:
        if input_name in buffer_names and output_name in buffer_names:
            # Sharing one buffer saves L2 capacity.
            buffer_names[output_name] = buffer_names[input_name]
    inputs, outputs = (
        [BufferRef(buffer_names.get(name, name)) for name in tensors]
        for tensors in (signature.inputs, signature.outputs)
    )
    stages: list[Stage[Copy | Problem]] = [Stage(problem, inputs, outputs)]
    for name, staged in staging_buffers.items():
        original = signature.tensors[name]
        original_refs, staged_refs = [BufferRef(name)], [BufferRef(buffer_names[name])]
        if name in signature.outputs:
            stages.append(Stage(Copy(staged, original), staged_refs, original_refs))
        else:
            stages.insert(0, Stage(Copy(original, staged), original_refs, staged_refs))
    temporaries = {buffer_names[name]: staged.nbytes for name, staged in staging_buffers.items()}
    return Schedule(signature, stages, temporaries)
