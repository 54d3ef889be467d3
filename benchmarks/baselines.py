"""The implementations that `benchmarks.layers` compares graphconv with."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cudnn
import torch
from torch.nn import functional

from benchmarks import cudnn_frontend
from benchmarks.catalog import LayerFunction, ModelLayer
from benchmarks.internals import compute_channels_last_strides

# In place wherever PyTorch has such a variant.
_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "": lambda value: value,
    "sigmoid": torch.sigmoid_,
    "gelu": functional.gelu,
    **{
        name: partial(getattr(functional, name), inplace=True) for name in ("relu", "relu6", "silu")
    },
}
_X_UID, _W_UID, _RESIDUAL_UID, _BIAS_UID, _Y_UID = range(1, 6)


def make_eager(layer: ModelLayer) -> LayerFunction:
    problem, activation = layer.problem, _ACTIVATIONS[layer.activation]
    convolve = getattr(functional, layer.function_name)
    stride, padding = problem.stride, problem.padding
    dilation, groups = problem.dilation, problem.groups

    def run_layer(x: Any, w: Any, bias: Any, residual: Any) -> Any:
        y = convolve(x, w, bias, stride, padding, dilation=dilation, groups=groups)
        return activation(y if residual is None else y.add_(residual))

    return run_layer


def make_fused(layer: ModelLayer) -> LayerFunction | None:
    """Use `cudnn_convolution_relu` or `_add_relu`, or return None if neither supports `layer`."""
    problem = layer.problem
    if layer.activation != "relu" or layer.is_transposed or len(problem.stride) == 1:
        return None
    conv_arguments = (problem.stride, problem.padding, problem.dilation, problem.groups)

    def run_layer(x: Any, w: Any, bias: Any, residual: Any) -> Any:
        if residual is None:
            return torch.cudnn_convolution_relu(x, w, bias, *conv_arguments)
        return torch.cudnn_convolution_add_relu(x, w, residual, 1.0, bias, *conv_arguments)

    return run_layer


def make_compiled(layer: ModelLayer) -> LayerFunction:
    torch.compiler.reset()
    return torch.compile(make_eager(layer), dynamic=False, fullgraph=True)


PYTORCH_FACTORIES = {"eager": make_eager, "fused": make_fused, "compiled": make_compiled}


def build_frontend_plans(layer: ModelLayer) -> list[bytes]:
    """Return every fused plan that the cuDNN frontend's heuristics list, serialized."""
    try:
        # Tensor cores would round float32 to TF32.
        return cudnn_frontend.build_plans(
            _build_frontend_graph(layer), allow_tensor_cores=layer.problem.dtype != "float32"
        )
    except cudnn_frontend.UNSUPPORTED_ERRORS:
        return []


def make_frontend(layer: ModelLayer, plan: bytes) -> LayerFunction:
    execute_plan, shape = cudnn_frontend.load_plan(plan), layer.problem.output.shape
    strides = compute_channels_last_strides(shape)

    def run_layer(x: Any, w: Any, bias: Any, residual: Any) -> Any:
        y = torch.empty_strided(shape, strides, dtype=x.dtype, device="cuda")
        if not torch.cuda.is_current_stream_capturing():
            y.fill_(torch.nan)  # Otherwise, a plan that writes nothing could pass on stale memory.
        tensors = {_X_UID: x, _W_UID: w, _RESIDUAL_UID: residual, _BIAS_UID: bias, _Y_UID: y}
        execute_plan({uid: t.data_ptr() for uid, t in tensors.items() if t is not None})
        return y

    return run_layer


def _build_frontend_graph(layer: ModelLayer) -> Any:
    """Order the epilogue as cuDNN's precompiled engines require, and express 1-D as 2-D."""
    problem, types = layer.problem, cudnn.data_type
    dtypes = {"float16": types.HALF, "bfloat16": types.BFLOAT16, "float32": types.FLOAT}
    dtype, is_1d = dtypes[problem.dtype], len(problem.stride) == 1
    graph = cudnn_frontend.create_graph(dtype)

    def add_input(shape: tuple[int, ...], uid: int) -> Any:
        return graph.tensor(*cudnn_frontend.make_layout(shape), dtype, uid=uid)

    y = (graph.conv_dgrad if layer.is_transposed else graph.conv_fprop)(
        add_input(problem.a.shape, _X_UID),
        add_input(problem.w.shape, _W_UID),
        padding=[0] * is_1d + list(problem.padding),
        stride=[1] * is_1d + list(problem.stride),
        dilation=[1] * is_1d + list(problem.dilation),
    )
    cudnn_frontend.set_layout(y, problem.output.shape)
    if layer.has_residual:
        y = graph.add(y, add_input(problem.output.shape, _RESIDUAL_UID))
    if layer.has_bias:
        y = graph.add(y, add_input(problem.inputs[-1].shape, _BIAS_UID))
    if layer.activation == "relu6":
        y = graph.relu(y, lower_clip=0.0, upper_clip=6.0)
    elif layer.activation:
        y = getattr(graph, layer.activation.replace("silu", "swish"))(y)
    cudnn_frontend.finalize_graph(graph, y, problem.output.shape, dtype, _Y_UID)
    return graph
