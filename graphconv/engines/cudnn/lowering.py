"""Lowering a problem to a cuDNN operation graph."""

from collections.abc import Callable
from typing import Any

from graphconv.engines.cudnn.frontend import CONVOLUTION_MODES, BackendGraph, cudnn
from graphconv.errors import UnsupportedError
from graphconv.graph import ConvKind, DType, PointwiseDesc, Problem, TensorDesc
from graphconv.graph.convolution import Axis
from graphconv.graph.tensor import (
    FULL_ALIGNMENT,
    Shape,
    compute_dense_strides,
    get_channels_last_order,
)

# Tensors have the UIDs 1, 2, ... in the order of `Problem.tensors`, and scales follow them.
_FIRST_UID = 1
# Above this size, the 32-bit offsets of some engines overflow.
_MAX_TENSOR_BYTES = 2**31 - 1

_DATA_TYPES = {
    DType.FLOAT64: cudnn.data_type.DOUBLE,
    DType.FLOAT32: cudnn.data_type.FLOAT,
    DType.FLOAT16: cudnn.data_type.HALF,
    DType.BFLOAT16: cudnn.data_type.BFLOAT16,
    DType.FLOAT8: cudnn.data_type.FP8_E4M3,
    DType.INT32: cudnn.data_type.INT32,
    DType.INT8: cudnn.data_type.INT8,
}

# An activation that is missing here, or has other parameters, runs in UnfusedEpilogueRewrite.
_ACTIVATIONS: dict[PointwiseDesc, Callable[[Any, Any], Any]] = {
    PointwiseDesc("relu"): BackendGraph.relu,
    PointwiseDesc("relu6"): lambda graph, value: graph.relu(value, lower_clip=0.0, upper_clip=6.0),
    PointwiseDesc("elu"): BackendGraph.elu,
    PointwiseDesc("sigmoid"): BackendGraph.sigmoid,
    PointwiseDesc("tanh"): BackendGraph.tanh,
    PointwiseDesc("silu"): BackendGraph.swish,
    PointwiseDesc("gelu"): BackendGraph.gelu,
    PointwiseDesc("gelu_tanh"): BackendGraph.gelu_approx_tanh,
}


def lower_problem(problem: Problem, **device_arguments: Any) -> Any:
    """Build the operation graph for a `handle` or, without a GPU, for a `device_property`."""
    _check_support(problem)
    order = _find_common_order(problem)
    compute_type = _DATA_TYPES[problem.epilogue_dtype]
    graph = BackendGraph(
        intermediate_data_type=compute_type, compute_data_type=compute_type, **device_arguments
    )

    def declare_tensor(tensor: TensorDesc, uid: int, **attributes: Any) -> Any:
        shape, strides = _get_dims_and_strides(tensor.shape, order)
        return graph.tensor(shape, strides, _DATA_TYPES[tensor.dtype], uid=uid, **attributes)

    inputs = [declare_tensor(tensor, uid) for uid, tensor in enumerate(problem.inputs, _FIRST_UID)]
    output_uid = _FIRST_UID + len(inputs)
    scalar = TensorDesc((1,) * problem.output.ndim, problem.epilogue_dtype)
    shape, strides = _get_dims_and_strides(problem.output.shape, order)
    value = _add_convolution(graph, problem, *inputs[:2]).set_dim(shape).set_stride(strides)
    for step, input_index, scale_index in problem.iter_indexed_steps():
        if step.function:
            value = _ACTIVATIONS[step.function](graph, value)
            continue
        operand = None if input_index is None else inputs[input_index]
        if scale_index is not None:
            factor = declare_tensor(scalar, output_uid + 1 + scale_index, is_pass_by_value=True)
            operand = factor if operand is None else graph.mul(operand, factor)
        value = getattr(graph, step.op)(value, operand)
    value.set_output(True).set_data_type(_DATA_TYPES[problem.output.dtype]).set_uid(output_uid)
    value.set_dim(shape).set_stride(strides)
    graph.validate()
    graph.build_operation_graph()
    return graph


def _add_convolution(graph: Any, problem: Problem, a: Any, b: Any) -> Any:
    # cuDNN has few 1-D engines, so a 1-D convolution becomes 2-D with height 1.
    axes = (Axis(1, 1, 1, 0, 0),) * (len(problem.axes) == 1) + problem.axes
    add_node = {
        ConvKind.FORWARD: graph.conv_fprop,
        ConvKind.DGRAD: graph.conv_dgrad,
        ConvKind.WGRAD: graph.conv_wgrad,
    }[problem.kind]
    return add_node(
        a,
        b,
        pre_padding=[axis.pad_before for axis in axes],
        post_padding=[_choose_post_padding(axis) for axis in axes],
        stride=[axis.stride for axis in axes],
        dilation=[axis.dilation for axis in axes],
        convolution_mode=CONVOLUTION_MODES[problem.flip],
        compute_data_type=_DATA_TYPES[problem.dtype.accumulator],
    )


def _choose_post_padding(axis: Axis) -> int:
    """Prefer symmetric padding, which more engines support.

    Extra trailing padding of less than one stride does not change the output.
    """
    for post_padding in (axis.pad_before, max(axis.pad_after, 0)):
        if axis.pad_before >= 0 and 0 <= post_padding - axis.pad_after < axis.stride:
            return post_padding
    raise UnsupportedError(
        f"cuDNN requires padding >= 0, got padding=({axis.pad_before}, {axis.pad_after})"
    )


def _check_support(problem: Problem) -> None:
    if not problem.reduction_size:
        raise UnsupportedError("cuDNN requires a nonempty reduction, got reduction_size=0")
    if (nbytes := max(tensor.nbytes for tensor in problem.tensors)) > _MAX_TENSOR_BYTES:
        raise UnsupportedError(f"cuDNN requires tensors smaller than 2 GiB, got {nbytes} bytes")
    if (alignment := min(tensor.alignment for tensor in problem.tensors)) < FULL_ALIGNMENT:
        raise UnsupportedError(
            f"cuDNN requires addresses aligned to {FULL_ALIGNMENT} bytes, got alignment={alignment}"
        )
    is_exact = (
        problem.dtype.is_integer and problem.output.dtype is DType.INT32 and not problem.steps
    )
    if problem.output.dtype.is_integer and not is_exact:
        raise UnsupportedError(
            f"cuDNN does not round ties away from zero, which output dtype {problem.output.dtype} "
            "requires"
        )
    for step in problem.steps:
        if step.op == "cast" or (step.function and step.function not in _ACTIVATIONS):
            raise UnsupportedError(f"cuDNN cannot fuse the epilogue step {step}")


def _find_common_order(problem: Problem) -> Shape:
    ndim = problem.output.ndim
    for order in (get_channels_last_order(ndim), tuple(range(ndim))):
        if all(tensor.is_dense_in(order) for tensor in problem.tensors):
            return order
    raise UnsupportedError(
        "cuDNN requires dense tensors, either all channels-first or all channels-last"
    )


def _get_dims_and_strides(shape: Shape, order: Shape) -> tuple[list[int], list[int]]:
    """Return dense strides even for axes of size 1, because cuDNN infers `order` from them."""
    if len(shape) == 3:
        shape = (*shape[:2], 1, shape[2])
        order = get_channels_last_order(4) if order == get_channels_last_order(3) else (0, 1, 2, 3)
    return list(shape), list(compute_dense_strides(shape, order))
