"""A banded-matrix (Toeplitz) kernel for a few long filters, as in signal processing."""

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided

from graphconv.engines.cpu import blocks
from graphconv.engines.cpu.blocks import BlockLimits, Slices
from graphconv.engines.cpu.correlation import Correlation
from graphconv.engines.cpu.kernel import CpuKernel
from graphconv.engines.host_epilogue import Array

_TILE_SIZE = 32
# Shorter filters leave the banded matrix mostly zero, and more filters amortize an im2col copy.
_MIN_TAPS_PER_STRIDE, _MAX_FILTERS = 16, 8
# The matrix spans _TILE_SIZE strides even if the taps are split, and many tiles must amortize it.
_MAX_STRIDE, _MIN_TILES = 256, 16


class BandedKernel(CpuKernel):
    """Computes a tile of adjacent outputs with one shifted, zero-padded filter per output.

    The whole tile then reads one window. Tiles extend along the last axis, whose dilation must be
    1 or -1. An FFT would be faster, but spreads the rounding error of a large value to outputs that
    do not depend on that value.
    """

    @staticmethod
    def is_suitable(correlation: Correlation) -> bool:
        axis, (_, batch, filters, *outputs) = correlation.axes[-1], correlation.y.shape
        max_stride = min(correlation.w.shape[-1] // _MIN_TAPS_PER_STRIDE, _MAX_STRIDE)
        tile_count = batch * math.prod(outputs[:-1]) * (outputs[-1] // _TILE_SIZE)
        is_dense_band = abs(axis.dilation) == 1 and axis.stride <= max_stride
        return is_dense_band and filters <= _MAX_FILTERS and tile_count >= _MIN_TILES

    def __init__(self, correlation: Correlation) -> None:
        super().__init__(correlation, innermost_axis=correlation.x.ndim - 1)
        self._axis, taps = correlation.axes[-1], correlation.w.shape[-1]
        self.packing_ratio = -(-_TILE_SIZE * self._axis.get_span(_TILE_SIZE, taps) // taps)
        window_elements = blocks.MAX_COPY_ELEMENTS * _TILE_SIZE**2 // self.packing_ratio
        limits = BlockLimits(
            window_elements, blocks.CACHE_ELEMENTS, self._max_k, packing_ratio=self.packing_ratio
        )
        self.block = blocks.choose_block(correlation, limits)

    def pack_filter(self, w: Array) -> Array:
        """Return [g, k, index in the tile, c, *t], with the last axis in the direction of x."""
        groups, filters, *outer_shape, taps = w.shape
        span = self._axis.get_span(_TILE_SIZE, taps)
        band = np.zeros((groups, filters, _TILE_SIZE, *outer_shape, span), self.dtype)
        strides = list(band.strides)
        strides[2] += self._axis.stride * band.itemsize
        diagonal = as_strided(band, (*band.shape[:-1], taps), strides)
        diagonal[...] = w[:, :, np.newaxis, ..., :: self._axis.dilation]
        return band

    def compute_block(self, x: Array, packed_w: Array, outputs: Slices, taps: Slices) -> Array:
        axis, length = self._axis, outputs[-1].stop - outputs[-1].start
        tiled_axis = axis._replace(
            origin=axis.get_min_position(outputs[-1], taps[-1]),
            stride=axis.stride * _TILE_SIZE,
            dilation=1,
        )
        windows = self._view_windows(
            x,
            (*outputs[:-1], slice(0, -(-length // _TILE_SIZE))),
            (*taps[:-1], slice(0, packed_w.shape[-1])),
            (*self.correlation.axes[:-1], tiled_axis),
        )
        tile_windows = np.ascontiguousarray(np.moveaxis(windows, 2, x.ndim - 1))
        bands = packed_w.reshape(*packed_w.shape[:3], -1)
        groups, filters, _, reduction_size = bands.shape
        product: Array = tile_windows.reshape(groups, 1, -1, reduction_size) @ bands.mT
        if not np.isfinite(product).all():
            return self._compute_without_band(x, packed_w, outputs, taps)
        shape = (groups, filters, *tile_windows.shape[1 : x.ndim - 2], -1)
        return product.reshape(shape)[..., :length].swapaxes(1, 2)

    def _compute_without_band(
        self, x: Array, packed_w: Array, outputs: Slices, taps: Slices
    ) -> Array:
        """Skip the band's zeros, which would spread a NaN or an infinity to the whole tile."""
        w = packed_w[:, :, 0, ..., : taps[-1].stop - taps[-1].start]
        windows = self._view_windows(x, outputs, taps)
        return self._reduce_windows(windows, w[..., :: self._axis.dilation])
