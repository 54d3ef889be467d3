"""The activation formulas, shared by all engines. A function's name is the activation's name.

Each formula takes a namespace of math functions `m` and a value `v`. The CPU engine and the
reference pass a NumPy namespace, and Triton compiles this same source with a Triton namespace. A
formula may therefore use only arithmetic, comparisons and `m`, and must propagate NaN. Parameter
annotations are quoted because Triton would otherwise evaluate them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


def identity(m: "Any", v: "Any") -> Any:
    return v


def relu(m: "Any", v: "Any") -> Any:
    return m.maximum(v, 0.0)


def relu6(m: "Any", v: "Any") -> Any:
    return m.minimum(m.maximum(v, 0.0), 6.0)


def clamp(m: "Any", v: "Any", low: float, high: float) -> Any:
    return m.minimum(m.maximum(v, low), high)


def leaky_relu(m: "Any", v: "Any", slope: float) -> Any:
    return m.where(v < 0.0, v * slope, v)


def elu(m: "Any", v: "Any", alpha: float) -> Any:
    return m.where(v < 0.0, m.expm1(v) * alpha, v)


def sigmoid(m: "Any", v: "Any") -> Any:
    return m.divide(1.0, m.exp(v * -1.0) + 1.0)


def tanh(m: "Any", v: "Any") -> Any:
    return m.tanh(v)


def silu(m: "Any", v: "Any") -> Any:
    return m.divide(v, m.exp(v * -1.0) + 1.0)


def gelu(m: "Any", v: "Any") -> Any:
    return v * (m.erf(v * 0.7071067811865476) * 0.5 + 0.5)


def gelu_tanh(m: "Any", v: "Any") -> Any:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and avoids cancellation.
    return m.divide(v, m.exp(v * (v * v * 0.044715 + 1.0) * -1.5957691216057308) + 1.0)


def hardsigmoid(m: "Any", v: "Any") -> Any:
    return m.minimum(m.maximum(v + 3.0, 0.0), 6.0) * 0.16666666666666666


def hardswish(m: "Any", v: "Any") -> Any:
    return v * (m.minimum(m.maximum(v + 3.0, 0.0), 6.0) * 0.16666666666666666)


def softplus(m: "Any", v: "Any", beta: float) -> Any:
    return m.maximum(v, 0.0) + m.log1p(m.exp(m.abs(v) * -beta)) / beta


class ActivationSpec(NamedTuple):
    """An activation's formula, and the default of each parameter that follows `m` and `v`."""

    formula: Callable[..., Any]
    defaults: dict[str, float]


def _define_activation(
    formula: Callable[..., Any], **defaults: float
) -> tuple[str, ActivationSpec]:
    return formula.__name__, ActivationSpec(formula, defaults)


ACTIVATIONS = dict(
    [
        _define_activation(identity),
        _define_activation(relu),
        _define_activation(relu6),
        _define_activation(clamp, low=float("-inf"), high=float("inf")),
        _define_activation(leaky_relu, slope=0.01),
        _define_activation(elu, alpha=1.0),
        _define_activation(sigmoid),
        _define_activation(tanh),
        _define_activation(silu),
        _define_activation(gelu),
        _define_activation(gelu_tanh),
        _define_activation(hardsigmoid),
        _define_activation(hardswish),
        _define_activation(softplus, beta=1.0),
    ]
)
# These need only a few instructions. Kernels reserve more registers for the other activations.
CHEAP_ACTIVATIONS = ("identity", "relu", "relu6", "clamp", "leaky_relu")
