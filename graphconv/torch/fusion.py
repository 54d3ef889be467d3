"""The Inductor pass that replaces convolutions and their epilogues with graphconv's operators."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from graphconv.arrays.torch_private import (
    inductor_config,
    is_mutating_operator,
    remove_noop_ops,
    select_decomp_table,
)
from graphconv.graph.tensor import get_channels_last_order
from graphconv.torch.channels_last import require_channels_last
from graphconv.torch.convolution import Convolution
from graphconv.torch.epilogue import ACTIVATIONS, EpilogueMatch, find_epilogue
from graphconv.torch.fusion_hooks import report_fusion
from graphconv.torch.gradients import make_gradient_convolution, sum_per_channel
from graphconv.torch.layouts import get_memory_order, invert_permutation, make_dense
from graphconv.torch.node_replacement import collect_nodes, replace_node
from graphconv.torch.operators import CONV_KINDS
from graphconv.torch.replacements import (
    convert_aten_convolution,
    convert_linear,
    fold_affine,
    pack_weights,
)

aten = torch.ops.aten

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_FLOAT_DTYPES = (*_HALF_DTYPES, torch.float32, torch.float64)


class _DecompositionTable(dict[Any, Callable[..., Any]]):
    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by reference. torch 2.16 bypasses its graph cache if pickling the rules fails."""
        return get_decompositions, ()


def get_decompositions() -> dict[Any, Callable[..., Any]]:
    """Return Inductor's decompositions, except those of activations, which the pass must match."""
    rules = select_decomp_table().items()
    return _DecompositionTable({op: rule for op, rule in rules if op not in ACTIVATIONS})


def get_requested_tune_mode() -> str | None:
    """Return the tune mode that torch's settings request for the graph being compiled, if any."""
    if inductor_config.max_autotune:
        return "full"
    return "quick" if torch.backends.cudnn.benchmark else None


def fuse_convolutions(graph: Graph, is_frozen: bool) -> None:
    """Rewrite `graph` in place, before freezing and before the forward/backward partitioning."""
    remove_noop_ops(graph)
    graph.eliminate_dead_code()
    regions = _assign_regions(graph)
    for node in list(graph.nodes):
        if node.target is aten.convolution.default:
            _fuse_convolution(node, regions, is_frozen)
        elif node.target in (aten.addmm.default, aten.mm.default):
            _fuse_linear(node, regions, is_frozen)
        elif node.target is aten.convolution_backward.default:
            _replace_gradients(node)
        elif node.target in CONV_KINDS and (tune := get_requested_tune_mode()):
            conv = Convolution(CONV_KINDS[node.target], *node.args, **node.kwargs)
            node.args, node.kwargs = conv._replace(default_tune=tune)[1:], {}
    graph.eliminate_dead_code()
    # Tracing an activation that was not fused applies its deferred decomposition.
    for node in list(graph.nodes):
        if node.target in ACTIVATIONS and node.target in select_decomp_table():
            replace_node(node, lambda op, a, k: op(*a, **k), node.target, node.args, node.kwargs)


def _assign_regions(graph: Graph) -> dict[Node, Any]:
    """Map each node to a region, within which fusion may move a convolution to a later position.

    A region ends at a mutation, and never spans forward and backward or two checkpointed blocks.
    """
    regions, mutation_count = {}, 0
    for node in graph.nodes:
        mutation_count += is_mutating_operator(torch, node.target)
        regions[node] = (
            mutation_count,
            node.meta.get("partitioner_tag"),
            node.meta.get("ac_graph_id"),
        )
    return regions


def _is_supported(x: Node, w: Node, conv_arguments: Any = (), dtypes: Any = _FLOAT_DTYPES) -> bool:
    data, weights = x.meta["val"], w.meta["val"]
    return (
        data.device.type in ("cpu", "cuda")
        and data.dtype in dtypes
        and not collect_nodes(conv_arguments)
        and not free_unbacked_symbols((data, weights))
        and all(size > 0 for size in (*data.shape[1:], *weights.shape))
    )


def _fuse_convolution(node: Node, regions: dict[Node, Any], is_frozen: bool) -> None:
    x, w, bias, *conv_arguments = node.args
    if _is_supported(x, w, conv_arguments):
        epilogue = find_epilogue(node, tuple(range(x.meta["val"].ndim)), regions)
        name = "conv_transpose" if conv_arguments[3] else "conv"
        operations = [name, *["bias"] * bool(bias)]
        _replace_with_fused_call(
            node, operations, convert_aten_convolution, node.args, epilogue, is_frozen
        )


def _fuse_linear(node: Node, regions: dict[Node, Any], is_frozen: bool) -> None:
    """Replace a linear layer over NHWC channels with a 1x1 convolution, if cuBLAS would fuse less.

    float32 is skipped, because torch has separate TF32 settings for GEMMs and convolutions.
    """
    *biases, x, w = node.args
    if [user.target for user in node.users] != [aten.view.default] or node.kwargs:
        return
    (view,) = node.users
    shape, out_channels = view.meta["val"].shape, node.meta["val"].shape[1]
    if len(shape) != 4 or not _is_supported(x, w, dtypes=_HALF_DTYPES) or shape[3] != out_channels:
        return
    bias = biases[0] if biases else None
    if free_unbacked_symbols(shape) or (bias and bias.meta["val"].shape != (out_channels,)):
        return
    epilogue = find_epilogue(view, get_channels_last_order(4), regions)
    if regions[view] == regions[node] and (epilogue.activation or epilogue.residual):
        arguments = (view.args[1][:3], x, w, bias)
        _replace_with_fused_call(
            node, ["linear", *["bias"] * bool(bias)], convert_linear, arguments, epilogue, is_frozen
        )


def _replace_with_fused_call(
    node: Node,
    operations: list[str],
    convert: Callable[..., Convolution],
    arguments: Any,
    epilogue: EpilogueMatch,
    is_frozen: bool,
) -> None:
    result = epilogue.end.meta["val"].permute(invert_permutation(epilogue.axes))
    order = get_memory_order(result)

    def call_fused(arguments: Any, affine: Any, residual: Any) -> Tensor:
        conv = pack_weights(fold_affine(convert(*arguments), affine, is_frozen), is_frozen)
        conv = conv._replace(add_after_activation=epilogue.add_after_activation)
        if residual:
            conv = conv._replace(
                residual=_permute_axes(residual[0], invert_permutation(residual[1]))
            )
        if activation := epilogue.activation:
            conv = conv._replace(activation=activation.name, parameters=activation.parameters)
        return _permute_axes(_call_with_memory_order(conv, order), epilogue.axes)

    new_nodes = replace_node(
        epilogue.end, call_fused, arguments, epilogue.affine, epilogue.residual
    )
    report_fusion(require_channels_last(new_nodes), node, [*operations, *epilogue.operations])


def _replace_gradients(node: Node) -> None:
    gradient, x, w, _, *conv_arguments, _ = node.args
    if not _is_supported(x, w, conv_arguments):
        return
    if any(user.target is not operator.getitem for user in node.users):
        return

    def compute_gradient(index: int, order: Any, gradient: Tensor, x: Tensor, w: Tensor) -> Tensor:
        conv = make_gradient_convolution(
            convert_aten_convolution(x, w, None, *conv_arguments), index, gradient
        )
        return _call_with_memory_order(pack_weights(conv, is_frozen=False), order)

    for user in list(node.users):
        index, value = user.args[1], user.meta["val"]
        if index == 2:
            replace_node(
                user, lambda dy, dtype: sum_per_channel(dy).to(dtype), gradient, value.dtype
            )
        elif value is not None:
            new_nodes = replace_node(
                user, compute_gradient, index, get_memory_order(value), gradient, x, w
            )
            report_fusion(
                require_channels_last(new_nodes), node, [("input", "weight")[index] + " gradient"]
            )


def _call_with_memory_order(conv: Convolution, order: tuple[int, ...]) -> Tensor:
    """Call `conv` with the memory `order` of the replaced node, which later views may rely on."""
    if conv.conv_kind != "wgrad":
        conv = conv._replace(first=make_dense(conv.first, order))
    return make_dense(conv._replace(default_tune=get_requested_tune_mode()).call_operator(), order)


def _permute_axes(tensor: Tensor, axes: Any) -> Tensor:
    return tensor if list(axes) == sorted(axes) else tensor.permute(axes)
