"""Replacement of a node of an FX graph with the trace of a function."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from graphconv.arrays.torch_private import DisableAutocast, detect_fake_mode, select_decomp_table

# The metadata that records a node's origin, and its side of the forward/backward partition.
_INHERITED_META_KEYS = (
    "ac_graph_id",
    "custom",
    "nn_module_stack",
    "partitioner_tag",
    "recompute",
    "seq_nr",
    "stack_trace",
)


def collect_nodes(arguments: Any) -> list[Node]:
    """Return the distinct nodes in the nested `arguments`, whose other leaves are constants."""
    nodes: dict[Node, None] = {}
    map_arg(arguments, nodes.setdefault)
    return [*nodes]


def replace_node(
    old_node: Node, function: Callable[..., torch.Tensor], *arguments: Any
) -> list[Node]:
    """Replace `old_node` with the trace of `function(*arguments)`, and return the new nodes.

    `function` receives each node in the nested `arguments` as its fake value.
    """
    sources = collect_nodes(arguments)

    def call_flattened(*values: Any) -> torch.Tensor:
        return function(*map_arg(arguments, dict(zip(sources, values, strict=True)).__getitem__))

    values = [source.meta["val"] for source in sources]
    # The graph already contains autocast's casts.
    with detect_fake_mode(values), torch.no_grad(), DisableAutocast():
        # The tracer distinguishes tensors by identity, and two nodes may share one fake value.
        distinct = [v.detach() if isinstance(v, torch.Tensor) else v for v in values]
        trace = make_fx(call_flattened, select_decomp_table())(*distinct).graph
    trace.eliminate_dead_code()
    node_map = dict(zip(trace.find_nodes(op="placeholder"), sources, strict=True))
    with old_node.graph.inserting_before(old_node):
        result = old_node.graph.graph_copy(trace, node_map)
    new_nodes = [node for node in node_map.values() if node not in sources]
    for node in new_nodes:
        node.meta |= {
            key: old_node.meta[key] for key in _INHERITED_META_KEYS if key in old_node.meta
        }
    old_node.replace_all_uses_with(result)
    old_node.graph.erase_node(old_node)
    return new_nodes
