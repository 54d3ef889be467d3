"""The base class of the kernels that compute one block of a correlation."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from graphconv.engines.cpu.blocks import BlockShape, Slices
from graphconv.engines.cpu.correlation import Correlation, CorrelationAxis
from graphconv.engines.cpu.windows import AxisOrder, view_windows
from graphconv.engines.host_epilogue import Array
from graphconv.graph import DType

# A longer reduction is split, because the rounding error grows with GEMM K.
_MAX_FLOAT_K = 1 << 14
# float32 represents integers up to 2**24 exactly, and a product of int8 values is at most 2**14.
_MAX_INT8_K = 1 << 10


class CpuKernel(ABC):
    """Computes the blocks of one correlation. A kernel has no mutable state, so threads share it.

    Args:
        correlation: The correlation to compute.
        innermost_axis: The axis of x that should be contiguous while the kernel reads it.

    Attributes:
        is_single_threaded: Whether a block uses only one core. BLAS parallelizes large GEMMs.
        packing_ratio: The size of the packed filter, relative to that of the filter.
    """

    block: BlockShape
    is_single_threaded = False
    packing_ratio = 1

    def __init__(self, correlation: Correlation, innermost_axis: int) -> None:
        x = correlation.x
        self.correlation = correlation
        self.dtype = np.dtype(np.float64 if x.dtype is DType.FLOAT64 else np.float32)
        self._max_k = _MAX_INT8_K if x.dtype.is_integer else _MAX_FLOAT_K
        self._patch_order = AxisOrder(
            *(axis for axis in range(x.ndim) if axis != innermost_axis), innermost_axis
        )
        is_contiguous = x.shape[innermost_axis] == 1 or x.strides[innermost_axis] == 1
        self._can_skip_copy = is_contiguous and x.dtype.numpy == self.dtype

    @abstractmethod
    def pack_filter(self, w: Array) -> Array:
        """Convert a block of w[g, k, c, *t] to the layout that `compute_block` takes."""

    @abstractmethod
    def compute_block(self, x: Array, packed_w: Array, outputs: Slices, taps: Slices) -> Array:
        """Return a new accumulator [g, b, k, *o], reduced over `taps` and the channels of `x`."""

    def _view_windows(
        self, x: Array, outputs: Slices, taps: Slices, axes: Sequence[CorrelationAxis] = ()
    ) -> Array:
        axes = axes or self.correlation.axes
        return view_windows(
            x, axes, outputs, taps, self.dtype, self._patch_order, self._can_skip_copy
        )

    def _reduce_windows(self, windows: Array, w: Array) -> Array:
        """Contract `windows` with `w` by einsum, which needs neither a copy nor BLAS."""
        rank = len(self.correlation.axes)
        outputs, taps = "xyz"[:rank], "rst"[:rank]
        accumulator: Array = np.einsum(f"gbc{outputs}{taps},gkc{taps}->gbk{outputs}", windows, w)
        return accumulator
