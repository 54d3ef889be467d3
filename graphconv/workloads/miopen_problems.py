"""The problems that one MIOpenDriver command runs."""

from collections.abc import Iterator

from graphconv.errors import InvalidValueError
from graphconv.graph import ConvDesc, GraphBuilder, PointwiseDesc, Problem, TensorDesc
from graphconv.workloads.layers import Layer, get_filter_shape
from graphconv.workloads.miopen_flags import DriverCommand
from graphconv.workloads.parse_context import WarningCallback

# Indexed by --fusion_mode. c: convolution, b: bias, n: batch normalization, a: activation.
_FUSIONS = ("cbna", "cna", "na", "cn", "cba", "ca", "cb")
_PARAMETERLESS_ACTIVATIONS = {0: "identity", 1: "sigmoid", 3: "relu", 4: "softplus"}


def build_problems(
    command: DriverCommand, is_logged: bool, warn: WarningCallback
) -> Iterator[Problem]:
    """Yield the problems of `command`. `is_logged` is true if MIOpen's logger printed it."""
    # The logger prints these flags after the sizes. If they are absent, the line is incomplete,
    # and defaults would silently replace the missing flags.
    trailing_flags = {"group_count"} if command.is_fused else {"forw", "time"}
    if command.is_fused and "c" not in _get_fusion(command):
        return
    if is_logged and not command.explicit_flags & trailing_flags:
        raise InvalidValueError("the logged command is truncated or wrapped; complete or delete it")
    layer = _build_layer(command, is_logged, warn)
    if command.is_fused:
        yield _build_fused_problem(command, layer, warn)
    else:
        yield from _build_passes(command, layer)


def _build_passes(command: DriverCommand, layer: Layer) -> Iterator[Problem]:
    """Yield the passes that --forw selects. The sizes always describe the forward pass."""
    x, w, conv, output = layer.x, layer.w, layer.conv, layer.y
    dy = command.make_tensor("out", output.shape, x.dtype)
    y, dx, dw = (TensorDesc(tensor.shape, output.dtype, tensor.strides) for tensor in (dy, x, w))
    pass_mask = int(command.get_choice("forw", *"01234567")) or 7
    if pass_mask & 1:
        yield layer.build_problem(bias=bool(command.get_integer("bias")), out=y)
    if pass_mask & 2 and layer.transposed:
        yield GraphBuilder().conv(dy, w, conv).build(out=dx).problem
    elif pass_mask & 2:
        yield GraphBuilder().dgrad(dy, w, x.shape, conv).build(out=dx).problem
    if pass_mask & 4:
        operands = (dy, x) if layer.transposed else (x, dy)
        yield GraphBuilder().wgrad(*operands, w.shape, conv).build(out=dw).problem


def _get_fusion(command: DriverCommand) -> str:
    return _FUSIONS[int(command.get_choice("fusion_mode", *"0123456"))]


def _build_fused_problem(command: DriverCommand, layer: Layer, warn: WarningCallback) -> Problem:
    fusion = _get_fusion(command)
    if "n" in fusion:
        command.get_choice("bnMode", "1")  # Only per-channel statistics fold into the bias.
    if "a" in fusion and "activMode" not in command.explicit_flags:
        warn("the fused command names no activation; assuming relu")
    return layer.build_problem(
        bias="b" in fusion or "n" in fusion,
        activation=_parse_activation(command) if "a" in fusion else None,
        out=command.make_tensor("out", layer.y.shape, layer.y.dtype),
    )


def _parse_activation(command: DriverCommand) -> PointwiseDesc:
    alpha, beta = command.get_float("alpha"), command.get_float("beta")
    match mode := command.get_integer("activMode"):
        case _ if mode in _PARAMETERLESS_ACTIVATIONS:
            return PointwiseDesc(_PARAMETERLESS_ACTIVATIONS[mode])
        case 2 if alpha == beta == 1:  # beta * tanh(alpha * x)
            return PointwiseDesc("tanh")
        case 7 if alpha == 6:
            return PointwiseDesc("relu6")
        case 7:
            return PointwiseDesc("clamp", low=0, high=alpha)
        case 8:
            return PointwiseDesc("leaky_relu", slope=alpha)
        case 9:
            return PointwiseDesc("elu", alpha=alpha)
        case 10:
            return PointwiseDesc("clamp", low=alpha, high=beta)
    raise InvalidValueError(f"--activMode {mode} with alpha {alpha}, beta {beta} is not supported")


def _build_layer(command: DriverCommand, is_logged: bool, warn: WarningCallback) -> Layer:
    transposed = command.get_choice("mode", "conv", "trans") == "trans"
    sizes, kernel, stride, dilation = map(
        command.get_sizes, ("in", "fil", "conv_stride", "dilation")
    )
    padding = command.get_sizes("pad", 0)
    if not transposed and 1 in (max(dilation), max(kernel)):
        if command.values["pad_mode"] == "valid":
            padding = (0,)
        elif command.values["pad_mode"] == "same":
            # MIOpen rounds an odd total padding down, unlike graphconv's "same".
            axes = ConvDesc(stride, "same").axes(sizes, kernel)
            padding = tuple(axis.pad_before for axis in axes)
    conv = ConvDesc(stride, padding, dilation, max(command.get_integer("group_count"), 1))
    n, c, k = map(command.get_size, ("batchsize", "in_channels", "out_channels"))
    if transposed and is_logged:
        k *= conv.groups  # The log prints the filter's second dimension, which is k / groups.
        if max(stride) > 1:
            warn("MIOpen does not log the output padding of a transposed convolution; assuming 0")
    x = command.make_tensor("in", (n, c, *sizes), command.dtype)
    w = command.make_tensor(
        "fil", get_filter_shape(c, k, kernel, conv.groups, transposed), command.dtype
    )
    return Layer(
        x, w, conv, transposed, command.get_sizes("trans_output_pad", 0) if transposed else 0
    )
