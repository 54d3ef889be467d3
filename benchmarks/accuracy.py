"""The comparison that an implementation must pass before it is timed."""

from typing import Any


def is_close(actual: Any, expected: Any, tolerance: float) -> bool:
    """Return whether the relative L2 error of a tensor is within `tolerance`. NaN fails."""
    return bool((actual - expected).norm() <= tolerance * expected.norm())
