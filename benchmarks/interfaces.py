"""Time one layer through each interface against eager PyTorch, without a CUDA graph."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import graphconv
from benchmarks.accuracy import is_close
from benchmarks.environment import configure_torch, use_empty_cache
from benchmarks.report import format_table
from benchmarks.timing import TimedCall, make_host_timer, measure_seconds
from graphconv.megengine import ConvBiasForward, Param, TensorND

# Batch size, image size, input channels and output channels of a 3x3 layer with bias and ReLU.
_LAYERS = {"small": (3, 19, 48, 40), "large": (12, 75, 96, 160)}
_ROUND_COUNT = 7
_TOLERANCE = 4e-3


def make_inference_calls(x: Any, w: Any, bias: Any) -> Iterator[tuple[str, TimedCall]]:
    """Yield a labeled call per interface. All return the same NHWC result."""

    def run_eager() -> Any:
        y = torch.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), bias, 1, 1)
        return y.relu_().permute(0, 2, 3, 1)

    keywords: dict[str, Any] = {"padding": 1, "activation": "relu", "data_format": "NHWC"}
    function, out = partial(graphconv.conv2d, **keywords), run_eager()
    yield "PyTorch", run_eager
    yield "`conv2d` on torch", partial(function, x, w, bias)
    if x.is_cuda:
        import cupy

        yield "`conv2d` on CuPy", partial(function, *map(cupy.from_dlpack, (x, w, bias)))
    else:
        yield "`conv2d` on NumPy", partial(function, x.numpy(), w.numpy(), bias.numpy())
    plan = graphconv.plan(graphconv.conv_graph(x, w, bias, **keywords))
    yield "a `Plan` with `out=`", partial(plan, x, w, bias, out=out)

    operator = ConvBiasForward(Param(pad_h=1, pad_w=1, format="NHWC", nonline_mode="RELU"))
    src, filter, addend, dst = map(TensorND, (x, w, bias.view(1, 1, 1, -1), out))
    yield "MegEngine-style `exec`", lambda: operator.exec(src, filter, addend, None, dst) or out
    yield "the compile backend", torch.compile(run_eager, backend="graphconv", dynamic=False)
    for name, dtype in (("int8", torch.int8), ("float8", torch.float8_e4m3fn)):
        call = partial(function, x.to(dtype), w.to(dtype), bias, out_dtype=x.dtype)
        yield f"`conv2d` in {name}", call


def make_training_calls(
    x: Any, w: Any, bias: Any, activation: str
) -> Iterator[tuple[str, TimedCall]]:
    """Yield labeled calls that run the forward and backward pass and return the gradient of x."""
    x, w, bias = leaves = [
        t.detach().requires_grad_() for t in (x.movedim(3, 1), w.movedim(3, 1), bias)
    ]
    function = getattr(torch.nn.functional, activation)
    forwards = {
        "PyTorch": lambda: function(torch.conv2d(x, w, bias, 1, 1)),
        "`conv2d`": lambda: graphconv.conv2d(x, w, bias, 1, 1, activation=activation),
    }
    dy = forwards["PyTorch"]().detach().sign()

    @torch.enable_grad()
    def run_step(forward: TimedCall) -> Any:
        return torch.autograd.grad(forward(), leaves, dy)[0]

    for name, forward in forwards.items():
        yield f"{name} with gradients, {activation}", partial(run_step, forward)


def measure_layer(sizes: tuple[int, ...], device: str) -> dict[str, float]:
    """Return the median seconds per call of each interface."""
    batch, image_size, channels, output_channels = sizes
    shapes = (
        (batch, image_size, image_size, channels),
        (output_channels, 3, 3, channels),
        (output_channels,),
    )
    dtype = torch.float32 if device == "cpu" else torch.float16
    # Every dtype represents small integers exactly.
    operands = [torch.randint(-4, 5, shape, device=device).to(dtype) for shape in shapes]
    timers = {}
    training_calls = (make_training_calls(*operands, name) for name in ("relu", "silu"))
    for calls in (make_inference_calls(*operands), *training_calls):
        expected = None
        for name, call in calls:
            actual = torch.from_dlpack(call()).float().clone()
            expected = actual if expected is None else expected
            if not is_close(actual, expected, _TOLERANCE):
                raise SystemExit(f"{name} differs from PyTorch by more than {_TOLERANCE}")
            timers[name] = make_host_timer(call)
    return measure_seconds(timers, _ROUND_COUNT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    device = parser.parse_args().device
    torch.set_grad_enabled(False)
    # Waking autograd's thread takes longer than a layer, but a network does it only once.
    torch.autograd.set_multithreading_enabled(False)
    configure_torch(cudnn_benchmark=True)
    with use_empty_cache():
        columns = [measure_layer(sizes, device) for sizes in _LAYERS.values()]
    rows = [(name, *(f"{times[name] * 1e6:,.1f}" for times in columns)) for name in columns[0]]
    print(format_table(("µs per call", *_LAYERS), rows))


if __name__ == "__main__":
    main()
