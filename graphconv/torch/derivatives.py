"""Gradients of activations, from torch's backward kernels or by autograd of their formulas."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from graphconv.graph.activations import ACTIVATIONS

_ATEN = torch.ops.aten
# Each takes the output gradient, the activation's input and its parameters. They make a few passes
# over memory where autograd of a formula makes a dozen, but not all support double backward.
_BACKWARD_KERNELS: dict[str, Callable[..., Tensor]] = {
    "relu": lambda dy, v: _ATEN.threshold_backward(dy, v, 0),
    "relu6": lambda dy, v: _ATEN.hardtanh_backward(dy, v, 0, 6),
    "clamp": _ATEN.hardtanh_backward,
    "leaky_relu": lambda dy, v, slope: _ATEN.leaky_relu_backward(dy, v, slope, False),
    "elu": lambda dy, v, alpha: _ATEN.elu_backward(dy, alpha, 1, 1, False, v),
    # These two derivatives would lose precision if computed from an output rounded near 1.
    "sigmoid": lambda dy, v: _ATEN.sigmoid_backward(dy, (-v.abs()).sigmoid()),
    "tanh": lambda dy, v: dy / (cosh := v.cosh()) / cosh,
    "silu": _ATEN.silu_backward,
    "gelu": _ATEN.gelu_backward,
    "gelu_tanh": lambda dy, v: _ATEN.gelu_backward(dy, v, approximate="tanh"),
    "hardswish": _ATEN.hardswish_backward,
    "hardsigmoid": lambda dy, v: _ATEN.hardtanh_backward(dy, v, -3, 3) / 6,
    "softplus": lambda dy, v, beta: _ATEN.softplus_backward(dy, v, beta, _SOFTPLUS_THRESHOLD),
}
# Above this value of beta * input, the derivative of softplus rounds to 1 even in float64.
_SOFTPLUS_THRESHOLD = 40
# The backward kernels of these activations return NaN for an infinite input, as any formula may.
_NAN_AT_INFINITY = ("silu", "gelu", "gelu_tanh")
_FLOAT16_MAX = torch.finfo(torch.float16).max


def _clamp_exponent(exponent: Tensor) -> Tensor:
    """Keep exp() finite, or the derivatives of a saturated formula would be 0 * inf."""
    limit = math.log(torch.finfo(exponent.dtype).max) / 3
    return torch.where(exponent > limit, limit, exponent)


# At a bound the derivative is 0, as in torch's relu and hardtanh.
_OVERRIDES = {
    "maximum": lambda v, bound: torch.where(v <= bound, bound, v),
    "minimum": lambda v, bound: torch.where(v >= bound, bound, v),
    "exp": lambda v: _clamp_exponent(v).exp(),
    "expm1": lambda v: _clamp_exponent(v).expm1(),
}


class _FormulaNamespace:
    """The functions that activation formulas call: torch's, except for _OVERRIDES."""

    def __getattr__(self, name: str) -> Any:
        return _OVERRIDES.get(name) or getattr(torch, name)


def apply_activation(name: str, parameters: Sequence[float], value: Tensor) -> Tensor:
    """Evaluate an activation's formula with torch operations that have torch's derivatives."""
    if name not in ("clamp", "identity"):
        # Formulas branch at 0, where torch takes the derivative from the left.
        value = torch.where(value == 0, value - torch.finfo(value.dtype).tiny, value)
    return ACTIVATIONS[name].formula(_FormulaNamespace(), value, *parameters)


def compute_activation_gradient(
    gradient: Tensor, name: str, parameters: Sequence[float], value: Tensor
) -> Tensor:
    """Return the gradient of the activation's input `value`, given the `gradient` of its output.

    In grad mode, the result is differentiable.
    """
    create_graph = torch.is_grad_enabled()
    if value.dtype is torch.float16 and (create_graph or name in _NAN_AT_INFINITY):
        # The fused forward pass is finite where only the activation's input overflows float16.
        value = value.clamp(-_FLOAT16_MAX, _FLOAT16_MAX)
    if not create_graph and name in _BACKWARD_KERNELS:
        return _BACKWARD_KERNELS[name](gradient, value.to(gradient.dtype), *parameters)
    compute_dtype = torch.promote_types(value.dtype, torch.float32)
    with torch.enable_grad():
        value = value.to(compute_dtype)
        if not value.requires_grad:
            value = value.detach().requires_grad_()
        result = apply_activation(name, parameters, value)
        (input_gradient,) = torch.autograd.grad(
            result, value, gradient.to(compute_dtype), create_graph=create_graph
        )
    return input_gradient.to(gradient.dtype)
