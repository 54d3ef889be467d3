"""A kernel's arguments: nested tuples whose leaves are runtime arguments or compile-time constants.

A kernel is compiled for the tuples' structure and constants, not for the values of its runtime
arguments. One binary therefore supports every shape of a class of layer.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from graphconv.graph import DType


@dataclass(frozen=True, slots=True)
class IntArg:
    """An integer that is known to be a multiple of `divisibility`, which is a power of two."""

    value: int
    divisibility: int = 1
    is_int64: bool = False


@dataclass(frozen=True, slots=True)
class PointerArg:
    """The address `addresses[slot] + offset` of `Program.run`. `offset` is in bytes."""

    slot: int
    dtype: DType
    alignment: int
    offset: int = 0


@dataclass(frozen=True, slots=True)
class TensorMapArg:
    """A TMA tensor map. A load reads one box, with zeros outside `shape`.

    Attributes:
        block_shape: The shape that Triton sees. It has the size of the box, but only one long axis
            before the last, so that Triton passes it to the tensor cores without a copy.
        box_shape: The box's size along every axis but the last.
        element_strides: The step between the box's elements along each axis.
    """

    pointer: PointerArg
    block_shape: tuple[int, ...]
    box_shape: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    element_strides: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class ScaleArg:
    """The value `scales[index]` of `Program.run`."""

    index: int
    dtype: DType


# The leaves that are passed at launch.
RuntimeArg = IntArg | PointerArg | TensorMapArg | ScaleArg


@dataclass(frozen=True, slots=True)
class Kernel:
    """The function `name` of the package `kernels`, with its arguments and launch configuration."""

    name: str
    arguments: tuple[Any, ...]
    cta_count: int
    warp_count: int = 4
    stage_count: int = 1

    def specialize(self) -> "Kernel":
        """Return the kernel with its integers as compile-time constants, for constant folding."""
        return self._map_arguments(_to_constant)

    def erase_values(self) -> "Kernel":
        """Return the kernel without the runtime values, which do not affect compilation."""
        return replace(self._map_arguments(_erase_value), cta_count=0)

    def _map_arguments(self, function: Callable[[Any], Any]) -> "Kernel":
        return replace(self, arguments=map_leaves(function, self.arguments))


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return function(tree)
    children = [map_leaves(function, child) for child in tree]
    return type(tree)(*children) if hasattr(tree, "_fields") else tuple(children)


def iter_leaves(tree: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Yield the path and value of each leaf, in the order of the compiled kernel's parameters."""
    if isinstance(tree, tuple):
        for index, child in enumerate(tree):
            yield from iter_leaves(child, (*path, index))
    else:
        yield path, tree


def list_runtime_args(kernel: Kernel) -> list[RuntimeArg]:
    """Return the leaves that are passed at launch, in the order of the kernel's parameters."""
    return [leaf for _, leaf in iter_leaves(kernel.arguments) if isinstance(leaf, RuntimeArg)]


def _to_constant(leaf: Any) -> Any:
    """A 64-bit integer stays a parameter: a constant has no width, so its products may overflow."""
    return leaf.value if isinstance(leaf, IntArg) and not leaf.is_int64 else leaf


def _erase_value(leaf: Any) -> Any:
    if isinstance(leaf, IntArg):
        return IntArg(0, leaf.divisibility, leaf.is_int64)
    if isinstance(leaf, PointerArg):
        return PointerArg(0, leaf.dtype, leaf.alignment)
    if isinstance(leaf, TensorMapArg):
        return TensorMapArg(_erase_value(leaf.pointer), leaf.block_shape)
    return leaf
