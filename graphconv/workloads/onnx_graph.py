"""Loading of an ONNX model as a simplified onnx-ir graph whose sizes can be set repeatedly."""

import math

import onnx
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript.optimizer import fold_constants

from graphconv.workloads import onnx_sizes
from graphconv.workloads.onnx_inference import ShapeEvaluator
from graphconv.workloads.onnx_operator import MAX_CONSTANT_SIZE
from graphconv.workloads.parse_context import ParseContext


class ResizableGraph:
    """The main graph of a model. Constants are folded once, for all sizes.

    Attributes:
        graph: The graph, whose values have the shapes of the last call to `set_sizes`.
        variables: The sizes that take more than one value.
    """

    def __init__(self, data: bytes, context: ParseContext) -> None:
        model = ir.from_proto(onnx.load_model_from_string(data))
        common.InlinePass()(model)
        # Old exporters list initializers as inputs too, which prevents folding.
        common.RemoveInitializersFromInputsPass()(model)
        _load_small_initializers(model, context)
        self.graph = graph = model.graph
        for node in graph:
            node.name = node.name or next((value.name for value in node.outputs), None)
        axes = onnx_sizes.assign_sizes(graph, context)
        self._dynamic_inputs_message = onnx_sizes.describe_dynamic_inputs(graph, axes)
        self._symbols = {
            str(size.value): axis
            for value in graph.inputs
            for size, axis in zip(value.shape or (), axes.get(value, ()), strict=False)
            if axis and isinstance(size, ir.SymbolicDim)
        }
        # Declared shapes are stale if the input sizes were edited after the export. They are still
        # the only source for the outputs of custom operators.
        declared = {str(v.name): (v.shape, v.dtype) for node in graph for v in node.outputs}
        self._axes = _simplify_model(model, axes)
        self._evaluator = ShapeEvaluator(graph, declared)
        all_axes = dict.fromkeys(axis for shape in self._axes.values() for axis in shape)
        self.variables = [axis for axis in all_axes if axis and len(axis.sizes) > 1]

    def set_sizes(self, assignment: onnx_sizes.Assignment) -> None:
        shapes = {v: onnx_sizes.resolve_shape(axes, assignment) for v, axes in self._axes.items()}
        self._evaluator.evaluate(
            dict.fromkeys(self.graph.inputs) | shapes,
            {name: assignment.get(axis, axis.sizes[0]) for name, axis in self._symbols.items()},
            {
                value: tuple(axis.sizes for axis in axes if axis)
                for value, axes in self._axes.items()
                if not value.is_graph_input()
            },
        )

    def describe_unknown_shape(self, value: ir.Value) -> str:
        """Return a message with the reason that `value` has no static shape, and the remedy."""
        source, state = self._evaluator.find_unknown_source(value)
        if (node := source.producer()) is None:
            return self._dynamic_inputs_message
        if state.error:
            return f"node {node.name} rejects its inputs: {state.error}"
        cause = (
            f"comes from the custom operator {node.domain}.{node.op_type}"
            if node.domain
            else f"depends on the data that its {node.op_type} node reads"
        )
        return (
            f"the shape of {value.name} cannot be inferred, because the shape of {source.name} "
            f"{cause}; give fixed sizes or ranges with "
            f"{onnx_sizes.format_shape_flag(source, state.shape)}"
        )


def get_static_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    """Return the shape of `value`, or None if any dimension is unknown."""
    if value is None or value.shape is None:
        return None
    sizes = tuple(size for size in value.shape if isinstance(size, int) and size >= 0)
    return sizes if len(sizes) == len(value.shape) else None


def _load_small_initializers(model: ir.Model, context: ParseContext) -> None:
    """Keep only the shape and dtype of weights, so that no pass reads or copies their data."""
    ir.external_data.set_base_dir(model.graph, context.path.absolute().parent)
    unreadable = []
    for graph in model.graphs():
        for name, value in graph.initializers.items():
            if (tensor := value.const_value) is None:
                continue
            value.shape, value.dtype = ir.Shape(tensor.shape.numpy()), tensor.dtype
            if tensor.size > MAX_CONSTANT_SIZE:
                value.const_value = None
            elif isinstance(tensor, ir.ExternalTensor):
                try:
                    (value.const_value,) = ir.external_data.convert_tensors_from_external([tensor])
                except (OSError, ValueError):
                    value.const_value = None
                    if tensor.size == 1 or tensor.dtype.is_integer():
                        unreadable.append(name)
    if unreadable:
        context.warn(
            f"{context.path}: the external data of {', '.join(unreadable[:3])} cannot be read; "
            "shapes and activations that depend on such constants are unknown"
        )


def _simplify_model(
    model: ir.Model, axes: dict[ir.Value, onnx_sizes.Axes]
) -> dict[ir.Value, onnx_sizes.Axes]:
    """Fold what is constant for all sizes. Return `axes`, keyed by the values that remain."""
    graph = model.graph
    for node in graph:
        for value in node.outputs:
            value.shape = None
    inputs = {value: axes[value] for value in graph.inputs if value in axes}
    for value, shape in inputs.items():
        value.shape = ir.Shape([a.sizes[0] if a and len(a.sizes) == 1 else None for a in shape])
    # The passes may replace or bypass a named tensor, so the graph is cut there while they run.
    intermediates = {value: shape for value, shape in axes.items() if value not in inputs}
    for value in intermediates:
        graph.inputs.append(ir.Value(name=f"{value.name}:cut", type=value.type))
        for node, index in list(value.uses()):
            node.replace_input_with(index, graph.inputs[-1])
        graph.outputs.append(value)
    fold_constants(model, onnx_shape_inference=True, should_fold=_should_fold)
    # Not RemoveUnusedNodesPass: it deletes the training_mode of a BatchNormalization.
    common.IdentityEliminationPass()(model)
    remaining = dict(inputs)
    for shape in reversed(intermediates.values()):
        graph.inputs.pop().replace_all_uses_with(value := graph.outputs.pop())
        remaining[value] = shape
    return remaining


def _should_fold(node: ir.Node) -> bool:
    """Fold only small tensors. The default rule skips ConstantOfShape, which computes pads."""
    shapes = [get_static_shape(value) for value in (*node.inputs, *node.outputs) if value]
    return len(node.outputs) == 1 and all(
        shape is not None and math.prod(shape) <= MAX_CONSTANT_SIZE for shape in shapes
    )
