"""Conversion of call parameters to immutable cache keys."""

import operator
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from math import gcd
from numbers import Number
from typing import Any, SupportsIndex

import numpy as np

from graphconv.dispatch.parameters import ConvParameters
from graphconv.errors import InvalidTypeError
from graphconv.graph.tensor import read_integers

_IMMUTABLE_TYPES = frozenset((int, bool, str, type(None)))
_EXTRA_ARGUMENT_NAMES = {
    "conv_transpose": "output_padding",
    "dgrad": "input_shape",
    "wgrad": "weight_shape",
}

# For each tuple among the fields of ConvParameters: a getter of its flat entries, and its name.
type TupleGetters = dict[Callable[[Any], Any], str]


def freeze_value(value: Any) -> Any:
    """Return `value` with lists, arrays and tensors replaced by tuples of their current values."""
    if isinstance(value, (list, tuple)):
        return tuple(
            [item if type(item) in _IMMUTABLE_TYPES else freeze_value(item) for item in value]
        )
    if not _is_mutable(value):
        if not isinstance(value, Hashable):
            raise InvalidTypeError(f"{value!r} is not a valid parameter of a convolution")
        return value
    try:
        if hasattr(value, "tolist"):
            return freeze_value(value.tolist())
        return freeze_value([*value]) if isinstance(value, Iterable) else operator.index(value)
    except TypeError as cause:  # A tracer, for example, has no concrete value.
        raise InvalidTypeError(
            f"a {type(value).__name__} is not a valid parameter of a convolution: {cause}"
        ) from cause


def require_frozen(value: Any) -> None:
    """Raise TypeError for a mutable value that is hashed by identity, such as a tensor."""
    if isinstance(value, tuple):
        for item in value:
            require_frozen(item)
    elif _is_mutable(value):
        raise TypeError(f"a {type(value).__name__} is mutable, so it cannot be a cache key")


def make_tuple_getters(parameters: ConvParameters) -> TupleGetters:
    """Return the getters, each with its argument's name, for any parameters equal to these."""
    getters: TupleGetters = {}
    for index, (name, value) in enumerate(zip(parameters._fields, parameters, strict=True)):
        if isinstance(value, tuple) and value:
            is_nested = any(isinstance(entry, tuple) for entry in value)
            getter = partial(_flatten_field, index) if is_nested else operator.itemgetter(index)
            getters[getter] = (
                _EXTRA_ARGUMENT_NAMES.get(parameters.conv_kind, name) if name == "extra" else name
            )
    return getters


def require_integers(parameters: tuple[Any, ...], tuple_getters: TupleGetters) -> None:
    """Reject non-integers within tuples after a cache hit, where (1.0, 1.0) equals (1, 1)."""
    for get_entries in tuple_getters:
        try:
            gcd(*get_entries(parameters))  # The fastest way to call `__index__` on each entry.
        except TypeError:
            read_integers(get_entries(parameters), tuple_getters[get_entries])


def _flatten_field(index: int, parameters: tuple[Any, ...]) -> tuple[Any, ...]:
    entries: tuple[Any, ...] = ()
    for entry in parameters[index]:
        entries += entry if isinstance(entry, tuple) else (entry,)
    return entries


def _is_mutable(value: Any) -> bool:
    """Return whether `value` must be frozen. Sets and dicts are excluded: neither is a sequence."""
    is_exempt = isinstance(value, (str, Number, np.generic, type, set, dict))
    return not is_exempt and isinstance(value, (Iterable, SupportsIndex))
