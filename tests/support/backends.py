"""Copying of NumPy arrays into each array library, preserving their strides and misalignment.

Only bytes are copied, so every dtype works and no kernel is compiled.
"""

from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

from tests.support.layouts import POISON_BYTE, get_numpy_dtype

# Poison bytes on either side of an array, so that an out-of-bounds read returns NaN.
_MARGIN_BYTES = 256


class Backend:
    """An array library on one device. This base class is NumPy."""

    name, device, has_negative_strides = "numpy", "cpu", True

    @property
    def is_gpu(self):
        return self.device != "cpu"

    def from_numpy(self, array):
        """Return a copy of a NumPy array, with poison bytes in the gaps between its elements."""
        low, high = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        start = _MARGIN_BYTES + low % 16
        memory = np.full((start + high - low) // 16 * 16 + _MARGIN_BYTES, POISON_BYTE, np.uint8)
        offset = start + array.ctypes.data - low
        strides = array.strides if array.size else (0,) * array.ndim
        as_bits = array.view(f"u{array.itemsize}")
        np.ndarray(array.shape, as_bits.dtype, memory, offset, strides)[...] = as_bits
        return self._make_view(
            self._copy_to_device(memory), array.shape, array.dtype, offset, strides
        )

    def to_numpy(self, array):
        """Wait for the current stream, and return a NumPy copy with the same strides.

        Its `base` contains the bytes from its lowest address to its highest.
        """
        shape, strides = tuple(array.shape), self._get_byte_strides(array)
        dtype = get_numpy_dtype(str(array.dtype).removeprefix("torch."))
        if 0 in shape:
            return np.empty(shape, dtype)
        spans = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        origin_offset = -sum(min(span, 0) for span in spans)
        memory = self._copy_to_host(array, origin_offset, sum(map(abs, spans)) + dtype.itemsize)
        return np.ndarray(shape, dtype, np.array(memory), origin_offset, strides)

    def to_bytes(self, array):
        return self.to_numpy(array).tobytes()

    def allocate_bytes(self, nbytes):
        """Return a byte array with the 256-byte alignment of a workspace."""
        memory = self._copy_to_device(np.zeros(nbytes + 256, np.uint8))
        return memory[-self.get_address(memory) % 256 :][:nbytes]

    def get_address(self, array):
        return array.ctypes.data

    def get_allocated_bytes(self):
        """Return the GPU memory that this library's live arrays occupy."""
        return 0

    @contextmanager
    def enter_new_stream(self):
        """Make a new non-blocking stream current, and synchronize it on exit."""
        yield None

    def _copy_to_device(self, memory):
        return memory

    def _make_view(self, memory, shape, dtype, offset, strides):
        return np.ndarray(shape, dtype, memory, offset, strides)

    def _get_byte_strides(self, array):
        return array.strides

    def _copy_to_host(self, array, origin_offset, nbytes):
        lowest = array[tuple(slice(-1, None) if s < 0 else slice(1) for s in array.strides)]
        first_bytes = lowest.reshape(1).view(np.uint8)
        return np.lib.stride_tricks.as_strided(first_bytes, (nbytes,), (1,))

    def __repr__(self):
        return self.name


class TorchBackend(Backend):
    has_negative_strides = False

    def __init__(self, device):
        self.name, self.device = f"torch_{device}", device
        self.module = pytest.importorskip("torch")
        if self.is_gpu and not self.module.cuda.is_available():
            pytest.skip("this build of torch cannot use the GPU")

    def get_address(self, array):
        return array.data_ptr()

    @contextmanager
    def enter_new_stream(self):
        if not self.is_gpu:
            yield None
            return
        stream = self.module.cuda.Stream()
        with self.module.cuda.stream(stream):
            yield stream
        stream.synchronize()

    def capture_graph(self, function):
        """Capture `function()` in a CUDA graph. Return its result and a replay function."""
        graph = self.module.cuda.CUDAGraph()
        with self.module.cuda.graph(graph):
            result = function()
        return result, graph.replay

    def get_allocated_bytes(self):
        return self.module.cuda.memory_allocated() if self.is_gpu else 0

    @contextmanager
    def set_memory_quota(self, available_bytes):
        """Limit the allocator's growth to `available_bytes`. Yield its out-of-memory error."""
        cuda = self.module.cuda
        cuda.empty_cache()
        total_bytes = cuda.mem_get_info()[1]
        cuda.set_per_process_memory_fraction(
            (cuda.memory_reserved() + available_bytes) / total_bytes
        )
        try:
            yield self.module.OutOfMemoryError
        finally:
            cuda.set_per_process_memory_fraction(1.0)

    def _copy_to_device(self, memory):
        return self.module.from_numpy(memory).to(self.device)

    def _make_view(self, memory, shape, dtype, offset, strides):
        elements = memory.view(getattr(self.module, dtype.name))
        element_strides = [stride // dtype.itemsize for stride in strides]
        return elements.as_strided(shape, element_strides, offset // dtype.itemsize)

    def _get_byte_strides(self, array):
        return tuple(step * array.element_size() for step in array.stride())

    def _copy_to_host(self, array, origin_offset, nbytes):
        flat = array.detach().as_strided((nbytes // array.element_size(),), (1,))
        return flat.view(self.module.uint8).cpu().numpy()


class CuPyBackend(Backend):
    name, device = "cupy", "cuda"

    def __init__(self):
        self.module = pytest.importorskip("cupy")

    def get_address(self, array):
        return array.data.ptr

    @contextmanager
    def enter_new_stream(self):
        with self.module.cuda.Stream(non_blocking=True) as stream:
            yield stream
        stream.synchronize()

    def capture_graph(self, function):
        """Capture `function()` in a CUDA graph. Return its result and a replay function."""
        self.module.cuda.get_current_stream().synchronize()
        with self.enter_new_stream() as stream:
            stream.begin_capture()
            try:
                result = function()
            finally:
                graph = stream.end_capture()
        return result, graph.launch

    def get_allocated_bytes(self):
        return self.module.get_default_memory_pool().used_bytes()

    @contextmanager
    def set_memory_quota(self, available_bytes):
        """Limit the allocator's growth to `available_bytes`. Yield its out-of-memory error."""
        pool = self.module.get_default_memory_pool()
        pool.free_all_blocks()
        pool.set_limit(pool.total_bytes() + available_bytes)
        try:
            yield self.module.cuda.memory.OutOfMemoryError
        finally:
            pool.set_limit(0)

    def _copy_to_device(self, memory):
        array = self.module.empty(memory.shape, np.uint8)
        array.set(memory)
        self.module.cuda.get_current_stream().synchronize()
        return array

    def _make_view(self, memory, shape, dtype, offset, strides):
        return self.module.ndarray(shape, dtype, memory.data + offset, strides)

    def _copy_to_host(self, array, origin_offset, nbytes):
        return self.module.ndarray((nbytes,), np.uint8, array.data - origin_offset).get()


_FACTORIES = {
    "numpy": Backend,
    "torch_cpu": lambda: TorchBackend("cpu"),
    "cupy": CuPyBackend,
    "torch_cuda": lambda: TorchBackend("cuda"),
}


@cache
def load_backend(name):
    """Return the backend `name`, or skip the test if its library is not installed."""
    return _FACTORIES[name]()


def _make_parameters(*names, large=False):
    marks = [pytest.mark.gpu] + [pytest.mark.large] * large
    return [pytest.param(n, marks=marks if n in ("cupy", "torch_cuda") else ()) for n in names]


def run_on(*names, large=False):
    """Return a mark that limits the `backend` fixture to `names`. `large` marks the GPU ones."""
    return pytest.mark.parametrize("backend", _make_parameters(*names, large=large), indirect=True)


ALL_BACKENDS = _make_parameters(*_FACTORIES)
on_each_device = run_on("numpy", "cupy")
on_gpu = run_on("cupy", "torch_cuda")
on_torch = run_on("torch_cpu", "torch_cuda")


class DLPackOnlyArray:
    """An array that graphconv can access only through DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()
