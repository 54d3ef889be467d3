"""The public convolution functions, which take arrays and plan on first use."""

from collections.abc import Sequence
from typing import Any, Protocol

from graphconv.dispatch.execution import run_convolution
from graphconv.dispatch.parameters import ConvOperands, ConvParameters, ParameterValues
from graphconv.functional.padding import pad_input
from graphconv.graph import PointwiseDesc
from graphconv.graph.convolution import Padding, PerAxis
from graphconv.options import Options

ActivationLike = str | PointwiseDesc | None

# The docstring templates are formatted with `rank` and with example shapes of that rank.
_CONV_DOCSTRING = """Compute a {rank}-D convolution with a fused epilogue.

The result is `activation(alpha * conv(x, w) + beta * residual + bias) / out_scale`. The positional
arguments match `torch.nn.functional.conv{rank}d`.

Args:
    x: The input, of shape (N, C, *spatial) or (C, *spatial): a NumPy, CuPy, torch or DLPack array.
    w: The filter, of shape (K, C / groups, *kernel), with the dtype of `x`.
    padding: An integer, one per axis, one (before, after) pair per axis, "valid" or "same". With
        "same", each output size is ceil(input size / stride).
    padding_mode: "zeros", "reflect", "replicate" or "circular", as in `torch.nn.Conv{rank}d`.
        Any mode but "zeros" makes a padded copy of `x`.
{shared_sections}
Example:
    >>> x, w = np.ones({x_shape}, np.float32), np.ones({w_shape}, np.float32)
    >>> graphconv.conv{rank}d(x, w, padding=1, activation="relu").shape
    {x_shape}
"""
_CONV_TRANSPOSE_DOCSTRING = """Compute a {rank}-D transposed convolution with a fused epilogue.

The result is `activation(alpha * conv_transpose(x, w) + beta * residual + bias) / out_scale`. The
positional arguments match `torch.nn.functional.conv_transpose{rank}d`.

Args:
    x: The input, of shape (N, C, *spatial) or (C, *spatial): a NumPy, CuPy, torch or DLPack array.
    w: The filter, of shape (C, K / groups, *kernel), with the dtype of `x`.
    padding: An integer, one per axis, one (before, after) pair per axis, "valid" or "same". With
        "same", each output size is input size * stride.
    output_padding: An integer, or one per axis, that is added to the output size. Each value must
        be less than the stride or the dilation of its axis.
    padding_mode: Only "zeros", as in torch.
{shared_sections}
Example:
    >>> x, w = np.ones({x_shape}, np.float32), np.ones({w_shape}, np.float32)
    >>> graphconv.conv_transpose{rank}d(x, w, stride=2, padding="same").shape
    {upsampled_shape}
"""
_SHARED_SECTIONS = """\
    bias: An array of shape (K,).
    stride, dilation: An integer, or one per spatial axis.
    groups: The number of independent channel groups. It must divide both C and K.
    residual: An array that broadcasts against the result.
    activation: A name such as "relu", a PointwiseDesc, or None.
    add_after_activation: If True, add `beta * residual` after the activation instead of before.
    alpha: The scale of the convolution: a number, or an array of shape (K,).
    beta: The scale of the residual: a number.
    data_format: The axis order of the shapes: channels first, or "NWC", "NHWC" or "NDHWC", which
        also moves the filter's second axis to the end. Strides are arbitrary in every format.
    flip: If True, reverse the filter, for a true convolution instead of a cross-correlation.
    out: The array to write to and return. It may be `residual`, but must overlap no other input.
    out_dtype: The dtype of the result. The default is that of `x`, except that float8 inputs return
        float16, and int8 inputs return int8 with `out_scale`, int32 if the epilogue preserves
        integers, and otherwise float32. Integer results round ties away from zero and saturate.
    out_scale: The divisor of the result: a number, or an array of shape (K,).
    options: The Options for plan selection, or None for the defaults.

Returns:
    An array of shape (N, K, *output_spatial), with the library, device and memory order of `x`.
    It has no batch axis if `x` has none. Other DLPack inputs return a NumPy or CuPy array. GPU work
    is enqueued on the current stream, and only the first call for a problem synchronizes.
    Accumulation uses int32 for int8 and at least float32 otherwise. float32 is rounded to TF32 only
    with `Options(allow_tf32=True)`.

Raises:
    InvalidValueError, InvalidTypeError: An argument is invalid.
    NoPlanError: No plan is available under `options`.
    DeviceError: The GPU is unusable, or a problem's first call is inside a CUDA graph capture.
"""


class _ConvFunction(Protocol):
    def __call__(
        self,
        x: Any,
        w: Any,
        bias: Any = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        **keywords: Any,
    ) -> Any: ...


class _ConvTransposeFunction(Protocol):
    def __call__(
        self,
        x: Any,
        w: Any,
        bias: Any = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        dilation: PerAxis = 1,
        **keywords: Any,
    ) -> Any: ...


def _run_in_torch(parameters: ConvParameters, options: Any, operands: ConvOperands) -> Any:
    """Run a call through graphconv's torch operators, which are imported on first use."""
    from graphconv.torch import functions

    return functions.run_operator(parameters, options, operands)


def _set_name_and_docstring(function: Any, name: str, template: str, rank: int) -> None:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = template.format(
        rank=rank,
        shared_sections=_SHARED_SECTIONS,
        x_shape=(2, 4, *[8] * rank),
        w_shape=(4, 4, *[3] * rank),
        upsampled_shape=(2, 4, *[16] * rank),
    )


def _make_conv_function(rank: int, default_format: str) -> _ConvFunction:
    def run_conv(
        x: Any,
        w: Any,
        bias: Any = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        *,
        padding_mode: str = "zeros",
        residual: Any = None,
        activation: ActivationLike = None,
        add_after_activation: bool = False,
        alpha: Any = 1.0,
        beta: float = 1.0,
        data_format: str = default_format,
        flip: bool = False,
        out: Any = None,
        out_dtype: Any = None,
        out_scale: Any = None,
        options: Options | None = None,
    ) -> Any:
        parameters: ParameterValues = (
            "conv", rank, None, stride, padding, dilation, groups, flip,
            activation, add_after_activation, data_format, out_dtype,
        )  # fmt: skip
        if padding_mode != "zeros":
            x, parameters = pad_input(x, w, padding_mode, ConvParameters(*parameters))
        return run_convolution(
            parameters, options, x, w, bias, residual, alpha, beta, out_scale, out, _run_in_torch
        )

    _set_name_and_docstring(run_conv, f"conv{rank}d", _CONV_DOCSTRING, rank)
    return run_conv  # type: ignore[return-value]


def _make_conv_transpose_function(rank: int, default_format: str) -> _ConvTransposeFunction:
    def run_conv_transpose(
        x: Any,
        w: Any,
        bias: Any = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        dilation: PerAxis = 1,
        *,
        padding_mode: str = "zeros",
        residual: Any = None,
        activation: ActivationLike = None,
        add_after_activation: bool = False,
        alpha: Any = 1.0,
        beta: float = 1.0,
        data_format: str = default_format,
        flip: bool = False,
        out: Any = None,
        out_dtype: Any = None,
        out_scale: Any = None,
        options: Options | None = None,
    ) -> Any:
        parameters: ParameterValues = (
            "conv_transpose", rank, output_padding, stride, padding, dilation, groups, flip,
            activation, add_after_activation, data_format, out_dtype,
        )  # fmt: skip
        if padding_mode != "zeros":
            x, parameters = pad_input(x, w, padding_mode, ConvParameters(*parameters))
        return run_convolution(
            parameters, options, x, w, bias, residual, alpha, beta, out_scale, out, _run_in_torch
        )

    _set_name_and_docstring(
        run_conv_transpose, f"conv_transpose{rank}d", _CONV_TRANSPOSE_DOCSTRING, rank
    )
    return run_conv_transpose  # type: ignore[return-value]


conv1d = _make_conv_function(1, "NCW")
conv2d = _make_conv_function(2, "NCHW")
conv3d = _make_conv_function(3, "NCDHW")
conv_transpose1d = _make_conv_transpose_function(1, "NCW")
conv_transpose2d = _make_conv_transpose_function(2, "NCHW")
conv_transpose3d = _make_conv_transpose_function(3, "NCDHW")


def conv_dgrad(
    dy: Any,
    w: Any,
    input_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    **keywords: Any,
) -> Any:
    """Compute the gradient of a convolution with respect to its input, over 1 to 3 spatial axes.

    Args:
        dy: The gradient of the convolution's output, of shape (N, K, *output_spatial).
        w: The filter, of shape (K, C / groups, *kernel), with the dtype of `dy`.
        input_shape: The shape of the convolution's input, (N, C, *spatial).
        stride, padding, dilation, groups: The parameters of the forward convolution.
        **keywords: `bias` and the keyword arguments of `conv2d`, which apply to the gradient.
            Per-channel arrays have shape (C,).

    Returns:
        An array of shape `input_shape`, in the memory order of `dy`. Precision, streams and errors
        are as in `conv2d`.

    Example:
        >>> dy, w = np.ones((2, 16, 6, 6), np.float32), np.ones((16, 4, 3, 3), np.float32)
        >>> graphconv.conv_dgrad(dy, w, (2, 4, 8, 8)).shape
        (2, 4, 8, 8)
    """
    return _run_gradient("dgrad", dy, w, input_shape, stride, padding, dilation, groups, **keywords)


def conv_wgrad(
    x: Any,
    dy: Any,
    weight_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    **keywords: Any,
) -> Any:
    """Compute the gradient of a convolution with respect to its filter, over 1 to 3 spatial axes.

    Args:
        x: The convolution's input, of shape (N, C, *spatial).
        dy: The gradient of its output, of shape (N, K, *output_spatial), with the dtype of `x`.
        weight_shape: The shape of the filter, (K, C / groups, *kernel).
        stride, padding, dilation, groups: The parameters of the forward convolution.
        **keywords: `bias` and the keyword arguments of `conv2d`, which apply to the gradient.
            Per-channel arrays have shape (C / groups,). `residual=dw, out=dw` accumulates into dw.

    Returns:
        An array of shape `weight_shape`, in the memory order of `x`. Precision, streams and errors
        are as in `conv2d`.

    Example:
        >>> x, dy = np.ones((2, 4, 8, 8), np.float32), np.ones((2, 16, 6, 6), np.float32)
        >>> graphconv.conv_wgrad(x, dy, (16, 4, 3, 3)).shape
        (16, 4, 3, 3)
    """
    return _run_gradient(
        "wgrad", x, dy, weight_shape, stride, padding, dilation, groups, **keywords
    )


def _run_gradient(
    conv_kind: str,
    a: Any,
    b: Any,
    result_shape: Sequence[int],
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    /,
    *,
    bias: Any = None,
    padding_mode: str = "zeros",
    residual: Any = None,
    activation: ActivationLike = None,
    add_after_activation: bool = False,
    alpha: Any = 1.0,
    beta: float = 1.0,
    data_format: str | None = None,
    flip: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    out_scale: Any = None,
    options: Options | None = None,
) -> Any:
    parameters: ParameterValues = (
        conv_kind, None, result_shape, stride, padding, dilation, groups, flip,
        activation, add_after_activation, data_format, out_dtype,
    )  # fmt: skip
    if padding_mode != "zeros":
        a, parameters = pad_input(a, b, padding_mode, ConvParameters(*parameters))
    return run_convolution(
        parameters, options, a, b, bias, residual, alpha, beta, out_scale, out, _run_in_torch
    )
