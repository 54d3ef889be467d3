"""Matching of the nodes that form the epilogue of an ONNX convolution.

A node is fused only if the preceding value has no consumer outside the epilogue.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from graphconv.graph import PointwiseDesc
from graphconv.workloads.onnx_graph import get_static_shape
from graphconv.workloads.onnx_operator import SHAPE_OPERATORS

_PARAMETERLESS_ACTIVATIONS = {
    "Relu": "relu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "HardSwish": "hardswish",
    "Softplus": "softplus",
}
# PyTorch's slope and offset. ONNX's default slope of 0.2 is a different function.
_HARD_SIGMOID_CONSTANTS = (1 / 6, 0.5)
# Activations that exporters decompose into x * f(x): the name, the chain of operators, and the
# constants that the chain uses, in order.
_GATED_ACTIVATIONS = (
    ("silu", ("Sigmoid", "Mul"), ()),
    ("hardswish", ("HardSigmoid", "Mul"), _HARD_SIGMOID_CONSTANTS),
    ("gelu", ("Div", "Erf", "Add", "Mul", "Mul"), (math.sqrt(2), 1, 0.5)),
)


def find_epilogue(conv: ir.Node, fused_nodes: set[ir.Node]) -> dict[str, Any]:
    """Return the epilogue of `conv` as keyword arguments of `Layer.build_problem`.

    `fused_nodes` contains the nodes that other epilogues have claimed, and is updated in place.
    """
    value, shape = conv.outputs[0], get_static_shape(conv.outputs[0])
    epilogue: dict[str, Any] = {"bias": any(conv.inputs[2:3])}
    while True:
        node = _get_sole_consumer(value)
        is_before_activation = "activation" not in epilogue
        if is_before_activation and (activation_match := _match_activation(value)):
            epilogue["activation"], value = activation_match
            continue
        if node is None or node in fused_nodes or not shape:
            return epilogue
        other_shapes = [get_static_shape(other) for other in node.inputs if other is not value]
        addend_shape = other_shapes[0] if node.op_type == "Add" and len(other_shapes) == 1 else None
        is_foldable = _is_inference_batch_norm(node) and epilogue.keys() == {"bias"}
        lacks_bias = is_before_activation and not epilogue["bias"]
        if is_foldable or (lacks_bias and _is_per_channel(addend_shape, shape)):
            epilogue["bias"] = True
        elif addend_shape == shape and "residual" not in epilogue:
            epilogue |= {"residual": True, "add_after_activation": not is_before_activation}
        else:
            return epilogue
        value = node.outputs[0]
        fused_nodes.add(node)


def _get_consumers(value: ir.Value) -> list[ir.Node]:
    """Return the nodes that read `value`, or none if any use of it cannot be fused."""
    # An epilogue preserves the shape, so a node that reads only the shape does not end it.
    nodes = [node for node in value.consumers() if node.op_type not in SHAPE_OPERATORS]
    is_fusible = all(n.graph is value.graph and not n.domain and n.outputs for n in nodes)
    return nodes if is_fusible and not value.is_graph_output() else []


def _get_sole_consumer(value: ir.Value) -> ir.Node | None:
    nodes = _get_consumers(value)
    return nodes[0] if len(nodes) == 1 else None


def _is_inference_batch_norm(node: ir.Node) -> bool:
    """Whether `node` uses stored per-channel statistics, which fold into weights and a bias."""
    return (
        node.op_type == "BatchNormalization"
        and not node.attributes.get_int("training_mode")
        # Before opset 14, training mode is marked by the optional outputs.
        and not any(value.name for value in node.outputs[1:])
        and node.attributes.get_int("is_test") != 0
        and node.attributes.get_int("spatial") != 0
    )


def _is_per_channel(operand_shape: object, output_shape: tuple[int, ...]) -> bool:
    vector_shape = (*output_shape[1:2], *[1] * (len(output_shape) - 2))
    return operand_shape in (vector_shape, (1, *vector_shape)) and operand_shape != output_shape


def _match_activation(value: ir.Value) -> tuple[PointwiseDesc, ir.Value] | None:
    """Return the activation that is applied to `value`, and its result."""
    nodes = _get_consumers(value)
    if len(nodes) == 1:
        function = _match_activation_node(nodes[0]) if nodes[0].inputs[0] is value else None
        return (function, nodes[0].outputs[0]) if function else None
    for gate, product in (nodes, nodes[::-1]) if len(nodes) == 2 else ():
        if gate.inputs[0] is not value or product.op_type != "Mul":
            continue
        for name, operators, constants in _GATED_ACTIVATIONS:
            chain = _collect_chain(gate, len(operators))
            matches = tuple(node.op_type for node in chain) == operators and product in chain
            if matches and _has_constants(chain, constants):
                return PointwiseDesc(name), chain[-1].outputs[0]
    return None


def _match_activation_node(node: ir.Node) -> PointwiseDesc | None:
    match node.op_type:
        case "LeakyRelu":
            return PointwiseDesc("leaky_relu", slope=_get_float(node, "alpha", 0.01))
        case "Elu":
            return PointwiseDesc("elu", alpha=_get_float(node, "alpha", 1.0))
        case "Gelu":
            is_approximate = node.attributes.get_string("approximate") == "tanh"
            return PointwiseDesc("gelu_tanh" if is_approximate else "gelu")
        case "Swish" if _get_float(node, "alpha", 1.0) == 1:
            return PointwiseDesc("silu")
        case "HardSigmoid" if _has_constants([node], _HARD_SIGMOID_CONSTANTS):
            return PointwiseDesc("hardsigmoid")
        case "Clip":
            return _match_clip(node)
    return (
        PointwiseDesc(_PARAMETERLESS_ACTIVATIONS[node.op_type])
        if node.op_type in _PARAMETERLESS_ACTIVATIONS
        else None
    )


def _match_clip(node: ir.Node) -> PointwiseDesc | None:
    low_input, high_input = [*node.inputs[1:], None, None][:2]
    # Before opset 11 the bounds were attributes.
    low = _get_scalar(low_input) if low_input else _get_float(node, "min", -math.inf)
    high = _get_scalar(high_input) if high_input else _get_float(node, "max", math.inf)
    if low is None or high is None or not low < high:
        return None
    if low == 0 and high in (6, math.inf):
        return PointwiseDesc("relu6" if high == 6 else "relu")
    return PointwiseDesc("clamp", low=low, high=high)


def _collect_chain(first: ir.Node, length: int) -> list[ir.Node]:
    """Return `first` and its successive sole consumers, up to `length` nodes."""
    chain = [first]
    while len(chain) < length and (node := _get_sole_consumer(chain[-1].outputs[0])):
        chain.append(node)
    return chain


def _has_constants(nodes: list[ir.Node], expected: tuple[float, ...]) -> bool:
    """Whether `nodes` use the `expected` constants, within the rounding of a float16 model."""
    scalars = [_get_scalar(value) for node in nodes for value in node.inputs if value]
    for node in nodes:
        if node.op_type == "HardSigmoid":
            scalars += [_get_float(node, "alpha", 0.2), _get_float(node, "beta", 0.5)]
    actual = [scalar for scalar in scalars if scalar is not None]
    return len(actual) == len(expected) and np.allclose(actual, expected, rtol=1e-3, atol=0)


def _get_scalar(value: ir.Value) -> float | None:
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is None or tensor.size != 1:
        return None
    scalar = float(tensor.numpy().item())
    return scalar if tensor.dtype == ir.DataType.DOUBLE else _round_to_literal(scalar)


def _get_float(node: ir.Node, name: str, default: float) -> float:
    return _round_to_literal(node.attributes.get_float(name, default))


def _round_to_literal(number: float) -> float:
    """Convert ONNX's 0.20000000298 back to 0.2, to match the key of a call that passes 0.2."""
    return float(str(np.float32(number)))
