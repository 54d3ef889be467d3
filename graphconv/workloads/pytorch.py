"""The eager PyTorch baseline for a problem."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from torch.nn import functional

from graphconv.arrays.torch import TORCH
from graphconv.cache.keys import PlanKey
from graphconv.devices import Device
from graphconv.graph import ConvKind, EpilogueOp, Problem
from graphconv.graph.tensor import compute_dense_strides
from graphconv.planning.profiler import count_buffer_sets
from graphconv.workloads.layers import MemoryFormat
from graphconv.workloads.timing import measure_median_time

type TensorFunction = Callable[[Any], Any]

# The activations that PyTorch does not provide as `functional.<name>(value, inplace=True)`.
_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "clamp": torch.clamp_,
    "sigmoid": torch.sigmoid_,
    "tanh": torch.tanh_,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "softplus": functional.softplus,
}


def supports_device(device: Device) -> bool:
    return not device.is_gpu or bool(torch.cuda.is_available())


def time_pytorch(key: PlanKey) -> float | None:
    """Return PyTorch's seconds per call, or None if no single convolution computes the problem.

    PyTorch runs in cuDNN benchmark mode, with the precision and determinism of `key`.
    """
    problem, device = key.problem, key.device
    if not has_equivalent(problem):
        return None
    # Rotate through operand sets as graphconv's profiler does, so that neither side hits in L2.
    set_count = count_buffer_sets(problem.nbytes, device)
    with device.as_current(), _override_backend_flags(key):
        calls = [bind_problem(problem, make_inputs(problem, device)) for _ in range(set_count)]

        def run_call(repetition: int, stream: int) -> None:
            with TORCH.make_stream_current(stream, device):
                calls[repetition % set_count]()

        calls[0]()  # The first call searches for an algorithm.
        device.synchronize_stream(TORCH.get_current_stream(device))
        return measure_median_time(partial(device.time_function, run_call))


@contextmanager
def _override_backend_flags(key: PlanKey) -> Iterator[None]:
    """Temporarily set the flags of `torch.backends` to match `key`.

    `cudnn.flags` is unusable: it reads `allow_tf32`, which raises if `fp32_precision` is set.
    """
    cudnn = torch.backends.cudnn
    overrides = (
        (cudnn, "enabled", True),
        (cudnn, "benchmark", True),
        (cudnn, "deterministic", key.deterministic),
        (cudnn.conv, "fp32_precision", "tf32" if key.allow_tf32 else "ieee"),
        (torch.backends.mkldnn.conv, "fp32_precision", "ieee"),
    )
    with ExitStack() as stack:
        for backend, name, value in overrides:
            if (previous := getattr(backend, name)) != value:
                stack.callback(setattr, backend, name, previous)
                setattr(backend, name, value)
        yield


def has_equivalent(problem: Problem) -> bool:
    """Return whether one PyTorch convolution supports the problem's padding, dtypes and flip."""
    is_symmetric = all(0 <= axis.pad_before - axis.pad_after < axis.stride for axis in problem.axes)
    has_supported_dtypes = problem.dtype.itemsize > 1 and problem.output.dtype is problem.dtype
    return is_symmetric and has_supported_dtypes and not problem.flip


def make_inputs(problem: Problem, device: Device) -> list[Any]:
    """Return random inputs in the problem's memory format, or channels-first if that is mixed."""
    layout = MemoryFormat.find_common(problem.x, problem.y) or MemoryFormat.CHANNELS_FIRST
    return [
        torch.empty_strided(
            tensor.shape,
            compute_dense_strides(tensor.shape, layout.get_axis_order(tensor.ndim)),
            dtype=getattr(torch, problem.dtype),
            device=str(device),
        ).uniform_(-1, 1)
        for tensor in problem.inputs
    ]


def bind_problem(problem: Problem, inputs: Sequence[Any]) -> Callable[[], Any]:
    """Return a function that runs the convolution and its epilogue, in place where possible.

    `problem` is interpreted here, so that the returned function spends time only in PyTorch.
    """
    bias_index = _find_bias_index(problem)
    convolve = _bind_convolution(
        problem, inputs[0], inputs[1], inputs[bias_index].view(-1) if bias_index else None
    )
    apply_epilogue = build_epilogue(problem, inputs, fused_bias_index=bias_index)
    return lambda: apply_epilogue(convolve())


def build_epilogue(
    problem: Problem, inputs: Sequence[Any], fused_bias_index: int | None = None
) -> TensorFunction:
    """Return a function that applies the epilogue to the convolution's output.

    `fused_bias_index` is the index of an input that the convolution has already added.
    """
    functions = [
        _bind_epilogue_op(step, None if input_index is None else inputs[input_index])
        for step, input_index, _ in problem.iter_indexed_steps()
        if input_index is None or input_index != fused_bias_index
    ]

    def apply_epilogue(value: Any) -> Any:
        for function in functions:
            value = function(value)
        return value

    return apply_epilogue


def _find_bias_index(problem: Problem) -> int | None:
    """Return the index of a bias that PyTorch's convolution can fuse, which saves a CPU pass."""
    channels = problem.output.shape[1]
    for step, input_index, _ in problem.iter_indexed_steps():
        if (
            step != EpilogueOp("add", tensor=True)
            or input_index is None
            or problem.kind is ConvKind.WGRAD
        ):
            break
        if problem.inputs[input_index].shape[1] == problem.inputs[input_index].size == channels:
            return input_index
    return None


def _bind_convolution(problem: Problem, a: Any, b: Any, bias: Any) -> Callable[[], Any]:
    transposed = problem.kind is ConvKind.DGRAD
    output_padding = [(axis.pad_before - axis.pad_after) * transposed for axis in problem.axes]
    parameters = (
        problem.stride,
        problem.padding,
        problem.dilation,
        transposed,
        output_padding,
        problem.groups,
    )
    if problem.kind is not ConvKind.WGRAD:
        return partial(torch.convolution, a, b, bias, *parameters)
    w = a.new_empty(problem.w.shape)  # Only its shape is read.
    backward, output_mask = torch.ops.aten.convolution_backward.default, (False, True, False)
    return lambda: backward(b, a, w, None, *parameters, output_mask)[1]


def _bind_epilogue_op(step: EpilogueOp, operand: Any) -> TensorFunction:
    if function := step.function:
        call = _ACTIVATIONS.get(function.name)
        call = call or partial(getattr(functional, function.name), inplace=True)
        return lambda value: call(value, *function.parameters)
    if step.dtype:
        dtype = getattr(torch, step.dtype)
        return lambda value: value.to(dtype).to(value.dtype)
    # The value of a scale does not affect the time.
    return methodcaller(f"{step.op}_", 0.5 if operand is None else operand)
