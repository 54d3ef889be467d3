"""The standard epilogue: `activation(alpha * conv + beta * residual + bias) / out_scale`."""

from typing import Any

from graphconv.errors import InvalidTypeError
from graphconv.graph.builder import Graph, GraphBuilder
from graphconv.graph.dtypes import DType
from graphconv.graph.pointwise import PointwiseDesc
from graphconv.graph.scalars import read_scalar
from graphconv.graph.tensor import TensorDesc

# A plan takes these inputs in this order, regardless of the order of the steps that read them.
INPUT_ORDER = ("x", "dy", "w", "bias", "residual", "alpha", "out_scale")


def build_layer_graph(
    builder: GraphBuilder,
    *,
    bias: TensorDesc | None = None,
    residual: TensorDesc | None = None,
    activation: str | PointwiseDesc | None = None,
    add_after_activation: bool = False,
    alpha: TensorDesc | float = 1.0,
    beta: float = 1.0,
    out_scale: TensorDesc | float | None = None,
    out: TensorDesc | None = None,
    out_dtype: Any = None,
) -> Graph:
    """Append the standard epilogue to a builder that contains a convolution, and build the graph.

    The residual is added before the bias, because cuDNN has precompiled engines for that order
    only. A layer with any scale gets every applicable scale, so all values share one cache key.
    """
    if add_after_activation not in (True, False):
        raise InvalidTypeError(
            f"add_after_activation must be True or False, not {add_after_activation!r}"
        )
    dtype = builder.dtype
    is_scaled = alpha != 1 or out_scale is not None or (residual is not None and beta != 1)
    residual_scale = read_scalar(beta, "beta") if is_scaled or beta != 1 else None
    if is_scaled:
        builder.scale(alpha, "alpha")
    if residual is not None and not add_after_activation:
        builder.add(residual, "residual", scale=residual_scale, scale_name="beta")
    if bias is not None:
        builder.bias(bias)
    builder.apply(activation)
    if residual is not None and add_after_activation:
        builder.add(residual, "residual", scale=residual_scale, scale_name="beta")
    if out_scale is not None:
        builder.per_channel("div", out_scale, "out_scale")
        if dtype is DType.INT8 and out_dtype is None and out is None:
            out_dtype = DType.INT8
    graph = builder.build(out_dtype, out=out)
    _check_dtypes(dtype, graph.output.dtype, bias, residual)
    return graph.with_input_order(INPUT_ORDER)


def _check_dtypes(
    dtype: DType, result_dtype: DType, bias: TensorDesc | None, residual: TensorDesc | None
) -> None:
    if dtype.itemsize == 1:
        return  # Quantized layers may mix dtypes.
    for name, operand, allowed_dtypes in (
        ("bias", bias, {dtype, result_dtype, dtype.accumulator}),
        ("residual", residual, {dtype, result_dtype}),
    ):
        if operand is not None and operand.dtype not in allowed_dtypes:
            raise InvalidTypeError(
                f"{name} has dtype {operand.dtype}, but {dtype} inputs with a {result_dtype} "
                f"result need {' or '.join(sorted(allowed_dtypes))}"
            )
