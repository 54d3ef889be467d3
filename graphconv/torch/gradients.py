"""The backward pass of a convolution. It calls the same operators, so it is differentiable too."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphconv.errors import InvalidTypeError
from graphconv.graph import DType
from graphconv.torch.convolution import TENSOR_FIELDS, Convolution, make_pointwise_desc
from graphconv.torch.derivatives import compute_activation_gradient
from graphconv.torch.layouts import broadcast_per_channel, get_memory_order, make_dense

# The roles of the two operands and the output in `y = conv(x, w)`.
_ROLES = {"conv": "xwy", "conv_transpose": "ywx", "dgrad": "ywx", "wgrad": "xyw"}
_CONV_KIND_BY_OUTPUT = {"y": "conv", "x": "dgrad", "w": "wgrad"}
# The breakpoints of these activations depend on parameters that can be anywhere in the range of
# the epilogue's dtype, so their input is recomputed in that dtype.
_RANGE_DEPENDENT_ACTIVATIONS = ("clamp", "softplus")

type ConvolutionRunner = Callable[[Convolution], Tensor]


def make_gradient_convolution(conv: Convolution, index: int, gradient: Tensor) -> Convolution:
    """Return the convolution that computes the gradient of operand `index` (0 or 1) of `conv`.

    `gradient` is the gradient of the convolution's output before the epilogue.
    """
    roles, padding = _ROLES[conv.conv_kind], conv.padding
    if conv.conv_kind == "conv_transpose":
        padding = []
        for dim, axis in enumerate(conv.get_axes(), 2):
            padding += [int(axis.pad_before), max(int(axis.pad_after), 0)]
            # Output padding adds positions that no input affects, possibly a whole stride or more.
            if axis.pad_after <= -axis.stride:
                gradient = gradient.narrow(dim, 0, gradient.shape[dim] + axis.pad_after)
    tensors = dict(zip(roles, (conv.first, conv.second, gradient), strict=True))
    output_role = roles[index]
    conv_kind = _CONV_KIND_BY_OUTPUT[output_role]
    first, second = (tensors[role] for role in _ROLES[conv_kind][:2])
    extra = () if conv_kind == "conv" else tuple(tensors[output_role].shape)
    return make_unfused_convolution(conv, conv_kind, first, second, extra, padding)


def save_context(ctx: Any, conv: Convolution, output: Tensor) -> None:
    """Save only the tensors that the backward pass reads, so that the caller may mutate others."""
    ctx.order = get_memory_order(output)
    ctx.residual_shape = None if conv.residual is None else conv.residual.shape
    uses_output = _has_gradient_from_output(conv)
    recomputes_input = conv.activation != "identity" and not uses_output
    ctx.save_for_backward(
        conv.first,
        conv.second,
        conv.bias if recomputes_input else None,
        conv.residual if recomputes_input and not conv.add_after_activation else None,
        conv.channel_alpha,
        conv.channel_out_scale,
        output if uses_output or conv.channel_out_scale is not None else None,
    )
    ctx.conv_kind, ctx.settings = conv.conv_kind, conv[1 + len(TENSOR_FIELDS) :]


def compute_gradients(
    ctx: Any, gradient: Tensor, run: ConvolutionRunner
) -> tuple[Tensor | None, ...]:
    """Backpropagate `gradient` through the epilogue, then through the convolution.

    Return one gradient or None per operator argument. `run` executes a Convolution.
    """
    *tensors, output = ctx.saved_tensors
    conv = Convolution(ctx.conv_kind, *tensors, *ctx.settings)
    needed = {name for name, need in zip(TENSOR_FIELDS, ctx.needs_input_grad, strict=False) if need}
    alpha, out_scale = conv.get_scales()
    gradients = {}
    # The gradient of a loss is often a broadcast scalar, but kernels are fastest on dense tensors.
    scaled_gradient = make_dense(gradient, ctx.order)
    if out_scale is not None:
        scaled_gradient = scaled_gradient / broadcast_per_channel(out_scale, scaled_gradient.ndim)
    if "channel_out_scale" in needed:
        gradients["channel_out_scale"] = -sum_per_channel(scaled_gradient * output)
    preactivation_gradient = _compute_preactivation_gradient(conv, scaled_gradient, output, run)
    if "residual" in needed:
        residual_gradient = scaled_gradient if conv.add_after_activation else preactivation_gradient
        gradients["residual"] = apply_scale(
            residual_gradient.sum_to_size(ctx.residual_shape), conv.beta
        )
    if "bias" in needed:
        gradients["bias"] = sum_per_channel(preactivation_gradient)
    if "channel_alpha" in needed:
        accumulator_dtype = torch.promote_types(preactivation_gradient.dtype, torch.float32)
        unscaled = make_unfused_convolution(
            conv, conv.conv_kind, conv.first, conv.second, conv.extra, conv.padding
        )
        gradients["channel_alpha"] = sum_per_channel(
            preactivation_gradient * run(unscaled._replace(out_dtype=accumulator_dtype))
        )
    if operand_indices := [index for index in (0, 1) if TENSOR_FIELDS[index] in needed]:
        if conv.first.dtype.itemsize == 1:
            raise InvalidTypeError(
                f"gradients are not supported for operands of dtype {conv.first.dtype}"
            )
        conv_gradient = apply_scale(preactivation_gradient, alpha).to(conv.first.dtype)
        gradients |= {
            TENSOR_FIELDS[i]: run(make_gradient_convolution(conv, i, conv_gradient))
            for i in operand_indices
        }
    return tuple(map(gradients.get, Convolution._fields[1:]))


def sum_per_channel(tensor: Tensor) -> Tensor:
    accumulator_dtype = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.sum([0, *range(2, tensor.ndim)], dtype=accumulator_dtype)


def _compute_preactivation_gradient(
    conv: Convolution, gradient: Tensor, output: Tensor, run: ConvolutionRunner
) -> Tensor:
    if conv.activation == "identity":
        return gradient
    if _has_gradient_from_output(conv):
        return torch.ops.aten.threshold_backward(gradient, output, 0)
    # The fused kernel never stored the activation's input, so recompute it.
    unscaled = conv._replace(out_scale=None, channel_out_scale=None)
    linear = unscaled._replace(activation="identity", parameters=())
    activation = make_pointwise_desc(conv.activation, *conv.parameters)
    if activation.name not in _RANGE_DEPENDENT_ACTIVATIONS:
        return compute_activation_gradient(
            gradient, activation.name, activation.parameters, run(linear)
        )
    dtype = torch.float64 if torch.float64 in (conv.first.dtype, gradient.dtype) else torch.float32
    bias, residual = (t if t is None else t.to(dtype) for t in (conv.bias, conv.residual))
    value = run(linear._replace(bias=bias, residual=residual, out_dtype=dtype))
    parameters = activation.fit_to_dtype(DType.from_dtype_like(dtype)).parameters
    preactivation_gradient = compute_activation_gradient(
        gradient.to(dtype), activation.name, parameters, value
    )
    return preactivation_gradient.to(gradient.dtype)


def _has_gradient_from_output(conv: Convolution) -> bool:
    return (
        conv.activation == "relu" and not conv.add_after_activation and conv.get_scales()[1] is None
    )


def make_unfused_convolution(
    conv: Convolution, conv_kind: str, first: Tensor, second: Tensor, extra: Any, padding: Any
) -> Convolution:
    """Return a call with the stride, dilation, groups and options of `conv`, and no epilogue."""
    return Convolution(
        conv_kind, first, second, extra=extra, stride=conv.stride, padding=padding,
        dilation=conv.dilation, groups=conv.groups, flip=conv.flip, options=conv.options,
        deterministic=conv.deterministic, allow_tf32=conv.allow_tf32,
        workspace_limit=conv.workspace_limit, tune=conv.tune, exclude_engines=conv.exclude_engines,
        default_tune=conv.default_tune,
    )  # fmt: skip


def apply_scale(tensor: Tensor, scale: Tensor | float) -> Tensor:
    is_identity = not isinstance(scale, Tensor) and scale == 1
    return tensor if is_identity else tensor * broadcast_per_channel(scale, tensor.ndim)
