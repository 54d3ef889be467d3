"""Incremental shape inference: one ONNX graph, evaluated for many input sizes.

ONNX infers and evaluates each node. A node is skipped if its inputs are unchanged since the
previous sizes, and equal nodes with equal inputs, as in repeated blocks, share one result.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from graphconv.errors import InvalidValueError
from graphconv.workloads.onnx_operator import (
    SHAPE_OPERATORS,
    UNKNOWN,
    NodeOperator,
    PartialShape,
    TensorState,
    TensorStates,
    describe_constant,
    is_small,
    list_inputs,
    make_node_model,
)
from graphconv.workloads.sizes import Sizes


@dataclass(slots=True)
class _NodeState:
    operator: NodeOperator
    inputs: list[ir.Value]
    has_fallback: bool
    input_states: TensorStates | None = None


class ShapeEvaluator:
    """Sets the shape and dtype of every value of a graph.

    Args:
        graph: The graph, whose values are updated in place.
        declared: The file's own shapes and dtypes by tensor name, used where inference fails.
    """

    def __init__(
        self, graph: ir.Graph, declared: Mapping[str, tuple[ir.Shape | None, ir.DataType | None]]
    ) -> None:
        self._graph, self._declared = graph, declared
        self._states: dict[ir.Value, TensorState] = {}
        self._nodes: dict[ir.Node, _NodeState] = {}
        self._results: dict[tuple[NodeOperator, TensorStates], TensorStates] = {}
        self._symbols: Mapping[str, int] = {}
        self._shapes: Mapping[ir.Value, PartialShape | None] = {}
        self._allowed_sizes: Mapping[ir.Value, tuple[Sizes, ...]] = {}
        operators: dict[bytes, NodeOperator] = {}
        for subgraph in (graph, *graph.subgraphs()):
            for value in subgraph.initializers.values():
                self._states[value] = describe_constant(value)
        for node in graph.all_nodes():
            if node.op_type == "Constant" and not node.domain:
                self._set_state(node.outputs[0], describe_constant(node.outputs[0]))
                continue
            inputs = list_inputs(node)
            model = make_node_model(node, inputs, graph.opset_imports)
            operator = operators.setdefault(model.SerializeToString(), NodeOperator(model))
            self._nodes[node] = _NodeState(operator, inputs, has_fallback=False)

    def evaluate(
        self,
        shapes: Mapping[ir.Value, PartialShape | None],
        symbols: Mapping[str, int],
        allowed_sizes: Mapping[ir.Value, tuple[Sizes, ...]],
    ) -> None:
        """Infer all shapes.

        Args:
            shapes: The shapes of the graph's inputs, and of intermediate tensors. The latter apply
                only to the axes that cannot be inferred.
            symbols: The sizes of the named axes, for declared shapes.
            allowed_sizes: For each intermediate tensor in `shapes`, all sizes that the user gave.
        """
        self._shapes, self._symbols, self._allowed_sizes = shapes, symbols, allowed_sizes
        self._results.clear()
        for value in self._graph.inputs:
            self._set_state(value, TensorState(value.dtype, shapes[value]))
        self._evaluate_graph(self._graph)

    def find_unknown_source(self, target: ir.Value) -> tuple[ir.Value, TensorState]:
        """Return the first tensor whose unknown shape makes the shape of `target` unknown."""
        sources = {v: v for v in self._graph.inputs if not self._states[v].is_static}
        for node in self._graph:
            inputs = self._nodes[node].inputs if node in self._nodes else []
            causes = [value for value in inputs if value in sources]
            for value in node.outputs:
                if not self._states[value].is_static:
                    sources[value] = sources[causes[0]] if causes else value
                    continue
                # A tensor that is computed from an unknown shape may determine later shapes.
                for cause in causes if is_small(self._states[value]) else ():
                    if node.op_type in SHAPE_OPERATORS or self._states[cause].is_static:
                        sources.setdefault(value, sources[cause])
        source = sources.get(target, target)
        return source, self._states.get(source, UNKNOWN)

    def _evaluate_graph(self, graph: ir.Graph) -> None:
        states = self._states
        for node in graph:
            if (entry := self._nodes.get(node)) is None:
                continue
            input_states = tuple([states.get(value, UNKNOWN) for value in entry.inputs])
            if input_states == entry.input_states and not entry.has_fallback:
                continue
            entry.input_states, entry.has_fallback = input_states, False
            results = self._infer_node(node, entry.operator, input_states)
            for value, state in zip(node.outputs, results, strict=True):
                if not state.is_static or value in self._allowed_sizes:
                    entry.has_fallback = True
                    self._set_state(value, self._complete_state(value, state, input_states))
                else:
                    self._set_state(value, state)

    def _infer_node(
        self, node: ir.Node, operator: NodeOperator, inputs: TensorStates
    ) -> TensorStates:
        if node.op_type == "If" and not node.domain and inputs[0].data is not None:
            name = "then_branch" if inputs[0].to_array().item() else "else_branch"
            self._evaluate_graph(branch := node.attributes[name].as_graph())
            return tuple(self._states.get(value, UNKNOWN) for value in branch.outputs)
        if (results := self._results.get((operator, inputs))) is None:
            results = self._results[operator, inputs] = operator.infer_outputs(inputs)
        return results

    def _complete_state(
        self, value: ir.Value, state: TensorState, inputs: TensorStates
    ) -> TensorState:
        """Fill in what inference left unknown, from the user's shape or the declared one."""
        declared_shape, declared_dtype = self._declared.get(value.name or "", (None, None))
        dtype = state.dtype or declared_dtype
        if value in self._allowed_sizes:
            allowed, given = self._allowed_sizes[value], self._shapes[value] or ()
            inferred = (None,) * len(given) if state.shape is None else state.shape
            if len(inferred) != len(given) or any(
                size is not None and size not in sizes
                for size, sizes in zip(inferred, allowed, strict=True)
            ):
                raise InvalidValueError(
                    f"the shape given for {value.name} contradicts its inferred shape, "
                    f"{_format_shape(inferred)}"
                )
            shape = tuple(size or default for size, default in zip(inferred, given, strict=True))
            return TensorState(dtype or (*inputs, UNKNOWN)[0].dtype, shape, state.data)
        if declared_shape is not None:
            shape = tuple(
                size if isinstance(size, int) else self._symbols.get(size.value or "")
                for size in declared_shape
            )
            if state.shape is None or None not in shape:
                return TensorState(dtype, shape, error=state.error)
        return state

    def _set_state(self, value: ir.Value, state: TensorState) -> None:
        if self._states.get(value) != state:
            self._states[value] = state
            value.shape = None if state.shape is None else ir.Shape(state.shape)
            if state.dtype and value.type is None:
                value.dtype = state.dtype


def _format_shape(shape: PartialShape) -> str:
    return "x".join("?" if size is None else str(size) for size in shape)
