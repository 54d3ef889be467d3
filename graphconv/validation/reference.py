"""A float64 reference for sampled outputs. Its indexing is independent of every engine."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphconv.engines.host_epilogue import Array
from graphconv.graph import ConvKind, PackedDesc, Problem, TensorDesc
from graphconv.graph.convolution import Axis
from graphconv.validation.data import Pattern

_MAX_ROWS, _MAX_COLUMNS, _MIN_ROWS = 20, 6, 5
# The number of elements that the reference may gather in total, and per chunk.
_MAX_GATHERED_ELEMENTS, _CHUNK_ELEMENTS = 1 << 17, 1 << 15
# Beyond this exponent, the operands are rescaled so that their squares stay within float64.
_MAX_SQUARABLE_EXPONENT = 256


class ReferenceAccumulators(NamedTuple):
    """The convolution at each sample, before the epilogue.

    Attributes:
        clean: The accumulators.
        product_norms: The Euclidean norm of the products in each accumulator.
        poisoned: The accumulators if element `poison_index` of operand a's pattern is infinite.
    """

    clean: Array
    product_norms: Array
    poisoned: Array
    poison_index: int


class SampledReference:
    """Computes the outputs at all combinations of a few groups, GEMM rows and GEMM columns.

    A column is an output channel within its group. A row is the rest of an output's index: an outer
    index (the batch index, or the input channel for wgrad) and a spatial position. The samples of
    one group are therefore a small GEMM.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem, self._axes = problem, problem.axes
        outer, column, *sizes = problem.output.shape
        if problem.kind is ConvKind.WGRAD:
            outer, column = column, outer
        self._groups = np.unique([0, min(1, problem.groups - 1), problem.groups - 1])
        row_budget = _MAX_GATHERED_ELEMENTS // (max(problem.reduction_size, 1) * len(self._groups))
        generator = random.Random(0)
        self._rows = self._choose_rows((outer, *sizes), max(row_budget, _MIN_ROWS), generator)
        columns = column // problem.groups
        random_columns = [
            generator.randrange(columns) for _ in range(_MAX_COLUMNS // len(self._groups))
        ]
        self._columns = np.unique([0, columns - 1, *random_columns[1:]])

    def _choose_rows(self, sizes: Sequence[int], count: int, generator: random.Random) -> Array:
        """Choose the middle, last and first rows, then neighbors, corners and random rows."""
        middle = [0, *(size // 2 for size in sizes[1:])]
        rows = [middle, [size - 1 for size in sizes], [0] * len(sizes)]
        # The middle row's first element is poisoned. These rows' windows just exclude that element.
        steps = [(1,)] + [(1, -(axis.dilated_size - 1) // axis.stride - 1) for axis in self._axes]
        for axis in reversed(range(len(sizes))):
            rows += [[*middle[:axis], middle[axis] + s, *middle[axis + 1 :]] for s in steps[axis]]
        rows += map(list, itertools.product([sizes[0] - 1], *((0, n - 1) for n in sizes[1:])))
        rows += [[generator.randrange(size) for size in sizes] for _ in range(_MAX_ROWS)]
        valid_rows = (
            row for row in rows if all(0 <= i < n for i, n in zip(row, sizes, strict=True))
        )
        return np.array(list(dict.fromkeys(map(tuple, valid_rows)))[: min(count, _MAX_ROWS)])

    def get_sample_offsets(self, tensor: TensorDesc) -> Array:
        """Return each sample's element offset in the output or in an epilogue operand."""
        group, row, column = np.ix_(self._groups, np.arange(len(self._rows)), self._columns)
        outer, *position = (index[row] for index in self._rows.T)
        channel_axis = 0 if self._problem.kind is ConvKind.WGRAD else 1
        channel = (
            group * (self._problem.output.shape[channel_axis] // self._problem.groups) + column
        )
        index = (outer, channel) if channel_axis else (channel, outer)
        return _compute_offsets(tensor, *index, *position).ravel()

    def compute_accumulators(
        self, operand_pairs: Sequence[tuple[Pattern, Pattern]]
    ) -> list[ReferenceAccumulators]:
        """Return the accumulators for each pair (a, b). The offsets are computed only once."""
        shape = (len(operand_pairs), 3, len(self._groups), len(self._rows), len(self._columns))
        all_sums, poison_index = np.zeros(shape), -1
        a_period, b_period = (len(pattern.exact) for pattern in operand_pairs[0])
        chunks = (
            (*chunk, *group)
            for chunk in self._iter_reduction_chunks()
            for group in enumerate(self._groups)
        )
        for outer_k, taps, group_index, group in chunks:
            a_offsets, is_valid, b_offsets = self._compute_operand_offsets(group, outer_k, taps)
            a_indices, b_indices = (
                _wrap_offsets(a_offsets, a_period),
                _wrap_offsets(b_offsets, b_period),
            )
            if poison_index < 0 and is_valid.any():
                poison_index = int(a_indices.flat[is_valid.argmax()])
            poisoned = np.flatnonzero((a_indices == poison_index) & is_valid)
            rows, k_indices = np.divmod(poisoned, a_indices.shape[1])
            padding = np.flatnonzero(~is_valid)
            # Reusing one buffer in place avoids page faults, which would dominate the time.
            a_values = np.empty(a_indices.shape)
            for sums, (a, b) in zip(all_sums, operand_pairs, strict=True):
                a.exact.take(a_indices, out=a_values, mode="clip").put(padding, 0)
                b_values = b.exact.take(b_indices).T
                if abs(a.exponent) > _MAX_SQUARABLE_EXPONENT:
                    balance = 2.0 ** ((b.exponent - a.exponent) // 2)
                    a_values *= balance
                    b_values /= balance
                with np.errstate(invalid="ignore"):
                    np.add.at(sums[2, group_index], rows, np.inf * b_values[k_indices])
                sums[0, group_index] += a_values @ b_values
                sums[1, group_index] += np.square(a_values, out=a_values) @ np.square(b_values)
        return [
            ReferenceAccumulators(clean, np.sqrt(squares), clean + infinities, max(poison_index, 0))
            for clean, squares, infinities in all_sums.reshape(len(operand_pairs), 3, -1)
        ]

    @property
    def _reduction_shape(self) -> tuple[int, ...]:
        """The channels per group and the taps; for wgrad, the batch and dy's spatial sizes."""
        problem = self._problem
        count, channels, *taps = problem.b.shape
        if problem.kind is ConvKind.FORWARD:
            return channels, *taps
        return count // (problem.groups if problem.kind is ConvKind.DGRAD else 1), *taps

    def _iter_reduction_chunks(self) -> Iterator[tuple[Array, tuple[Array, ...]]]:
        count, *shape = self._reduction_shape
        taps = math.prod(shape)
        step = max(_CHUNK_ELEMENTS // taps, 1)
        for start, tap in itertools.product(range(0, count, step), range(0, taps, _CHUNK_ELEMENTS)):
            flat = np.arange(tap, min(tap + _CHUNK_ELEMENTS, taps))
            yield np.arange(start, min(start + step, count)), np.unravel_index(flat, shape)

    def _compute_operand_offsets(
        self, group: int, outer_k: Array, taps: Sequence[Array]
    ) -> tuple[Array, Array, Array]:
        """Return offsets into a [rows, K], their validity mask, and offsets into b [columns, K]."""
        problem = self._problem
        a, b = problem.a, problem.b
        outer, *positions = self._rows.T[:, :, None, None]
        outer_k, column = outer_k[:, None], self._columns[:, None, None]
        c, k = group * problem.w.shape[1], group * (problem.w.shape[0] // problem.groups)
        a_index, b_index = {
            ConvKind.FORWARD: ((outer, c + outer_k), (k + column, outer_k)),
            ConvKind.DGRAD: ((outer, k + outer_k), (k + outer_k, column)),
            ConvKind.WGRAD: ((outer_k, c + outer), (outer_k, k + column)),
        }[problem.kind]
        is_valid, a_positions = np.ones((), bool), []
        for axis, size, position, tap in zip(self._axes, a.shape[2:], positions, taps, strict=True):
            a_position, is_on_stride = self._compute_a_position(axis, position, tap)
            is_valid = is_valid & is_on_stride & (a_position >= 0) & (a_position < size)
            a_positions.append(a_position)
        a_offsets = _compute_offsets(a, *a_index) + _compute_offsets(a, 0, 0, *a_positions)
        b_offsets = _compute_offsets(b, *b_index) + _compute_offsets(b, 0, 0, *taps)
        is_valid = np.broadcast_to(is_valid, a_offsets.shape)
        return _flatten_rows(a_offsets), _flatten_rows(is_valid), _flatten_rows(b_offsets)

    def _compute_a_position(
        self, axis: Axis, position: Array, reduction_position: Array
    ) -> tuple[Array, Array | bool]:
        """Solve `x = y * stride + tap * dilation - pad_before` for the position in operand a."""
        kind = self._problem.kind
        tap = position if kind is ConvKind.WGRAD else reduction_position
        tap = axis.taps - 1 - tap if self._problem.flip else tap
        shift = tap * axis.dilation - axis.pad_before
        if kind is ConvKind.DGRAD:
            y, remainder = np.divmod(position - shift, axis.stride)
            return y, remainder == 0
        y = reduction_position if kind is ConvKind.WGRAD else position
        return y * axis.stride + shift, True


def _compute_offsets(tensor: TensorDesc, *index: Any) -> Array:
    """Return the element offsets of `index`. Omitted trailing indices are zero."""
    offset = sum(i * stride for i, stride in zip(index, tensor.strides, strict=False))
    if isinstance(tensor, PackedDesc):
        offset = offset + index[1] // tensor.lanes * (tensor.block_stride - tensor.lanes)
    return np.asarray(offset)


def _wrap_offsets(offsets: Array, period: int) -> Array:
    """Return `offsets % period`. NumPy vectorizes division by a scalar, but not the remainder."""
    multiples: Array = offsets // period
    multiples *= -period
    multiples += offsets
    return multiples


def _flatten_rows(array: Array) -> Array:
    return array.reshape(len(array), -1)
