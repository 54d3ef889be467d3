"""Tensor descriptors: shape, dtype and memory layout, without data."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from graphconv.errors import InvalidTypeError, InvalidValueError
from graphconv.graph.dtypes import DType

Shape = tuple[int, ...]

# The widest memory access of a GPU thread, in bytes. Larger alignments affect no plan.
FULL_ALIGNMENT = 16


def read_integers(values: Any, argument: str) -> Shape:
    """Convert an iterable of integers to a tuple. `argument` names the value in errors."""
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise InvalidTypeError(f"{argument} must contain only integers, not {values!r}") from None


def compute_dense_strides(shape: Sequence[int], order: Iterable[int]) -> Shape:
    """Return the strides of a dense tensor with the memory order `order`, outermost axis first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(tuple(order)):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def get_channels_last_order(ndim: int) -> Shape:
    """Return the channels-last memory order of a tensor indexed as (N, C, *spatial)."""
    return (0, *range(2, ndim), 1)


def get_filters_last_order(ndim: int) -> Shape:
    """Return the memory order of a filter whose output channel axis is innermost."""
    return (*range(1, ndim), 0)


@dataclass(frozen=True, slots=True, init=False)
class TensorDesc:
    """The shape, dtype and memory layout of a tensor. Immutable and hashable.

    Args:
        shape: The size of each axis.
        dtype: A name such as "float16", or a dtype of NumPy, CuPy or torch.
        strides: The stride of each axis in elements, which may be zero or negative. The default is
            row-major.
        alignment: A power of two that divides the byte address of the first element. The value is
            clamped to the range from the element size to 16.

    Example:
        >>> TensorDesc((8, 3, 32, 32), "float16").strides
        (3072, 1024, 32, 1)
    """

    shape: Shape
    dtype: DType
    strides: Shape
    alignment: int

    def __init__(
        self,
        shape: Iterable[int],
        dtype: Any,
        strides: Iterable[int] | None = None,
        alignment: int = FULL_ALIGNMENT,
    ) -> None:
        shape = read_integers(shape, "shape")
        if any(size < 0 for size in shape):
            raise InvalidValueError(f"shape {shape} has a negative size")
        if strides is None:
            strides = compute_dense_strides(shape, range(len(shape)))
        strides = read_integers(strides, "strides")
        if len(strides) != len(shape):
            raise InvalidValueError(f"strides {strides} must have one entry per axis of {shape}")
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise InvalidValueError(f"alignment is {alignment!r}; use a power of two")
        dtype = dtype if type(dtype) is DType else DType.from_dtype_like(dtype)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "strides", strides)
        object.__setattr__(self, "alignment", min(max(alignment, dtype.itemsize), FULL_ALIGNMENT))

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: Any, order: Iterable[int]) -> "TensorDesc":
        """Return a dense tensor with the memory order `order`, outermost axis first."""
        return cls(shape, dtype, compute_dense_strides(shape, order))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def extent(self) -> tuple[int, int]:
        """The half-open byte range that the tensor spans, relative to its first element."""
        if not self.size:
            return 0, 0
        spans = [(size - 1) * stride for size, stride in self._iter_axes()]
        low, high = sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans)
        return low * self.dtype.itemsize, (high + 1) * self.dtype.itemsize

    @property
    def order(self) -> Shape:
        """The memory order, outermost axis first. Axes of size 1 or stride 0 come first."""
        effective_strides = [abs(stride) if size > 1 else 0 for size, stride in self._iter_axes()]
        return tuple(
            sorted(range(self.ndim), key=lambda axis: -(effective_strides[axis] or math.inf))
        )

    @property
    def may_overlap_itself(self) -> bool:
        """Whether two elements may share an address. The test is conservative."""
        span = 0
        for stride, size in sorted((abs(stride), size) for size, stride in self._iter_axes()):
            if size > 1 and stride <= span:
                return self.size > 0
            span += (size - 1) * stride
        return False

    def is_dense_in(self, order: Iterable[int]) -> bool:
        """Return whether the tensor is dense in `order`, ignoring the strides of size-1 axes."""
        dense_strides = compute_dense_strides(self.shape, order)
        return all(
            size <= 1 or s == d
            for (size, s), d in zip(self._iter_axes(), dense_strides, strict=True)
        )

    def canonical(self) -> "TensorDesc":
        """Return this tensor with the strides that have no effect set to zero."""
        strides = [stride if size > 1 and self.size else 0 for size, stride in self._iter_axes()]
        return TensorDesc(self.shape, self.dtype, strides, self.alignment)

    def permuted(self, axes: Sequence[int]) -> "TensorDesc":
        """Return the view whose axis `i` is axis `axes[i]` of this tensor."""
        shape, strides = [self.shape[a] for a in axes], [self.strides[a] for a in axes]
        return TensorDesc(shape, self.dtype, strides, self.alignment)

    def sliced(self, axis: int, start: int, stop: int, step: int = 1) -> tuple["TensorDesc", int]:
        """Return the view of `range(start, stop, step)` along `axis`, and its byte offset."""
        offset = start * self.strides[axis] * self.dtype.itemsize
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(range(start, stop, step)), strides[axis] * step
        alignment = math.gcd(self.alignment, offset)
        return TensorDesc(shape, self.dtype, strides, alignment).canonical(), offset

    def _iter_axes(self) -> Iterable[tuple[int, int]]:
        return zip(self.shape, self.strides, strict=True)

    def __str__(self) -> str:
        alignment_text = (
            "" if self.alignment == FULL_ALIGNMENT else f", aligned to {self.alignment} bytes"
        )
        return f"{self.dtype} {self.shape} with strides {self.strides}{alignment_text}"
