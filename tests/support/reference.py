"""Convolutions and activations in float64, from their definitions. No graphconv code is used.

Arrays are N, C, spatial, and `padding` contains a (before, after) pair for each axis.
"""

import math
from typing import NamedTuple

import numpy as np

_erfc = np.vectorize(math.erfc, otypes=[float])

ACTIVATIONS = {
    "identity": lambda v: v,
    "relu": lambda v: np.clip(v, 0, None),
    "relu6": lambda v: np.clip(v, 0, 6),
    "leaky_relu": lambda v, slope=0.01: np.where(v > 0, v, slope * v),
    "elu": lambda v, alpha=1.0: np.where(v > 0, v, alpha * (np.exp(v) - 1)),
    "sigmoid": lambda v: (1 + np.tanh(v / 2)) / 2,
    "tanh": np.tanh,
    "silu": lambda v: v / (1 + np.exp(-v)),
    "gelu": lambda v: v / 2 * _erfc(-v / math.sqrt(2)),
    "gelu_tanh": lambda v: v / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v**3))),
    "hardswish": lambda v: v * np.clip(v / 6 + 0.5, 0, 1),
    "hardsigmoid": lambda v: np.clip(v / 6 + 0.5, 0, 1),
    "softplus": lambda v, beta=1.0: np.logaddexp(0, beta * v) / beta,
    "clamp": lambda v, low=-np.inf, high=np.inf: np.clip(v, low, high),
}


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int = 1
    flip: bool = False

    def get_output_sizes(self, sizes, filter_sizes):
        axes = zip(sizes, filter_sizes, self.stride, self.padding, self.dilation, strict=True)
        return tuple((n + sum(pad) - (t - 1) * d - 1) // s + 1 for n, t, s, pad, d in axes)

    def get_transposed_sizes(self, sizes, filter_sizes, output_padding):
        axes = zip(
            sizes,
            filter_sizes,
            output_padding,
            self.stride,
            self.padding,
            self.dilation,
            strict=True,
        )
        return tuple((n - 1) * s + (t - 1) * d + 1 - sum(pad) + e for n, t, e, s, pad, d in axes)

    def pad_input(self, x):
        return np.pad(np.asarray(x, np.float64), ((0, 0), (0, 0), *self.padding))

    def iter_windows(self, filter_sizes, output_sizes):
        """Yield each tap's index in the filter, and the slice of the padded input that it reads."""
        for tap in np.ndindex(*filter_sizes):
            axes = zip(tap, self.dilation, output_sizes, self.stride, strict=True)
            window = [slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, n, s in axes]
            yield (..., *(~t if self.flip else t for t in tap)), (..., *window)

    def split_groups(self, array):
        """Reshape to (N, groups, channels per group, spatial positions)."""
        shape = (len(array), self.groups, array.shape[1] // self.groups, math.prod(array.shape[2:]))
        return np.asarray(array, np.float64).reshape(shape)

    def to_group_matrices(self, w):
        """Reshape one tap's weights to (groups, filters per group, channels per group)."""
        return w.astype(np.float64).reshape(self.groups, -1, w.shape[1])


def forward(x, w, geometry):
    padded, sizes = geometry.pad_input(x), geometry.get_output_sizes(x.shape[2:], w.shape[2:])
    y = sum(
        geometry.to_group_matrices(w[tap]) @ geometry.split_groups(padded[window])
        for tap, window in geometry.iter_windows(w.shape[2:], sizes)
    )
    return y.reshape(len(x), len(w), *sizes)


def dgrad(dy, w, input_shape, geometry):
    padded, gradient = geometry.pad_input(np.zeros(input_shape)), geometry.split_groups(dy)
    for tap, window in geometry.iter_windows(w.shape[2:], dy.shape[2:]):
        padded[window] += (geometry.to_group_matrices(w[tap]).mT @ gradient).reshape(
            padded[window].shape
        )
    axes = zip(geometry.padding, input_shape[2:], strict=True)
    return padded[..., *(slice(before, before + size) for (before, _), size in axes)]


def wgrad(x, dy, weight_shape, geometry):
    def to_gemm_operand(array):
        array = geometry.split_groups(array).transpose(1, 2, 0, 3)
        return array.reshape(*array.shape[:2], math.prod(array.shape[2:]))

    padded, gradient, dw = geometry.pad_input(x), to_gemm_operand(dy), np.empty(weight_shape)
    for tap, window in geometry.iter_windows(weight_shape[2:], dy.shape[2:]):
        dw[tap] = (gradient @ to_gemm_operand(padded[window]).mT).reshape(weight_shape[:2])
    return dw


def transposed(x, w, output_padding, geometry):
    sizes = geometry.get_transposed_sizes(x.shape[2:], w.shape[2:], output_padding)
    return dgrad(x, w, (len(x), w.shape[1] * geometry.groups, *sizes), geometry)


def quantize(values, dtype):
    """Round with ties away from zero, and saturate."""
    limits = np.iinfo(dtype)
    return np.clip(np.trunc(values + np.copysign(0.5, values)), limits.min, limits.max)
