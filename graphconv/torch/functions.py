"""Translation of a public function's call into an operator call. Dynamo traces this module."""

from functools import lru_cache
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from graphconv.cache.keys import MAX_MEMORY_ENTRIES
from graphconv.dispatch.execution import run_convolution
from graphconv.dispatch.hashing import (
    TupleGetters,
    make_tuple_getters,
    require_frozen,
    require_integers,
)
from graphconv.dispatch.parameters import OPERAND_NAMES, ConvOperands, ConvParameters
from graphconv.graph import DType, PointwiseDesc
from graphconv.graph.convolution import read_bounded_integers
from graphconv.graph.formats import DataFormat
from graphconv.graph.scalars import read_float
from graphconv.options import resolve_options
from graphconv.torch import eager
from graphconv.torch.convolution import Convolution, get_option_fields
from graphconv.torch.layouts import invert_permutation

# The caller's axis order, and the fields of Convolution that no operand affects.
type _CallSettings = tuple[tuple[int, ...], dict[str, Any]]

_run_untraced = torch.compiler.disable(run_convolution)


def run_operator(parameters: ConvParameters, options: Any, operands: ConvOperands) -> Tensor:
    """Run a call as a Convolution, which validates the scales because they may be symbolic here."""
    first, second, bias, residual, alpha, beta, out_scale, out = operands
    if out is not None or not _fits_schema(parameters, operands):
        # The untraced path supports `out`, and raises the errors for invalid arguments.
        return _run_untraced(parameters, options, *operands)
    is_unbatched = first.ndim < second.ndim
    if is_unbatched:
        first = first.unsqueeze(0)
    order, settings = _get_settings(parameters, options, first.ndim)
    if residual is not None and residual.ndim < first.ndim:
        residual = residual[(None,) * (first.ndim - residual.ndim)]
    if order[1] != 1:
        first, second, residual = [_to_canonical_order(t, order) for t in (first, second, residual)]
    conv = Convolution(
        parameters.conv_kind, first, second, bias, residual, beta=read_float(beta, "beta"),
        **_read_scale("alpha", alpha), **_read_scale("out_scale", out_scale), **settings,
    )  # fmt: skip
    result = eager.call_convolution(conv)
    if order[1] != 1:
        result = result.permute(order)
    return result.squeeze(0) if is_unbatched else result


def _fits_schema(parameters: ConvParameters, operands: ConvOperands) -> bool:
    first, second, bias, residual, alpha, beta, out_scale, _ = operands
    return (
        isinstance(second, Tensor)
        and (second.ndim == first.ndim or parameters.is_unbatched(first.ndim, second.ndim))
        and (parameters.spatial_rank is None or second.ndim == parameters.spatial_rank + 2)
        and (bias is None or isinstance(bias, Tensor))
        and (residual is None or (isinstance(residual, Tensor) and residual.ndim <= first.ndim))
        and isinstance(alpha, (float, Tensor, Real))
        and isinstance(beta, (float, Real))
        and isinstance(parameters.activation, (str, PointwiseDesc, type(None)))
        and (out_scale is None or isinstance(out_scale, (Tensor, Real)))
        and parameters.add_after_activation in (True, False)
    )


def _to_canonical_order(tensor: Tensor | None, order: tuple[int, ...]) -> Any:
    return tensor if tensor is None else tensor.permute(invert_permutation(order))


def _read_extra(parameters: ConvParameters, order: tuple[int, ...]) -> tuple[int, ...]:
    if parameters.conv_kind == "conv":
        return ()
    if parameters.conv_kind == "conv_transpose":
        return read_bounded_integers(0, parameters.extra, "output_padding")
    shape = tuple(parameters.extra)
    if len(shape) != len(order):
        return shape  # GraphBuilder raises the error for the wrong length.
    return tuple([shape[axis] for axis in invert_permutation(order)])


def _read_scale(name: str, scale: Any) -> dict[str, Any]:
    if isinstance(scale, Tensor):
        return {f"channel_{name}": scale}
    return {} if scale is None else {name: read_float(scale, name)}


def _get_settings(parameters: ConvParameters, options: Any, ndim: int) -> _CallSettings:
    if not torch.compiler.is_compiling():
        try:
            settings, tuple_getters = _read_cached_settings(options, ndim, *parameters)
        except TypeError:  # Lists, tensors and symbolic sizes cannot be cache keys.
            pass
        else:
            require_integers(parameters, tuple_getters)
            return settings
    return _read_settings(options, ndim, parameters)


@lru_cache(maxsize=MAX_MEMORY_ENTRIES, typed=True)
def _read_cached_settings(
    options: Any, ndim: int, *fields: Any
) -> tuple[_CallSettings, TupleGetters]:
    require_frozen(fields)
    parameters = ConvParameters(*fields)
    return _read_settings(options, ndim, parameters), make_tuple_getters(parameters)


def _read_settings(options: Any, ndim: int, parameters: ConvParameters) -> _CallSettings:
    operand_name = OPERAND_NAMES[parameters.conv_kind][0]
    order = DataFormat.from_name(parameters.data_format, ndim, operand_name).order
    conv = parameters.to_conv_desc()
    activation = "identity" if parameters.activation is None else parameters.activation
    dtype = parameters.out_dtype
    if dtype is not None and not isinstance(dtype, torch.dtype):
        dtype = getattr(torch, DType.from_dtype_like(dtype, "out_dtype").value)
    return order, {
        "extra": _read_extra(parameters, order),
        "stride": conv.stride,
        "padding": None if conv.padding == "same" else [s for pair in conv.padding for s in pair],
        "dilation": conv.dilation,
        "groups": conv.groups,
        "flip": conv.flip,
        "activation": activation if isinstance(activation, str) else activation.name,
        "parameters": () if isinstance(activation, str) else activation.parameters,
        "add_after_activation": bool(parameters.add_after_activation),
        "out_dtype": dtype,
        **({} if options is None else get_option_fields(resolve_options(options))),
    }
