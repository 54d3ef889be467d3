"""Adapters for NumPy, CuPy and torch: array layouts, addresses, streams and allocators."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from graphconv.arrays.base import ArrayBackend, ArrayLayout, LayoutKey
from graphconv.arrays.numpy import NUMPY
from graphconv.devices import Device, make_gpu_extra_error

__all__ = [
    "ArrayBackend",
    "ArrayLayout",
    "ForeignArrayError",
    "find_backend",
    "get_default_backend",
    "get_inspector",
    "inspect_array",
]


def find_backend(array_type: type) -> ArrayBackend | None:
    """Return the backend for `array_type`, or None. Imports no library that is not yet loaded."""
    if issubclass(array_type, np.ndarray):
        return NUMPY
    if (torch := sys.modules.get("torch")) and issubclass(array_type, torch.Tensor):
        from graphconv.arrays.torch import TORCH

        return TORCH
    if (cupy := sys.modules.get("cupy")) and issubclass(array_type, cupy.ndarray):
        return load_cupy_backend()
    return None


def load_cupy_backend() -> ArrayBackend:
    try:
        from graphconv.arrays.cupy import CUPY
    except ImportError as cause:
        raise make_gpu_extra_error(cause) from cause
    return CUPY


def get_default_backend(device: Device) -> ArrayBackend:
    """Return the backend for planning without arrays: on a GPU, torch if it initialized CUDA."""
    if not device.is_gpu:
        return NUMPY
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return find_backend(torch.Tensor) or load_cupy_backend()
    return load_cupy_backend()


class ForeignArrayError(Exception):
    """An operand is not an array of NumPy, CuPy or torch."""


def _find_inspector(array_type: type) -> Callable[[Any], tuple[LayoutKey, int]]:
    """Return `ArrayBackend.inspect_array` for `array_type`, or raise ForeignArrayError."""
    if (backend := find_backend(array_type)) is None:
        raise ForeignArrayError
    return backend.inspect_array


get_inspector: Callable[[type], Callable[[Any], tuple[LayoutKey, int]]] = cache(_find_inspector)


def inspect_array(array: Any) -> tuple[ArrayLayout, int]:
    """Return the layout and address of a NumPy, CuPy or torch array, or raise ForeignArrayError."""
    layout_key, address = get_inspector(type(array))(array)
    return ArrayLayout._make(layout_key), address
