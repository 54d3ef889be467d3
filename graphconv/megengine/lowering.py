"""Lowering of an operator and its tensor layouts to a problem and a staging schedule."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from graphconv.arrays import ArrayBackend
from graphconv.arrays.base import WORKSPACE_ALIGNMENT
from graphconv.devices import Device
from graphconv.engines.copies import Copy
from graphconv.errors import InvalidValueError, NoPlanError
from graphconv.graph import ConvKind, GraphBuilder, Problem, Signature, TensorDesc
from graphconv.graph.tensor import Shape
from graphconv.megengine import dtypes
from graphconv.megengine.dtypes import AnyDType, Quantized, QuantizedS32, get_scale
from graphconv.megengine.formats import FormatView
from graphconv.megengine.param import NonlineMode, Param, Sparse
from graphconv.megengine.staging import build_staging_schedule
from graphconv.megengine.tensors import TensorLayout
from graphconv.planning.copies import plan_copy
from graphconv.runtime.program import Program
from graphconv.runtime.schedule import Schedule, link_schedule
from graphconv.runtime.workspace import align_size

type NamedTensorLayouts = Mapping[str, TensorLayout]

# The compute capabilities on which kernels read packed images without a copy. On older GPUs only
# cuDNN uses tensor cores, and for newer ones Triton 3.9 fails on NCHW4 loads.
_PACKED_IMAGE_CAPABILITIES = range(80, 100)
# The tensor names of each convolution kind, in the order of `Problem.tensors`.
_TENSOR_NAMES = {
    ConvKind.FORWARD: ("src", "filter", "z", "bias", "dst"),
    ConvKind.DGRAD: ("diff", "filter", "grad"),
    ConvKind.WGRAD: ("src", "diff", "grad"),
}
_ACTIVATIONS: dict[NonlineMode | str, str] = {
    NonlineMode.IDENTITY: "identity",
    NonlineMode.RELU: "relu",
    NonlineMode.SIGMOID: "sigmoid",
    NonlineMode.H_SWISH: "hardswish",
}


@dataclass(frozen=True, slots=True)
class LoweredOperator:
    """An operator specialized to the layouts of its tensors.

    Attributes:
        problem: The problem to plan. It contains no scale values, so that layers can share a plan.
        scales: The run-time values of the problem's scales.
        schedule: The problem between its staging copies, over the caller's tensors.
    """

    problem: Problem
    scales: tuple[float, ...]
    schedule: Schedule[Copy | Problem]

    @property
    def _staging_bytes(self) -> int:
        return align_size(self.schedule.allocate_workspace()[1])

    def get_workspace_size(self, program: Program) -> int:
        """Return the bytes for the staging buffers, `program`'s scratch, and aligning them."""
        nbytes = self._staging_bytes + program.workspace_size
        return nbytes and nbytes + WORKSPACE_ALIGNMENT

    def get_program_limit(self, limit: int) -> int:
        """Return the largest scratch size that keeps `get_workspace_size` within `limit`."""
        overhead = self._staging_bytes + WORKSPACE_ALIGNMENT
        if overhead > WORKSPACE_ALIGNMENT and limit < overhead:
            raise NoPlanError(
                f"the staging buffers of packed tensors require {overhead} bytes of workspace, but "
                f"the limit is {limit}; raise the limit, or use NHWC"
            )
        return max(limit - overhead, 0)

    def link_program(self, program: Program, backend: ArrayBackend, device: Device) -> Program:
        """Return a program for the caller's tensors: `program` between its staging copies."""
        return link_schedule(
            self.schedule.map_work(
                lambda work: plan_copy(work, backend, device) if isinstance(work, Copy) else program
            )
        )


def lower_operator(
    kind: ConvKind,
    param: Param,
    layouts: NamedTensorLayouts,
    device: Device,
    addresses: Mapping[str, int] | None = None,
) -> LoweredOperator:
    """Validate `layouts` and lower them. A tensor not in `addresses` is assumed fully aligned."""
    operands = _OperatorTensors(kind, param, layouts, addresses or {})
    *_, output_name = names = tuple(operands.original)
    dtypes.check_output(kind, output_name, layouts[output_name].dtype, operands.accumulator_dtype)
    builder = operands.create_builder(operands.strided[output_name].shape)
    shape = (
        operands.views[output_name].get_image_shape(output_name, builder.shape)
        if kind is ConvKind.FORWARD
        else None
    )
    if shape and layouts[output_name].shape != shape:
        raise InvalidValueError(
            f"dst has shape {layouts[output_name].shape}, but the output has shape {shape}"
        )
    if operands.original[output_name].may_overlap_itself:
        raise InvalidValueError(f"{output_name} is {layouts[output_name]}, so its elements overlap")
    _check_addends(layouts, operands)
    _add_epilogue(builder, _ACTIVATIONS[param.nonline_mode], layouts, operands)
    graph = builder.build(operands.strided[output_name].dtype, out=operands.strided[output_name])
    problem, staging_buffers = graph.problem, operands.staging_buffers
    if (
        kind is ConvKind.FORWARD
        and problem.groups == 1
        and device.capability in _PACKED_IMAGE_CAPABILITIES
    ):
        problem, staging_buffers = _with_packed_images(problem, operands)
    inputs = dict(operands.original)
    outputs = {output_name: inputs.pop(output_name)}
    signature = Signature(inputs, outputs, problem.signature.with_names(names).aliases)
    schedule = build_staging_schedule(signature, staging_buffers, problem)
    return LoweredOperator(problem, tuple(value for _, value in graph.scales), schedule)


def deduce_output_layout(
    kind: ConvKind, param: Param, layouts: NamedTensorLayouts, preset: Any
) -> TensorLayout:
    """Return the output's layout. `preset` is its dtype, a layout with that dtype, or None."""
    operands, output_name = _OperatorTensors(kind, param, layouts, {}), _TENSOR_NAMES[kind][-1]
    dtype = preset.dtype if isinstance(preset, TensorLayout) else preset
    dtype = operands.accumulator_dtype if dtype is None else dtypes.read_dtype(dtype)
    dtypes.check_output(kind, output_name, dtype, operands.accumulator_dtype)
    shape = FormatView.from_param(param, is_filter=False).get_image_shape(
        output_name, operands.create_builder(None).shape
    )
    return TensorLayout(shape, dtype)


class _OperatorTensors:
    """The tensors of an operator, by name.

    Attributes:
        original: The tensors in the caller's format.
        strided: The 4-D views that a graph takes, of the original or of its staging buffer.
        staging_buffers: The channels-last copies of the tensors that have no 4-D view.
    """

    def __init__(
        self,
        kind: ConvKind,
        param: Param,
        layouts: NamedTensorLayouts,
        addresses: Mapping[str, int],
    ) -> None:
        self._kind, self._operand_names = kind, _TENSOR_NAMES[kind][:2]
        self.accumulator_dtype = dtypes.deduce_accumulator_dtype(
            kind, {name: layouts[name].dtype for name in self._operand_names}
        )
        names = [name for name in _TENSOR_NAMES[kind] if name in layouts]
        filter_name = "grad" if kind is ConvKind.WGRAD else "filter"
        self.views = {name: FormatView.from_param(param, name == filter_name) for name in names}
        self.original = {
            name: layouts[name].to_tensor_desc(addresses.get(name, 0)) for name in names
        }
        self.strided: dict[str, TensorDesc] = {}
        self.staging_buffers: dict[str, TensorDesc] = {}
        for name, view in self.views.items():
            tensor = self.original[name]
            view.check_shape(name, tensor.shape)
            while (strided := view.as_strided(tensor)) is None:
                tensor = self.staging_buffers[name] = view.make_staging_buffer(tensor)
            self.strided[name] = strided
        self._conv = param.to_conv_desc(
            layouts[filter_name].shape[0] if param.sparse is Sparse.GROUP else 1
        )

    def create_builder(self, output_shape: Shape | None) -> GraphBuilder:
        """Return a builder that contains the convolution.

        If `output_shape` is None, a data gradient gets the smallest valid shape.
        """
        a, b = (self.strided[name] for name in self._operand_names)
        try:
            if self._kind is ConvKind.FORWARD:
                return GraphBuilder().conv(a, b, self._conv)
            if output_shape is None:
                return GraphBuilder().conv_transpose(a, b, self._conv)
            add_gradient = (
                GraphBuilder.dgrad if self._kind is ConvKind.DGRAD else GraphBuilder.wgrad
            )
            return add_gradient(GraphBuilder(), a, b, output_shape, self._conv)
        except InvalidValueError as cause:
            shapes = ", ".join(f"{name} {tensor.shape}" for name, tensor in self.original.items())
            raise InvalidValueError(f"{shapes} are incompatible; as N, C, H, W, {cause}") from None


def _with_packed_images(
    problem: Problem, operands: _OperatorTensors
) -> tuple[Problem, dict[str, TensorDesc]]:
    """Return `problem` over the packed images, and the staging buffers that are still needed."""
    tensors = dict(zip(operands.original, problem.tensors, strict=True))
    staging_buffers = dict(operands.staging_buffers)
    for name in staging_buffers.keys() - {"filter"}:
        if packed := operands.views[name].as_packed(operands.original[name]):
            tensors[name] = packed
            del staging_buffers[name]
    *inputs, output = tensors.values()
    return replace(problem, inputs=tuple(inputs), output=output), staging_buffers


def _check_addends(layouts: NamedTensorLayouts, operands: _OperatorTensors) -> None:
    if z := layouts.get("z"):
        dtypes.check_z(z.dtype, layouts["dst"].dtype)
        if z.shape != layouts["dst"].shape:
            raise InvalidValueError(f"z has shape {z.shape}, but dst has {layouts['dst'].shape}")
    if bias := layouts.get("bias"):
        dtypes.check_bias(bias.dtype, operands.accumulator_dtype)
        channels = operands.strided["dst"].shape[1]
        valid_shapes = (
            operands.views["bias"].get_image_shape("bias", (1, channels, 1, 1)),
            layouts["dst"].shape,
        )
        if bias.shape not in valid_shapes:
            raise InvalidValueError(
                f"bias has shape {bias.shape}, but must have shape {valid_shapes[0]}, or dst's "
                f"shape {valid_shapes[1]}"
            )


def _add_epilogue(
    builder: GraphBuilder, activation: str, layouts: NamedTensorLayouts, operands: _OperatorTensors
) -> None:
    """Add the epilogue. Its steps depend on the dtypes, but never on the values of their scales."""
    addends = [name for name in ("z", "bias") if name in layouts]
    if not isinstance(operands.accumulator_dtype, Quantized):
        for name in addends:
            builder.add(operands.strided[name], name)
        builder.apply(activation)
        return
    a_name, b_name, *_, output_name = operands.original
    output_dtype: AnyDType = layouts[output_name].dtype
    keeps_accumulator_scale = isinstance(output_dtype, QuantizedS32)
    output_scale = (
        operands.accumulator_dtype.scale if keeps_accumulator_scale else get_scale(output_dtype)
    )
    # These activations commute with a positive scale, so they can run in the output's scale.
    commutes = activation in ("identity", "relu") or not isinstance(output_dtype, Quantized)
    activation_scale = output_scale if commutes else 1.0
    # Each scale is named by its formula, so that an out-of-range error can quote the formula.
    divisor = f" / {output_name}.scale" if commutes and isinstance(output_dtype, Quantized) else ""
    if not (keeps_accumulator_scale and commutes):
        formula = f"{a_name}.scale * {b_name}.scale{divisor}"
        builder.scale(operands.accumulator_dtype.scale / activation_scale, formula)
    for name in addends:
        dtype = layouts[name].dtype
        addend_dtype = dtype if name == "z" else operands.accumulator_dtype
        addend_scale = get_scale(addend_dtype) if isinstance(dtype, Quantized) else output_scale
        formula = f"{name}.scale{divisor}"
        builder.add(
            operands.strided[name], name, scale=addend_scale / activation_scale, scale_name=formula
        )
    builder.apply(activation)
    if not commutes:
        builder.scale(1 / output_scale, f"1 / {output_name}.scale")
