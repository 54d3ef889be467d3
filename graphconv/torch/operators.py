"""Registration of `torch.ops.graphconv.conv`, `conv_transpose`, `dgrad` and `wgrad`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphconv.arrays.torch_private import DispatchKey, DispatchKeySet, ExcludeDispatchKeyGuard
from graphconv.dispatch.parameters import OPERAND_NAMES
from graphconv.torch import autocast, batching, flops, gradients, transforms
from graphconv.torch.convolution import SCHEMA, Convolution

TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
# The first dispatch key of every call under a torch.func transform.
_TRANSFORM_KEY = "FuncTorchDynamicLayerFrontMode"

# `torch.library.custom_op` would add its own checks to the host time of every call.
_LIBRARY = torch.library.Library("graphconv", "DEF")


def _run_directly(conv_kind: str, *arguments: Any) -> Tensor:
    return Convolution(conv_kind, *arguments).run_directly()


def _make_fake_output(conv_kind: str, *arguments: Any) -> Tensor:
    return Convolution(conv_kind, *arguments).make_fake_output()


def _save_context(conv_kind: str, ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    gradients.save_context(ctx, Convolution(conv_kind, *inputs), output)


def _call_with_autocast(conv_kind: str, device_type: str, *arguments: Any) -> Tensor:
    conv = autocast.cast_inputs(Convolution(conv_kind, *arguments), device_type)
    key = getattr(DispatchKey, _AUTOCAST_KEYS[device_type])
    with ExcludeDispatchKeyGuard(DispatchKeySet(key)):
        return conv.call_operator()


def _call_batched(conv_kind: str, info: Any, in_dims: Any, *arguments: Any) -> tuple[Tensor, int]:
    conv = Convolution(conv_kind, *arguments)
    return batching.run_batched(conv, in_dims, info.batch_size, Convolution.call_operator)


def _call_transformed(conv_kind: str, fallback: Any, key_set: Any, *arguments: Any) -> Any:
    transforms.reject_lost_tangent(Convolution(conv_kind, *arguments))
    return fallback.call_boxed(key_set, *arguments)


def _register_operator(conv_kind: str) -> Any:
    _LIBRARY.define(conv_kind + " ".join(SCHEMA.split()), tags=TAGS)
    operator = getattr(torch.ops.graphconv, conv_kind).default
    # Dynamo would trace into a kernel that is called after a graph break.
    launch = partial(torch.compiler.disable(_run_directly), conv_kind)
    _LIBRARY.impl(conv_kind, launch, "CompositeExplicitAutograd")
    for device_type, key in _AUTOCAST_KEYS.items():
        _LIBRARY.impl(conv_kind, partial(_call_with_autocast, conv_kind, device_type), key)
    torch.library.register_fake(operator, partial(_make_fake_output, conv_kind), lib=_LIBRARY)
    backward = partial(gradients.compute_gradients, run=Convolution.call_operator)
    save = partial(_save_context, conv_kind)
    torch.library.register_autograd(operator, backward, setup_context=save, lib=_LIBRARY)
    torch.library.register_vmap(operator, partial(_call_batched, conv_kind), lib=_LIBRARY)
    fallback = torch.library.get_kernel(operator, _TRANSFORM_KEY)
    call_transformed = partial(_call_transformed, conv_kind, fallback)
    _LIBRARY.impl(conv_kind, call_transformed, _TRANSFORM_KEY, with_keyset=True)
    flops.register_formula(operator, conv_kind)
    return operator


# Maps each operator to its `Convolution.conv_kind`.
CONV_KINDS = {_register_operator(conv_kind): conv_kind for conv_kind in OPERAND_NAMES}
