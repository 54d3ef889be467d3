"""The array backend for torch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from graphconv.arrays import torch_private
from graphconv.arrays.base import (
    AccessCheck,
    ArrayBackend,
    ArrayLayout,
    LayoutKey,
    NoStorageError,
    TensorGuard,
)
from graphconv.arrays.torch_private import (
    TensorGuards,
    empty_strided_cpu,
    empty_strided_cuda,
    get_flop_counters,
    increment_version,
    is_dual_level_active,
    is_jit_tracing,
    is_observed,
)
from graphconv.devices import CPU, Device, get_gpu
from graphconv.errors import InvalidTypeError, InvalidValueError
from graphconv.graph import TensorDesc
from graphconv.graph.tensor import Shape

# `torch.cuda.current_stream` builds an object, which takes ten times as long. Inductor's
# generated code calls this function too. Builds without CUDA lack both functions.
_get_raw_stream: Any = getattr(torch_private, "get_current_raw_stream", None)
_get_current_device: Any = getattr(torch_private, "get_current_cuda_device", None)
# The layout flag of a lazily negated view (`Tensor.is_neg`), in place of `requires_grad`.
_NEGATED = object()
# Above every storage offset and below most addresses, so a smaller `data_ptr` may lack storage.
_MIN_TRUSTED_ADDRESS = 1 << 40


class MetaTensorError(NoStorageError, InvalidValueError):
    """A tensor is on the meta device, which only graphconv's torch operators support."""


def _check_storage(tensor: Any) -> None:
    """Reject a tensor without memory, whose `data_ptr` is its offset from a null pointer."""
    is_null = tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize
    if is_null and tensor.numel() and not tensor.is_meta:  # `get_device` rejects meta tensors.
        raise NoStorageError(
            f"a {type(tensor).__name__} of shape {tuple(tensor.shape)} has no memory of its own: "
            "the tensor is a wrapper subclass or a fake tensor, or its storage was freed"
        )


def _allocate_tensor(shape: Shape, strides: Shape, dtype: Any, device: Device) -> tuple[Any, int]:
    """Prefer Inductor's allocators, which are twice as fast but support only the current GPU."""
    if device is CPU:
        array = empty_strided_cpu(shape, strides, dtype)
    elif _get_current_device() == device.ordinal:
        array = empty_strided_cuda(shape, strides, dtype)
    else:
        array = torch.empty_strided(shape, strides, dtype=dtype, device=device.ordinal)
        _check_storage(array)
    return array, array.data_ptr()


def _reject_tracers() -> None:
    """Raise under a tracer, which would record the result's allocation but not the launch."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    if is_jit_tracing() or get_proxy_mode():
        raise InvalidValueError(
            "a trace cannot record a plan, or a call that writes to out; "
            "call a convolution function such as conv2d without out"
        )


def _count_flops(flops: int) -> None:
    """Report a launch that bypasses the dispatcher to each active FlopCounterMode."""
    for counter in get_flop_counters(torch):
        for module_name in set(counter.mod_tracker.parents):
            counter.flop_counts[module_name]["graphconv"] += flops


class TorchBackend(ArrayBackend):
    name = "torch"
    strides_in_bytes = False

    def inspect_array(self, array: Any) -> tuple[LayoutKey, int]:
        try:
            if (address := array.data_ptr()) <= _MIN_TRUSTED_ADDRESS:
                _check_storage(array)
            strides = array.stride()
        except RuntimeError as cause:
            raise InvalidTypeError(f"a tensor is not plain, strided memory: {cause}") from None
        if is_dual_level_active(forward_ad) and forward_ad.unpack_dual(array).tangent is not None:
            raise InvalidValueError("a tensor has a forward-mode tangent, which would be lost")
        flags = _NEGATED if array.is_neg() else array.requires_grad
        return (self, array.device, array.shape, strides, array.dtype, address & 15, flags), address

    def make_tensor_guard(self, arrays: Sequence[Any]) -> TensorGuard | None:
        # Dynamo's guard compares type, device, dtype, shape, strides and flags in one native call.
        is_match = TensorGuards(*arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

        def guard_tensors(arrays: Sequence[Any]) -> list[int] | None:
            addresses = []
            try:
                for array in arrays:
                    # `is_match` would abort the process on a nested tensor.
                    address = 0 if array.is_nested else array.data_ptr()
                    if address < _MIN_TRUSTED_ADDRESS or address & 15:
                        return None
                    addresses.append(address)
            except (AttributeError, RuntimeError):
                return None
            return None if is_dual_level_active(forward_ad) or not is_match(*arrays) else addresses

        # The guard accepts only aligned tensors. One built from misaligned tensors would match
        # aligned ones, whose layout differs.
        return guard_tensors if guard_tensors(arrays) else None

    def get_device(self, layout: ArrayLayout, argument: str) -> Device:
        device = layout.location
        if device.type not in ("cpu", "cuda"):
            error_type = MetaTensorError if device.type == "meta" else InvalidValueError
            raise error_type(f"{argument} is on {device}; use the CPU or an NVIDIA GPU")
        return get_gpu(device.index) if device.type == "cuda" else CPU

    def make_allocator(self, tensor: TensorDesc, device: Device) -> Callable[[], tuple[Any, int]]:
        return partial(
            _allocate_tensor, tensor.shape, tensor.strides, getattr(torch, tensor.dtype), device
        )

    def allocate_scratch(self, nbytes: int, device: Device, stream: int) -> tuple[Any, int]:
        return _allocate_tensor((nbytes,), (1,), torch.uint8, device)

    def is_contiguous(self, array: Any) -> bool:
        return bool(array.is_contiguous())

    def get_current_stream(self, device: Device) -> int:
        return _get_raw_stream(device.ordinal) if device is not CPU else 0

    def make_stream_current(self, stream: int, device: Device) -> AbstractContextManager[Any]:
        if not device.is_gpu:
            return nullcontext()
        external_stream = torch.cuda.get_stream_from_external(stream, device.ordinal)
        return torch.cuda.stream(external_stream)  # type: ignore[no-any-return]

    def requires_grad(self, layout: ArrayLayout) -> bool:
        return layout.flags is True

    def make_access_check(
        self, layouts: Mapping[str, ArrayLayout], output_names: Collection[str], flops: int = 0
    ) -> AccessCheck:
        for name, layout in layouts.items():
            if layout.flags is _NEGATED:
                raise InvalidValueError(f"{name} is lazily negated; pass {name}.resolve_neg()")
        grad_names = [name for name, layout in layouts.items() if self.requires_grad(layout)]
        written_names = [name for name in output_names if name in layouts]

        def check_access(outputs: Sequence[Any]) -> None:
            if is_observed(torch):
                _reject_tracers()
                if flops:
                    _count_flops(flops)
            if grad_names and torch.is_grad_enabled():
                raise InvalidValueError(
                    f"{grad_names[0]} requires grad, and this call records no gradient; "
                    f"call it under torch.no_grad(), or pass {grad_names[0]}.detach()"
                )
            if written_names:
                for output in outputs:
                    if output.is_inference() and not torch.is_inference_mode_enabled():
                        name = written_names[[*map(id, outputs)].index(id(output))]
                        raise InvalidValueError(
                            f"{name} is an inference tensor, which cannot be modified outside "
                            "inference mode; call under torch.inference_mode(), or pass "
                            f"{name}.clone()"
                        )
                increment_version(outputs)

        return check_access

    def convert_memory_error(self, cause: MemoryError) -> Exception:
        return torch.OutOfMemoryError(str(cause))  # type: ignore[no-any-return]


TORCH = TorchBackend()
