"""Computing a wgrad as a forward convolution, with the batch and channel axes swapped."""

from dataclasses import replace

from graphconv.devices import Device
from graphconv.engines.rewrites.base import Rewrite, RewriteSchedule
from graphconv.errors import UnsupportedError
from graphconv.graph import ConvKind, Problem
from graphconv.runtime.schedule import Schedule, make_stage


class WgradAsFpropRewrite(Rewrite):
    """Convolves x with dy as the filter, and reduces over the batch.

    After repacking, both operands are K-major, which tensor cores require for float32.
    """

    prefix = "swap"

    def build_schedule(self, problem: Problem, device: Device) -> RewriteSchedule:
        if problem.kind is not ConvKind.WGRAD:
            raise UnsupportedError(f"the swap rewrite requires wgrad, got {problem.kind}")
        if problem.groups > 1:
            raise UnsupportedError(f"the swap rewrite requires groups=1, got {problem.groups}")
        if problem.flip:
            raise UnsupportedError("the swap rewrite requires flip=False, got flip=True")
        *inputs, output = (t.permuted((1, 0, *range(2, t.ndim))) for t in problem.tensors)
        forward = replace(
            problem,
            kind=ConvKind.FORWARD,
            inputs=tuple(inputs),
            output=output,
            stride=problem.dilation,
            dilation=problem.stride,
        )
        return Schedule(problem.signature, [make_stage(forward, problem.signature)])
