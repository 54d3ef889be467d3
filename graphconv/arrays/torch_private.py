"""Every private torch API that graphconv uses, so that a torch upgrade affects one module.

Importing this module does not import torch. A name in `SYMBOL_PATHS` is resolved on first access,
so Inductor is imported only by code that uses it.
"""

from pkgutil import resolve_name
from typing import Any

DYNAMO_MODULE_NAME = "torch._dynamo"

SYMBOL_PATHS = {
    # Only in builds with CUDA
    "get_current_cuda_device": "torch._C:_cuda_getDevice",
    "get_current_raw_stream": "torch._C:_cuda_getCurrentRawStream",
    # Tensors
    "TensorGuards": "torch._C:_dynamo.guards.TensorGuards",
    "empty_strided_cpu": "torch._C:_dynamo.guards._empty_strided_cpu",
    "empty_strided_cuda": "torch._C:_dynamo.guards._empty_strided_cuda",
    "increment_version": "torch._C:_increment_version",
    "is_view": "torch:Tensor._is_view",
    # The dispatcher
    "DisableAutocast": "torch._C:_DisableAutocast",
    "DispatchKey": "torch._C:DispatchKey",
    "DispatchKeySet": "torch._C:DispatchKeySet",
    "ExcludeDispatchKeyGuard": "torch._C:_ExcludeDispatchKeyGuard",
    "any_requires_grad": "torch._C:_any_requires_grad",
    "are_functorch_transforms_active": "torch._C:_are_functorch_transforms_active",
    "get_dispatch_keys": "torch._C:_dispatch_keys",
    "has_torch_function": "torch._C:_has_torch_function",
    "is_any_autocast_enabled": "torch._C:_is_any_autocast_enabled",
    "is_jit_tracing": "torch._C:_is_tracing",
    # torch.func
    "TransformType": "torch._C:_functorch.TransformType",
    "get_interpreter_stack": "torch._C:_functorch.get_interpreter_stack",
    "is_functorch_wrapped": "torch._C:_functorch.is_functorch_wrapped_tensor",
    "set_forward_grad_enabled": "torch.autograd.forward_ad:_set_fwd_grad_enabled",
    # Dynamo
    "TracingContext": "torch._guards:TracingContext",
    "detect_fake_mode": "torch._guards:detect_fake_mode",
    "register_backend": "torch._dynamo:register_backend",
    # Inductor
    "CustomGraphPass": "torch._inductor.custom_graph_pass:CustomGraphPass",
    "compile_fx": "torch._inductor.compile_fx:compile_fx",
    "extern_kernel_codegen": "torch._inductor.codegen.custom_extern_kernel_codegen:",
    "extern_kernels": "torch._inductor.select_algorithm:extern_kernels",
    "get_hash_for_files": "torch._inductor.custom_graph_pass:get_hash_for_files",
    "inductor_config": "torch._inductor:config",
    "list_mode_options": "torch._inductor:list_mode_options",
    "remove_noop_ops": "torch._inductor.fx_passes.post_grad:remove_noop_ops",
    "select_decomp_table": "torch._inductor.decomposition:select_decomp_table",
}


def __getattr__(name: str) -> Any:
    if name not in SYMBOL_PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return resolve_name(SYMBOL_PATHS[name])


def is_observed(torch: Any) -> Any:
    """Return whether a tracer or a dispatch mode must see each of this thread's operations."""
    state = torch._C
    return (
        state._len_torch_dispatch_stack()
        or state._is_tracing()
        # Pre-dispatch modes are not on the dispatcher's stack.
        or (
            state._len_torch_function_stack()
            and state._dispatch_tls_is_dispatch_key_included(state.DispatchKey.PreDispatch)
        )
    )


def is_intercepted(torch: Any) -> Any:
    """Return whether a tracer, a dispatch mode, autocast or torch.func must see a call."""
    return (
        torch.compiler.is_dynamo_compiling()
        or is_observed(torch)
        or torch._C._is_any_autocast_enabled()
        or torch._C._are_functorch_transforms_active()
    )


def get_flop_counters(torch: Any) -> list[Any]:
    """Return this thread's active FlopCounterMode instances."""
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    counters = [getattr(mode, "counter", None) for mode in modes]
    return [counter for counter in counters if hasattr(counter, "flop_registry")]


def is_dual_level_active(forward_ad: Any) -> Any:
    """Return whether the module `torch.autograd.forward_ad` has entered a dual level."""
    return forward_ad._current_level >= 0


def is_mutating_operator(torch: Any, target: Any) -> Any:
    """Return whether the FX node target `target` is an operator that writes to an argument."""
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable
