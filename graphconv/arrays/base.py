"""The interface that graphconv requires of an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from graphconv.devices import Device
from graphconv.errors import InvalidTypeError, InvalidValueError
from graphconv.graph import DType, TensorDesc
from graphconv.graph.tensor import FULL_ALIGNMENT

# The fields of Layout as a plain tuple, which a warm call constructs several times faster.
LayoutKey = tuple[Any, ...]
# Takes the output arrays of a call, and raises if the call is not allowed in the current state.
AccessCheck = Callable[[Sequence[Any]], None]
# Returns the arrays' addresses, or None unless the arrays are known to have the guarded layouts.
TensorGuard = Callable[[Sequence[Any]], list[int] | None]

WORKSPACE_ALIGNMENT = 256


class NoStorageError(InvalidTypeError):
    """An array has no storage of its own, although its library's operators may still support it."""


class ArrayLayout(NamedTuple):
    """Every property of an array that can affect a call, in its backend's own representation.

    Attributes:
        location: The backend's identifier of the device. NumPy has only one device, and stores
            the array's type instead.
        misalignment: The address modulo 16.
        flags: Backend-specific state, such as `requires_grad` or being read-only.
    """

    backend: "ArrayBackend"
    location: Any
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: Any
    misalignment: int
    flags: Any

    def get_device(self, argument: str) -> Device:
        """Return the array's device. `argument` names the array in errors."""
        return self.backend.get_device(self, argument)

    def to_tensor_desc(self, argument: str, advice: str | None = None) -> TensorDesc:
        """Return the array's descriptor, as `ArrayBackend.to_tensor_desc` does."""
        return self.backend.to_tensor_desc(self, argument, advice)


class ArrayBackend(ABC):
    """An adapter for NumPy, CuPy or torch. A `device` argument must be the current device."""

    name: str
    strides_in_bytes = True

    @abstractmethod
    def inspect_array(self, array: Any) -> tuple[LayoutKey, int]:
        """Return the array's layout and the address of its first element."""

    @abstractmethod
    def get_device(self, layout: ArrayLayout, argument: str) -> Device: ...

    @abstractmethod
    def make_allocator(self, tensor: TensorDesc, device: Device) -> Callable[[], tuple[Any, int]]:
        """Return a function that allocates an array like the dense `tensor`, with its address."""

    @abstractmethod
    def allocate_scratch(self, nbytes: int, device: Device, stream: int) -> tuple[Any, int]:
        """Return (owner, address) of new memory. The owner may be released after the launch."""

    def make_tensor_guard(self, arrays: Sequence[Any]) -> TensorGuard | None:
        """Return a test for the layouts of `arrays` that is faster than inspection, or None."""
        return None

    def to_tensor_desc(
        self, layout: ArrayLayout, argument: str, advice: str | None = None
    ) -> TensorDesc:
        """Convert `layout` to a descriptor. `advice` ends the error for an unsupported dtype."""
        shape, strides, misalignment = layout.shape, layout.strides, layout.misalignment
        dtype = DType.from_dtype_like(layout.dtype, argument, advice)
        if misalignment % dtype.itemsize and self.get_device(layout, argument).is_gpu:
            raise InvalidValueError(
                f"the address of {argument} is not a multiple of its element size, "
                f"{dtype.itemsize} bytes, which the GPU requires"
            )
        if self.strides_in_bytes:
            if any(s % dtype.itemsize for s, size in zip(strides, shape, strict=True) if size > 1):
                raise InvalidValueError(
                    f"{argument} has strides of {strides} bytes, which are not multiples of its "
                    f"element size, {dtype.itemsize} bytes; pass a copy"
                )
            strides = [stride // dtype.itemsize for stride in strides]
        return TensorDesc(shape, dtype, strides, misalignment & -misalignment or FULL_ALIGNMENT)

    def is_contiguous(self, array: Any) -> bool:
        """Return whether the array is dense and row-major."""
        return bool(array.flags.c_contiguous)

    def get_current_stream(self, device: Device) -> int:
        """Return the handle of the caller's current stream."""
        return 0

    def make_stream_current(self, stream: int, device: Device) -> AbstractContextManager[Any]:
        """Return a context in which `stream` is current, so allocations are ordered on it."""
        return nullcontext()

    def requires_grad(self, layout: ArrayLayout) -> bool:
        return False

    def is_read_only(self, layout: ArrayLayout) -> bool:
        return False

    def make_access_check(
        self, layouts: Mapping[str, ArrayLayout], output_names: Collection[str], flops: int = 0
    ) -> AccessCheck | None:
        """Reject the arrays that a call can never access, and return the per-call check, if any.

        Args:
            layouts: The call's arrays, by name.
            output_names: The names of the tensors that the call writes.
            flops: The FLOP count of one call, for the backend's FLOP counter.
        """
        for name, layout in layouts.items():
            if name in output_names and self.is_read_only(layout):
                raise InvalidValueError(f"{name} is read-only")
        return None

    def convert_memory_error(self, cause: MemoryError) -> Exception:
        """Return the library's own out-of-memory exception for `cause`."""
        return cause

    def __reduce__(self) -> str:
        """Pickle by reference: each backend is a singleton, and a module global of this name."""
        return self.name.upper()

    def __repr__(self) -> str:
        return self.name
