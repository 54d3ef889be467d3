"""The schema of graphconv's torch operators, and the translation of a call into a Graph."""

import os
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphconv.dispatch.execution import run_convolution
from graphconv.dispatch.parameters import ConvOperands, ConvParameters, build_graph
from graphconv.errors import InvalidValueError
from graphconv.graph import ConvDesc, Graph, PointwiseDesc
from graphconv.graph.activations import ACTIVATIONS
from graphconv.graph.convolution import Axis, expand_per_axis
from graphconv.options import Options, get_default_tune_mode
from graphconv.torch.layouts import describe_tensor, get_memory_order, get_size_hints

# The arguments match the fields of Convolution after `conv_kind`, in name and order. Exported
# programs depend on this schema, so it may only gain trailing arguments with defaults.
SCHEMA = """(
    Tensor first, Tensor second, Tensor? bias, Tensor? residual, Tensor? channel_alpha,
    Tensor? channel_out_scale, SymInt[] extra, int[] stride, int[]? padding, int[] dilation,
    int groups, bool flip, str activation, float[] parameters, bool add_after_activation,
    float alpha, float beta, float? out_scale, ScalarType? out_dtype, str options,
    bool deterministic=True, bool? allow_tf32=False, int? workspace_limit=None, str? tune=None,
    str exclude_engines="", str? default_tune=None
) -> Tensor"""

TENSOR_FIELDS = ("first", "second", "bias", "residual", "channel_alpha", "channel_out_scale")

_MAX_SCHEMA_INT = 2**63 - 1
# Terminates each name in the operators' `exclude_engines`, which is one string because
# torch.jit.trace rejects `str[]`. Options stores names in lowercase, so no name contains it.
_NAME_TERMINATOR = " END "


class Convolution(NamedTuple):
    """A call of the operator `graphconv::<conv_kind>`. Tensors are indexed as N, C, spatial.

    Attributes:
        conv_kind, extra: As in ConvParameters.
        first, second: The operands: x and w, or dy and w for "dgrad", or x and dy for "wgrad".
        channel_alpha, channel_out_scale: Per-channel scales, which override `alpha` and
            `out_scale`.
        padding: The flattened (before, after) pairs of the spatial axes, or None for "same".
        parameters: The activation's parameters, in order.
        options: Empty, except in a program that graphconv 0.1.0 exported. There it overrides the
            five fields that follow, which correspond to those of Options.
        allow_tf32: None follows torch's setting for cuDNN at the time of each call.
        tune: None follows $GRAPHCONV_TUNE.
        default_tune: The tune mode if neither `tune` nor $GRAPHCONV_TUNE is set.
    """

    conv_kind: str
    first: Tensor
    second: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None
    channel_alpha: Tensor | None = None
    channel_out_scale: Tensor | None = None
    extra: Sequence[int] = ()
    stride: Sequence[int] = (1,)
    padding: Sequence[int] | None = (0, 0)
    dilation: Sequence[int] = (1,)
    groups: int = 1
    flip: bool = False
    activation: str = "identity"
    parameters: Sequence[float] = ()
    add_after_activation: bool = False
    alpha: float = 1.0
    beta: float = 1.0
    out_scale: float | None = None
    out_dtype: torch.dtype | None = None
    options: str = ""
    deterministic: bool = True
    allow_tf32: bool | None = False
    workspace_limit: int | None = None
    tune: str | None = None
    exclude_engines: str = ""
    default_tune: str | None = None

    def call_operator(self) -> Tensor:
        """Call the operator through torch's dispatcher, for autograd, autocast and tracers."""
        return getattr(torch.ops.graphconv, self.conv_kind).default(*self[1:])

    def run_directly(self) -> Tensor:
        """Compute the output from real tensors, bypassing torch's dispatcher."""
        return self.make_launcher()(*self.get_tensors())

    def make_launcher(self) -> Callable[..., Tensor]:
        """Return `run_directly` as a function of the TENSOR_FIELDS, with the other fields bound."""
        parameters, get_options = self._make_parameters(tuple(self.extra)), self.get_options
        alpha, beta, out_scale = self.alpha, self.beta, self.out_scale

        def launch_convolution(
            a: Tensor, b: Tensor, bias: Any, residual: Any, alphas: Any, out_scales: Any
        ) -> Tensor:
            return run_convolution(
                parameters, get_options(a), a, b, bias, residual,
                alpha if alphas is None else alphas, beta,
                out_scale if out_scales is None else out_scales, None, has_typed_parameters=True,
            )  # fmt: skip

        return launch_convolution

    def get_options(self, first: Tensor) -> Options | None:
        """Return the options for the operand `first`, or None for the defaults."""
        if self.options:
            return _migrate_options(self.options)
        allow_tf32, limit, excluded = self.allow_tf32, self.workspace_limit, self.exclude_engines
        if allow_tf32 is None:
            allow_tf32 = first.dtype is torch.float32 and _is_torch_tf32_enabled()
        tune = self.tune or (
            self.default_tune and (os.environ.get("GRAPHCONV_TUNE") or self.default_tune)
        )
        if self.deterministic and limit is None and not (allow_tf32 or tune or excluded):
            return None  # None is much faster to hash than Options.
        return _make_options(
            self.deterministic, allow_tf32, limit, tune or get_default_tune_mode(), excluded
        )

    def make_fake_output(self) -> Tensor:
        """Return an uninitialized tensor with the output's shape, dtype and strides."""
        names, device = ConvOperands.get_names(self.conv_kind), self.first.device
        for name, tensor in zip((*names[:5], "out_scale"), self.get_tensors(), strict=True):
            if tensor is not None and tensor.device != device:
                raise InvalidValueError(
                    f"{name} is on {tensor.device}, but {names[0]} is on {device}"
                )
        dtype, order = getattr(torch, self.to_graph().output.dtype), get_memory_order(self.first)
        return torch.empty_permuted(self.get_output_shape(), order, dtype=dtype, device=device)

    def to_graph(self) -> Graph:
        """Validate the arguments, and return the call's Graph for the sizes being traced."""
        alpha, out_scale = self.get_scales()
        values = ConvOperands(
            self.first, self.second, self.bias, self.residual, alpha, self.beta, out_scale, None
        )
        operands = {
            name: describe_tensor(value, name) if isinstance(value, Tensor) else value
            for name, value in zip(ConvOperands.get_names(self.conv_kind), values, strict=True)
        }
        return build_graph(self._make_parameters(get_size_hints(self.extra)), operands)

    def get_tensors(self) -> tuple[Any, ...]:
        """Return the values of the TENSOR_FIELDS."""
        return self[1 : 1 + len(TENSOR_FIELDS)]

    def get_scales(self) -> tuple[Any, Any]:
        """Return the effective `alpha` and `out_scale`: per channel if given, else scalar."""
        return (
            self.alpha if self.channel_alpha is None else self.channel_alpha,
            self.out_scale if self.channel_out_scale is None else self.channel_out_scale,
        )

    def get_output_shape(self) -> tuple[int, ...]:
        """Return the output's shape, which is symbolic if the operands' sizes are."""
        (batch, _, *sizes), w_shape = self.first.shape, self.second.shape
        if self.conv_kind == "conv":
            return batch, w_shape[0], *map(Axis.get_output_size, self.get_axes(), sizes)
        if self.conv_kind == "conv_transpose":
            channels = w_shape[1] * self.groups
            return batch, channels, *map(Axis.get_input_size, self.get_axes(), sizes)
        return tuple(self.extra)

    def get_axes(self) -> tuple[Axis, ...]:
        """Return the spatial axes of a "conv" or "conv_transpose".

        Output padding is subtracted from `pad_after`, which may become negative.
        """
        transposed = self.conv_kind == "conv_transpose"
        conv = ConvDesc(self.stride, self._get_padding_pairs(), self.dilation)
        axes = conv.axes(self.first.shape[2:], self.second.shape[2:], transposed=transposed)
        output_paddings = expand_per_axis(
            self.extra if transposed else [0], len(axes), "output_padding"
        )
        return tuple(
            axis._replace(pad_after=axis.pad_after - output_padding)
            for axis, output_padding in zip(axes, output_paddings, strict=True)
        )

    def _get_padding_pairs(self) -> Any:
        sides = self.padding
        return "same" if sides is None else tuple(zip(sides[::2], sides[1::2], strict=True))

    def _make_parameters(self, extra: tuple[int, ...]) -> ConvParameters:
        return ConvParameters(
            self.conv_kind, None, extra, tuple(self.stride), self._get_padding_pairs(),
            tuple(self.dilation), self.groups, self.flip,
            make_pointwise_desc(self.activation, *self.parameters), self.add_after_activation,
            None, self.out_dtype,
        )  # fmt: skip


@lru_cache
def make_pointwise_desc(name: str, *parameters: float) -> PointwiseDesc:
    """Return the descriptor of the activation `name`, given its parameters by position."""
    keys = ACTIVATIONS[name].defaults if name in ACTIVATIONS else ()
    return PointwiseDesc(name, **dict(zip(keys, parameters, strict=False)))


def get_option_fields(options: Options) -> dict[str, Any]:
    """Return the fields of Convolution that represent `options`. Dynamo traces this function."""
    limit = options.workspace_limit
    return {
        "deterministic": options.deterministic,
        "allow_tf32": options.allow_tf32,
        "workspace_limit": None if limit is None else min(limit, _MAX_SCHEMA_INT),
        "tune": options.tune,
        "exclude_engines": "".join([name + _NAME_TERMINATOR for name in options.exclude_engines]),
    }


@lru_cache
def _make_options(
    deterministic: bool, allow_tf32: bool, workspace_limit: int | None, tune: str, excluded: str
) -> Options:
    return Options(
        deterministic, allow_tf32, workspace_limit, tune, excluded.split(_NAME_TERMINATOR)[:-1]
    )


@lru_cache
def _migrate_options(text: str) -> Options:
    deterministic, allow_tf32, limit, tune, *excluded = text.split(",")
    workspace_limit = None if limit == "None" else int(limit)
    return Options(deterministic == "True", allow_tf32 == "True", workspace_limit, tune, excluded)


def _is_torch_tf32_enabled() -> bool:
    # `fp32_precision` also reflects `cudnn.allow_tf32`, whereas reading `allow_tf32` raises once
    # `fp32_precision` has been set.
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")
