"""Validation against a reference, which every program passes before it runs on user data."""

from graphconv.validation.validator import Validator

__all__ = ["Validator"]
