"""The parameters of a convolution, and the sizes derived from them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from graphconv.errors import InvalidTypeError, InvalidValueError
from graphconv.graph.tensor import Shape, read_integers

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]


class Axis(NamedTuple):
    """The parameters of one spatial axis, along which the filter has `taps` taps.

    Output index `o` and tap `t` read input index `o * stride + t * dilation - pad_before`.
    """

    taps: int
    stride: int
    dilation: int
    pad_before: int
    pad_after: int

    @property
    def dilated_size(self) -> int:
        """The number of input elements that the dilated filter spans."""
        return (self.taps - 1) * self.dilation + 1

    def get_output_size(self, size: int) -> int:
        return (size + self.pad_before + self.pad_after - self.dilated_size) // self.stride + 1

    def get_input_size(self, size: int) -> int:
        """Return the minimum input size for which the output size is `size`."""
        return (size - 1) * self.stride + self.dilated_size - self.pad_before - self.pad_after


@dataclass(frozen=True, slots=True, init=False)
class ConvDesc:
    """The parameters of a convolution over one to three spatial axes. Immutable and hashable.

    Args:
        stride: An integer, or one per spatial axis.
        padding: An integer, one per axis, one (before, after) pair per axis, "valid" or "same".
            With "same", the output size is ceil(input size / stride), or input size * stride for
            a transposed convolution. If the total padding is odd, the extra zero goes at the end.
        dilation: An integer, or one per spatial axis.
        groups: The number of independent channel groups.
        flip: Whether to reverse the filter, which computes a true convolution instead of a
            cross-correlation.

    Example:
        >>> ConvDesc(stride=2, padding=[(0, 1), 1]).padding
        ((0, 1), (1, 1))
    """

    stride: Shape
    padding: tuple[tuple[int, int], ...] | str
    dilation: Shape
    groups: int
    flip: bool

    def __init__(
        self,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        flip: bool = False,
    ) -> None:
        if flip not in (True, False):
            raise InvalidTypeError(f"flip must be True or False, not {flip!r}")
        object.__setattr__(self, "stride", read_bounded_integers(1, stride, "stride"))
        object.__setattr__(self, "padding", _read_padding(padding))
        object.__setattr__(self, "dilation", read_bounded_integers(1, dilation, "dilation"))
        object.__setattr__(self, "groups", read_bounded_integers(1, [groups], "groups")[0])
        object.__setattr__(self, "flip", bool(flip))

    def axes(self, sizes: Shape, taps: Shape, *, transposed: bool = False) -> tuple[Axis, ...]:
        """Return the parameters per axis, for spatial input `sizes` and filter sizes `taps`."""
        rank = len(taps)
        strides = expand_per_axis(self.stride, rank, "stride")
        dilations = expand_per_axis(self.dilation, rank, "dilation")
        unpadded_axes = [
            Axis(*values, 0, 0) for values in zip(taps, strides, dilations, strict=True)
        ]
        if self.padding == "same":
            paddings = [
                _compute_same_padding(axis, size, transposed)
                for axis, size in zip(unpadded_axes, sizes, strict=True)
            ]
        else:
            paddings = list(
                expand_per_axis(
                    self.padding, rank, "padding", _format_padding_hint(self.padding, rank)
                )
            )
        return tuple(
            axis._replace(pad_before=before, pad_after=after)
            for axis, (before, after) in zip(unpadded_axes, paddings, strict=True)
        )


def read_bounded_integers(min_value: int, value: Any, argument: str) -> Shape:
    """Convert an integer or an iterable of integers to a tuple, and require each >= `min_value`."""
    values = read_integers(value if isinstance(value, Iterable) else [value], argument)
    if not values or min(values) < min_value:
        displayed_value = values[0] if len(values) == 1 else values
        raise InvalidValueError(
            f"{argument} is {displayed_value}, but must be at least {min_value}"
        )
    return values


def expand_per_axis(
    values: Sequence[Any], rank: int, argument: str, hint: str = ""
) -> Sequence[Any]:
    """Repeat a single value for each of `rank` axes. `hint` is appended to the error message."""
    if len(values) not in (1, rank):
        raise InvalidValueError(
            f"{argument} has {len(values)} entries, but the convolution has {rank} spatial "
            f"{'axis' if rank == 1 else 'axes'}; pass one entry, or one per axis{hint}"
        )
    return tuple(values) * (rank // len(values))


def _format_padding_hint(padding: Sequence[Any], rank: int) -> str:
    """Return a hint if `padding` has two entries per axis, as a flat list of sides would."""
    if len(padding) != 2 * rank:
        return ""
    sides = [before for before, _ in padding]
    pairs = list(zip(sides[::2], sides[1::2], strict=True))
    return f". For asymmetric padding, pass a (before, after) pair per axis, such as {pairs}"


def _read_padding(padding: Any) -> tuple[tuple[int, int], ...] | str:
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise InvalidValueError(f"padding is {padding!r}; use 'same', 'valid' or integers")
        return "same" if padding == "same" else ((0, 0),)
    entries = padding if isinstance(padding, Iterable) else [padding]
    sides = [read_bounded_integers(0, entry, "padding") for entry in entries]
    if not sides or any(len(pair) > 2 for pair in sides):
        raise InvalidValueError(
            f"padding is {padding!r}; pass an integer or a (before, after) pair for each axis"
        )
    return tuple((pair[0], pair[-1]) for pair in sides)


def _compute_same_padding(axis: Axis, size: int, transposed: bool) -> tuple[int, int]:
    if transposed:
        # Negative trailing padding extends the result to `stride` times the input size.
        total = axis.get_input_size(size) - size * axis.stride
    else:
        total = max(axis.get_input_size(-(-size // axis.stride)) - size, 0)
    before = max(total, 0) // 2
    return before, total - before
