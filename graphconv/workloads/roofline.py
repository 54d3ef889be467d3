"""The roofline time of a problem, from the device's measured peak throughput and bandwidth."""

import math
from functools import cache
from typing import NamedTuple

from graphconv.arrays import get_default_backend
from graphconv.cache.keys import PlanKey
from graphconv.devices import Device
from graphconv.graph import ConvDesc, ConvKind, DType, TensorDesc
from graphconv.options import Options
from graphconv.validation.buffers import Arena
from graphconv.workloads.layers import Layer, MemoryFormat
from graphconv.workloads.timing import time_plan

# The minimum duration of a kernel, even inside a CUDA graph.
_LAUNCH_SECONDS = 1.5e-6


class RooflineTime(NamedTuple):
    """A lower bound on the run time. `bound` is its cause: "compute", "memory" or "launch"."""

    seconds: float
    bound: str


def compute_roofline(key: PlanKey) -> RooflineTime:
    problem, nbytes = key.problem, float(key.problem.nbytes)
    if problem.kind is not ConvKind.DGRAD:
        # A stride larger than the filter leaves part of x unread.
        read_fraction = math.prod(min(axis.taps / axis.stride, 1) for axis in problem.axes)
        nbytes -= (1 - read_fraction) * problem.x.nbytes
    throughput = measure_gemm_throughput(key.device, problem.dtype, key.allow_tf32)
    return max(
        RooflineTime(problem.flops / throughput, "compute"),
        RooflineTime(nbytes / measure_bandwidth(key.device), "memory"),
        RooflineTime(_LAUNCH_SECONDS, "launch"),
    )


@cache
def measure_gemm_throughput(device: Device, dtype: DType, allow_tf32: bool) -> float:
    """Return the operations per second of a large GEMM, run as a 1x1 convolution."""
    image_size, channels = (128, 4096) if device.is_gpu else (32, 512)
    shapes = (1, channels, image_size, image_size), (channels, channels, 1, 1)
    x, w = (
        TensorDesc.dense(shape, dtype, MemoryFormat.CHANNELS_LAST.get_axis_order(4))
        for shape in shapes
    )
    problem = Layer(x, w, ConvDesc()).build_problem()
    options = Options(allow_tf32=allow_tf32, tune="quick")
    _, seconds = time_plan(PlanKey.from_options(problem, device, options), options)
    return problem.flops / seconds


@cache
def measure_bandwidth(device: Device) -> float:
    """Return the bytes per second of a copy or fill that is far larger than any cache."""
    nbytes = max(8 * device.l2_bytes, 128 << 20)
    backend = get_default_backend(device)
    with (
        device.as_current(),
        Arena(backend, device, stream := backend.get_current_stream(device)) as arena,
    ):
        source, destination = (arena.allocate_workspace(nbytes).address for _ in range(2))
        device.fill_memory(source, 1, nbytes, stream)
        device.synchronize_stream(stream)
        copy_times = device.time_function(
            lambda _, timed_stream: device.copy_memory(destination, source, nbytes, timed_stream),
            2,
            3,
        )
        fill_times = device.time_function(
            lambda _, timed_stream: device.fill_memory(destination, 1, nbytes, timed_stream), 2, 3
        )
    return max(2 * nbytes / min(copy_times), nbytes / min(fill_times))
