"""JSON serialization of problems, for the keys of the disk cache and the rows of workload files.

Users store this format, so any change other than an addition requires a migration and a new format
version for both the cache and workload files.
"""

from typing import Any

from graphconv.errors import InvalidValueError
from graphconv.graph.builder import GraphBuilder
from graphconv.graph.convolution import Axis, ConvDesc, read_bounded_integers
from graphconv.graph.dtypes import DType
from graphconv.graph.packed import PackedDesc
from graphconv.graph.pointwise import PointwiseDesc
from graphconv.graph.problem import ConvKind, EpilogueOp, Problem
from graphconv.graph.tensor import TensorDesc


def serialize_problem(problem: Problem) -> dict[str, Any]:
    return {
        "kind": problem.kind.value,
        "inputs": [_serialize_tensor(tensor) for tensor in problem.inputs],
        "output": _serialize_tensor(problem.output),
        "stride": list(problem.stride),
        "padding": list(problem.padding),
        "dilation": list(problem.dilation),
        "groups": problem.groups,
        "flip": problem.flip,
        "steps": [_serialize_step(step) for step in problem.steps],
    }


def deserialize_problem(data: Any) -> Problem:
    """Parse the output of `serialize_problem`, and validate it by the rules of GraphBuilder."""
    try:
        problem = Problem(
            kind=ConvKind(data["kind"]),
            inputs=tuple(_deserialize_tensor(**tensor) for tensor in data["inputs"]),
            output=_deserialize_tensor(**data["output"]),
            stride=read_bounded_integers(1, data["stride"], "stride"),
            padding=read_bounded_integers(0, data["padding"], "padding"),
            dilation=read_bounded_integers(1, data["dilation"], "dilation"),
            groups=data["groups"],
            flip=data["flip"],
            steps=tuple(_deserialize_step(**step) for step in data["steps"]),
        )
        _validate_problem(problem)
    except KeyError as missing_key:
        raise InvalidValueError(f"the problem has no field {missing_key}") from None
    except (IndexError, TypeError, ValueError) as cause:
        raise InvalidValueError(f"the problem is malformed: {cause}") from None
    return problem


def _serialize_tensor(tensor: TensorDesc) -> dict[str, Any]:
    layout = (
        {"lanes": tensor.lanes}
        if isinstance(tensor, PackedDesc)
        else {"strides": list(tensor.strides)}
    )
    return {
        "shape": list(tensor.shape),
        "dtype": tensor.dtype.value,
        **layout,
        "alignment": tensor.alignment,
    }


def _deserialize_tensor(**fields: Any) -> TensorDesc:
    return (PackedDesc if "lanes" in fields else TensorDesc)(**fields).canonical()


def _serialize_step(step: EpilogueOp) -> dict[str, Any]:
    if step.function:
        return {"op": step.op, "function": step.function.name, **step.function.keywords}
    if step.dtype:
        return {"op": step.op, "dtype": step.dtype.value}
    return {"op": step.op, "tensor": step.tensor, "scale": step.scale}


def _deserialize_step(op: Any, **fields: Any) -> EpilogueOp:
    if op == "apply":
        return EpilogueOp(op, function=PointwiseDesc(fields.pop("function"), **fields))
    if op == "cast":
        return EpilogueOp(op, dtype=DType.from_dtype_like(fields["dtype"]))
    if op not in ("add", "mul", "div") or not (fields["tensor"] or fields["scale"]):
        raise ValueError(f"op={op!r} with fields {fields} is not a valid step")
    return EpilogueOp(op, bool(fields["tensor"]), bool(fields["scale"]))


def _validate_problem(problem: Problem) -> None:
    """Build the forward convolution of the problem's x and w, and check the problem against it."""
    if len(problem.inputs) != 2 + sum(step.tensor for step in problem.steps):
        raise ValueError(
            f"inputs has {len(problem.inputs)} entries, but needs 2 plus one per step with a tensor"
        )
    supports_packing = problem.kind is ConvKind.FORWARD and problem.groups == 1
    if problem.is_packed and (not supports_packing or isinstance(problem.w, PackedDesc)):
        raise ValueError(
            "only x, y and epilogue inputs can be packed, in a forward convolution with groups=1"
        )
    axes = problem.axes
    padding = [(axis.pad_before, max(axis.pad_after, 0)) for axis in axes]
    conv = ConvDesc(problem.stride, padding, problem.dilation, problem.groups, problem.flip)
    x, w = (TensorDesc(tensor.shape, problem.dtype) for tensor in (problem.x, problem.w))
    shape = GraphBuilder().conv(x, w, conv).shape
    # Only a transposed convolution, with output padding, can leave a full stride of x unread.
    sizes_match = problem.kind is ConvKind.DGRAD or all(map(_is_output_size_maximal, axes))
    operands_broadcast = all(
        size in (1, output_size)
        for operand in problem.epilogue_inputs
        for size, output_size in zip(operand.shape, problem.output.shape, strict=True)
    )
    if shape[:2] != problem.y.shape[:2] or not sizes_match:
        raise ValueError(
            f"y has shape {problem.y.shape}, which does not match the convolution of x "
            f"{problem.x.shape} and w {problem.w.shape}"
        )
    if not operands_broadcast:
        raise ValueError(
            f"the epilogue inputs have shapes {[t.shape for t in problem.epilogue_inputs]}, which "
            f"do not all broadcast to the output shape {problem.output.shape}"
        )
    if problem.b.dtype is not problem.dtype:
        raise ValueError(f"the operands have different dtypes: {problem.dtype}, {problem.b.dtype}")
    if problem.output.may_overlap_itself:
        raise ValueError(f"output is {problem.output}, whose elements may overlap in memory")


def _is_output_size_maximal(axis: Axis) -> bool:
    return axis.pad_after > -axis.stride
