"""The canonical form of a graph, which is the input of every engine."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal, NamedTuple

from graphconv.graph import dtypes
from graphconv.graph.convolution import Axis
from graphconv.graph.dtypes import DType
from graphconv.graph.packed import PackedDesc
from graphconv.graph.pointwise import PointwiseDesc
from graphconv.graph.scalars import ScaleSpec
from graphconv.graph.signature import Signature
from graphconv.graph.tensor import Shape, TensorDesc


class ConvKind(StrEnum):
    """Which tensor of `y = conv(x, w)` is computed from the other two."""

    FORWARD = "forward"  # y from x, w
    DGRAD = "dgrad"  # x from y, w; also the transposed convolution
    WGRAD = "wgrad"  # w from x, y


_TENSOR_NAMES = {
    ConvKind.FORWARD: ("x", "w", "y"),
    ConvKind.DGRAD: ("dy", "w", "dx"),
    ConvKind.WGRAD: ("x", "dy", "dw"),
}


class EpilogueOp(NamedTuple):
    """One operation of an epilogue.

    "add", "mul" and "div" combine the value with the next tensor operand, with the next scale, or
    with the product of both. "apply" runs `function`, and "cast" rounds the value to `dtype`.
    """

    op: Literal["add", "mul", "div", "apply", "cast"]
    tensor: bool = False
    scale: bool = False
    function: PointwiseDesc | None = None
    dtype: DType | None = None

    def __str__(self) -> str:
        operand = " * ".join(["scale"] * self.scale + ["tensor"] * self.tensor)
        return str(self.function or f"{self.op} {self.dtype or operand}")


@dataclass(frozen=True, slots=True, kw_only=True)
class Problem:
    """A convolution and its epilogue, without names, data or the values of scales.

    Every tensor is indexed as (N, C, *spatial), or (K, C / groups, *kernel) for a filter, and has
    stride 0 on axes of size 1. `inputs` contains the convolution's two operands and then the
    epilogue's, which have size 1 on broadcast axes. `padding` is the leading padding of each
    spatial axis. The trailing padding is implied by the tensor shapes.
    """

    kind: ConvKind
    inputs: tuple[TensorDesc, ...]
    output: TensorDesc
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int = 1
    flip: bool = False
    steps: tuple[EpilogueOp, ...] = ()

    @property
    def a(self) -> TensorDesc:
        """The convolution's first operand: x, or dy for a dgrad."""
        return self.inputs[0]

    @property
    def b(self) -> TensorDesc:
        """The convolution's second operand: w, or dy for a wgrad."""
        return self.inputs[1]

    @property
    def epilogue_inputs(self) -> tuple[TensorDesc, ...]:
        return self.inputs[2:]

    @property
    def x(self) -> TensorDesc:
        return self.output if self.kind is ConvKind.DGRAD else self.a

    @property
    def w(self) -> TensorDesc:
        return self.output if self.kind is ConvKind.WGRAD else self.b

    @property
    def y(self) -> TensorDesc:
        if self.kind is ConvKind.FORWARD:
            return self.output
        return self.a if self.kind is ConvKind.DGRAD else self.b

    @property
    def tensors(self) -> tuple[TensorDesc, ...]:
        """The inputs, then the output: the order in which programs take addresses."""
        return (*self.inputs, self.output)

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The spatial axes. `pad_after` is negative where trailing inputs are never read."""
        axes = map(Axis, self.w.shape[2:], self.stride, self.dilation, self.padding, (0, 0, 0))
        return tuple(
            axis._replace(pad_after=axis.get_input_size(outputs) - inputs)
            for axis, inputs, outputs in zip(axes, self.x.shape[2:], self.y.shape[2:], strict=True)
        )

    @property
    def dtype(self) -> DType:
        """The dtype of the convolution's operands."""
        return self.a.dtype

    @property
    def epilogue_dtype(self) -> DType:
        """float64 if any tensor is float64 or the result is int32, and otherwise float32."""
        has_float64 = any(tensor.dtype is DType.FLOAT64 for tensor in self.tensors)
        return DType.FLOAT64 if has_float64 or self.output.dtype is DType.INT32 else DType.FLOAT32

    @property
    def is_packed(self) -> bool:
        """Whether a tensor is packed. Only forward problems with groups=1 can be, and never w."""
        return any(isinstance(tensor, PackedDesc) for tensor in self.tensors)

    @property
    def is_strided_dgrad(self) -> bool:
        """Whether the outputs divide into stride phases, each using a subset of the taps."""
        return self.kind is ConvKind.DGRAD and max(self.stride) > 1

    @property
    def scale_count(self) -> int:
        return sum(step.scale for step in self.steps)

    @property
    def reduction_size(self) -> int:
        """The maximum number of products accumulated per output element (GEMM K)."""
        if self.kind is ConvKind.WGRAD:
            return self.y.size // self.y.shape[1]
        return self.w.size // (self.output.shape[1])

    @property
    def flops(self) -> int:
        return 2 * self.y.size * math.prod(self.w.shape[1:])

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def signature(self) -> Signature:
        """The tensors by name. An epilogue input with the output's layout may alias the output."""
        a_name, b_name, output_name = _TENSOR_NAMES[self.kind]
        operands = {f"operand{i}": tensor for i, tensor in enumerate(self.epilogue_inputs)}
        layout = self.output.shape, self.output.strides, self.output.dtype
        aliases = tuple(
            (name, output_name)
            for name, operand in operands.items()
            if (operand.shape, operand.strides, operand.dtype) == layout
        )
        inputs = {a_name: self.a, b_name: self.b} | operands
        return Signature(inputs, {output_name: self.output}, aliases)

    def get_error_bound(self, allow_tf32: bool = False) -> float:
        """Return the bound on the relative L2 error of a floating-point result."""
        growth = math.sqrt(max(self.reduction_size / dtypes.ERROR_GROWTH_REDUCTION_SIZE, 1))
        bounds = [
            dtypes.ERROR_BOUNDS.get(self.dtype.accumulator, 0) * growth,
            dtypes.ERROR_BOUNDS.get(self.output.dtype, 0),
        ]
        if self.dtype is DType.FLOAT8:
            bounds.append(dtypes.FLOAT8_ERROR_BOUND)
        if self.dtype is DType.FLOAT32 and allow_tf32:
            bounds.append(dtypes.TF32_ERROR_BOUND)
        return max(bounds)

    def iter_indexed_steps(self) -> Iterator[tuple[EpilogueOp, int | None, int | None]]:
        """Yield each step, its tensor's index in `inputs`, and its scale's index (or None)."""
        input_index, scale_index = 2, 0
        for step in self.steps:
            yield step, input_index if step.tensor else None, scale_index if step.scale else None
            input_index, scale_index = input_index + step.tensor, scale_index + step.scale

    def slice_output(self, axis: int, start: int, stop: int) -> tuple["Problem", tuple[int, ...]]:
        """Return the subproblem for output indices [start, stop) of the batch or a spatial axis.

        Also returns the byte offset of each of the subproblem's `tensors`. Does not support wgrad.
        """
        input_start, input_stop, padding = start, stop, list(self.padding)
        if axis:
            input_start, input_stop, padding[axis - 2] = self._get_input_range(axis, start, stop)
        slices = [self.a.sliced(axis, input_start, input_stop), (self.b, 0)]
        slices += [
            tensor.sliced(axis, start, stop) if tensor.shape[axis] > 1 else (tensor, 0)
            for tensor in self.tensors[2:]
        ]
        tensors, offsets = zip(*slices, strict=True)
        subproblem = replace(self, inputs=tensors[:-1], output=tensors[-1], padding=tuple(padding))
        return subproblem, offsets

    def _get_input_range(self, axis: int, start: int, stop: int) -> tuple[int, int, int]:
        """Return the nonempty range of `a` that outputs [start, stop) read, and its padding."""
        window, size = self.axes[axis - 2], self.a.shape[axis]
        stride, pad_before = window.stride, window.pad_before
        if self.kind is ConvKind.FORWARD:
            input_start = start * stride - pad_before
            input_stop = (stop - 1) * stride - pad_before + window.dilated_size
        else:
            input_start = -((window.dilated_size - 1 - start - pad_before) // stride)
            input_stop = (stop - 1 + pad_before) // stride + 1
        input_start = min(max(input_start, 0), size - 1)
        input_stop = min(max(input_stop, input_start + 1), size)
        x_start, y_start = (
            (input_start, start) if self.kind is ConvKind.FORWARD else (start, input_start)
        )
        return input_start, input_stop, pad_before + x_start - y_start * stride

    def make_scale_specs(self, names: Iterable[str]) -> tuple[ScaleSpec, ...]:
        """Return a spec for each scale. `names` are in the order of the steps that read them."""
        steps = [step for step in self.steps if step.scale]
        return tuple(
            ScaleSpec.from_dtype(name, self.epilogue_dtype, step.op == "div")
            for name, step in zip(names, steps, strict=False)
        )

    def __str__(self) -> str:
        tensors = zip(_TENSOR_NAMES[self.kind], (self.a, self.b, self.output), strict=True)
        return "\n".join(
            [
                f"{self.kind}: stride {self.stride}, padding {self.padding}, "
                f"dilation {self.dilation}, groups {self.groups}{', flipped' * self.flip}",
                *(f"  {name}: {tensor}" for name, tensor in tensors),
                f"  epilogue: {', '.join(map(str, self.steps)) or 'none'}",
            ]
        )
