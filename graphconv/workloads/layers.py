"""Construction of problems from layer sizes, identical to the problems of real calls."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from graphconv.errors import InvalidValueError
from graphconv.graph import ConvDesc, DType, GraphBuilder, Problem, TensorDesc
from graphconv.graph.convolution import PerAxis
from graphconv.graph.layer import build_layer_graph
from graphconv.graph.tensor import Shape, get_channels_last_order

_DTYPE_ALIASES = {
    **dict.fromkeys(("fp64", "double"), DType.FLOAT64),
    **dict.fromkeys(("fp32", "float"), DType.FLOAT32),
    **dict.fromkeys(("fp16", "half"), DType.FLOAT16),
    "bf16": DType.BFLOAT16,
    "fp8": DType.FLOAT8,
}


class MemoryFormat(StrEnum):
    """The order in which the axes of a layer's dense tensors are stored."""

    CHANNELS_LAST = "channels_last"
    CHANNELS_FIRST = "channels_first"

    @classmethod
    def from_name(cls, name: str) -> "MemoryFormat":
        normalized = normalize_name(str(name))
        if normalized in (cls.CHANNELS_LAST, "nwc", "nhwc", "ndhwc"):
            return cls.CHANNELS_LAST
        if normalized in (cls.CHANNELS_FIRST, "ncw", "nchw", "ncdhw"):
            return cls.CHANNELS_FIRST
        raise InvalidValueError(
            f"layout is {name!r}; use channels_last (or NHWC) or channels_first (or NCHW)"
        )

    @classmethod
    def find_common(cls, *tensors: TensorDesc) -> "MemoryFormat | None":
        """Return the format in which all `tensors` are dense, or None if there is none."""
        for layout in cls:
            if all(tensor.is_dense_in(layout.get_axis_order(tensor.ndim)) for tensor in tensors):
                return layout
        return None

    def get_axis_order(self, ndim: int) -> Shape:
        """Return the axes from outermost to innermost."""
        return (
            get_channels_last_order(ndim)
            if self is MemoryFormat.CHANNELS_LAST
            else tuple(range(ndim))
        )


def normalize_name(text: str) -> str:
    """Convert a name to snake case, such as "Leaky ReLU" to "leaky_relu"."""
    return "_".join(text.lower().replace("-", " ").split())


def parse_dtype(dtype: Any) -> DType:
    if isinstance(dtype, str):
        dtype = _DTYPE_ALIASES.get(normalize_name(dtype), normalize_name(dtype))
    return DType.from_dtype_like(dtype, "the layer")


def get_filter_shape(c: int, k: int, kernel: Shape, groups: int, transposed: bool) -> Shape:
    """Return the shape of w for `c` input channels and `k` output channels."""
    if c % groups or k % groups:
        raise InvalidValueError(f"groups is {groups}, which must divide both {c} and {k} channels")
    return (c, k // groups, *kernel) if transposed else (k, c // groups, *kernel)


@dataclass(frozen=True, slots=True)
class Layer:
    """A convolution or transposed convolution, without its epilogue."""

    x: TensorDesc
    w: TensorDesc
    conv: ConvDesc
    transposed: bool = False
    output_padding: PerAxis = 0

    def create_builder(self) -> GraphBuilder:
        if self.transposed:
            return GraphBuilder().conv_transpose(self.x, self.w, self.conv, self.output_padding)
        return GraphBuilder().conv(self.x, self.w, self.conv)

    @property
    def y(self) -> TensorDesc:
        return self.create_builder().build().output

    def build_problem(
        self, *, bias: bool = False, residual: bool = False, **epilogue: Any
    ) -> Problem:
        """Return the fused problem. The bias and residual have the output's dtype and layout."""
        y = self.y
        return build_layer_graph(
            self.create_builder(),
            bias=TensorDesc(y.shape[1:2], y.dtype) if bias else None,
            residual=y if residual else None,
            **epilogue,
        ).problem
