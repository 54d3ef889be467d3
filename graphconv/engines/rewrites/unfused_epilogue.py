"""Running the convolution and the rest of its epilogue as two kernels."""

from dataclasses import replace

from graphconv.devices import Device
from graphconv.engines.priority import strip_trailing_clamps
from graphconv.engines.rewrites.base import Rewrite, RewriteSchedule
from graphconv.engines.triton.arguments import Kernel
from graphconv.engines.triton.pointwise import build_pointwise_kernel
from graphconv.errors import UnsupportedError
from graphconv.graph import DType, EpilogueOp, Problem, TensorDesc
from graphconv.graph.tensor import get_channels_last_order
from graphconv.runtime.schedule import BufferRef, Schedule, Stage


class UnfusedEpilogueRewrite(Rewrite):
    """Appends a pointwise kernel, which also converts to the output's strides and dtype.

    The intermediate has the accumulator's dtype, unless rounding it cannot change the result.
    """

    prefix = "split"

    def build_schedule(self, problem: Problem, device: Device) -> RewriteSchedule:
        output, signature = problem.output, problem.signature
        order = get_channels_last_order(output.ndim)
        if not all(operand.is_dense_in(order) for operand in (problem.a, problem.b)):
            order = tuple(range(output.ndim))
        fused_steps, dtype = self._choose_split_point(problem)
        unfused_steps = problem.steps[len(fused_steps) :]
        intermediate_desc = TensorDesc.dense(output.shape, dtype, order).canonical()
        if intermediate_desc == output and not unfused_steps:
            raise UnsupportedError(
                "the problem has no epilogue step or output conversion to unfuse"
            )
        input_count = 2 + sum(step.tensor for step in fused_steps)
        subproblem = replace(
            problem,
            inputs=problem.inputs[:input_count],
            output=intermediate_desc,
            steps=fused_steps,
        )
        tensors = (intermediate_desc, *problem.tensors[input_count:])
        epilogue = build_pointwise_kernel(device, tensors, unfused_steps, problem.epilogue_dtype)
        inputs, outputs = [*map(BufferRef, signature.inputs)], [*map(BufferRef, signature.outputs)]
        intermediate, temporaries = (
            [BufferRef("intermediate")],
            {"intermediate": intermediate_desc.nbytes},
        )
        if intermediate_desc == output and not signature.aliases:  # No input can alias the output.
            intermediate, temporaries = outputs, {}
        stages: list[Stage[Kernel | Problem]] = [
            Stage(subproblem, inputs[:input_count], intermediate),
            Stage(epilogue, intermediate + inputs[input_count:], outputs),
        ]
        return Schedule(signature, stages, temporaries)

    def _choose_split_point(self, problem: Problem) -> tuple[tuple[EpilogueOp, ...], DType]:
        """Return the steps that the inner engine fuses, and the dtype of the intermediate."""
        steps = strip_trailing_clamps(problem.steps)
        is_16_bit = problem.dtype.itemsize == 2 and problem.output.dtype is problem.dtype
        if is_16_bit and not (steps and self._inner.can_store_accumulator):
            return steps, problem.dtype
        return (), problem.dtype.accumulator
