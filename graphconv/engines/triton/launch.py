"""Kernel launches through the CUDA driver, without Triton's runtime."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from typing import Any

from graphconv.devices import Device
from graphconv.devices.driver import check_cuda, cuda
from graphconv.engines.base import Target
from graphconv.engines.triton import binary_cache
from graphconv.engines.triton.arguments import (
    IntArg,
    Kernel,
    PointerArg,
    RuntimeArg,
    ScaleArg,
    TensorMapArg,
    list_runtime_args,
)
from graphconv.engines.triton.binary import HIDDEN_PARAMETER_COUNT, Binary
from graphconv.engines.triton.kernel_params import supports_pdl
from graphconv.engines.triton.tensor_maps import EncodedTensorMap
from graphconv.errors import UnsupportedError
from graphconv.graph import DType
from graphconv.runtime.program import Program

_MAX_CTA_COUNT = 2**31 - 1
# The errors of a driver that is older than the assembler of a cubin.
_INCOMPATIBLE_CUBIN_ERRORS = (
    cuda.CUresult.CUDA_ERROR_INVALID_IMAGE,
    cuda.CUresult.CUDA_ERROR_NO_BINARY_FOR_GPU,
)

# Never unloaded, because CUDA graphs reference them. Only tuning loads several per class of layer.
_functions: dict[tuple[Device, str], Any] = {}


class KernelLauncher(Program):
    """Launches one kernel. All parameters except the pointers and scales are packed in advance."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        device = target.device
        if kernel.cta_count > _MAX_CTA_COUNT:
            raise UnsupportedError(
                f"the kernel needs {kernel.cta_count} CTAs, but the limit is {_MAX_CTA_COUNT}"
            )
        self._key = binary_cache.compute_code_key(kernel, device.capability)
        self._binary = binary = binary_cache.get_binary(kernel, self._key, target)
        self._function = _load_function(device, self._key, binary)
        self._config = _make_launch_config(kernel, binary, device)
        self._lock, self._stream = threading.Lock(), 0

        runtime_args = list_runtime_args(kernel)
        scales = [leaf for leaf in runtime_args if isinstance(leaf, ScaleArg)]
        tensor_maps = [leaf for leaf in runtime_args if isinstance(leaf, TensorMapArg)]
        pointers = [leaf for leaf in runtime_args if isinstance(leaf, PointerArg)]
        self._pointers = [*dict.fromkeys(map(_get_slot_and_offset, pointers))]
        self._scale_indices = [scale.index for scale in scales]
        self._tensor_maps = [
            EncodedTensorMap(leaf, swizzle, inner_box_size, device.driver_version)
            for leaf, (swizzle, inner_box_size) in zip(tensor_maps, binary.tensor_maps, strict=True)
        ]
        formats = ["d" if scale.dtype is DType.FLOAT64 else "f4x" for scale in scales]
        self._pack = struct.Struct("=" + "Q" * len(self._pointers) + "".join(formats)).pack_into
        self._build_parameter_table(runtime_args, scales)

    def _build_parameter_table(
        self, runtime_args: list[RuntimeArg], scales: list[ScaleArg]
    ) -> None:
        """Build `kernelParams`. Each value has 8 bytes; a 32-bit parameter reads the first 4."""
        integers = [leaf for leaf in runtime_args if isinstance(leaf, IntArg)]
        stored = [*self._pointers, *scales, *integers]
        values = (leaf.value if isinstance(leaf, IntArg) else 0 for leaf in stored)
        self._values = (ctypes.c_int64 * (len(stored) + 1))(*values)
        start, tensor_maps = ctypes.addressof(self._values), iter(self._tensor_maps)
        value_addresses = {leaf: start + 8 * index for index, leaf in enumerate(stored)}
        zero_address, table = start + 8 * len(stored), []
        for leaf in runtime_args:
            if isinstance(leaf, TensorMapArg):
                # Triton passes the shape and strides after a tensor map, but no kernel reads them.
                rank = len(leaf.block_shape)
                table += [next(tensor_maps).host_address] + [zero_address] * 2 * rank
            else:
                key = _get_slot_and_offset(leaf) if isinstance(leaf, PointerArg) else leaf
                table.append(value_addresses[key])
        table += [zero_address] * HIDDEN_PARAMETER_COUNT
        self._table = (ctypes.c_void_p * len(table))(*table)
        self._parameters = ctypes.addressof(self._table)

    def run(self, addresses: Sequence[int], scales: Sequence[float], stream: int) -> None:
        values: list[Any] = [addresses[slot] + offset for slot, offset in self._pointers]
        if self._scale_indices:
            values += [scales[index] for index in self._scale_indices]
        with self._lock:
            self._pack(self._values, 0, *values)
            for tensor_map in self._tensor_maps:
                if addresses[tensor_map.slot] != tensor_map.base_address:
                    tensor_map.set_base_address(addresses[tensor_map.slot])
            if stream != self._stream:
                self._config.hStream = self._stream = stream
            result = cuda.cuLaunchKernelEx(self._config, self._function, self._parameters, 0)
        if result[0]:
            check_cuda(result)

    def export_code(self) -> dict[str, bytes]:
        return {self._key: self._binary.to_bytes()}


def _get_slot_and_offset(pointer: PointerArg) -> tuple[int, int]:
    return pointer.slot, pointer.offset


def _load_function(device: Device, key: str, binary: Binary) -> Any:
    if binary.shared_bytes > device.max_shared_bytes:
        raise UnsupportedError(
            f"the kernel needs {binary.shared_bytes} bytes of shared memory, "
            f"but the limit on this GPU is {device.max_shared_bytes}"
        )
    if (device, key) not in _functions:
        load_result = cuda.cuModuleLoadData(binary.cubin)
        if load_result[0] in _INCOMPATIBLE_CUBIN_ERRORS:
            raise UnsupportedError(
                f"the driver cannot load Triton's cubin ({load_result[0].name}); "
                "install a newer driver or an older Triton"
            )
        function = check_cuda(
            cuda.cuModuleGetFunction(check_cuda(load_result), binary.entry_name.encode())
        )
        attribute = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check_cuda(cuda.cuFuncSetAttribute(function, attribute, binary.shared_bytes))
        _functions[device, key] = function
    return _functions[device, key]


def _make_launch_config(kernel: Kernel, binary: Binary, device: Device) -> Any:
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = kernel.cta_count, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = binary.thread_count, 1, 1
    config.sharedMemBytes = binary.shared_bytes
    if supports_pdl(device):
        pdl = cuda.CUlaunchAttribute()
        pdl.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        pdl.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [pdl], 1
    return config
