"""The layouts, tensors and workspaces that a framework passes to the operators."""

import operator
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from graphconv.arrays import (
    ArrayLayout,
    ForeignArrayError,
    get_default_backend,
    get_inspector,
    inspect_array,
)
from graphconv.arrays.torch_tracing import disable_dynamo
from graphconv.cache.keys import MAX_MEMORY_ENTRIES
from graphconv.devices import Device, parse_device
from graphconv.errors import InvalidTypeError, InvalidValueError
from graphconv.graph import TensorDesc
from graphconv.graph.tensor import FULL_ALIGNMENT, Shape, compute_dense_strides
from graphconv.megengine.dtypes import AnyDType, Quantized, get_scale, get_storage_dtype, read_dtype
from graphconv.runtime.placement import Placement


@dataclass(frozen=True, slots=True, init=False)
class TensorLayout:
    """The shape, dtype and strides of a tensor. A layout with no axes marks an absent bias or z.

    Args:
        shape: The sizes, in the axis order of the operator's format.
        dtype: QuantizedS8, QuantizedS32, a name such as "Float16", or an array library's dtype.
        stride: The strides in elements. The default is row-major.

    Example:
        >>> layout = TensorLayout((8, 28, 28, 64), QuantizedS8(0.02))
    """

    shape: Shape
    dtype: AnyDType
    stride: Shape

    def __init__(
        self, shape: Iterable[int] = (), dtype: Any = "Float32", stride: Iterable[int] | None = None
    ) -> None:
        dtype = read_dtype(dtype)
        tensor = TensorDesc(shape, get_storage_dtype(dtype), stride)
        # Normalize the strides that have no effect, so that equivalent layouts compare equal.
        dense = compute_dense_strides(tensor.shape, range(tensor.ndim))
        axes = zip(tensor.shape, tensor.strides, dense, strict=True)
        stride = (actual if size > 1 and tensor.size else default for size, actual, default in axes)
        object.__setattr__(self, "shape", tensor.shape)
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "stride", tuple(stride))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def to_tensor_desc(self, address: int = 0) -> TensorDesc:
        """Return a descriptor with the storage dtype, and the alignment of `address`."""
        alignment = address & -address or FULL_ALIGNMENT
        return TensorDesc(
            self.shape, get_storage_dtype(self.dtype), self.stride, alignment
        ).canonical()


class TensorND:
    """A tensor argument of an operator.

    Args:
        array: A NumPy, CuPy or torch array, which is referenced and not copied.
        dtype: QuantizedS8 or QuantizedS32, to attach a scale to an int8 or int32 array.

    Example:
        >>> src = TensorND(np.ones((8, 28, 28, 64), np.int8), QuantizedS8(0.02))
    """

    __slots__ = ("_dtype", "_scale", "array")

    def __init__(self, array: Any, dtype: Any = None) -> None:
        self.array = array
        self._dtype = dtype if dtype is None else read_dtype(dtype)
        self._scale = self._dtype.scale if isinstance(self._dtype, Quantized) else None
        _to_tensor_layout(inspect_argument(array, "array")[0], self._dtype)

    @staticmethod
    def from_address(address: int, layout: TensorLayout, device: Any) -> "TensorND":
        """Return a tensor over raw memory, which the caller must keep alive.

        Args:
            address: The address of the first element, aligned to the element size.
            layout: The shape, dtype and strides.
            device: The device that owns the memory, such as "cuda:0" or "cpu".

        Example:
            >>> src = TensorND.from_address(pointer, TensorLayout((8, 64, 28, 28)), "cuda:0")
        """
        return RawTensor(address, layout, device)

    @property
    def layout(self) -> TensorLayout:
        return _to_tensor_layout(inspect_argument(self.array, "array")[0], self._dtype)

    @property
    def device(self) -> Device:
        return inspect_argument(self.array, "array")[0].get_device("array")

    def get_key_and_address(self) -> tuple[Hashable, int]:
        """Return a cheap cache key of everything that can affect a launch, and the address.

        The array is inspected on every call, because its owner may have replaced its storage.
        """
        array = self.array
        layout, address = get_inspector(type(array))(array)
        return (layout, self._scale), address

    def __repr__(self) -> str:
        return f"<TensorND {self.layout} on {self.device}>"


class RawTensor(TensorND):
    """A tensor that has an address but no array."""

    __slots__ = ("_device", "_key_and_address", "_layout")

    def __init__(self, address: int, layout: TensorLayout, device: Any) -> None:
        if not isinstance(layout, TensorLayout):
            raise InvalidTypeError(f"layout must be a TensorLayout, not {layout!r}")
        address, storage = (
            read_nonnegative_integer(address, "address"),
            get_storage_dtype(layout.dtype),
        )
        if address % storage.itemsize or (not address and layout.ndim and all(layout.shape)):
            raise InvalidValueError(
                f"address is {address:#x}, but {storage} values require a non-null address that "
                f"is a multiple of {storage.itemsize}"
            )
        self.array, self._layout, self._device = None, layout, parse_device(device)
        scale = isinstance(layout.dtype, Quantized) and get_scale(layout.dtype)
        key = self._device, layout.shape, layout.stride, storage, scale, address % FULL_ALIGNMENT
        self._key_and_address: tuple[Hashable, int] = key, address

    @property
    def layout(self) -> TensorLayout:
        return self._layout

    @property
    def device(self) -> Device:
        return self._device

    def get_key_and_address(self) -> tuple[Hashable, int]:
        return self._key_and_address


class Workspace(NamedTuple):
    """`size` bytes of scratch memory on the tensors' device. `raw_ptr` may have any alignment."""

    raw_ptr: int
    size: int


def get_placement(tensors: Mapping[str, TensorND], device: Device | None) -> Placement:
    """Return the backend and device of `tensors`, which must be on `device` unless it is None."""
    first_name = next(iter(tensors))
    owner, device = ("the operator", device) if device else (first_name, tensors[first_name].device)
    for name, tensor in tensors.items():
        if tensor.device is not device:
            raise InvalidValueError(f"{name} is on {tensor.device}, but {owner} is on {device}")
    layouts = get_array_layouts(tensors)
    return (
        Placement.from_layouts(layouts)
        if layouts
        else Placement(get_default_backend(device), device)
    )


def get_array_layouts(tensors: Mapping[str, TensorND]) -> dict[str, ArrayLayout]:
    """Return the layouts of the `tensors` that are arrays and not raw addresses."""
    return {
        name: inspect_argument(t.array, name)[0]
        for name, t in tensors.items()
        if t.array is not None
    }


def read_raw_workspace(workspace: Workspace) -> tuple[int, int]:
    """Return the usable size in bytes, which is 0 for a null pointer, and the address."""
    size = read_nonnegative_integer(workspace.size, "workspace.size")
    address = read_nonnegative_integer(workspace.raw_ptr, "workspace.raw_ptr")
    return size if address else 0, address


def get_workspace_size(workspace: Any, device: Device) -> int:
    """Validate a Workspace or an array for a call on `device`, and return its size in bytes."""
    if isinstance(workspace, Workspace):
        return read_raw_workspace(workspace)[0]
    layout, _ = inspect_argument(workspace, "workspace")
    if (actual := layout.get_device("workspace")) is not device:
        raise InvalidValueError(f"workspace is on {actual}, but the tensors are on {device}")
    if not layout.backend.is_contiguous(workspace):
        raise InvalidValueError("workspace must be contiguous")
    if layout.backend.is_read_only(layout):
        raise InvalidValueError("workspace is read-only")
    return int(workspace.nbytes)


def inspect_argument(array: Any, argument_name: str) -> tuple[ArrayLayout, int]:
    try:
        return inspect_array(array)
    except ForeignArrayError:
        raise InvalidTypeError(
            f"{argument_name} is a {type(array).__name__}; use a NumPy, CuPy or torch array, or "
            "pass its address to TensorND.from_address or Workspace"
        ) from None


def read_nonnegative_integer(value: Any, argument_name: str) -> int:
    """Validate an address, a size in bytes or a set of flags."""
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidTypeError(f"{argument_name} must be an integer, not {value!r}") from None
    if number < 0:
        raise InvalidValueError(f"{argument_name} is {number}, but must not be negative")
    return number


@lru_cache(maxsize=MAX_MEMORY_ENTRIES)
@disable_dynamo
def _to_tensor_layout(layout: ArrayLayout, dtype: AnyDType | None) -> TensorLayout:
    stored = layout.to_tensor_desc("array")
    if dtype is not None and get_storage_dtype(dtype) is not stored.dtype:
        raise InvalidTypeError(
            f"array has dtype {stored.dtype}, but {dtype} needs {get_storage_dtype(dtype)}"
        )
    return TensorLayout(stored.shape, dtype or stored.dtype, stored.strides)
