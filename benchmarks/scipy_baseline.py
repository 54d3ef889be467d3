"""Forward convolutions as a user of SciPy would write them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import ndimage, signal

from benchmarks.timing import TimedCall
from graphconv.graph import ConvKind, Problem
from graphconv.workloads import pytorch

# SciPy has no reduction over channels, so it takes minutes on larger layers.
_MAX_MULTIPLICATIONS = 3e7
# Above this tap count, SciPy's direct methods are much slower than its FFT methods.
_MAX_DIRECT_TAPS = 600


def make_calls(problem: Problem, inputs: list[Any]) -> list[TimedCall]:
    """Return one call for each SciPy method that supports `problem`."""
    multiplications = problem.y.size * problem.w.shape[1] * np.prod(problem.stride)
    is_undilated_forward = problem.kind is ConvKind.FORWARD and max(problem.dilation) == 1
    if (
        not is_undilated_forward
        or problem.dtype.itemsize < 4
        or multiplications > _MAX_MULTIPLICATIONS
    ):
        return []
    use_direct = math.prod(problem.w.shape[2:]) <= _MAX_DIRECT_TAPS
    if problem.x.shape == problem.y.shape and problem.x.shape[:2] == (1, 1) and not problem.steps:
        return _make_single_channel_calls(inputs[0][0, 0], inputs[1][0, 0], use_direct)
    methods: list[Callable[..., Any]] = [
        partial(_correlate_with_fft, convolve)
        for convolve in (signal.fftconvolve, signal.oaconvolve)
    ]
    if use_direct:
        methods.append(_correlate_directly)
    return [partial(_run_layer, method, problem, *inputs) for method in methods]


def _make_single_channel_calls(x: Any, w: Any, use_direct: bool) -> list[TimedCall]:
    """Return calls that correlate one signal or image with one filter, with "same" padding."""
    calls: list[TimedCall] = [
        partial(f, x, np.flip(w), "same") for f in (signal.fftconvolve, signal.oaconvolve)
    ]
    if use_direct:
        calls.append(partial(ndimage.correlate, x, w, mode="constant"))
    if use_direct and x.ndim == 1:
        calls.append(partial(signal.correlate, x, w, "same", "direct"))
    return calls


def _run_layer(method: Callable[..., Any], problem: Problem, x: Any, w: Any, *operands: Any) -> Any:
    """`method` correlates x[n, g, 1, c] with w[1, g, k, c]. The epilogue is PyTorch's."""
    x = np.pad(x, [(0, 0), (0, 0), *((size, size) for size in problem.padding)])
    x = x.reshape(len(x), problem.groups, 1, -1, *x.shape[2:])
    y = method(x, w.reshape(1, problem.groups, -1, *w.shape[1:]))
    y = y[..., *(slice(None, None, stride) for stride in problem.stride)]
    y = y.sum(axis=3) if y.shape[3] > 1 else y
    tensors = [None, None, *map(torch.from_numpy, operands)]
    return pytorch.build_epilogue(problem, tensors)(
        torch.from_numpy(y.reshape(problem.y.shape))
    ).numpy()


def _correlate_with_fft(convolve: Callable[..., Any], x: Any, w: Any) -> Any:
    axes = tuple(range(4, x.ndim))
    full = convolve(x, np.flip(w, axes), "full", axes)
    return full[..., *(slice(w.shape[axis] - 1, x.shape[axis]) for axis in axes)]


def _correlate_directly(x: Any, w: Any) -> Any:
    y = np.empty((len(x), *w.shape[1:4], *x.shape[4:]), x.dtype)
    for g, k, c in np.ndindex(w.shape[1:4]):
        ndimage.correlate(x[:, g, 0, c], w[:, g, k, c], y[:, g, k, c])
    return y[..., *(slice(taps // 2, -((taps - 1) // 2) or None) for taps in w.shape[4:])]
