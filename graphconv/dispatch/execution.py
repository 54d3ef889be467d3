"""The path from a convolution function's arguments to the kernel launch."""

import atexit
import sys
from collections.abc import Callable
from typing import Any

from graphconv.arrays import ForeignArrayError, dlpack
from graphconv.arrays.base import NoStorageError
from graphconv.arrays.torch_private import is_intercepted
from graphconv.dispatch.binding import ConvolutionCall, bind_convolution
from graphconv.dispatch.hashing import freeze_value, require_frozen, require_integers
from graphconv.dispatch.parameters import (
    ConvOperands,
    ConvParameters,
    ParameterValues,
    is_number,
    select_arrays,
)
from graphconv.errors import InvalidTypeError
from graphconv.graph.scalars import read_scalar
from graphconv.options import resolve_options
from graphconv.runtime.call_cache import CallCache

type TorchHandler = Callable[[ConvParameters, Any, ConvOperands], Any]

CALL_CACHE = CallCache[ConvolutionCall](check_parameters=require_frozen)
# Calls reference programs, which must be released together with the planner's.
atexit.register(CALL_CACHE.get_slot.cache_clear)


def run_convolution(
    parameters: ParameterValues,
    options: Any,
    a: Any,
    b: Any,
    bias: Any,
    residual: Any,
    alpha: Any,
    beta: Any,
    out_scale: Any,
    out: Any,
    torch_handler: TorchHandler | None = None,
    has_typed_parameters: bool = False,
) -> Any:
    """Enqueue a convolution on the current stream, and return its result.

    The arguments from `a` to `out` are the fields of ConvOperands.

    Args:
        torch_handler: Runs a call that autograd, autocast, a tracer, torch.func or a tensor
            subclass must intercept. If None, the call ignores autocast and otherwise raises.
        has_typed_parameters: Whether the tuples in `parameters` are known to contain only integers.
    """
    torch: Any = sys.modules.get("torch")
    is_tensor = torch is not None and torch.Tensor in type(a).__mro__
    operands = (a, b, bias, residual, alpha, beta, out_scale, out)
    if is_tensor and torch_handler and (type(a) is not torch.Tensor or is_intercepted(torch)):
        return torch_handler(ConvParameters(*parameters), options, ConvOperands(*operands))
    has_alpha = alpha != 1 if type(alpha) is float else _get_scale_flag(alpha, 1)
    has_beta = (beta if type(beta) is float else read_scalar(beta, "beta")) != 1
    has_out_scale = out_scale is not None and _get_scale_flag(out_scale, None)
    arrays = (
        a, b, bias, residual,
        alpha if has_alpha is None else None, out_scale if has_out_scale is None else None, out,
    )  # fmt: skip
    settings, latest_slot = (has_alpha, has_beta, has_out_scale, options), None
    if is_tensor:
        try:
            # With the shapes in this key, each layer of a model has its own tensor guard.
            key = (a.shape, b.shape, bias is None, residual is None, out is None, settings)
            try:
                latest_slot = CALL_CACHE.get_slot(key, *parameters)
            except TypeError:
                parameters = freeze_value(parameters)
                latest_slot = CALL_CACHE.get_slot(key, *parameters)
        except (AttributeError, RuntimeError, TypeError):
            pass  # The lookup reports the cause.
    try:
        try:
            call, addresses = CALL_CACHE.lookup_call(
                arrays, bind_convolution, latest_slot, settings, parameters
            )
        except TypeError as error:
            if isinstance(error, InvalidTypeError):
                raise
            settings, parameters = (
                (*settings[:-1], resolve_options(options)),
                freeze_value(parameters),
            )
            call, addresses = CALL_CACHE.lookup_call(
                arrays, bind_convolution, None, settings, parameters
            )
    except ForeignArrayError:
        return _run_with_foreign_arrays(
            ConvParameters(*parameters), options, ConvOperands(*operands)
        )
    except NoStorageError:
        if not (is_tensor and torch_handler):
            raise
        return torch_handler(ConvParameters(*parameters), options, ConvOperands(*operands))
    if call.tuple_getters and not has_typed_parameters:
        require_integers(parameters, call.tuple_getters)
    if call.requires_grad and torch_handler and torch.is_grad_enabled():
        return torch_handler(ConvParameters(*parameters), options, ConvOperands(*operands))
    scales = call.scales and call.read_scales(
        {"alpha": alpha, "beta": beta, "out_scale": out_scale}
    )
    # The conditions for `torch_handler` have already ruled out tracers and autograd.
    check_access = out is not None or not torch_handler
    return call.run_program(
        call.get_program(), addresses, (out,), scales, None, None, check_access
    )[0]


def _get_scale_flag(scale: Any, neutral_value: int | None) -> bool | None:
    """Return whether the number `scale` is not neutral, or None if `scale` is not a number."""
    return bool(scale != neutral_value) if type(scale) is float or is_number(scale) else None


def _run_with_foreign_arrays(
    parameters: ConvParameters, options: Any, operands: ConvOperands
) -> Any:
    named_operands = dict(zip(ConvOperands.get_names(parameters.conv_kind), operands, strict=True))
    with dlpack.import_foreign_arrays(select_arrays(named_operands)) as native_arrays:
        return run_convolution(parameters, options, *(named_operands | native_arrays).values())
