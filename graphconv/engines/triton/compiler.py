"""Compilation of a kernel to a cubin, which requires neither a GPU nor torch."""

import importlib
import re
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from graphconv.engines.triton.arguments import (
    IntArg,
    Kernel,
    PointerArg,
    RuntimeArg,
    ScaleArg,
    TensorMapArg,
    iter_leaves,
    list_runtime_args,
    map_leaves,
)
from graphconv.engines.triton.binary import HIDDEN_PARAMETER_COUNT, Binary
from graphconv.errors import UnsupportedError
from graphconv.graph import DType

_TYPE_NAMES = {
    DType.FLOAT64: "fp64",
    DType.FLOAT32: "fp32",
    DType.FLOAT16: "fp16",
    DType.BFLOAT16: "bf16",
    DType.FLOAT8: "fp8e4nv",
    DType.INT32: "i32",
    DType.INT8: "i8",
}
# Older GPUs lack float8, so kernels load bytes and decode them.
_MIN_FLOAT8_CAPABILITY = 89


def get_kernel_function(kernel: Kernel) -> Any:
    module = importlib.import_module(f"graphconv.engines.triton.kernels.{kernel.name}")
    return getattr(module, kernel.name)


def get_element_type_name(dtype: DType, capability: int) -> str:
    is_emulated = dtype is DType.FLOAT8 and capability < _MIN_FLOAT8_CAPABILITY
    return "u8" if is_emulated else _TYPE_NAMES[dtype]


def get_argument_type_name(leaf: Any, capability: int) -> str:
    if isinstance(leaf, IntArg):
        return "i64" if leaf.is_int64 else "i32"
    if isinstance(leaf, PointerArg):
        return f"*{get_element_type_name(leaf.dtype, capability)}"
    if isinstance(leaf, TensorMapArg):
        element_type = get_element_type_name(leaf.pointer.dtype, capability)
        return f"tensordesc<{element_type}{list(leaf.block_shape)}>"
    return _TYPE_NAMES[leaf.dtype] if isinstance(leaf, ScaleArg) else "constexpr"


def compile_with_triton(kernel: Kernel, capability: int) -> Any:
    """Return Triton's compiled kernel, which also contains the intermediate representations."""
    function, constants, hints = get_kernel_function(kernel), {}, {}
    # Triton updates a tuple's type only when it sets a direct leaf of that tuple, and it sets the
    # constants last. The deepest leaves therefore come first: otherwise an outer tuple would keep
    # the type of a partially initialized inner tuple.
    for path, leaf in sorted(iter_leaves(kernel.arguments), key=lambda entry: -len(entry[0])):
        if isinstance(leaf, IntArg | PointerArg):
            divisibility = leaf.divisibility if isinstance(leaf, IntArg) else leaf.alignment
            hints[path] = [["tt.divisibility", divisibility]]
        elif not isinstance(leaf, RuntimeArg):
            constants[path] = leaf
    types = map_leaves(partial(get_argument_type_name, capability=capability), kernel.arguments)
    source = ASTSource(
        function, dict(zip(function.arg_names, types, strict=True)), constants, hints
    )
    options = {
        "num_warps": kernel.warp_count,
        "num_stages": kernel.stage_count,
        "enable_fp_fusion": True,
        "sanitize_overflow": False,
    }
    target = GPUTarget("cuda", capability, 32)
    try:
        return triton.compile(source, target, options)
    except OSError:
        # Triton always writes to its own cache directory, which may be full or read-only.
        with TemporaryDirectory() as directory, triton.knobs.cache.scope():
            triton.knobs.cache.dir = directory
            return triton.compile(source, target, options)


def compile_kernel(kernel: Kernel, capability: int) -> Binary:
    try:
        compiled = compile_with_triton(kernel, capability)
    except (triton.TritonError, RuntimeError, OSError) as error:
        while error.__cause__:
            error = error.__cause__
        reason = str(error).strip().splitlines()[-1]
        raise UnsupportedError(
            f"Triton cannot compile the {kernel.name} kernel for sm_{capability}: {reason}"
        ) from None
    metadata = compiled.metadata
    if metadata.global_scratch_size:
        raise UnsupportedError(
            f"Triton requires {metadata.global_scratch_size} bytes of global scratch memory for "
            f"the {kernel.name} kernel, but the launcher provides none"
        )
    _require_known_parameters(kernel, compiled.asm["ptx"])
    thread_count = 32 * metadata.num_warps
    tensor_maps = [
        (entry["swizzle"], entry["block_size"][-1]) for entry in metadata.tensordesc_meta or ()
    ]
    return Binary(compiled.asm["cubin"], metadata.name, metadata.shared, thread_count, tensor_maps)


def _require_known_parameters(kernel: Kernel, ptx: str) -> None:
    """Detect a change in Triton's calling convention, since launches bypass its runtime."""
    runtime_args = list_runtime_args(kernel)
    tensor_maps = [leaf for leaf in runtime_args if isinstance(leaf, TensorMapArg)]
    shape_and_stride_count = sum(2 * len(leaf.block_shape) for leaf in tensor_maps)
    expected = len(runtime_args) + shape_and_stride_count + HIDDEN_PARAMETER_COUNT
    entry = re.search(r"\.entry[^(]*\(([^)]*)\)", ptx)
    if not entry or entry[1].count(".param") != expected:
        raise UnsupportedError(
            f"Triton {triton.__version__} uses an unknown calling convention: expected {expected} "
            f"parameters in the {kernel.name} kernel"
        )
