"""Graph, and the builder that chains a convolution with pointwise operations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from graphconv.errors import InvalidTypeError, InvalidValueError
from graphconv.graph import shapes
from graphconv.graph.convolution import ConvDesc, PerAxis
from graphconv.graph.dtypes import DType
from graphconv.graph.formats import DataFormat
from graphconv.graph.pointwise import PointwiseDesc
from graphconv.graph.problem import EpilogueOp, Problem
from graphconv.graph.scalars import read_scalar
from graphconv.graph.signature import Signature
from graphconv.graph.tensor import Shape, TensorDesc

_DEFAULT_CONV = ConvDesc()
_RESERVED_NAMES = ("out", "workspace", "stream")


@dataclass(frozen=True, slots=True)
class Graph:
    """An immutable, hashable description of a fused convolution, without data.

    Create one with `conv_graph` or `GraphBuilder`, and pass it to `plan`.

    Attributes:
        problem: The canonical form, which engines read and caches use as a key.
        names: The name of each input, in the order in which a plan takes them.
        inputs: The descriptor of each input, in the caller's data format.
        output: The descriptor of the result, in the caller's data format.
        operand_names: The input names, in the order of `problem.inputs`.
        scales: The name and default value of each scale.
        origin: The array backend and device of the arrays passed to `conv_graph`, or None.

    Example:
        >>> x, w = TensorDesc((8, 3, 32, 32), "float16"), TensorDesc((16, 3, 3, 3), "float16")
        >>> graph = graphconv.conv_graph(x, w)
        >>> graph.names, graph.output.shape
        (('x', 'w'), (8, 16, 30, 30))
    """

    problem: Problem
    names: tuple[str, ...]
    inputs: tuple[TensorDesc, ...]
    output: TensorDesc
    operand_names: tuple[str, ...]
    scales: tuple[tuple[str, float], ...]
    origin: Any = field(default=None, compare=False, repr=False)

    @property
    def signature(self) -> Signature:
        """The signature of `problem` under the caller's names. The result is named "out"."""
        return self.problem.signature.with_names((*self.operand_names, "out"))

    def with_input_order(self, order: Sequence[str]) -> "Graph":
        """Return this graph with its inputs sorted by the index of their names in `order`."""
        names = tuple(sorted(self.names, key=order.index))
        inputs = tuple(self.inputs[self.names.index(name)] for name in names)
        return replace(self, names=names, inputs=inputs)


class GraphBuilder:
    """Builds a Graph from one convolution and a chain of pointwise operations.

    Call `conv`, `conv_transpose`, `dgrad` or `wgrad`, then any pointwise methods, and then `build`.
    Every method but `build` validates its arguments and returns the builder.

    A tensor operand is a TensorDesc that broadcasts against the result by NumPy's rules, and
    becomes an input of the graph. A number becomes a scale: its value is not part of any cache key,
    and a plan accepts a new value as a keyword argument. `name` names the input or the scale, and
    defaults to "input<index>" or "scale<index>".

    Args:
        data_format: The axis order of all shapes: channels first (the default), or "NWC", "NHWC"
            or "NDHWC". The method docstrings show channels-first shapes.

    Example:
        >>> x, w = TensorDesc((8, 3, 32, 32), "float16"), TensorDesc((16, 3, 3, 3), "float16")
        >>> builder = GraphBuilder().conv(x, w, ConvDesc(padding=1))
        >>> builder.bias(TensorDesc((16,), "float16")).apply("relu").build().names
        ('x', 'w', 'bias')
    """

    def __init__(self, data_format: str | None = None) -> None:
        self._data_format = data_format
        self._problem: Problem | None = None
        self._inputs: dict[str, TensorDesc] = {}
        self._scales: dict[str, float] = {}

    def conv(self, x: TensorDesc, w: TensorDesc, conv: ConvDesc = _DEFAULT_CONV) -> Self:
        """Start with the convolution of `x` (N, C, *spatial) and `w` (K, C / groups, *kernel)."""
        return self._add_convolution(shapes.make_forward_problem, conv, {"x": x, "w": w})

    def conv_transpose(
        self,
        x: TensorDesc,
        w: TensorDesc,
        conv: ConvDesc = _DEFAULT_CONV,
        output_padding: PerAxis = 0,
    ) -> Self:
        """Start with the transposed convolution of `x` and `w`.

        `x` is (N, C, *spatial) and `w` is (C, K / groups, *kernel). `output_padding` is added to
        each spatial size of the result.
        """
        return self._add_convolution(
            shapes.make_transposed_problem, conv, {"x": x, "w": w}, output_padding
        )

    def dgrad(
        self, dy: TensorDesc, w: TensorDesc, input_shape: Shape, conv: ConvDesc = _DEFAULT_CONV
    ) -> Self:
        """Start with the gradient of a convolution's input, of shape `input_shape`.

        `dy` is (N, K, *output_spatial) and `w` is (K, C / groups, *kernel).
        """
        return self._add_convolution(
            shapes.make_dgrad_problem, conv, {"dy": dy, "w": w}, input_shape
        )

    def wgrad(
        self, x: TensorDesc, dy: TensorDesc, weight_shape: Shape, conv: ConvDesc = _DEFAULT_CONV
    ) -> Self:
        """Start with the gradient of a convolution's filter, of shape `weight_shape`.

        `x` is (N, C, *spatial) and `dy` is (N, K, *output_spatial).
        """
        return self._add_convolution(
            shapes.make_wgrad_problem, conv, {"x": x, "dy": dy}, weight_shape
        )

    @property
    def shape(self) -> Shape:
        """The shape of the result."""
        shape = self._get_problem().output.shape
        return self._format.from_canonical_shape(shape)

    @property
    def dtype(self) -> DType:
        """The dtype of the convolution's operands."""
        return self._get_problem().dtype

    def add(
        self,
        operand: TensorDesc | float,
        name: str | None = None,
        *,
        scale: float | None = None,
        scale_name: str | None = None,
    ) -> Self:
        """Add `operand`, a number or a tensor.

        With `scale`, add `scale * operand`, where `operand` must be a tensor. The scale is named
        `scale_name`, which defaults to "<name>_scale".
        """
        if scale is None:
            return self._append_binary_op("add", operand, name)
        name = name or f"input{len(self._inputs)}"
        value = read_scalar(scale, scale_name or "scale")
        scale_name = self._require_unused_name(scale_name or f"{name}_scale", name)
        broadcast_desc = self._broadcast_operand(operand, name)
        self._append_tensor_op(
            EpilogueOp("add", tensor=True, scale=True), name, operand, broadcast_desc
        )
        self._scales[scale_name] = value
        return self

    def multiply(self, operand: TensorDesc | float, name: str | None = None) -> Self:
        """Multiply by `operand`, a number or a tensor."""
        return self._append_binary_op("mul", operand, name)

    def divide(self, operand: TensorDesc | float, name: str | None = None) -> Self:
        """Divide by `operand`, a nonzero number or a tensor."""
        return self._append_binary_op("div", operand, name)

    def bias(self, bias: TensorDesc, name: str = "bias") -> Self:
        """Add `bias`, a vector with one value per channel of the result."""
        return self.per_channel("add", bias, name)

    def scale(self, scale: TensorDesc | float, name: str | None = None) -> Self:
        """Multiply by `scale`, a number or a vector with one value per channel of the result."""
        return self.per_channel("mul", scale, name)

    def per_channel(
        self, op: Literal["add", "mul", "div"], operand: TensorDesc | float, name: str | None = None
    ) -> Self:
        """Apply `op` with `operand`, a number or a vector with one value per result channel."""
        if op not in ("add", "mul", "div"):
            raise InvalidValueError(f"op is {op!r}; use 'add', 'mul' or 'div'")
        if not isinstance(operand, TensorDesc):
            return self._append_binary_op(op, operand, name)
        name = name or f"input{len(self._inputs)}"
        output = self._get_problem().output
        if operand.shape != output.shape[1:2]:
            raise InvalidValueError(
                f"{name} has shape {operand.shape}, but needs one value per channel of the result: "
                f"{output.shape[1:2]}"
            )
        ones = (1,) * (output.ndim - 2)
        strides = (0, *operand.strides, *ones)
        broadcast_desc = TensorDesc(
            (1, *operand.shape, *ones), operand.dtype, strides, operand.alignment
        )
        return self._append_tensor_op(EpilogueOp(op, tensor=True), name, operand, broadcast_desc)

    def apply(self, activation: str | PointwiseDesc | None) -> Self:
        """Apply `activation`: a name such as "relu", a PointwiseDesc, or None for the identity."""
        function = PointwiseDesc.from_argument(activation)
        self._get_problem()
        if function.name == "identity":
            return self
        return self._append_op(EpilogueOp("apply", function=function))

    def clamp(self, low: float = -math.inf, high: float = math.inf) -> Self:
        """Clamp the value to the range [`low`, `high`]."""
        return self.apply(PointwiseDesc("clamp", low=low, high=high))

    def cast(self, dtype: Any) -> Self:
        """Round to `dtype`. A cast to an integer type rounds ties away from zero and saturates.

        If the cast is the last operation, `dtype` becomes the default dtype of the result.
        """
        return self._append_op(EpilogueOp("cast", dtype=shapes.read_result_dtype(dtype, "cast")))

    def build(self, dtype: Any = None, *, out: TensorDesc | None = None) -> Graph:
        """Return the Graph.

        Args:
            dtype: The dtype of the result. The default is that of a final `cast`, and otherwise
                follows the rules of `out_dtype` in `conv2d`.
            out: The layout of the result. By default the result is dense, in the memory order of
                the convolution's first operand.
        """
        problem = self._get_problem()
        out = None if out is None else _require_tensor_desc(out, "out")
        steps = problem.steps
        if dtype is None and steps and steps[-1].op == "cast":
            dtype, steps = steps[-1].dtype, steps[:-1]
        if dtype is None:
            is_quantized = problem.dtype.itemsize == 1
            dtype = out.dtype if out and is_quantized else shapes.infer_result_dtype(problem)
        dtype = shapes.read_result_dtype(dtype, "out_dtype")
        if out is None:
            out = self._format.from_canonical(replace(problem.output, dtype=dtype))
        self._check_out(out, dtype)
        problem = replace(problem, steps=steps, output=self._format.to_canonical(out).canonical())
        # The result's dtype determines the epilogue's, so the ranges are known only now.
        for spec in problem.make_scale_specs(self._scales):
            spec.read_value(self._scales[spec.name])
        problem = _convert_activations(problem)
        inputs = tuple(tensor.canonical() for tensor in self._inputs.values())
        names = tuple(self._inputs)
        return Graph(problem, names, inputs, out, names, tuple(self._scales.items()))

    def _check_out(self, out: TensorDesc, dtype: DType) -> None:
        if out.shape != self.shape:
            raise InvalidValueError(f"out has shape {out.shape}, but the result has {self.shape}")
        if out.dtype is not dtype:
            raise InvalidTypeError(
                f"out has dtype {out.dtype}, but the result has {dtype}; set out_dtype to change it"
            )
        if out.may_overlap_itself:
            raise InvalidValueError(f"out is {out}, whose elements may overlap in memory")

    def _add_convolution(
        self, make_problem: Any, conv: ConvDesc, operands: dict[str, Any], *extra_arguments: Any
    ) -> Self:
        if self._problem is not None:
            raise InvalidValueError("a graph has exactly one convolution, which was already added")
        if not isinstance(conv, ConvDesc):
            raise InvalidTypeError(f"conv must be a ConvDesc, not {conv!r}")
        first_operand, _ = (_require_tensor_desc(tensor, name) for name, tensor in operands.items())
        self._format = DataFormat.from_name(
            self._data_format, first_operand.ndim, next(iter(operands))
        )
        shapes.check_operands(operands)
        self._problem = make_problem(self._format, conv, *operands.values(), *extra_arguments)
        self._inputs = operands
        return self

    def _get_problem(self) -> Problem:
        if self._problem is None:
            raise InvalidValueError("start the graph with conv, conv_transpose, dgrad or wgrad")
        return self._problem

    def _append_binary_op(
        self, op: Literal["add", "mul", "div"], operand: Any, name: str | None
    ) -> Self:
        if isinstance(operand, TensorDesc):
            name = name or f"input{len(self._inputs)}"
            broadcast_desc = self._broadcast_operand(operand, name)
            return self._append_tensor_op(
                EpilogueOp(op, tensor=True), name, operand, broadcast_desc
            )
        self._get_problem()
        name = self._require_unused_name(name or f"scale{len(self._scales)}")
        self._scales[name] = read_scalar(operand, name, nonzero=op == "div")
        return self._append_op(EpilogueOp(op, scale=True))

    def _broadcast_operand(self, operand: Any, name: str) -> TensorDesc:
        missing_ndim = len(self.shape) - _require_tensor_desc(operand, name).ndim
        shape, strides = (1,) * missing_ndim + operand.shape, (0,) * missing_ndim + operand.strides
        if missing_ndim < 0 or any(a not in (1, b) for a, b in zip(shape, self.shape, strict=True)):
            raise InvalidValueError(
                f"{name} has shape {operand.shape}, which does not broadcast to the result's "
                f"{self.shape}"
            )
        return self._format.to_canonical(
            TensorDesc(shape, operand.dtype, strides, operand.alignment)
        )

    def _append_tensor_op(
        self, step: EpilogueOp, name: str, operand_desc: Any, broadcast_desc: TensorDesc
    ) -> Self:
        problem = self._get_problem()
        shapes.read_result_dtype(operand_desc.dtype, name)
        self._inputs[self._require_unused_name(name)] = operand_desc
        # An expanded axis and an axis of size 1 are the same broadcast, so they share a cache key.
        axes = zip(broadcast_desc.shape, broadcast_desc.strides, strict=True)
        shape = tuple(size if stride else min(size, 1) for size, stride in axes)
        operand = replace(broadcast_desc, shape=shape).canonical()
        self._problem = replace(problem, inputs=(*problem.inputs, operand))
        return self._append_op(step)

    def _append_op(self, step: EpilogueOp) -> Self:
        problem = self._get_problem()
        self._problem = replace(problem, steps=(*problem.steps, step))
        return self

    def _require_unused_name(self, name: str, *other_names: str) -> str:
        if name in (*self._inputs, *self._scales, *_RESERVED_NAMES, *other_names):
            raise InvalidValueError(
                f"name {name!r} is already in use; operand names must be unique"
            )
        return name


def _convert_activations(problem: Problem) -> Problem:
    dtype = problem.epilogue_dtype
    steps = (
        step._replace(function=step.function.fit_to_dtype(dtype)) if step.function else step
        for step in problem.steps
    )
    return replace(problem, steps=tuple(steps))


def _require_tensor_desc(tensor: Any, name: str) -> TensorDesc:
    if not isinstance(tensor, TensorDesc):
        raise InvalidTypeError(f"{name} must be a TensorDesc, not {type(tensor).__name__}")
    return tensor
