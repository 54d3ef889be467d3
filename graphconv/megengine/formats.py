"""Views of MegEngine's tensor formats as the N, C, H, W axes that a graph takes."""

import math
from dataclasses import dataclass
from itertools import pairwise

from graphconv.errors import InvalidValueError
from graphconv.graph import PackedDesc, TensorDesc
from graphconv.graph.tensor import Shape, get_channels_last_order
from graphconv.megengine.param import LANES, Format, Param, Sparse


@dataclass(frozen=True, slots=True)
class FormatView:
    """The mapping from the axes of one tensor to the four logical axes.

    Attributes:
        axis_groups: For each of N, C, H, W (or K, C / G, R, S), the tensor's axes that form it.
        lanes: The size of the last axis of a packed format, or None if the format is not packed.
        axis_labels: The names of the tensor's axes, for error messages.
    """

    axis_groups: tuple[Shape, ...]
    lanes: int | None
    axis_labels: str

    @classmethod
    def from_param(cls, param: Param, is_filter: bool) -> "FormatView":
        lanes = LANES.get(param.format)
        axis_groups: list[Shape] = [(0,), (1, 4) if lanes else (1,), (2,), (3,)]
        if param.format is Format.NHWC:
            axis_groups = [(0,), (3,), (1,), (2,)]
        labels = [*"KCRS"] if is_filter else [*"NCHW"]
        if is_grouped := is_filter and param.sparse is Sparse.GROUP:
            labels[:2] = "K/G", "C/G"
        if lanes:
            labels = [labels[0], f"{labels[1]}/{lanes}", *labels[2:], str(lanes)]
        elif param.format is Format.NHWC:
            labels.append(labels.pop(1))
        if is_grouped:
            axis_groups = [
                (0, 1),
                *(tuple(axis + 1 for axis in group) for group in axis_groups[1:]),
            ]
        return cls(tuple(axis_groups), lanes, ", ".join(["G"] * is_grouped + labels))

    def check_shape(self, name: str, shape: Shape) -> None:
        if len(shape) != sum(map(len, self.axis_groups)) or self.lanes not in (None, shape[-1]):
            raise InvalidValueError(
                f"{name} has shape {shape}, but param.format and param.sparse require "
                f"({self.axis_labels})"
            )

    def as_strided(self, tensor: TensorDesc) -> TensorDesc | None:
        """Return a 4-D view of `tensor`, or None if an axis group has no single stride."""
        shape, strides = [], []
        for group in self.axis_groups:
            nontrivial_axes = [
                (tensor.shape[a], tensor.strides[a]) for a in group if tensor.shape[a] > 1
            ]
            if any(
                outer != size * inner for (_, outer), (size, inner) in pairwise(nontrivial_axes)
            ):
                return None
            shape.append(math.prod(tensor.shape[axis] for axis in group))
            strides.append(nontrivial_axes[-1][1] if nontrivial_axes else 0)
        return TensorDesc(shape, tensor.dtype, strides, tensor.alignment)

    def as_packed(self, tensor: TensorDesc) -> PackedDesc | None:
        """Return a 4-D packed view if `tensor` is dense but has no strided view, else None."""
        if (
            self.lanes
            and tensor.size
            and tensor.is_dense_in(range(5))
            and not self.as_strided(tensor)
        ):
            batch, blocks, *spatial, lanes = tensor.shape
            return PackedDesc(
                (batch, blocks * lanes, *spatial), tensor.dtype, lanes, tensor.alignment
            )
        return None

    def make_staging_buffer(self, tensor: TensorDesc) -> TensorDesc:
        """Return a channels-last tensor of the same shape, which always has a strided view."""
        order = [axis for index in get_channels_last_order(4) for axis in self.axis_groups[index]]
        return TensorDesc.dense(tensor.shape, tensor.dtype, order).canonical()

    def get_image_shape(self, name: str, logical_shape: Shape) -> Shape:
        """Return the shape in this format of images with the given N, C, H, W sizes."""
        batch, channels, *spatial = logical_shape
        if not self.lanes:
            return tuple(
                size for _, size in sorted(zip(self.axis_groups, logical_shape, strict=True))
            )
        if channels % self.lanes:
            raise InvalidValueError(
                f"{name} would have {channels} channels, but param.format requires a multiple of "
                f"{self.lanes}"
            )
        return (batch, channels // self.lanes, *spatial, self.lanes)
