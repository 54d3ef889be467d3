"""Replacements for ATen's convolutions: functions of tensors that the fusion pass traces."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphconv.graph.tensor import get_channels_last_order, get_filters_last_order
from graphconv.torch.convolution import Convolution
from graphconv.torch.layouts import broadcast_per_channel, invert_permutation, make_dense


def convert_aten_convolution(
    x: Tensor, w: Tensor, bias: Tensor | None, *conv_arguments: Any
) -> Convolution:
    """Return the Convolution for the arguments of `aten.convolution`."""
    stride, padding, dilation, transposed, output_padding, groups = conv_arguments
    return Convolution(
        "conv_transpose" if transposed else "conv", x, w, bias,
        extra=output_padding if transposed else (), stride=stride,
        padding=[side for size in padding for side in (size, size)], dilation=dilation,
        groups=groups, allow_tf32=None,
    )  # fmt: skip


def convert_linear(nhw: Sequence[int], a: Tensor, b: Tensor, bias: Any) -> Convolution:
    """Return `a @ b + bias` as a 1x1 convolution. GEMM M is the product of `nhw` = (N, H, W)."""
    x = a.reshape(*nhw, a.shape[1]).permute(invert_permutation(get_channels_last_order(4)))
    return Convolution("conv", x, b.t()[:, :, None, None], bias, allow_tf32=None)


def fold_affine(
    conv: Convolution, affine_ops: Sequence[tuple[str, Any]], is_frozen: bool
) -> Convolution:
    """Fold per-channel arithmetic, such as batch norm, into the bias and alpha or the weights."""
    w, channels = conv.second, conv.get_output_shape()[1]
    accumulator_dtype = torch.promote_types(w.dtype, torch.float32)
    scale: Any = None
    shift: Any = (
        None if conv.bias is None else conv.bias.to(accumulator_dtype if affine_ops else w.dtype)
    )
    for op, operand in affine_ops:
        if isinstance(operand, Tensor):
            operand = operand.to(accumulator_dtype).reshape(-1).expand(channels)
        if op == "mul":
            scale = operand if scale is None else scale * operand
            shift = None if shift is None else shift * operand
        else:
            operand = -operand if op == "sub" else operand
            shift = operand if shift is None else shift + operand
    if not isinstance(shift, Tensor | None):
        shift = w.new_full((channels,), shift, dtype=accumulator_dtype)
    if isinstance(scale, Tensor) and is_frozen and conv.conv_kind == "conv":
        conv = conv._replace(
            second=(w.to(accumulator_dtype) * broadcast_per_channel(scale, w.ndim + 1)).to(w.dtype)
        )
    elif isinstance(scale, Tensor):
        return conv._replace(channel_alpha=scale, bias=shift)
    elif scale is not None:
        return conv._replace(alpha=float(scale), bias=shift)
    elif not all(isinstance(value, Tensor) and value.dtype is w.dtype for _, value in affine_ops):
        return conv._replace(bias=shift)  # The shift may exceed the range of the operands' dtype.
    # cuDNN's precompiled engines support no scale, and a bias only in the operands' dtype.
    return conv._replace(bias=None if shift is None else shift.to(w.dtype))


def pack_weights(conv: Convolution, is_frozen: bool) -> Convolution:
    """Return `conv` with its weights in the memory order that the kernels read."""
    w = conv.second
    if conv.conv_kind == "wgrad":
        return conv
    if conv.groups == 1 or w.shape[1] > 1:
        return conv._replace(second=make_dense(w, get_channels_last_order(w.ndim)))
    # Depthwise kernels prefer channels innermost, but the gain may not cover a copy on every call.
    return (
        conv._replace(second=make_dense(w, get_filters_last_order(w.ndim))) if is_frozen else conv
    )
