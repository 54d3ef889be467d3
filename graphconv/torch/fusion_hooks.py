"""Compile-time side effects of a fusion: notifying listeners, and starting kernel compilation."""

from collections.abc import Sequence

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from graphconv.cache.keys import PlanKey
from graphconv.devices import parse_device
from graphconv.options import Options, resolve_options
from graphconv.planning.planner import PLANNER
from graphconv.torch import report
from graphconv.torch.convolution import Convolution


def has_side_effects() -> bool:
    """Return whether `report_fusion` has a listener to notify, or $GRAPHCONV_TUNE requests tuning.

    Tuning that torch's settings request does not count: programs leave those on in production, and
    a hit in Inductor's cache loses only the early start of the kernel compilations.
    """
    return bool(report.listeners or Options().tuning_level)


def report_fusion(conv: Convolution, origin: Node, operations: Sequence[str]) -> None:
    """Notify the listeners of a fusion, and start the compilations that tuning it will need."""
    graph, options = conv.to_graph(), resolve_options(conv.get_options(conv.first))
    for listener in report.listeners:
        listener.append(report.Fusion(_get_module_path(origin), tuple(operations), graph))
    if options.tuning_level and not has_free_symbols((conv.first, conv.second)):
        PLANNER.start_compilations(
            PlanKey.from_options(graph.problem, parse_device(conv.first.device), options), options
        )


def _get_module_path(node: Node) -> str:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    paths = [path for path, _ in stack.values()]
    # Dynamo prefixes a path with the variable that refers to the model, as in "L['self'].conv1".
    return str(paths[-1]).partition("]")[2].lstrip(".") if paths else ""
