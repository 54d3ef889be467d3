"""Pattern matching of the operations after a convolution that can be fused as its epilogue.

The graph is functional ATen, in which inference batch norm is already decomposed into per-channel
arithmetic. A training graph also contains the backward pass, whose nodes count as users.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from graphconv.errors import InvalidValueError
from graphconv.graph import DType, PointwiseDesc
from graphconv.graph.scalars import is_representable

aten = torch.ops.aten


def _convert_hardtanh(min_val: float = -1.0, max_val: float = 1.0) -> PointwiseDesc:
    if (min_val, max_val) == (0, 6):
        return PointwiseDesc("relu6")
    return PointwiseDesc("clamp", low=min_val, high=max_val)


def _convert_elu(
    alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0
) -> PointwiseDesc | None:
    return PointwiseDesc("elu", alpha=alpha) if scale == input_scale == 1 else None


def _convert_softplus(beta: float = 1.0, threshold: float = 20.0) -> PointwiseDesc | None:
    # torch returns the input above `threshold`. From 20 on, the float32 results are identical.
    return PointwiseDesc("softplus", beta=beta) if threshold >= 20 else None


# Each converter takes the ATen operator's arguments after the input tensor.
ACTIVATIONS: dict[Any, Callable[..., PointwiseDesc | None]] = {
    aten.relu.default: lambda: PointwiseDesc("relu"),
    aten.sigmoid.default: lambda: PointwiseDesc("sigmoid"),
    aten.tanh.default: lambda: PointwiseDesc("tanh"),
    aten.silu.default: lambda: PointwiseDesc("silu"),
    aten.hardswish.default: lambda: PointwiseDesc("hardswish"),
    aten.hardsigmoid.default: lambda: PointwiseDesc("hardsigmoid"),
    aten.gelu.default: lambda approximate="none": PointwiseDesc(
        "gelu_tanh" if approximate == "tanh" else "gelu"
    ),
    aten.leaky_relu.default: lambda negative_slope=0.01: PointwiseDesc(
        "leaky_relu", slope=negative_slope
    ),
    aten.hardtanh.default: _convert_hardtanh,
    aten.elu.default: _convert_elu,
    aten.softplus.default: _convert_softplus,
}
_ARITHMETIC_OPS = {aten.add.Tensor: "add", aten.sub.Tensor: "sub", aten.mul.Tensor: "mul"}


@dataclass(frozen=True, slots=True)
class EpilogueMatch:
    """The fusible operations between a convolution and `end`.

    Attributes:
        end: The last fused node.
        axes: The permutation from the convolution's output to the value of `end`.
        affine: Pairs of "add", "sub" or "mul" and a scalar or a node with one value per channel.
        residual: The residual's node, and the permutation from the convolution's output to it.
    """

    end: Node
    axes: tuple[int, ...]
    affine: tuple[tuple[str, Any], ...] = ()
    residual: tuple[Node, tuple[int, ...]] | None = None
    activation: PointwiseDesc | None = None
    add_after_activation: bool = False

    @property
    def operations(self) -> list[str]:
        names = dict.fromkeys("scale" if op == "mul" else "shift" for op, _ in self.affine)
        tail = ["residual"] * bool(self.residual) + [str(self.activation)] * bool(self.activation)
        return [*sorted(names), *(reversed(tail) if self.add_after_activation else tail)]


def find_epilogue(start: Node, axes: tuple[int, ...], regions: dict[Node, Any]) -> EpilogueMatch:
    """Return the longest epilogue in the region of `start` whose intermediates have one user."""
    dtype = start.meta["val"].dtype
    # Omitting a cast between these dtypes is harmless, but a cast to any other may be intentional.
    fusible_dtypes = (dtype, torch.promote_types(dtype, torch.float32))
    longest = current = EpilogueMatch(start, axes)
    while len(current.end.users) == 1:
        (node,) = current.end.users
        extended = (
            _extend_epilogue(current, node, dtype) if regions.get(node) == regions[start] else None
        )
        if extended is None or node.meta["val"].dtype not in fusible_dtypes:
            break
        current = replace(extended, end=node)
        if node.meta["val"].dtype == dtype:
            longest = current
    return longest


def _extend_epilogue(
    epilogue: EpilogueMatch, node: Node, dtype: torch.dtype
) -> EpilogueMatch | None:
    if node.target is torch.ops.prims.convert_element_type.default:
        return epilogue
    if node.target is aten.permute.default:
        return replace(epilogue, axes=tuple(epilogue.axes[axis] for axis in node.args[1]))
    if node.target in ACTIVATIONS and not epilogue.activation:
        activation = _convert_activation(node, dtype)
        return replace(epilogue, activation=activation) if activation else None
    if node.target in _ARITHMETIC_OPS and not node.kwargs:
        return _fuse_arithmetic(epilogue, node, dtype)
    return None


def _get_epilogue_dtype(dtype: torch.dtype) -> DType:
    return DType.from_dtype_like(dtype).accumulator


def _convert_activation(node: Node, dtype: torch.dtype) -> PointwiseDesc | None:
    try:
        if len(node.all_input_nodes) == 1:
            activation = ACTIVATIONS[node.target](*node.args[1:], **node.kwargs)
            return activation and activation.fit_to_dtype(_get_epilogue_dtype(dtype))
    except InvalidValueError:
        pass  # torch accepts parameters that graphconv rejects, such as infinite ones.
    return None


def _fuse_arithmetic(
    epilogue: EpilogueMatch, node: Node, dtype: torch.dtype
) -> EpilogueMatch | None:
    op, (left, right), value = _ARITHMETIC_OPS[node.target], node.args, epilogue.end.meta["val"]
    operand = right if left is epilogue.end else left
    if operand is epilogue.end or (op == "sub" and operand is left):
        return None
    other = operand.meta["val"] if isinstance(operand, Node) else operand
    if isinstance(other, torch.Tensor) and other.device != value.device:
        return None
    # A multiplication would also scale an earlier residual, and no op folds across an activation.
    is_foldable = not epilogue.activation and not (op == "mul" and epilogue.residual)
    if is_foldable and _is_per_channel(other, value, epilogue.axes.index(1)):
        affine = (*epilogue.affine, (op, operand))
        return replace(epilogue, affine=affine) if _can_fold_scalars(affine, dtype) else None
    if op == "add" and not epilogue.residual and _is_fusible_residual(other, value, dtype):
        is_after = epilogue.activation is not None
        return replace(epilogue, residual=(operand, epilogue.axes), add_after_activation=is_after)
    return None


def _can_fold_scalars(affine: tuple[tuple[str, Any], ...], dtype: torch.dtype) -> bool:
    """Return whether the epilogue can represent the scalars, and their folded scale and shift."""
    scale, shift, values = 1.0, 0.0, []
    for op, operand in affine:
        if isinstance(operand, Node):
            continue
        if op == "mul":
            if scale and operand and not scale * operand:
                return False  # The product underflows even float64.
            scale, shift = scale * operand, shift * operand
        else:
            shift += -operand if op == "sub" else operand
        values += [operand, scale, shift]
    return all(is_representable(value, _get_epilogue_dtype(dtype)) for value in values)


def _is_per_channel(operand: Any, value: torch.Tensor, channel_axis: int) -> bool:
    if not isinstance(operand, torch.Tensor):
        return isinstance(operand, int | float)
    sizes = enumerate(operand.shape, value.ndim - operand.ndim)
    return operand.ndim <= value.ndim and all(
        statically_known_true(size == 1)
        or (axis == channel_axis and statically_known_true(size == value.shape[axis]))
        for axis, size in sizes
    )


def _is_fusible_residual(operand: Any, value: torch.Tensor, dtype: torch.dtype) -> bool:
    return (
        isinstance(operand, torch.Tensor)
        and operand.dtype == dtype
        and statically_known_true(sym_eq(tuple(operand.shape), tuple(value.shape)))
    )
