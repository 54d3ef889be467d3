"""The parameters of an operator, with MegEngine's names and enum values."""

from dataclasses import dataclass
from enum import IntEnum
from numbers import Integral
from typing import Any

from graphconv.errors import InvalidValueError
from graphconv.graph import ConvDesc
from graphconv.graph.convolution import read_bounded_integers


class Mode(IntEnum):
    """CONVOLUTION flips the filter along its spatial axes; CROSS_CORRELATION does not."""

    CROSS_CORRELATION = 0
    CONVOLUTION = 1


class Sparse(IntEnum):
    """A GROUP filter has a leading axis for the groups; a DENSE filter has one group."""

    DENSE = 0
    GROUP = 1


class Format(IntEnum):
    """The axis order of all tensors. NCHW4 and NCHW32 pack channels in blocks of 4 and 32."""

    NCHW = 0
    NHWC = 1
    NCHW4 = 3
    NCHW32 = 5


class ComputeMode(IntEnum):
    """Accepted for compatibility: 16-bit floats accumulate in float32 in either mode."""

    DEFAULT = 0
    FLOAT32 = 1


class NonlineMode(IntEnum):
    """The activation of ConvBiasForward."""

    IDENTITY = 0
    RELU = 1
    SIGMOID = 2
    H_SWISH = 3


# The number of channels per block in each packed format.
LANES: dict[Format | str, int] = {Format.NCHW4: 4, Format.NCHW32: 32}

_ENUM_FIELDS: dict[str, type[IntEnum]] = {
    "mode": Mode,
    "sparse": Sparse,
    "format": Format,
    "compute_mode": ComputeMode,
    "nonline_mode": NonlineMode,
}


@dataclass(frozen=True, slots=True)
class Param:
    """MegDNN's `param::Convolution` and `param::ConvBias`.

    An enum field accepts a member, a name or a number.

    Attributes:
        mode: Whether the filter is flipped.
        pad_h, pad_w: The zero padding on each side.
        stride_h, stride_w: The strides.
        dilate_h, dilate_w: The dilations, which must be 1 in a packed format.
        sparse: Whether the filter has a leading group axis.
        format: The axis order of all tensors.
        compute_mode: Has no effect.
        nonline_mode: The activation. Only ConvBiasForward accepts one other than IDENTITY.

    Example:
        >>> param = Param(pad_h=1, pad_w=1, format="NHWC", nonline_mode="RELU")
    """

    mode: Mode | str = Mode.CROSS_CORRELATION
    pad_h: int = 0
    pad_w: int = 0
    stride_h: int = 1
    stride_w: int = 1
    dilate_h: int = 1
    dilate_w: int = 1
    sparse: Sparse | str = Sparse.DENSE
    format: Format | str = Format.NCHW
    compute_mode: ComputeMode | str = ComputeMode.DEFAULT
    nonline_mode: NonlineMode | str = NonlineMode.IDENTITY

    def __post_init__(self) -> None:
        for name, enum_type in _ENUM_FIELDS.items():
            object.__setattr__(self, name, _parse_enum(enum_type, getattr(self, name), name))
        for prefix, minimum in (("pad", 0), ("stride", 1), ("dilate", 1)):
            for name in (f"{prefix}_h", f"{prefix}_w"):
                object.__setattr__(
                    self, name, read_bounded_integers(minimum, [getattr(self, name)], name)[0]
                )
        if self.format in LANES and (self.dilate_h, self.dilate_w) != (1, 1):
            raise InvalidValueError(
                f"dilate_h and dilate_w are {self.dilate_h} and {self.dilate_w}, but a packed "
                "format supports no dilation; use NCHW or NHWC"
            )

    def to_conv_desc(self, groups: int) -> ConvDesc:
        stride, padding = (self.stride_h, self.stride_w), (self.pad_h, self.pad_w)
        dilation = (self.dilate_h, self.dilate_w)
        return ConvDesc(stride, padding, dilation, groups, flip=self.mode is Mode.CONVOLUTION)


def _parse_enum(enum_type: type[IntEnum], value: Any, argument_name: str) -> IntEnum:
    """Return the member for `value`, by name if it has one, so a framework's own enums work."""
    name = getattr(value, "name", value)
    for member in enum_type:
        if (member == name) if isinstance(name, Integral) else (member.name == str(name).upper()):
            return member
    raise InvalidValueError(
        f"{argument_name} is {value!r}; use one of {', '.join(enum_type.__members__)}"
    )
