"""Descriptors of the activations that may follow a convolution."""

import math
from dataclasses import dataclass
from numbers import Real

from graphconv.errors import InvalidTypeError, InvalidValueError
from graphconv.graph.activations import ACTIVATIONS
from graphconv.graph.dtypes import DType
from graphconv.graph.scalars import is_representable, read_float, read_scalar


@dataclass(frozen=True, slots=True, init=False)
class PointwiseDesc:
    """An elementwise activation and its parameters. Immutable and hashable.

    Args:
        name: "identity", "relu", "relu6", "clamp", "leaky_relu", "elu", "sigmoid", "tanh", "silu",
            "gelu", "gelu_tanh", "hardsigmoid", "hardswish" or "softplus".
        **parameters: `slope` for "leaky_relu" (default 0.01), `alpha` for "elu" (default 1),
            `beta` for "softplus" (default 1), and `low` and `high` for "clamp" (default unbounded).

    Example:
        >>> print(PointwiseDesc("leaky_relu", slope=0.2))
        leaky_relu(slope=0.2)
    """

    name: str
    parameters: tuple[float, ...]

    def __init__(self, name: str, **parameters: float) -> None:
        if not isinstance(name, str) or name not in ACTIVATIONS:
            raise InvalidValueError(f"activation is {name!r}; use one of {', '.join(ACTIVATIONS)}")
        defaults = ACTIVATIONS[name].defaults
        for key, value in parameters.items():
            if key not in defaults:
                parameter_names = ", ".join(defaults) or "no parameters"
                raise InvalidTypeError(f"activation {name} takes {parameter_names}, not {key}")
            number = read_float(value, f"{key} of {name}") if isinstance(value, Real) else math.nan
            if not (math.isfinite(number) or number == defaults[key]):
                raise InvalidValueError(f"{key} of {name} must be a finite number, not {value!r}")
        # Adding 0.0 converts -0.0 to 0.0. The two are equal as cache keys, so results must match.
        values = {key: float(value) + 0.0 for key, value in (defaults | parameters).items()}
        if name == "clamp" and values["low"] > values["high"]:
            raise InvalidValueError(f"clamp has low={values['low']} above high={values['high']}")
        if name == "softplus" and values["beta"] <= 0:
            raise InvalidValueError(f"beta of softplus is {values['beta']}, but must be positive")
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "parameters", tuple(values.values()))

    @classmethod
    def from_argument(cls, activation: "str | PointwiseDesc | None") -> "PointwiseDesc":
        """Convert the `activation` argument of a public function. None is the identity."""
        if isinstance(activation, PointwiseDesc):
            return activation
        return cls("identity" if activation is None else activation)

    def fit_to_dtype(self, dtype: DType) -> "PointwiseDesc":
        """Return this activation for an epilogue in `dtype`, which must represent its parameters.

        A clamp bound that no finite value of `dtype` reaches is removed.
        """
        defaults, keywords = ACTIVATIONS[self.name].defaults, {}
        for key, value in self.keywords.items():
            overflows = abs(value) > 1 and not is_representable(value, dtype)
            if not (overflows and math.copysign(math.inf, value) == defaults[key]):
                keywords[key] = read_scalar(value, f"{key} of {self.name}", dtype)
        return PointwiseDesc(self.name, **keywords)

    @property
    def keywords(self) -> dict[str, float]:
        """The parameters that differ from their defaults."""
        defaults = ACTIVATIONS[self.name].defaults
        items = zip(defaults, self.parameters, strict=True)
        return {key: value for key, value in items if value != defaults[key]}

    def __str__(self) -> str:
        keywords = ", ".join(f"{key}={value:g}" for key, value in self.keywords.items())
        return f"{self.name}({keywords})" if keywords else self.name
