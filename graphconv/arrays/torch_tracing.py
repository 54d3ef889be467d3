"""Disabling Dynamo tracing for a function, without importing torch."""

import sys
from collections.abc import Callable
from functools import wraps

from graphconv.arrays.torch_private import DYNAMO_MODULE_NAME


def disable_dynamo[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Exclude `function` from torch.compile, which would convert its NumPy calls to torch calls."""
    disabled_functions: list[Callable[P, R]] = []

    @wraps(function)
    def call_function(*arguments: P.args, **keywords: P.kwargs) -> R:
        if not disabled_functions and DYNAMO_MODULE_NAME in sys.modules:
            disabled_functions.append(sys.modules["torch"].compiler.disable(function))
        return (disabled_functions[0] if disabled_functions else function)(*arguments, **keywords)

    return call_function
