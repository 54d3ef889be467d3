"""Autograd and autocast without torch's dispatcher, which costs ten times as much as a launch."""

import operator
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from graphconv.arrays.torch_private import (
    DispatchKey,
    DispatchKeySet,
    any_requires_grad,
    are_functorch_transforms_active,
    get_dispatch_keys,
    has_torch_function,
    is_any_autocast_enabled,
    is_observed,
)
from graphconv.torch import autocast, flops, gradients, transforms
from graphconv.torch.convolution import TENSOR_FIELDS, Convolution

# A tensor with any other dispatch key needs the dispatcher: it may be batched, negated or wrapped.
_PLAIN_TENSOR_KEYS = reduce(
    operator.or_,
    (
        DispatchKeySet(getattr(DispatchKey, prefix + device)).raw_repr()
        for prefix in ("", "Autograd", "Autocast")
        for device in ("CPU", "CUDA")
    ),
    DispatchKeySet(DispatchKey.ADInplaceOrView).raw_repr(),
)


def call_convolution(conv: Convolution) -> Tensor:
    """Return the same result as `conv.call_operator()`, bypassing the dispatcher if possible."""
    if are_functorch_transforms_active():
        return transforms.call_convolution(*conv)
    if torch.compiler.is_compiling():
        return conv.call_operator()
    if not _can_bypass_dispatcher(conv):
        flops.update_active_counters()
        return conv.call_operator()
    if is_any_autocast_enabled() and torch.is_autocast_enabled(
        device_type := conv.first.device.type
    ):
        conv = autocast.cast_inputs(conv, device_type)
    tensors = conv.get_tensors()
    if torch.is_grad_enabled() and any_requires_grad(*tensors):
        return Graphconv.apply(*tensors, conv)
    return conv.run_directly()


def _can_bypass_dispatcher(conv: Convolution) -> bool:
    tensors = [tensor for tensor in conv.get_tensors() if tensor is not None]
    if has_torch_function(tensors):
        return False
    for tensor in tensors:
        if get_dispatch_keys(tensor).raw_repr() & ~_PLAIN_TENSOR_KEYS:
            return False
    return not is_observed(torch)


class Graphconv(torch.autograd.Function):  # type: ignore[misc]
    """The autograd function of an eager call, which profiles show as `GraphconvBackward`.

    The arguments are the call's tensors, so that autograd tracks them, and then the Convolution.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        conv = arguments[-1]
        output = conv.run_directly()
        gradients.save_context(ctx, conv, output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradients.compute_gradients(ctx, gradient, call_convolution)[
            : len(TENSOR_FIELDS) + 1
        ]
