"""The sizes that `batch` and `shapes` assign to the axes of an ONNX model's tensors."""

import difflib
import shlex
from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from graphconv.errors import InvalidValueError
from graphconv.workloads.onnx_operator import PartialShape
from graphconv.workloads.parse_context import ParseContext
from graphconv.workloads.sizes import Sizes


class Variable(NamedTuple):
    """A size that one or more axes share, with the values that it takes."""

    name: str
    sizes: Sizes


# An axis is None if it is dynamic and has been given no size.
type Axes = tuple[Variable | None, ...]
type Assignment = Mapping[Variable, int]


def assign_sizes(graph: ir.Graph, context: ParseContext) -> dict[ir.Value, Axes]:
    """Return the axes of each input of known rank, and of each tensor that `shapes` names."""
    values = ir.convenience.create_value_mapping(graph)
    values = {name: v for name, v in values.items() if v.graph is graph and not v.is_initializer()}
    axes: dict[ir.Value, Axes] = {}
    for name, shape in context.get_shapes().items():
        if name not in values:
            similar = difflib.get_close_matches(str(name), values, n=1)
            raise InvalidValueError(
                f"{context.path} has no input or intermediate tensor {name!r}; "
                + "".join(f"did you mean {match!r}? " for match in similar)
                + f"the inputs are {', '.join(str(value.name) for value in graph.inputs)}"
            )
        axes[values[name]] = _make_given_axes(values[name], shape, context)
    # ONNX defines axes with the same name to have the same size.
    by_name = {axis.name: axis for given in axes.values() for axis in given if axis}
    for value in graph.inputs:
        if value not in axes and value.shape is not None:
            axes[value] = tuple(
                _make_default_axis(value, index, by_name, context)
                for index in range(len(value.shape))
            )
    return axes


def resolve_shape(axes: Axes, assignment: Assignment) -> PartialShape:
    return tuple(axis and assignment.get(axis, axis.sizes[0]) for axis in axes)


def describe_dynamic_inputs(graph: ir.Graph, axes: Mapping[ir.Value, Axes]) -> str:
    """Return a message that names each input axis without a size, and shows the flags to add."""
    descriptions, flags = [], []
    for value in graph.inputs:
        if value not in axes:
            descriptions.append(f"all axes of {value.name}")
            flags.append(format_shape_flag(value, None))
        elif None in axes[value]:
            names = [
                f"{index} ({symbol!r})" if (symbol := _get_symbol(value, index)) else str(index)
                for index, axis in enumerate(axes[value])
                if axis is None
            ]
            descriptions.append(f"axis {' and axis '.join(names)} of {value.name}")
            flags.append(format_shape_flag(value, resolve_shape(axes[value], {})))
    return (
        f"the model has dynamic axes: {', '.join(descriptions)}; give fixed sizes or ranges with "
        f"{' '.join(flags)}"
    )


def format_shape_flag(value: ir.Value, shape: PartialShape | None) -> str:
    dims = "DIMS" if shape is None else "x".join(str(size or "MIN..MAX") for size in shape)
    return f"--shape {shlex.quote(f'{value.name}={dims}')}"


def _make_given_axes(value: ir.Value, shape: tuple[Sizes, ...], context: ParseContext) -> Axes:
    if not value.is_graph_input() or value.shape is None:
        return tuple(Variable(f"{value.name}[{i}]", sizes) for i, sizes in enumerate(shape))
    if len(shape) != len(value.shape) or any(
        _is_fixed(size) and sizes != (size,) for size, sizes in zip(value.shape, shape, strict=True)
    ):
        raise InvalidValueError(
            f"{context.path}: the shape given for {value.name} must have the rank and the fixed "
            f"sizes of its declared shape, {value.shape}"
        )
    return tuple(
        Variable(_get_symbol(value, index) or f"{value.name}[{index}]", sizes)
        for index, sizes in enumerate(shape)
    )


def _make_default_axis(
    value: ir.Value, index: int, by_name: dict[str, Variable], context: ParseContext
) -> Variable | None:
    assert value.shape is not None
    if isinstance(size := value.shape[index], int) and _is_fixed(size):
        return Variable(f"{value.name}[{index}]", (size,))
    symbol = _get_symbol(value, index)
    if symbol in by_name:
        return by_name[symbol]
    if index:
        return None
    # All default batch axes are one variable, whatever their names.
    batch = by_name.setdefault("", Variable(symbol or "batch", context.get_batch_sizes()))
    return by_name.setdefault(symbol or "", batch)


def _is_fixed(size: object) -> bool:
    return isinstance(size, int) and size > 0


def _get_symbol(value: ir.Value, index: int) -> str | None:
    size = value.shape[index] if value.shape is not None else None
    # Some exporters name every dynamic axis "?".
    return size.value if isinstance(size, ir.SymbolicDim) and size.value != "?" else None
