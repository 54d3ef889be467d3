"""Shape and dtype inference for each kind of convolution.

The `make_*_problem` functions take tensors in the caller's data format, and return a Problem
without an epilogue.
"""

from typing import Any

from graphconv.errors import InvalidTypeError, InvalidValueError
from graphconv.graph.convolution import (
    Axis,
    ConvDesc,
    PerAxis,
    expand_per_axis,
    read_bounded_integers,
)
from graphconv.graph.dtypes import DType, get_dtype_advice
from graphconv.graph.formats import DataFormat
from graphconv.graph.problem import ConvKind, Problem
from graphconv.graph.tensor import Shape, TensorDesc, read_integers

# Indices along an axis, padding included, must fit the GPU's 32-bit index arithmetic.
MAX_AXIS_SIZE = 2**31 - 2**16
_INTEGER_PRESERVING_ACTIVATIONS = ("relu", "relu6")


def make_forward_problem(
    data_format: DataFormat, conv: ConvDesc, x: TensorDesc, w: TensorDesc
) -> Problem:
    x, w = data_format.to_canonical(x), data_format.to_canonical(w)
    axes, shape = _infer_forward_shape(data_format, conv, x.shape, w.shape, "x", "w")
    return _make_problem(ConvKind.FORWARD, data_format, conv, axes, (x, w), shape)


def make_dgrad_problem(
    data_format: DataFormat, conv: ConvDesc, dy: TensorDesc, w: TensorDesc, shape: Any
) -> Problem:
    dy, w = data_format.to_canonical(dy), data_format.to_canonical(w)
    shape = _read_shape_argument(data_format, shape, "input_shape")
    axes, expected_shape = _infer_forward_shape(
        data_format, conv, shape, w.shape, "input_shape", "w"
    )
    _check_gradient(data_format, dy, expected_shape)
    return _make_problem(ConvKind.DGRAD, data_format, conv, axes, (dy, w), shape)


def make_wgrad_problem(
    data_format: DataFormat, conv: ConvDesc, x: TensorDesc, dy: TensorDesc, shape: Any
) -> Problem:
    x, dy = data_format.to_canonical(x), data_format.to_canonical(dy)
    shape = _read_shape_argument(data_format, shape, "weight_shape")
    axes, expected_shape = _infer_forward_shape(
        data_format, conv, x.shape, shape, "x", "weight_shape"
    )
    _check_gradient(data_format, dy, expected_shape)
    return _make_problem(ConvKind.WGRAD, data_format, conv, axes, (x, dy), shape)


def make_transposed_problem(
    data_format: DataFormat, conv: ConvDesc, x: TensorDesc, w: TensorDesc, output_padding: PerAxis
) -> Problem:
    x, w = data_format.to_canonical(x), data_format.to_canonical(w)
    _check_sizes(data_format, conv, x.shape, w.shape, "x", "w")
    if x.shape[1] != w.shape[0]:
        raise InvalidValueError(
            f"x has {x.shape[1]} channels, but w {data_format.from_canonical_shape(w.shape)} "
            f"needs {w.shape[0]}"
        )
    axes = conv.axes(x.shape[2:], w.shape[2:], transposed=True)
    output_paddings = expand_per_axis(
        read_bounded_integers(0, output_padding, "output_padding"), len(axes), "output_padding"
    )
    sizes = []
    for axis, size, extra_size in zip(axes, x.shape[2:], output_paddings, strict=True):
        if extra_size >= max(axis.stride, axis.dilation):
            raise InvalidValueError(
                f"output_padding is {extra_size}, but must be less than the stride ({axis.stride}) "
                f"or the dilation ({axis.dilation})"
            )
        sizes.append(axis.get_input_size(size) + extra_size)
    if min(sizes) < 1:
        raise InvalidValueError(
            f"padding {conv.padding} is too large: the result's spatial sizes would be "
            f"{tuple(sizes)}, but must be at least 1"
        )
    shape = (x.shape[0], w.shape[1] * conv.groups, *sizes)
    return _make_problem(ConvKind.DGRAD, data_format, conv, axes, (x, w), shape)


def check_operands(operands: dict[str, TensorDesc]) -> None:
    """Check that the convolution's two operands have the same rank and the same supported dtype."""
    (a_name, a), (b_name, b) = operands.items()
    if a.dtype is DType.INT32:
        raise InvalidTypeError(f"{a_name} has dtype int32; {get_dtype_advice(a_name)}")
    if b.dtype is not a.dtype:
        raise InvalidTypeError(f"{b_name} has dtype {b.dtype}, but {a_name} has {a.dtype}")
    if b.ndim != a.ndim:
        raise InvalidValueError(
            f"{b_name} has shape {b.shape}, but needs {a.ndim} axes to match {a_name}"
        )


def read_result_dtype(dtype: Any, argument: str) -> DType:
    """Convert and validate the dtype of a result or of an epilogue operand."""
    if (result_dtype := DType.from_dtype_like(dtype, argument)) is DType.FLOAT8:
        raise InvalidTypeError(
            f"{argument} has dtype {result_dtype}, which only the convolution's operands may have; "
            f"{get_dtype_advice(argument)}"
        )
    return result_dtype


def infer_result_dtype(problem: Problem) -> DType:
    """Return the default dtype of the result."""
    if problem.dtype is DType.FLOAT8:
        return DType.FLOAT16
    if problem.dtype is not DType.INT8:
        return problem.dtype
    is_integer_valued = all(operand.dtype.is_integer for operand in problem.inputs) and all(
        step.function.name in _INTEGER_PRESERVING_ACTIVATIONS
        if step.function
        else not step.scale and step.op != "div"
        for step in problem.steps
    )
    return DType.INT32 if is_integer_valued else DType.FLOAT32


def _infer_forward_shape(
    data_format: DataFormat, conv: ConvDesc, x: Shape, w: Shape, x_name: str, w_name: str
) -> tuple[tuple[Axis, ...], Shape]:
    """Validate a forward convolution, and return its spatial axes and the shape of its result."""
    _check_sizes(data_format, conv, x, w, x_name, w_name)
    if x[1] != w[1] * conv.groups:
        raise InvalidValueError(
            f"{x_name} has {x[1]} channels, but {w_name} {data_format.from_canonical_shape(w)} "
            f"with groups={conv.groups} needs {w[1] * conv.groups}"
        )
    axes = conv.axes(x[2:], w[2:])
    sizes = tuple(map(Axis.get_output_size, axes, x[2:]))
    if min(sizes) < 1:
        padded_sizes = tuple(
            size + a.pad_before + a.pad_after for size, a in zip(x[2:], axes, strict=True)
        )
        raise InvalidValueError(
            f"the filter of {w_name} spans {tuple(axis.dilated_size for axis in axes)} with its "
            f"dilation, which is larger than {x_name} with its padding: {padded_sizes}"
        )
    return axes, (x[0], w[0], *sizes)


def _check_sizes(
    data_format: DataFormat, conv: ConvDesc, x: Shape, w: Shape, x_name: str, w_name: str
) -> None:
    for name, shape, sizes in ((x_name, x, x[1:]), (w_name, w, w)):
        if min(sizes) < 1:
            raise InvalidValueError(
                f"{name} has shape {data_format.from_canonical_shape(shape)}, but only the batch "
                "axis may have size 0"
            )
    if w[0] % conv.groups:
        raise InvalidValueError(
            f"groups is {conv.groups}, which does not divide the first axis of "
            f"{w_name} {data_format.from_canonical_shape(w)}"
        )


def _check_gradient(data_format: DataFormat, dy: TensorDesc, expected_shape: Shape) -> None:
    if dy.shape != expected_shape:
        raise InvalidValueError(
            f"dy has shape {data_format.from_canonical_shape(dy.shape)}, but this convolution's "
            f"output has shape {data_format.from_canonical_shape(expected_shape)}"
        )


def _read_shape_argument(data_format: DataFormat, shape: Any, argument: str) -> Shape:
    sizes = read_integers(shape, argument)
    if len(sizes) != data_format.ndim:
        raise InvalidValueError(f"{argument} is {sizes}, but must have {data_format.ndim} entries")
    if min(sizes) < 0:
        raise InvalidValueError(f"{argument} is {sizes}, but sizes must not be negative")
    return data_format.to_canonical(TensorDesc(sizes, DType.FLOAT32)).shape


def _make_problem(
    kind: ConvKind,
    data_format: DataFormat,
    conv: ConvDesc,
    axes: tuple[Axis, ...],
    operands: tuple[TensorDesc, TensorDesc],
    shape: Shape,
) -> Problem:
    a_operand = operands[0]
    padded_sizes = [
        max(sizes) + axis.pad_before + axis.pad_after + axis.stride + axis.dilation
        for axis, *sizes in zip(axes, a_operand.shape[2:], shape[2:], strict=True)
    ]
    if max(*padded_sizes, *shape, *a_operand.shape) > MAX_AXIS_SIZE:
        raise InvalidValueError(
            f"the size of an axis plus its padding, stride and dilation must be at most "
            f"{MAX_AXIS_SIZE}, but the input has shape "
            f"{data_format.from_canonical_shape(a_operand.shape)} and the result has shape "
            f"{data_format.from_canonical_shape(shape)}"
        )
    # Dilation and flip have no effect on a single tap, so they are normalized for the cache key.
    return Problem(
        kind=kind,
        inputs=tuple(operand.canonical() for operand in operands),
        output=TensorDesc.dense(shape, a_operand.dtype, data_format.infer_memory_order(a_operand)),
        stride=tuple(axis.stride for axis in axes),
        padding=tuple(axis.pad_before for axis in axes),
        dilation=tuple(axis.dilation if axis.taps > 1 else 1 for axis in axes),
        groups=conv.groups,
        flip=conv.flip and any(axis.taps > 1 for axis in axes),
    )
