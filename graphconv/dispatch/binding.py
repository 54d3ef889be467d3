"""Binding the graph of a convolution to its arrays, on a miss in the call cache."""

from collections.abc import Callable, Sequence
from typing import Any

from graphconv.arrays import inspect_array
from graphconv.arrays.torch_tracing import disable_dynamo
from graphconv.cache.keys import PlanKey
from graphconv.dispatch.hashing import TupleGetters, make_tuple_getters
from graphconv.dispatch.parameters import (
    OPERAND_NAMES,
    ConvParameters,
    ParameterValues,
    build_graph,
)
from graphconv.errors import InvalidValueError
from graphconv.graph import TensorDesc
from graphconv.options import resolve_options
from graphconv.planning.planner import PLANNER
from graphconv.runtime.bound_call import BoundCall
from graphconv.runtime.placement import Placement
from graphconv.runtime.program import Program

_OPTIONAL_ARRAYS = ("bias", "residual", "alpha", "out_scale", "out")


class ConvolutionCall(BoundCall):
    """A bound call of a convolution function.

    Attributes:
        get_program: Returns the program, which tuning may replace between calls.
        tuple_getters: The argument of `require_integers` for the call's parameters.
    """

    get_program: Callable[[], Program]
    tuple_getters: TupleGetters

    def allocate_without_batch_axis(self, output: TensorDesc) -> None:
        """Make each call return its `output`, whose batch size is 1, without the batch axis."""
        backend, device = self.placement
        unbatched = TensorDesc(output.shape[1:], output.dtype, output.strides[1:])
        self._allocators = [backend.make_allocator(unbatched, device)]


@disable_dynamo
def bind_convolution(
    arrays: Sequence[Any], settings: Sequence[Any], parameter_values: ParameterValues
) -> ConvolutionCall:
    """Validate a call, and bind its graph to `arrays`.

    Args:
        arrays: The convolution's two operands, then bias, residual, alpha, out_scale and out.
            An optional one is None unless it is an array.
        settings: For each of alpha, beta and out_scale, whether the number is not neutral, or None
            for an array. The last entry is the `options` argument.
    """
    (*scale_flags, options), parameters = settings, ConvParameters(*parameter_values)
    arguments = dict(
        zip((*OPERAND_NAMES[parameters.conv_kind], *_OPTIONAL_ARRAYS), arrays, strict=True)
    )
    scales = dict(zip(("alpha", "beta", "out_scale"), scale_flags, strict=True))
    # A required array that is None must reach `inspect_array`, which rejects it.
    layouts = {
        name: inspect_array(array)[0]
        for name, array in arguments.items()
        if array is not None or name not in _OPTIONAL_ARRAYS or scales.get(name, False) is None
    }
    options, (backend, device) = resolve_options(options), Placement.from_layouts(layouts)
    operands: dict[str, Any] = {
        name: layout.to_tensor_desc(name) for name, layout in layouts.items()
    }
    is_unbatched = parameters.is_unbatched(*(len(array.shape) for array in arrays[:2]))
    if is_unbatched:
        operands |= _add_batch_axes(operands)
    # Any value but 1 makes the graph include a scale. Each call passes the actual value.
    operands |= {name: 2.0 for name, flag in scales.items() if flag}
    graph = build_graph(parameters, operands)
    call = ConvolutionCall.from_graph(graph, arguments, layouts)
    if is_unbatched and "out" not in layouts:
        call.allocate_without_batch_axis(graph.output)
    call.get_program = PLANNER.make_program_getter(
        PlanKey.from_options(graph.problem, device, options), options, backend
    )
    call.tuple_getters = make_tuple_getters(parameters)
    return call


def _add_batch_axes(operands: dict[str, TensorDesc]) -> dict[str, TensorDesc]:
    """Describe x, residual and out as batches of size 1. Their addresses need no change."""
    batched, ndim = {}, operands["x"].ndim
    for name in filter(operands.__contains__, ("x", "residual", "out")):
        tensor = operands[name]
        if tensor.ndim == ndim:
            extent = max(abs(s) * n for s, n in zip(tensor.strides, tensor.shape, strict=True))
            batched[name] = TensorDesc(
                (1, *tensor.shape), tensor.dtype, (extent, *tensor.strides), tensor.alignment
            )
        elif tensor.ndim > ndim or name == "out":
            raise InvalidValueError(
                f"{name} has shape {tensor.shape}, but x has no batch axis, "
                f"so the result has {ndim} axes"
            )
    return batched
