"""Measure the host time per call, on a layer too small to keep the GPU busy."""

from typing import Any

import cupy
import torch

import graphconv
from benchmarks.environment import use_empty_cache
from benchmarks.timing import TimedCall, make_host_timer, measure_seconds

_ROUND_COUNT = 15


def measure_microseconds(*calls: TimedCall) -> list[float]:
    """Return the median time of each of `calls`, in order."""
    timers = {str(index): make_host_timer(call) for index, call in enumerate(calls)}
    return [seconds * 1e6 for seconds in measure_seconds(timers, _ROUND_COUNT).values()]


def main() -> None:
    x, residual, w = (
        torch.randn(shape, device="cuda").half().contiguous(memory_format=torch.channels_last)
        for shape in ((1, 32, 8, 8), (1, 32, 8, 8), (32, 32, 3, 3))
    )
    bias, conv_arguments = torch.randn(32, device="cuda").half(), ((1, 1), (1, 1), (1, 1), 1)
    tensors = (x, w, bias, residual, torch.empty_like(x))
    separate, fused, *graphconv_times = measure_microseconds(
        lambda: torch.conv2d(x, w, bias, 1, 1).add_(residual).relu_(),
        lambda: torch.cudnn_convolution_add_relu(x, w, residual, 1, bias, *conv_arguments),
        *_make_graphconv_calls(*tensors),
        *_make_graphconv_calls(*map(cupy.from_dlpack, tensors)),
    )
    print(f"{torch.cuda.get_device_name()}, microseconds per call")
    print(f"PyTorch: separate calls {separate:.1f}, cudnn_convolution_add_relu {fused:.1f}")
    for name, (function, plan) in (("torch", graphconv_times[:2]), ("CuPy", graphconv_times[2:])):
        print(
            f"{name}: conv2d {function:.1f} ({function / separate:.2f} of the separate calls), "
            f"Plan with out= {plan:.1f} ({plan / fused:.2f} of the fused call)"
        )


def _make_graphconv_calls(
    x: Any, w: Any, bias: Any, z: Any, out: Any
) -> tuple[TimedCall, TimedCall]:
    plan = graphconv.plan(graphconv.conv_graph(x, w, bias, 1, 1, residual=z, activation="relu"))
    return (
        lambda: graphconv.conv2d(x, w, bias, 1, 1, residual=z, activation="relu"),
        lambda: plan(x, w, bias, z, out=out),
    )


if __name__ == "__main__":
    with use_empty_cache():
        main()
