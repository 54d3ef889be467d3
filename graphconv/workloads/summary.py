"""One-line descriptions of problems, for tables."""

from graphconv.graph import ConvKind, Problem, TensorDesc
from graphconv.graph.tensor import Shape
from graphconv.workloads.layers import MemoryFormat


def summarize_problem(problem: Problem) -> str:
    """Return a line such as "8x64x56x56 -> 128, 3x3 /2, float16 NHWC, bias, relu"."""
    input_tensor = problem.a
    output_tensor = problem.x if problem.kind is ConvKind.DGRAD else problem.y
    prefix = "" if problem.kind is ConvKind.FORWARD else f"{problem.kind} "
    window = _format_sizes(problem.w.shape[2:])
    for label, values in (("/", problem.stride), ("d", problem.dilation)):
        if max(values) > 1:
            window += f" {label}{_format_sizes(values if len(set(values)) > 1 else values[:1])}"
    if problem.groups > 1:
        window += f" g{problem.groups}"
    parts = [f"{prefix}{_format_sizes(input_tensor.shape)} -> {output_tensor.shape[1]}", window]
    parts.append(f"{problem.dtype} {_format_layout(input_tensor, output_tensor)}")
    for step, input_index, _ in problem.iter_indexed_steps():
        if step.op == "add" and input_index:
            parts.append(
                "residual" if problem.inputs[input_index].size > output_tensor.shape[1] else "bias"
            )
        else:
            parts.append(str(step.function or step.dtype or step.op))
    return ", ".join(parts)


def _format_sizes(sizes: Shape) -> str:
    return "x".join(map(str, sizes))


def _format_layout(input_tensor: TensorDesc, output_tensor: TensorDesc) -> str:
    if (layout := MemoryFormat.find_common(input_tensor, output_tensor)) is None:
        return "mixed layouts"
    letters = "NC" + "DHW"[2 - input_tensor.ndim :]
    return "".join(letters[axis] for axis in layout.get_axis_order(input_tensor.ndim))
