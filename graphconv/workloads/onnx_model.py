"""Conversion of the convolution nodes of an ONNX model to workloads."""

from collections import Counter
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from graphconv.errors import GraphconvError, InvalidValueError
from graphconv.graph import ConvDesc, DType, Problem, TensorDesc
from graphconv.graph.convolution import Axis
from graphconv.graph.tensor import Shape, read_integers
from graphconv.workloads.layers import Layer
from graphconv.workloads.onnx_epilogue import find_epilogue
from graphconv.workloads.onnx_graph import ResizableGraph, get_static_shape
from graphconv.workloads.onnx_sizes import Assignment
from graphconv.workloads.parse_context import ParseContext
from graphconv.workloads.size_sweep import LayerKey, sweep_sizes
from graphconv.workloads.workload import Workload

_AUTO_PAD_MODES = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def read_model(data: bytes, context: ParseContext) -> None:
    try:
        model = ResizableGraph(data, context)
        _warn_about_skipped_convolutions(model.graph, context)
        reader = _LayerReader(model, context)
        sweep_sizes(model.variables, reader.read_layers, context)
        context.workloads += reader.list_workloads()
    except GraphconvError:
        raise
    except Exception as cause:  # Protobuf accepts most corrupt data, so any error can follow.
        raise InvalidValueError(f"{context.path} is not a valid ONNX model: {cause!r}") from cause


def _is_convolution(node: ir.Node) -> bool:
    return node.op_type in ("Conv", "ConvTranspose") and not node.domain and bool(node.outputs)


def _warn_about_skipped_convolutions(graph: ir.Graph, context: ParseContext) -> None:
    skipped = [n for n in graph.all_nodes() if n.graph is not graph or not _is_convolution(n)]
    if counts := Counter(node.op_type for node in skipped if "Conv" in node.op_type):
        summary = ", ".join(f"{count} {op_type}" for op_type, count in counts.items())
        context.warn(
            f"{context.path}: skipping {summary}; only Conv and ConvTranspose nodes of the main "
            "graph are read"
        )


class _LayerReader:
    """Collects the problems of a model's convolutions, for one assignment of sizes at a time."""

    def __init__(self, model: ResizableGraph, context: ParseContext) -> None:
        self._model, self._context = model, context
        depths: dict[ir.Node, int] = {}
        for node in model.graph:
            depths[node] = 1 + max((depths.get(n, 0) for n in node.predecessors()), default=0)
        self._settings = {
            node: repr((node.op_type, sorted(map(repr, node.attributes.values()))))
            for node in filter(_is_convolution, model.graph)
        }
        # If two convolutions feed one Add, the deeper one fuses it; the other is the shortcut.
        self._by_depth = sorted(self._settings, key=lambda node: -depths[node])
        self._problems: dict[LayerKey, Problem] = {}
        self._layers: dict[ir.Node, dict[LayerKey, None]] = {node: {} for node in self._settings}

    def read_layers(self, assignment: Assignment) -> list[LayerKey]:
        """Add the problems for `assignment`, and return each convolution's key."""
        context, keys = self._context, []
        self._model.set_sizes(assignment)
        sizes = "".join(f", {variable.name}={size}" for variable, size in assignment.items())
        fused_nodes: set[ir.Node] = set()
        epilogues = {node: find_epilogue(node, fused_nodes) for node in self._by_depth}
        for node, settings in self._settings.items():
            operands = list(filter(None, node.inputs[:2]))
            shapes = [get_static_shape(value) for value in operands]
            if None in shapes:
                if context.errors:
                    break  # An invalid convolution leaves the later shapes unknown.
                message = self._model.describe_unknown_shape(operands[shapes.index(None)])
                raise InvalidValueError(f"{context.path}, node {node.name}{sizes}: {message}")
            key = LayerKey(
                tuple(size for shape in shapes for size in shape or ()),
                (settings, *(value.dtype for value in operands), *epilogues[node].items()),
            )
            if key not in self._problems:
                with context.collect_errors(f"node {node.name}{sizes}"):
                    layer = _build_layer(node, context)
                    self._problems[key] = layer.build_problem(**epilogues[node])
            self._layers[node][key] = None
            keys.append(key)
        context.raise_errors()
        context.check_expanded_count(len(self._problems))
        return keys

    def list_workloads(self) -> list[Workload]:
        """Return a workload per node, or per distinct problem if there are several sizes."""
        workloads: dict[object, Workload] = {}
        for node, keys in self._layers.items():
            name = self._context.make_name(str(node.name))
            for key in sorted(keys, key=lambda key: key.sizes):
                problem = self._problems[key]
                identity = problem if self._model.variables else node
                if first := workloads.get(identity):
                    workloads[identity] = replace(first, count=first.count + 1)
                else:
                    workloads[identity] = Workload(name, problem)
        return list(workloads.values())


def _describe_tensor(value: ir.Value) -> TensorDesc:
    if not (shape := get_static_shape(value)) or 0 in shape or value.dtype is None:
        raise InvalidValueError(
            f"{value.name} has shape {shape} and dtype {value.dtype}, but must be a nonempty "
            "tensor of a known dtype"
        )
    return TensorDesc(shape, DType.from_dtype_like(value.dtype.numpy(), str(value.name)))


def _build_layer(node: ir.Node, context: ParseContext) -> Layer:
    if len(operands := list(filter(None, node.inputs[:2]))) < 2:
        raise InvalidValueError(f"{node.op_type} requires the inputs X and W")
    x, w = map(_describe_tensor, operands)
    if x.ndim != w.ndim or not 3 <= x.ndim <= 5:
        raise InvalidValueError(
            f"X has shape {x.shape} and W has shape {w.shape}, but they must have the same number "
            "of spatial axes, from 1 to 3"
        )
    x, w = (
        TensorDesc.dense(t.shape, t.dtype, context.get_layout().get_axis_order(t.ndim))
        for t in (x, w)
    )
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    spatial_ndim = x.ndim - 2
    for name, length in (("pads", 2 * spatial_ndim), ("output_padding", spatial_ndim)):
        values = attributes.setdefault(name, [0] * length)
        if not isinstance(values, list | tuple) or len(values) != length:
            raise InvalidValueError(f"{name} is {values}, but must have {length} values")
    stride, dilation = attributes.get("strides", 1), attributes.get("dilations", 1)
    padding = list(
        zip(attributes["pads"][:spatial_ndim], attributes["pads"][spatial_ndim:], strict=True)
    )
    output_padding, transposed = attributes["output_padding"], node.op_type == "ConvTranspose"
    if (mode := attributes.get("auto_pad") or "NOTSET") not in _AUTO_PAD_MODES:
        raise InvalidValueError(f"auto_pad is {mode!r}; use one of {', '.join(_AUTO_PAD_MODES)}")
    if mode in ("SAME_UPPER", "SAME_LOWER") or "output_shape" in attributes:
        axes = ConvDesc(stride, 0 if transposed else "same", dilation).axes(
            x.shape[2:], w.shape[2:]
        )
        total_padding = [axis.pad_before + axis.pad_after for axis in axes]
        if transposed:
            total_padding, output_padding = _compute_transposed_padding(
                axes, x.shape[2:], attributes
            )
        halves = [(total // 2, total - total // 2) for total in total_padding]
        padding = halves if mode == "SAME_UPPER" else [(after, before) for before, after in halves]
    conv = ConvDesc(stride, padding, dilation, attributes.get("group", 1))
    return Layer(x, w, conv, transposed, output_padding)


def _compute_transposed_padding(
    axes: tuple[Axis, ...], sizes: Shape, attributes: dict[str, Any]
) -> tuple[list[int], list[int]]:
    """Return the total padding and the output padding per axis of a ConvTranspose.

    They produce the `output_shape` attribute, which defaults to the input size times the stride.
    """
    default_sizes = [size * axis.stride for size, axis in zip(sizes, axes, strict=True)]
    output_shape = read_integers(attributes.get("output_shape", default_sizes), "output_shape")
    output_sizes = output_shape[-len(axes) :]
    if len(output_sizes) != len(axes):
        raise InvalidValueError(f"output_shape is {output_sizes}, but must have {len(axes)} values")
    total_padding, output_padding = [], []
    for axis, size, extra_size, output_size in zip(
        axes, sizes, attributes["output_padding"], output_sizes, strict=True
    ):
        excess = axis.get_input_size(size) + extra_size - output_size
        total_padding.append(max(excess, 0))
        output_padding.append(extra_size - min(excess, 0))
    return total_padding, output_padding
