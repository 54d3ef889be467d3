"""Splitting a strided dgrad into stride-1 dgrads, which multiply no inserted zeros."""

import itertools
import math
from dataclasses import replace

from graphconv.devices import Device
from graphconv.engines.base import Candidate, Target
from graphconv.engines.rewrites.base import Rewrite, RewriteSchedule
from graphconv.engines.triton.arguments import Kernel
from graphconv.errors import UnsupportedError
from graphconv.graph import Problem
from graphconv.runtime.schedule import Schedule, Stage, make_stage

_MAX_PHASES = 16


class StridePhaseRewrite(Rewrite):
    """Runs one subproblem per phase: outputs that are a stride apart, with every stride-th tap.

    Phases differ in filter size, so all but the first use the inner engine's heuristic choice. That
    bypasses `planning.filter`, so every candidate of the inner engine must satisfy its checks.
    """

    prefix = "phases"

    def build_schedule(self, problem: Problem, device: Device) -> RewriteSchedule:
        if not problem.is_strided_dgrad:
            raise UnsupportedError(
                f"stride phases require dgrad with stride > 1, got {problem.kind} with "
                f"stride={problem.stride}"
            )
        if math.prod(problem.stride) > _MAX_PHASES:
            raise UnsupportedError(
                f"stride phases require prod(stride) <= {_MAX_PHASES}, got stride={problem.stride}"
            )
        for axis in problem.axes:
            if axis.stride > 1 and axis.dilation > 1:
                raise UnsupportedError(
                    f"stride phases require dilation=1 on a strided axis, got {axis.dilation}"
                )
            if axis.stride > 1 and axis.taps < axis.stride:
                raise UnsupportedError(
                    f"stride phases require filter size >= stride={axis.stride}, got {axis.taps}"
                )
        sizes = map(min, problem.stride, problem.output.shape[2:])
        starts = itertools.product(*map(range, sizes))
        return Schedule(problem.signature, [_make_phase_stage(problem, start) for start in starts])

    def select_candidate(self, first: Candidate, subproblem: Problem, target: Target) -> Candidate:
        return next(self._inner.iter_candidates(subproblem, target))


def _make_phase_stage(problem: Problem, start: tuple[int, ...]) -> Stage[Kernel | Problem]:
    tensors, offsets, padding = list(problem.tensors), [0] * len(problem.tensors), []
    for axis_index, (axis, first_output) in enumerate(zip(problem.axes, start, strict=True), 2):
        pad_before, tap = divmod(first_output + axis.pad_before, axis.stride)
        padding.append(pad_before)
        if problem.flip:
            tap = (axis.taps - 1 - tap) % axis.stride
        for tensor_index, tensor in enumerate(tensors[1:], 1):
            if tensor.shape[axis_index] > 1:
                slice_start = tap if tensor_index == 1 else first_output
                tensors[tensor_index], offset = tensor.sliced(
                    axis_index, slice_start, tensor.shape[axis_index], axis.stride
                )
                offsets[tensor_index] += offset
    *inputs, output = tensors
    ones = (1,) * len(start)
    phase = replace(
        problem, inputs=tuple(inputs), output=output, stride=ones, padding=tuple(padding)
    )
    return make_stage(phase, problem.signature, offsets)
