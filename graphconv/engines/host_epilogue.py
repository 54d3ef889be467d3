"""Evaluating a problem's epilogue on NumPy arrays."""

import math
from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphconv.graph import DType, Problem
from graphconv.graph.activations import ACTIVATIONS

type Array = NDArray[Any]

# Above these arguments, erf rounds to 1.
_ERF32_LIMIT = 4.25
_ERF64_LIMIT = 6
_ERF64_NODES_PER_UNIT = 256


def run_epilogue(
    problem: Problem, value: Array, operands: Sequence[Array], scales: Sequence[float]
) -> Array:
    """Apply `problem.steps` to `value`, in the dtype of `value`: float32 or float64.

    `operands` are the arrays of `problem.epilogue_inputs`, sliced to broadcast against `value`.
    They are only read, but `value` may be overwritten.
    """
    with np.errstate(all="ignore"):
        for step, input_index, scale_index in problem.iter_indexed_steps():
            if step.function is not None:
                formula = ACTIVATIONS[step.function.name].formula
                value = formula(_FUNCTIONS, value, *step.function.parameters)
            elif step.dtype is not None:
                value = round_to_dtype(value, step.dtype).astype(value.dtype, copy=False)
            else:
                other: Any = None if scale_index is None else value.dtype.type(scales[scale_index])
                if input_index is not None:
                    operand = operands[input_index - 2].astype(value.dtype, copy=False)
                    other = operand if other is None else operand * other
                _OPERATORS[step.op](value, other, out=value)
    return value


def round_to_dtype(value: Array, dtype: DType) -> Array:
    """Convert floats to `dtype`, without a copy if `value` already has that dtype.

    Floats round to nearest. Integers round ties away from zero and saturate, and NaN becomes 0.
    """
    with np.errstate(all="ignore"):
        if not dtype.is_integer:
            return value.astype(dtype.numpy, copy=False)
        if dtype is DType.INT32:
            value = value.astype(np.float64, copy=False)  # float32 cannot represent 2**31 - 1.
        value = np.clip(value, *dtype.limits)
        value[np.isnan(value)] = 0
        # The conversion truncates. Adding exactly 0.5 would round 0.49999997 up to 1.
        value += np.copysign(np.nextafter(value.dtype.type(0.5), value.dtype.type(0)), value)
        return value.astype(dtype.numpy)


def _select_where(condition: Array, if_true: Array | float, if_false: Array | float) -> Array:
    """A branch-free np.where, which is many times faster if `condition` is unpredictable."""
    dtype = np.result_type(if_true, if_false)
    true_bits, false_bits = (
        np.asarray(value, dtype).view(f"i{dtype.itemsize}") for value in (if_true, if_false)
    )
    bits: Array = (true_bits ^ false_bits) * condition
    bits ^= false_bits
    return bits.view(dtype)


def erf(x: Array) -> Array:
    """Return the error function of a float32 or float64 array, accurate to a few ULP."""
    return _erf32(x) if x.dtype == np.float32 else _erf64(x)


def _erf32(x: Array) -> Array:
    """Evaluate tanh(x * P(x * x)), which needs no branch and no table lookup."""
    x = np.clip(x, -_ERF32_LIMIT, _ERF32_LIMIT)
    square = x * x
    *leading, constant = _fit_erf32_coefficients()
    result: Array = square * leading[0]
    for coefficient in leading[1:]:
        result += coefficient
        result *= square
    result += constant
    result *= x
    np.tanh(result, out=result)
    return result


@cache
def _fit_erf32_coefficients() -> list[float]:
    """Return P, highest power first: a fit of atanh(erf(x)) / x, weighted by the effect on erf."""
    x = np.linspace(0, _ERF32_LIMIT, 513)[1:]
    tail = np.array([math.erfc(point) for point in x])
    atanh_erf = np.log(2 / tail - 1) / 2
    weights = x * tail * (2 - tail) / (1 - tail)
    fit = np.polynomial.polynomial.polyfit(x * x, atanh_erf / x, deg=6, w=weights)
    return [float(coefficient) for coefficient in fit[::-1]]


def _erf64(x: Array) -> Array:
    """Evaluate the Taylor series about the nearest node of a table."""
    scaled = np.minimum(np.abs(x), _ERF64_LIMIT) * _ERF64_NODES_PER_UNIT
    nearest = np.rint(np.fmax(scaled, 0))  # NaN maps to node 0, and propagates through `offset`.
    nodes, offset = nearest.astype(np.intp), (scaled - nearest) / _ERF64_NODES_PER_UNIT
    result = np.zeros_like(x)
    for coefficients in _compute_erf64_coefficients():
        result *= offset
        result += coefficients[nodes]
    np.copysign(result, x, out=result)
    return result


@cache
def _compute_erf64_coefficients() -> list[Array]:
    """Return the Taylor coefficients at every node, highest power first."""
    x = np.arange(_ERF64_LIMIT * _ERF64_NODES_PER_UNIT + 1) / _ERF64_NODES_PER_UNIT
    series = [np.array([math.erf(node) for node in x]), np.exp(-x * x) * (2 / math.sqrt(math.pi))]
    for n in range(4):  # The recurrence follows from erf'' = -2 x erf'.
        series.append(-2 * (x * series[n + 1] + series[n] * n / (n + 1)) / (n + 2))
    return series[::-1]


_OPERATORS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "div": np.divide}
_FUNCTIONS = SimpleNamespace(
    abs=np.abs,
    erf=erf,
    exp=np.exp,
    expm1=np.expm1,
    log1p=np.log1p,
    # With a scalar bound, clip is three times as fast as maximum or minimum.
    maximum=lambda value, low: value.clip(low, math.inf),
    minimum=lambda value, high: value.clip(-math.inf, high),
    divide=np.divide,
    tanh=np.tanh,
    where=_select_where,
)
