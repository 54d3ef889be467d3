"""The Triton implementation of the namespace that the formulas of `graph.activations` call."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> Any:
    return tl.maximum(a, tl.full((), b, a.dtype), propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> Any:
    return tl.minimum(a, tl.full((), b, a.dtype), propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def where(condition: tl.tensor, a: tl.tensor, b: tl.tensor) -> Any:
    return tl.where(condition, a, b)


@triton.jit
def abs(v: tl.tensor) -> Any:
    return tl.abs(v)


@triton.jit
def exp(v: tl.tensor) -> Any:
    if v.dtype == tl.float64:
        return libdevice.exp(v)
    else:
        return tl.exp2(v * 1.4426950408889634)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> Any:
    if b.dtype == tl.float64:
        return a / b
    else:
        return libdevice.fast_dividef(tl.broadcast_to(tl.cast(a, b.dtype), b.shape), b)


@triton.jit
def expm1(v: tl.tensor) -> Any:
    return libdevice.expm1(v)


@triton.jit
def log1p(v: tl.tensor) -> Any:
    return libdevice.log1p(v)


@triton.jit
def tanh(v: tl.tensor) -> Any:
    return libdevice.tanh(v)


@triton.jit
def erf(v: tl.tensor) -> Any:
    if v.dtype == tl.float64:
        return libdevice.erf(v)
    else:
        # libdevice's erf branches per element, which spills registers for a whole tile. This
        # minimax fit of log2(1 - erf(t)) / t gives erf within 1e-7, and rounds to 1 at t = 4.
        t = minimum(tl.abs(v), 4.0)
        fit = ((-4.53577595e-5 * t + 4.45501064e-4) * t - 1.48942135e-3) * t - 7.74661021e-4
        fit = (((fit * t + 2.82537062e-2) * t - 0.148481622) * t - 0.918416381) * t - 1.62790859
        return libdevice.copysign(1.0 - tl.exp2(fit * t), v)
