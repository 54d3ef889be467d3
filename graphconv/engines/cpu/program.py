"""The program that runs a problem block by block."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np

from graphconv.arrays.torch_tracing import disable_dynamo
from graphconv.engines.cpu import blocks, threads
from graphconv.engines.cpu.blocks import Slices
from graphconv.engines.cpu.correlation import Correlation, iter_correlations
from graphconv.engines.cpu.kernel import CpuKernel
from graphconv.engines.host_epilogue import Array, round_to_dtype, run_epilogue
from graphconv.graph import Problem
from graphconv.runtime.program import Program

# A dgrad has one kernel per stride phase. Kernels beyond this count are created on each run.
_MAX_CACHED_KERNELS = 1024

# The slices [c, *t] of each split-K slice, and the packed filter for them.
type _PackedSlices = Iterable[tuple[Slices, Array]]


class BlockedProgram(Program):
    """Computes the output in independent blocks, each with its epilogue.

    A block reads its epilogue operands before it stores, so the output may alias one of them.
    """

    def __init__(self, problem: Problem, make_kernel: Callable[[Correlation], CpuKernel]) -> None:
        self._problem, self._make_kernel = problem, make_kernel
        self._kernels = tuple(
            map(make_kernel, islice(iter_correlations(problem), _MAX_CACHED_KERNELS))
        )
        self._epilogue_dtype = problem.epilogue_dtype.numpy
        block_count = sum(
            blocks.count_blocks(kernel.correlation, kernel.block)
            for kernel in self._kernels
            if kernel.is_single_threaded
        )
        self._thread_count = min(block_count, threads.get_thread_count())

    @disable_dynamo
    def run(self, addresses: Sequence[int], scales: Sequence[float], stream: int) -> None:
        jobs = (
            job
            for kernel in self._iter_kernels()
            for job in self._iter_jobs(kernel, addresses, scales)
        )
        if self._thread_count > 1:
            threads.run_jobs(jobs, self._thread_count)
        else:
            for job in jobs:
                job()

    def _iter_kernels(self) -> Iterator[CpuKernel]:
        yield from self._kernels
        if len(self._kernels) == _MAX_CACHED_KERNELS:
            remaining = islice(iter_correlations(self._problem), _MAX_CACHED_KERNELS, None)
            yield from map(self._make_kernel, remaining)

    def _iter_jobs(
        self, kernel: CpuKernel, addresses: Sequence[int], scales: Sequence[float]
    ) -> Iterator[Callable[[], None]]:
        """Yield one job per block of the kernel's output. The jobs may run in any order."""
        views = zip(kernel.correlation.views, addresses, strict=False)
        x, w, *operands, y = [view.to_array(address) for view, address in views]

        @np.errstate(all="ignore")
        def run_block(slices: Slices, packed_slices: _PackedSlices) -> None:
            accumulator = _accumulate_block(kernel, x[slices[:2]], packed_slices, slices[3:])
            accumulator = np.zeros(y[slices].shape) if accumulator is None else accumulator
            value = accumulator.astype(self._epilogue_dtype, copy=False)
            block_operands = [_slice_operand(operand, slices) for operand in operands]
            value = run_epilogue(self._problem, value, block_operands, scales)
            y[slices] = round_to_dtype(value, self._problem.output.dtype)

        return (
            partial(run_block, slices, packed_slices)
            for slices, packed_slices in _iter_blocks(kernel, w)
        )


def _iter_blocks(kernel: CpuKernel, w: Array) -> Iterator[tuple[Slices, _PackedSlices]]:
    """Yield the slices of each block of y, and the packed filter slices that the block needs."""
    full, block = blocks.get_full_block(kernel.correlation), kernel.block
    packed_size = (
        block.groups * block.filters * math.prod(full.reduction_shape) * kernel.packing_ratio
    )
    should_pack_once = (
        block.output_shape != full.output_shape and packed_size <= 2 * blocks.MAX_COPY_ELEMENTS
    )
    for groups, filters in blocks.iter_slices((full.groups, full.filters), block[:2]):
        cached = list(_iter_packed_slices(kernel, w[groups, filters])) if should_pack_once else None
        for batch, *outputs in blocks.iter_slices(full.output_shape, block.output_shape):
            packed_slices = cached or _iter_packed_slices(kernel, w[groups, filters])
            yield (groups, batch, filters, *outputs), packed_slices


def _iter_packed_slices(kernel: CpuKernel, w: Array) -> _PackedSlices:
    for slices in blocks.iter_slices(w.shape[2:], kernel.block.reduction_shape):
        yield slices, kernel.pack_filter(w[:, :, *slices])


def _accumulate_block(
    kernel: CpuKernel, x: Array, packed_slices: _PackedSlices, outputs: Slices
) -> Array | None:
    """Return the sum over all split-K slices, or None if the reduction is empty."""
    # With more slices, float32 would be inexact for int8, and its error significant for floats.
    max_float32_slices = 1 if kernel.correlation.x.dtype.is_integer else 32
    accumulator = None
    for index, (slices, packed_w) in enumerate(packed_slices):
        partial_sums = kernel.compute_block(x[:, :, slices[0]], packed_w, outputs, slices[1:])
        if accumulator is None:
            accumulator = partial_sums
            continue
        if index == max_float32_slices:
            accumulator = accumulator.astype(np.float64, copy=False)
        accumulator += partial_sums
    return accumulator


def _slice_operand(operand: Array, slices: Slices) -> Array:
    """Apply `slices` to all axes of `operand` except those that broadcast."""
    pairs = zip(slices, operand.shape, strict=True)
    return operand[*[axis_slice if size > 1 else slice(None) for axis_slice, size in pairs]]
