"""The caller's axis order (`data_format`), and the memory order of results."""

from dataclasses import dataclass

from graphconv.errors import InvalidValueError
from graphconv.graph.tensor import Shape, TensorDesc, get_channels_last_order

_FORMAT_NAMES = {3: ("NCW", "NWC"), 4: ("NCHW", "NHWC"), 5: ("NCDHW", "NDHWC")}


@dataclass(frozen=True, slots=True)
class DataFormat:
    """Converts between the caller's axis order and the canonical order (N, C, *spatial)."""

    ndim: int
    is_channels_last: bool

    @classmethod
    def from_name(cls, name: str | None, ndim: int, argument: str) -> "DataFormat":
        if ndim not in _FORMAT_NAMES:
            raise InvalidValueError(
                f"{argument} has {ndim} axes, but needs 3 to 5: batch, channels and spatial axes"
            )
        if name is not None and name not in _FORMAT_NAMES[ndim]:
            raise InvalidValueError(
                f"data_format is {name!r}, but {argument} has {ndim} axes; "
                f"use {' or '.join(map(repr, _FORMAT_NAMES[ndim]))}"
            )
        return cls(ndim, name == _FORMAT_NAMES[ndim][1])

    @property
    def order(self) -> Shape:
        """The canonical axes in the caller's order."""
        return (
            get_channels_last_order(self.ndim) if self.is_channels_last else tuple(range(self.ndim))
        )

    def to_canonical(self, tensor: TensorDesc) -> TensorDesc:
        return tensor.permuted([self.order.index(axis) for axis in range(self.ndim)])

    def from_canonical(self, tensor: TensorDesc) -> TensorDesc:
        return tensor.permuted(self.order)

    def from_canonical_shape(self, canonical: Shape) -> Shape:
        """Return the shape `canonical` in the caller's axis order."""
        return tuple(canonical[axis] for axis in self.order)

    def infer_memory_order(self, reference: TensorDesc) -> Shape:
        """Return the memory order of a result, to match `reference` (in canonical axis order)."""
        if min(reference.shape) > 1 and all(reference.strides):
            return reference.order
        # Axes of size 1 or stride 0 make the order ambiguous, so only choose between channels
        # first and channels last.
        channel_stride, *spatial_strides = map(abs, reference.strides[1:])
        effective_strides = [
            stride
            for stride, size in zip(spatial_strides, reference.shape[2:], strict=True)
            if stride and size > 1
        ]
        min_stride = min(effective_strides or spatial_strides)
        if not channel_stride or not min_stride:
            return self.order
        is_channels_last = (
            channel_stride <= min_stride
            if effective_strides
            else channel_stride < min_stride or self.is_channels_last
        )
        return DataFormat(self.ndim, is_channels_last).order
