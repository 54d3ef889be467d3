"""Deterministic split-K: partial accumulators in the workspace, summed in a fixed order."""

from collections.abc import Callable
from dataclasses import replace

from graphconv.devices import Device
from graphconv.engines.triton.arguments import Kernel
from graphconv.engines.triton.engine import schedule_kernel
from graphconv.engines.triton.pointwise import build_pointwise_kernel
from graphconv.graph import Problem, TensorDesc
from graphconv.graph.tensor import Shape
from graphconv.runtime.schedule import BufferRef, Schedule, Stage, make_stage


def schedule_split_k(
    problem: Problem,
    device: Device,
    slice_count: int,
    build_kernel: Callable[[Problem], Kernel],
    order: Shape = (),
) -> Schedule[Kernel]:
    """Return the kernel, followed by a reduction and the epilogue if `slice_count` exceeds 1.

    `order` is the memory order of a partial accumulator's axes. The default is the output's.
    """
    if slice_count == 1:
        return schedule_kernel(problem, build_kernel(problem))
    output, signature, partials = problem.output, problem.signature, BufferRef("partials")
    partial = TensorDesc.dense(output.shape, problem.dtype.accumulator, order or output.order)
    partial = partial.canonical()
    convolution = replace(problem, inputs=(problem.a, problem.b), output=partial, steps=())
    tensors = (partial, *problem.epilogue_inputs, output)
    reduction = make_stage(
        build_pointwise_kernel(device, tensors, problem.steps, problem.epilogue_dtype, slice_count),
        signature,
    )
    a, b, *epilogue_inputs = reduction.inputs
    stages = [
        Stage(build_kernel(convolution), [a, b], [partials]),
        replace(reduction, inputs=[partials, *epilogue_inputs]),
    ]
    return Schedule(signature, stages, {partials.name: slice_count * partial.nbytes})
