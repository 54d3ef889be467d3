"""Zero-copy import of other libraries' arrays through DLPack, as NumPy or CuPy arrays."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from graphconv.arrays import find_backend, load_cupy_backend
from graphconv.arrays.dlpack_dtypes import UnsignedExporter
from graphconv.devices import get_gpu
from graphconv.errors import InvalidTypeError

_DLPACK_GPU_TYPES = (2, 13)  # kDLCUDA and kDLCUDAManaged
_DLPACK_ERRORS = (AttributeError, BufferError, RuntimeError, TypeError, ValueError)


@contextmanager
def import_foreign_arrays(
    operands: dict[str, Any], stream: int | None = None
) -> Iterator[dict[str, Any]]:
    """Yield `operands` with foreign arrays imported, for work that is enqueued in the block.

    If `stream` is given, it is CuPy's current stream within the block. The producer orders its own
    work before that stream, but frees its memory without waiting for the stream. The imported
    arrays are therefore kept alive until the work enqueued in the block has completed.
    """
    foreign = {name: array for name, array in operands.items() if not find_backend(type(array))}
    gpu_ordinals = [
        ordinal
        for name, array in foreign.items()
        if (ordinal := _get_gpu_ordinal(array, name)) is not None
    ]
    with ExitStack() as stack:
        if gpu_ordinals:
            device, backend = get_gpu(gpu_ordinals[0]), load_cupy_backend()
            stack.enter_context(device.as_current())
            if stream is not None:
                stack.enter_context(backend.make_stream_current(stream, device))
        native = {name: _import_operand(array, name) for name, array in foreign.items()}
        yield operands | native
        if gpu_ordinals:
            from graphconv.devices.deferred_release import release_after_stream

            release_after_stream(native, device, backend.get_current_stream(device))


def _get_gpu_ordinal(array: Any, argument: str) -> int | None:
    """Return the ordinal of a foreign array's GPU, or None if the array is not on a GPU."""
    if (jax_core := sys.modules.get("jax.core")) and isinstance(array, jax_core.Tracer):
        raise InvalidTypeError(
            f"{argument} is a JAX tracer, but graphconv supports only concrete arrays; call it "
            "outside jax.jit, jax.grad and jax.vmap, or through jax.pure_callback"
        )
    if argument == "out" or not hasattr(array, "__dlpack__"):
        supported_types = (
            "NumPy, CuPy or torch" if argument == "out" else "NumPy, CuPy, torch or DLPack"
        )
        raise InvalidTypeError(
            f"{argument} is a {type(array).__name__}; use a {supported_types} array"
        )
    try:
        device_type, ordinal = array.__dlpack_device__()
    except _DLPACK_ERRORS as cause:
        raise _make_import_error(argument, cause) from cause
    return int(ordinal) if device_type in _DLPACK_GPU_TYPES else None


def _import_operand(array: Any, argument: str) -> Any:
    ordinal = _get_gpu_ordinal(array, argument)
    try:
        try:
            return _import_array(array, ordinal)
        except _DLPACK_ERRORS:
            # The consumer may not support the dtype. Any other error recurs in the second import.
            exporter = UnsignedExporter(array)
            unsigned = _import_array(exporter, ordinal)
            if exporter.dtype is None:
                raise
            return unsigned.view(exporter.dtype.numpy)
    except _DLPACK_ERRORS as cause:
        raise _make_import_error(argument, cause) from cause


def _import_array(array: Any, ordinal: int | None) -> Any:
    if ordinal is None:
        return np.from_dlpack(array)
    import cupy

    with cupy.cuda.Device(ordinal):
        return cupy.from_dlpack(array)


def _make_import_error(argument: str, cause: Exception) -> InvalidTypeError:
    return InvalidTypeError(f"{argument} cannot be read through DLPack: {cause}")
