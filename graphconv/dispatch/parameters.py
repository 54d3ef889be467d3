"""The arguments of a convolution, and the graph that they describe."""

from numbers import Real
from typing import Any, NamedTuple

from graphconv.errors import InvalidValueError
from graphconv.graph import ConvDesc, Graph, GraphBuilder
from graphconv.graph.layer import build_layer_graph

# The names of the convolution's two operands, by `conv_kind`.
OPERAND_NAMES = {
    "conv": ("x", "w"),
    "conv_transpose": ("x", "w"),
    "dgrad": ("dy", "w"),
    "wgrad": ("x", "dy"),
}

# The fields of ConvParameters. The public functions pass a plain tuple, because constructing the
# named tuple would add 3% to a warm call.
type ParameterValues = tuple[str, int | None, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any]


class ConvOperands(NamedTuple):
    """A call's unvalidated arrays and scales. `a` and `b` are the convolution's two operands."""

    a: Any
    b: Any
    bias: Any
    residual: Any
    alpha: Any
    beta: Any
    out_scale: Any
    out: Any

    @classmethod
    def get_names(cls, conv_kind: str) -> tuple[str, ...]:
        """Return the public name of each field, for a convolution of `conv_kind`."""
        return (*OPERAND_NAMES[conv_kind], *cls._fields[2:])


class ConvParameters(NamedTuple):
    """A call's unvalidated arguments, other than its arrays and scales.

    Attributes:
        conv_kind: The GraphBuilder method to call: "conv", "conv_transpose", "dgrad" or "wgrad".
        spatial_rank: The required number of spatial axes, or None if any number is valid.
        extra: The kind-specific argument: `output_padding`, `input_shape` or `weight_shape`.
    """

    conv_kind: str
    spatial_rank: int | None
    extra: Any
    stride: Any
    padding: Any
    dilation: Any
    groups: Any
    flip: Any
    activation: Any
    add_after_activation: Any
    data_format: Any
    out_dtype: Any

    def to_conv_desc(self) -> ConvDesc:
        return ConvDesc(self.stride, self.padding, self.dilation, self.groups, self.flip)

    def is_unbatched(self, x_ndim: int, w_ndim: int) -> bool:
        """Return whether x, and so the result, has no batch axis."""
        return self.spatial_rank == x_ndim - 1 == w_ndim - 2


def build_graph(parameters: ConvParameters, operands: dict[str, Any]) -> Graph:
    """Return the graph of a call. `operands` maps argument names to descriptors or numbers."""
    conv_kind, rank, operands = parameters.conv_kind, parameters.spatial_rank, dict(operands)
    a, b = (operands.pop(name) for name in OPERAND_NAMES[conv_kind])
    if rank is not None and a.ndim != rank + 2:
        raise InvalidValueError(
            f"x has shape {a.shape}, but a {rank}-D convolution needs {rank + 2} axes: "
            "batch, channels and the spatial axes. x may omit the batch axis if w, whose shape "
            f"is {b.shape}, has {rank + 2} axes"
        )
    conv = parameters.to_conv_desc()
    builder = GraphBuilder(parameters.data_format)
    if conv_kind == "conv":
        builder.conv(a, b, conv)
    elif conv_kind == "conv_transpose":
        builder.conv_transpose(a, b, conv, parameters.extra)
    else:
        getattr(builder, conv_kind)(a, b, parameters.extra, conv)
    return build_layer_graph(
        builder,
        activation=parameters.activation,
        add_after_activation=parameters.add_after_activation,
        out_dtype=parameters.out_dtype,
        **operands,
    )


def is_number(scale: Any) -> bool:
    return isinstance(scale, Real)


def select_arrays(operands: dict[str, Any]) -> dict[str, Any]:
    """Return `operands` without the omitted optional arrays and the scales that are numbers."""
    return {
        name: value
        for name, value in operands.items()
        if not (value is None and name in ("bias", "residual", "out_scale", "out"))
        and not (name in ("alpha", "out_scale") and is_number(value))
        and name != "beta"
    }
