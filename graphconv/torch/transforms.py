"""Differentiation by torch.func, which the operators' autograd registration does not support.

The convolution runs without its epilogue, so it is bilinear and its derivatives are convolutions.
The epilogue runs as torch operations, which torch differentiates in either mode and to any order.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from graphconv.arrays.torch_private import (
    TransformType,
    get_interpreter_stack,
    is_functorch_wrapped,
    set_forward_grad_enabled,
)
from graphconv.errors import InvalidValueError
from graphconv.graph import DType
from graphconv.torch import autocast, batching, flops, gradients
from graphconv.torch.convolution import TENSOR_FIELDS, Convolution, make_pointwise_desc
from graphconv.torch.derivatives import apply_activation
from graphconv.torch.layouts import broadcast_per_channel

_DIFFERENTIATING_TRANSFORMS = (TransformType.Grad, TransformType.Jvp)


# Dynamo cannot trace an autograd function with `jvp`, and passes only flat arguments.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call_convolution(*fields: Any) -> Tensor:
    """Compute `Convolution(*fields)` under the active torch.func transforms."""
    conv = Convolution(*fields)
    flops.update_active_counters()
    if not any(level.key() in _DIFFERENTIATING_TRANSFORMS for level in get_interpreter_stack()):
        return conv.call_operator()
    device_type = conv.first.device.type
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        conv = autocast.cast_inputs(conv, device_type)
    out_dtype = getattr(torch, conv.to_graph().output.dtype)
    tensors = {name: t for name in TENSOR_FIELDS if (t := getattr(conv, name)) is not None}
    if not out_dtype.is_floating_point:
        return conv._replace(**{name: t.detach() for name, t in tensors.items()}).call_operator()
    is_float64 = torch.float64 in (out_dtype, *(tensor.dtype for tensor in tensors.values()))
    unfused = gradients.make_unfused_convolution(
        conv, conv.conv_kind, conv.first, conv.second, conv.extra, conv.padding
    )
    value = _run_bilinear(
        unfused._replace(out_dtype=torch.float64 if is_float64 else torch.float32)
    )
    return _apply_epilogue(conv, value).to(out_dtype)


def reject_lost_tangent(conv: Convolution) -> None:
    """Raise for a direct operator call under `jvp`, whose tangent torch would set to zero."""
    if any(level.key() == TransformType.Jvp for level in get_interpreter_stack() or ()):
        is_transformed = any(t is not None and is_functorch_wrapped(t) for t in conv.get_tensors())
        if is_transformed and getattr(torch, conv.to_graph().output.dtype).is_floating_point:
            raise InvalidValueError(
                f"torch.func.jvp cannot differentiate the operator graphconv::{conv.conv_kind}, "
                "as in an exported program; apply jvp to the original model"
            )


def _apply_epilogue(conv: Convolution, value: Tensor) -> Tensor:
    alpha, out_scale = conv.get_scales()
    value = gradients.apply_scale(value, alpha)
    residual = conv.residual
    if residual is not None:
        residual = gradients.apply_scale(residual.to(value.dtype), conv.beta)
        if not conv.add_after_activation:
            value = value + residual
    if conv.bias is not None:
        value = value + broadcast_per_channel(conv.bias, value.ndim)
    activation = make_pointwise_desc(conv.activation, *conv.parameters)
    parameters = activation.fit_to_dtype(DType.from_dtype_like(value.dtype)).parameters
    value = apply_activation(activation.name, parameters, value)
    if residual is not None and conv.add_after_activation:
        value = value + residual
    return value if out_scale is None else value / broadcast_per_channel(out_scale, value.ndim)


def _run_bilinear(conv: Convolution) -> Tensor:
    return GraphconvBilinear.apply(conv.first, conv.second, conv._replace(first=None, second=None))


class GraphconvBilinear(torch.autograd.Function):  # type: ignore[misc]
    """A convolution without an epilogue. `settings` is its Convolution without the operands."""

    @staticmethod
    def forward(first: Tensor, second: Tensor, settings: Convolution) -> Tensor:
        return settings._replace(first=first, second=second).call_operator()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        first, second, ctx.bilinear_settings = inputs
        gradients.save_context(ctx, inputs[2]._replace(first=first, second=second), output)
        ctx.save_for_forward(first, second)
        ctx.set_materialize_grads(False)  # A missing tangent then costs no convolution.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None
        return gradients.compute_gradients(ctx, gradient, _run_bilinear)[:3]

    @staticmethod
    def jvp(ctx: Any, first_tangent: Any, second_tangent: Any, _: Any) -> Tensor:
        # torch disables forward mode here, so an enclosing jvp would silently compute zeros.
        with set_forward_grad_enabled(True):
            # Level 0 is the only one, and a compiled graph does not set the default level.
            first, second = (forward_ad.unpack_dual(t, level=0).primal for t in ctx.saved_tensors)
            terms = [
                GraphconvBilinear.apply(a, b, ctx.bilinear_settings)
                for a, b in ((first_tangent, second), (first, second_tangent))
                if a is not None and b is not None
            ]
            return sum(terms[1:], terms[0])

    @staticmethod
    def vmap(
        info: Any, in_dims: Any, first: Tensor, second: Tensor, settings: Convolution
    ) -> tuple[Tensor, int]:
        conv = settings._replace(first=first, second=second)
        return batching.run_batched(conv, in_dims[:2], info.batch_size, _run_bilinear)
