"""Layout constraints that make Inductor keep activations channels-last.

The FX graph keeps the strides of eager mode, so views and outputs keep their meaning. Only
Inductor's buffers change: their producers write the strides that are required here.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.fx.node import map_arg

from graphconv.arrays.torch_private import TracingContext, is_view
from graphconv.graph.tensor import get_channels_last_order
from graphconv.torch.convolution import Convolution
from graphconv.torch.launch_operator import LAUNCH_OPERATOR
from graphconv.torch.operators import CONV_KINDS


def require_channels_last(nodes: Sequence[Node]) -> Convolution:
    """Require channels-last activations for the one graphconv operator among `nodes`.

    Return that operator's call, with fake tensors that have the strides it will receive.
    """
    (node,) = (node for node in nodes if node.target in CONV_KINDS)
    conv = Convolution(CONV_KINDS[node.target], *map_arg(node.args, lambda arg: arg.meta["val"]))
    for name in ("first", "residual", *["second"] * (conv.conv_kind == "wgrad")):
        if (value := getattr(conv, name)) is not None:
            conv = conv._replace(**{name: _make_channels_last_like(value)})
    # Inductor reads the required strides of a `needs_exact_strides` operator from this entry.
    node.meta["eager_input_vals"] = (conv[1 : 1 + len(node.args)], {})
    return conv


def save_channels_last(graph: Graph) -> None:
    """Keep the activations that a forward graph saves for the backward pass channels-last.

    Inductor would otherwise convert them back to the strides of eager mode. They are identified
    by shape. The backward graph is compiled for the strides that they end up with.
    """
    # The backward graph may recompute an as_strided, whose result depends on the saved strides.
    if any("as_strided" in str(node.target) for node in graph.nodes):
        return
    calls = [node for node in graph.nodes if node.target in (LAUNCH_OPERATOR, *CONV_KINDS)]
    values = [node.meta["val"] for call in calls for node in (call, call.args[0])]
    shapes = {tuple(value.shape) for value in values if not has_free_symbols(value)}
    for node in _list_saved_intermediates(graph):
        value = node.meta.get("val")
        is_static = isinstance(value, Tensor) and not has_free_symbols(value)
        if is_static and tuple(value.shape) in shapes and not is_view(value):
            node.meta["val"] = _make_channels_last_like(value)


def _list_saved_intermediates(graph: Graph) -> list[Node]:
    """Return the computed outputs of `graph` that only the backward graph reads."""
    output, context = graph.output_node(), TracingContext.try_get()
    visible_indices = output.meta.get("user_visible_output_idxs")
    if visible_indices is None or context is None or context.fw_metadata is None:
        return []
    results = output.args[0]
    # The leading outputs also include mutated inputs, and the bases of user-visible views.
    visible = {*results[: context.fw_metadata.num_forward], *(results[i] for i in visible_indices)}
    return [
        node
        for node in results
        if isinstance(node, Node) and node.op == "call_function" and node not in visible
    ]


def _make_channels_last_like(fake: Tensor) -> Tensor:
    with fake.fake_mode:
        order = get_channels_last_order(fake.ndim)
        return torch.empty_permuted(fake.shape, order, dtype=fake.dtype, device=fake.device)
