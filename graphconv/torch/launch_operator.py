"""`torch.ops.graphconv.launch`, which replaces the other operators in a compiled graph.

By that stage, gradients and autocast are explicit nodes. Inductor's generated code can therefore
bypass the dispatcher, which would cost more host time than the rest of a call.
"""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

import torch
from torch import Tensor
from torch.fx import Graph

from graphconv.arrays.torch_private import extern_kernel_codegen as codegen
from graphconv.arrays.torch_private import extern_kernels
from graphconv.cache.keys import MAX_MEMORY_ENTRIES
from graphconv.torch.convolution import SCHEMA, TENSOR_FIELDS, Convolution
from graphconv.torch.node_replacement import collect_nodes
from graphconv.torch.operators import CONV_KINDS, TAGS

# The number of leading operator arguments that may differ between calls: the tensors and `extra`.
_DYNAMIC_ARGUMENT_COUNT = Convolution._fields.index("extra")

_LIBRARY = torch.library.Library("graphconv", "FRAGMENT")


def lower_to_launch_operator(graph: Graph) -> None:
    """Replace each operator call with `launch`, encoding its constant arguments as one string."""
    for node in graph.nodes:
        constants = node.args[_DYNAMIC_ARGUMENT_COUNT:]
        if node.target in CONV_KINDS and not node.kwargs and not collect_nodes(constants):
            settings = json.dumps([CONV_KINDS[node.target], *constants], default=str)
            # Inductor's C++ wrapper writes strings into its source without escaping them.
            settings = quote(settings, safe="[],: ")
            node.target = LAUNCH_OPERATOR
            node.args = (*node.args[:_DYNAMIC_ARGUMENT_COUNT], settings)
            if required_inputs := node.meta.get("eager_input_vals"):
                dynamic_inputs = required_inputs[0][:_DYNAMIC_ARGUMENT_COUNT]
                node.meta["eager_input_vals"] = ((*dynamic_inputs, settings), {})


def _parse_convolution(*arguments: Any) -> Convolution:
    conv_kind, *fields = json.loads(unquote(arguments[-1]))
    conv = Convolution(conv_kind, *arguments[:-1], *fields)
    dtype_name = conv.out_dtype and conv.out_dtype.removeprefix("torch.")
    return conv._replace(out_dtype=dtype_name and getattr(torch, dtype_name))


@lru_cache(maxsize=MAX_MEMORY_ENTRIES)
def _get_launcher(settings: str, *extra: int) -> Callable[..., Tensor]:
    return _parse_convolution(*(None for _ in TENSOR_FIELDS), extra, settings).make_launcher()


def _launch_convolution(*arguments: Any) -> Tensor:
    return _get_launcher(arguments[-1], *arguments[-2])(*arguments[:-2])


def _write_call(node: Any, write_line: Callable[[str], None]) -> None:
    write_line(f"{node.get_name()} = extern_kernels.graphconv({', '.join(node.codegen_args())})")


def _register_operator() -> Any:
    dynamic_arguments = ", ".join(
        argument.strip("( \n") for argument in SCHEMA.split(",")[:_DYNAMIC_ARGUMENT_COUNT]
    )
    _LIBRARY.define(f"launch({dynamic_arguments}, str settings) -> Tensor", tags=TAGS)
    _LIBRARY.impl("launch", _launch_convolution, "CompositeExplicitAutograd")
    _LIBRARY.impl("launch", torch.library.fallthrough_kernel, "Autograd")
    operator = torch.ops.graphconv.launch.default
    torch.library.register_fake(
        operator, lambda *arguments: _parse_convolution(*arguments).make_fake_output(), lib=_LIBRARY
    )
    extern_kernels.graphconv = _launch_convolution
    codegen.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{operator}"] = codegen.CustomCodegen(
        _write_call
    )
    return operator


LAUNCH_OPERATOR = _register_operator()
