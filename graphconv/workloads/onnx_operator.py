"""Shape inference and constant evaluation of a single ONNX node."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

# Larger tensors are weights or activations, whose values determine no shape.
MAX_CONSTANT_SIZE = 128
SHAPE_OPERATORS = ("Shape", "Size")
_RANDOM_OPERATORS = ("Random", "Bernoulli", "Multinomial", "Dropout")

type PartialShape = tuple[int | None, ...]


class TensorState(NamedTuple):
    """What is known about a tensor. `data` is the content of a small constant."""

    dtype: ir.DataType | None = None
    shape: PartialShape | None = None
    data: bytes | None = None
    # The serialized type of a sequence or an optional, which has no dtype and shape of its own.
    container_type: bytes | None = None
    error: str | None = None

    @property
    def is_static(self) -> bool:
        return self.shape is not None and None not in self.shape

    def to_array(self) -> np.ndarray:
        assert self.dtype and self.data is not None and self.shape is not None
        return np.frombuffer(self.data, self.dtype.numpy()).reshape(np.array(self.shape, int))


UNKNOWN = TensorState()
type TensorStates = tuple[TensorState, ...]


class NodeOperator:
    """An operator with its attributes, as a model of one node."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self._node = model, model.graph.node[0]
        self._input_names = [value.name for value in model.graph.input]
        self._reference: ReferenceEvaluator | None = None

    def infer_outputs(self, inputs: TensorStates) -> TensorStates:
        node = self._node
        if not all(state.dtype or state.container_type for state in inputs):
            return (UNKNOWN,) * len(node.output)
        if node.op_type == "STFT" and (shape := inputs[0].shape) and len(shape) == 2:
            # PyTorch exports a real signal without its last axis, which ONNX Runtime accepts.
            inputs = (inputs[0]._replace(shape=(*shape, 1)), *inputs[1:])
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        for value, state in zip(model.graph.input, inputs, strict=True):
            if state.dtype:
                value.type.CopyFrom(onnx.helper.make_tensor_type_proto(state.dtype, state.shape))
            else:
                value.type.ParseFromString(state.container_type or b"")
            if state.dtype and state.data is not None:
                model.graph.initializer.add(
                    name=value.name, data_type=state.dtype, dims=state.shape, raw_data=state.data
                )
        try:
            outputs = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.output
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as cause:
            return (TensorState(error=str(cause).strip()),) * len(node.output)
        results = tuple(_describe_type(value.type) for value in outputs)
        return self._add_data(inputs, results) if all(map(is_small, results)) else results

    def _add_data(self, inputs: TensorStates, results: TensorStates) -> TensorStates:
        """Return `results` with their values, if the inputs determine them."""
        if self._node.op_type in SHAPE_OPERATORS and inputs[0].is_static:
            arrays = [np.broadcast_to(np.int8(0), np.array(inputs[0].shape, int))]
        elif self._node.op_type.startswith(_RANDOM_OPERATORS) or any(
            state.data is None for state in inputs
        ):
            return results
        else:
            arrays = [state.to_array() for state in inputs]
        try:
            self._reference = self._reference or ReferenceEvaluator(self._model)
            with np.errstate(all="ignore"):
                values = self._reference.run(
                    None, dict(zip(self._input_names, arrays, strict=True))
                )
            return tuple(
                _describe_array(np.asarray(value), state.dtype)
                for state, value in zip(results, values, strict=True)
            )
        except Exception:  # The reference lacks some operators. Most values determine no shape.
            return results


def is_small(state: TensorState) -> bool:
    return (
        state.is_static and math.prod(size or 0 for size in state.shape or ()) <= MAX_CONSTANT_SIZE
    )


def list_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of `node`, then the outer values that its subgraphs read."""
    inputs = [value for value in node.inputs if value is not None]
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            graph = attribute.as_graph()
            inner_graphs = {graph, *graph.subgraphs()}
            reads = [*graph.outputs, *(v for inner in graph.all_nodes() for v in inner.inputs)]
            inputs += [
                value
                for value in dict.fromkeys(reads)
                if value is not None and value.graph not in inner_graphs and value not in inputs
            ]
    return inputs


def make_node_model(
    node: ir.Node, inputs: list[ir.Value], opsets: Mapping[str, int]
) -> onnx.ModelProto:
    """Return a model of only `node`. Its names are positional, so that equal nodes are equal."""
    proto = ir.serde.serialize_node(node)
    for field in ("name", "doc_string", "metadata_props"):
        proto.ClearField(field)
    if any(attribute.HasField("g") for attribute in proto.attribute):
        input_names = [str(value.name) for value in inputs]  # Subgraphs refer to them by name.
    else:
        proto.input[:] = [f"input{i}" if value else "" for i, value in enumerate(node.inputs)]
        input_names = list(filter(None, proto.input))
    proto.output[:] = [f"graphconv_output{index}" for index in range(len(node.outputs))]
    graph = onnx.GraphProto(
        node=[proto],
        input=[onnx.ValueInfoProto(name=name) for name in input_names],
        output=[onnx.ValueInfoProto(name=name) for name in proto.output],
    )
    opset_ids = [onnx.helper.make_opsetid(*item) for item in opsets.items()]
    return onnx.helper.make_model(graph, opset_imports=opset_ids)


def _describe_type(proto: onnx.TypeProto) -> TensorState:
    if not proto.HasField("tensor_type"):
        return TensorState(container_type=proto.SerializeToString() or None)
    tensor_type = proto.tensor_type
    shape = tuple(d.dim_value if d.HasField("dim_value") else None for d in tensor_type.shape.dim)
    return TensorState(
        ir.DataType(tensor_type.elem_type) or None, shape if tensor_type.HasField("shape") else None
    )


def describe_constant(value: ir.Value) -> TensorState:
    if (tensor := ir.convenience.get_const_tensor(value)) is None:
        shape = tuple(size if isinstance(size, int) else None for size in value.shape or ())
        return TensorState(value.dtype, None if value.shape is None else shape)
    if tensor.size > MAX_CONSTANT_SIZE or isinstance(tensor, ir.ExternalTensor):
        return TensorState(tensor.dtype, tuple(tensor.shape.numpy()))
    return _describe_array(tensor.numpy(), tensor.dtype)


def _describe_array(array: np.ndarray, dtype: ir.DataType | None) -> TensorState:
    if dtype is None or array.dtype.kind not in "biuf":
        return TensorState(dtype, array.shape)
    return TensorState(dtype, array.shape, array.astype(dtype.numpy()).tobytes())
