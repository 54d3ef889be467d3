"""The dims that a kernel iterates over, and their conversion to kernel arguments."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graphconv.devices import Device
from graphconv.engines import versions
from graphconv.engines.triton.arguments import IntArg, PointerArg, ScaleArg
from graphconv.engines.triton.kernel_params import (
    EpilogueOpParams,
    EpilogueParams,
    KernelSettings,
    PackedStride,
    Prefetch,
    TensorView,
    supports_pdl,
)
from graphconv.graph import DType, EpilogueOp, PackedDesc, TensorDesc

# The slots of `Problem.a` and `Problem.b`. A slot is an index into `Problem.tensors`.
A_SLOT, B_SLOT = 0, 1
# The limit for 32-bit offsets. The margin covers a partial tile that extends past the end.
_MAX_INT32_OFFSET = 2**31 - 2**20
# The sizes of an L2 sector and of a cache line.
SECTOR_BYTES, LINE_BYTES = 32, 128
# The code that turns a kernel's arguments into a stored binary.
_KERNEL_SOURCES = (
    "engines/triton/arguments.py",
    "engines/triton/binary.py",
    "engines/triton/compiler.py",
    "engines/triton/kernels",
    "engines/triton/kernel_params.py",
    "graph/activations.py",
)


@dataclass(eq=False, slots=True)
class Dim:
    """An axis of iteration, with the stride of each slot's tensor. A fixed dim is never merged."""

    size: int
    strides: tuple[int, ...]
    is_fixed: bool = False


def merge_dims(dims: Sequence[Dim]) -> list[Dim]:
    """Merge adjacent dims that are contiguous in all tensors, which saves index divisions."""
    merged = [dims[0]]
    for inner in dims[1:]:
        outer = merged[-1]
        is_contiguous = outer.strides == tuple(inner.size * stride for stride in inner.strides)
        can_merge = not (outer.is_fixed or inner.is_fixed)
        if outer.size == 1 and can_merge:
            merged[-1] = inner
        elif inner.size == 1 and not inner.is_fixed:
            continue
        elif is_contiguous and can_merge and outer.size * inner.size <= _MAX_INT32_OFFSET:
            merged[-1] = Dim(outer.size * inner.size, inner.strides)
        else:
            merged.append(inner)
    return merged


def count_elements(dims: Sequence[Dim]) -> int:
    return math.prod(dim.size for dim in dims)


class IterationSpace:
    """Makes kernel arguments from dims, with the divisibility hints for vectorized accesses.

    Args:
        tensors: The tensors by slot, which is also the order of `Dim.strides` and of addresses.
        dims: All dims that the kernel's offsets depend on. Their strides limit the vector widths.
        max_index: The largest index or offset that the kernel computes, apart from the tensors'
            extents.
        row_dim: A dim along which a tile's rows are consecutive and start at a multiple of 16.
    """

    def __init__(
        self,
        tensors: Sequence[TensorDesc],
        dims: Sequence[Dim],
        max_index: int,
        row_dim: Dim | None = None,
    ) -> None:
        self._tensors, self._dims, self._row_dim = tensors, dims, row_dim
        self._vector_widths = [self._compute_width(slot, dims) for slot in range(len(tensors))]
        extents = [(t.extent[1] - t.extent[0]) // t.dtype.itemsize for t in tensors]
        self.use_int64_offsets = max(*extents, max_index) > _MAX_INT32_OFFSET

    def _compute_width(self, slot: int, dims: Sequence[Dim]) -> int:
        tensor = self._tensors[slot]
        strides = [dim.strides[slot] for dim in dims if dim.strides[slot] != 1]
        strides += [tensor.lanes] if isinstance(tensor, PackedDesc) else []
        return math.gcd(max(tensor.alignment // tensor.dtype.itemsize, 1), *strides)

    def get_vector_width(self, slot: int) -> int:
        """Return the number of elements that the tensor's alignment lets one access span."""
        return self._vector_widths[slot]

    def make_settings(
        self, device: Device, prefetches: tuple[Prefetch, ...] = ()
    ) -> KernelSettings:
        digest = versions.compute_source_digest(*_KERNEL_SOURCES)
        return KernelSettings(supports_pdl(device), self.use_int64_offsets, digest, prefetches)

    def make_int(self, value: int, max_divisibility: int = 1) -> IntArg:
        return IntArg(value, math.gcd(value, max_divisibility), self.use_int64_offsets)

    def make_divisor(self, value: int) -> IntArg | int:
        """Return a divisor. 1 becomes a compile-time constant, which eliminates the division."""
        return 1 if value == 1 else self.make_int(value)

    def make_size(self, dim: Dim) -> IntArg:
        pairs = zip(self._vector_widths, dim.strides, strict=True)
        contiguous_widths = [width for width, stride in pairs if stride == 1]
        return self.make_int(dim.size, max(contiguous_widths, default=1))

    def make_stride(self, dim: Dim, slot: int) -> IntArg | PackedStride | int:
        stride, tensor, width = dim.strides[slot], self._tensors[slot], self._vector_widths[slot]
        if stride == 1 and isinstance(tensor, PackedDesc):
            return self._make_packed_stride(tensor, slot)
        return 1 if stride == 1 else self.make_int(stride, width)

    def _make_packed_stride(self, tensor: PackedDesc, slot: int) -> PackedStride:
        width, row = self._vector_widths[slot], self._row_dim
        block_stride = self.make_int(tensor.block_stride, width)
        is_scattered = tensor.lanes * tensor.dtype.itemsize < SECTOR_BYTES
        # One access may then span several rows, unless a bounds check masks some of them.
        is_masked = row and row.is_fixed and slot == A_SLOT
        if is_scattered and row and row.strides[slot] == tensor.lanes and not is_masked:
            others = (d.strides[slot] for d in self._dims if d is not row and d.strides[slot] != 1)
            max_width = tensor.alignment // tensor.dtype.itemsize
            width = math.gcd(max_width, row.size * tensor.lanes, tensor.block_stride, *others)
        return PackedStride(tensor.lanes, width, is_scattered, block_stride)

    def make_strides(
        self, dims: Sequence[Dim], slot: int
    ) -> tuple[IntArg | PackedStride | int, ...]:
        return tuple(self.make_stride(dim, slot) for dim in dims)

    def make_pointer(self, slot: int, element_offset: int = 0) -> PointerArg:
        tensor = self._tensors[slot]
        byte_offset = element_offset * tensor.dtype.itemsize
        # Alignment beyond the access size would only increase the number of distinct binaries.
        access_bytes = self._vector_widths[slot] * tensor.dtype.itemsize
        alignment = math.gcd(tensor.alignment, byte_offset, access_bytes)
        return PointerArg(slot, tensor.dtype, alignment, byte_offset)

    def make_view(
        self,
        slot: int,
        outer_dims: Sequence[Dim],
        row_dims: Sequence[Dim],
        column_dim: Dim,
        is_full_tile: bool = False,
    ) -> TensorView:
        """With `is_full_tile`, the view has the tile's shape even where the tensor broadcasts."""
        by_row = is_full_tile or any(dim.strides[slot] for dim in row_dims)
        by_column = is_full_tile or bool(column_dim.strides[slot]) or not by_row
        strides = self.make_strides([*outer_dims, *row_dims] if by_row else outer_dims, slot)
        return TensorView(
            self.make_pointer(slot), strides, self.make_stride(column_dim, slot), by_row, by_column
        )

    def make_epilogue(
        self,
        steps: Sequence[EpilogueOp],
        dtype: DType,
        outer_dims: Sequence[Dim],
        row_dims: Sequence[Dim],
        column_dim: Dim,
    ) -> EpilogueParams:
        """The operands of `steps` must be the last tensors before the output.

        Indices along `outer_dims` are constant within a tile, and precede those along `row_dims`.
        """
        output_slot, dims = len(self._tensors) - 1, (outer_dims, row_dims, column_dim)
        slots = iter(range(output_slot - sum(step.tensor for step in steps), output_slot))
        scale_indices = iter(range(len(steps)))
        operations = []
        for step in steps:
            function: Any = step.function
            operations.append(
                EpilogueOpParams(
                    op=step.op,
                    name=function.name if function else str(step.dtype or ""),
                    parameters=function.parameters if function else (),
                    operands=(self.make_view(next(slots), *dims),) if step.tensor else (),
                    scales=(ScaleArg(next(scale_indices), dtype),) if step.scale else (),
                )
            )
        output = self.make_view(output_slot, *dims, is_full_tile=True)
        return EpilogueParams(tuple(operations), len(operations), output, dtype.value)
