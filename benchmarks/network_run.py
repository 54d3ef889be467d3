"""Compiling and timing one configuration of `benchmarks.networks`."""

import copy
import re
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

import graphconv
from benchmarks import internals
from benchmarks.environment import configure_torch
from benchmarks.report import ResultRow
from benchmarks.timing import (
    TimedCall,
    make_host_timer,
    measure_median,
    measure_seconds,
    synchronize_gpu,
)
from graphconv.torch import Fusion, fusions

type ModelStep = Callable[[], Tensor]

_CALLED_ROUND_COUNT, _REPLAYED_ROUND_COUNT, _MIN_STEPS_PER_ROUND = 7, 9, 3
# Roughly a GPU's ratio of compute throughput to memory bandwidth.
_FLOPS_PER_BYTE = 200

# A kernel's category is that of the first matching pattern. graphconv's kernels keep their names.
_KERNEL_CATEGORIES = {
    "triton_poi": "Inductor pointwise",
    "triton_(red|per)": "Inductor reduction",
    "cudnn|cask|fprop|implicit_gemm|(xmma|cutlass).*[dw]grad|nchw|nhwc": "cuDNN",
    "nvjet|cublas|cutlass|xmma|gemv|splitK": "cuBLAS",
    "at::native": "ATen",
}


def measure_configuration(
    name: str, batch: int, backend: str, arguments: Namespace, wait_for_device: Callable[[], float]
) -> Iterator[ResultRow]:
    """Yield the configuration's row, and eager PyTorch's too if `backend` is Inductor.

    `wait_for_device` releases the device, blocks until this process has exclusive use of it, and
    returns the tuning budget in seconds.
    """
    training, start = arguments.mode == "training", time.monotonic()
    if arguments.device != "cpu":
        # The default stream cannot be captured, and autograd records the streams that it has used.
        torch.cuda.set_stream(torch.cuda.Stream())
    configure_torch(cudnn_benchmark=False)  # The reference output is not timed.
    model, images, reference = make_case(name, batch, arguments)
    eager_model = copy.deepcopy(model)
    notes: list[str] = []
    torch._inductor.config.freezing = not training
    torch._functorch.config.force_non_lazy_backward_lowering = True
    configure_torch(cudnn_benchmark=True)

    def compile_graph(module: Any, inputs: Any) -> Any:
        with fusions() if backend == "graphconv" else nullcontext([]) as found_fusions:
            compiled = torch._dynamo.lookup_backend(backend)(module, inputs)
        return partial(call_compiled, compiled, found_fusions)

    def call_compiled(compiled: Any, found_fusions: list[Fusion], *inputs: Any) -> Any:
        """The first call autotunes kernels, so it waits for exclusive use of the device."""
        if not notes:
            graphs = prepare_graphs(found_fusions, arguments)
            notes.append(f"compiled in {time.monotonic() - start:.0f} s")
            notes.extend(tune_graphs(graphs, arguments, wait_for_device()))
        return compiled(*inputs)

    models = {backend: torch.compile(model, backend=compile_graph, fullgraph=True)}
    models |= {"eager": eager_model} if backend == "inductor" else {}
    steps = {label: make_step(module, images, training) for label, module in models.items()}
    errors = {label: (step().float() - reference).norm().item() for label, step in steps.items()}
    timers = {label: make_host_timer(step, _MIN_STEPS_PER_ROUND) for label, step in steps.items()}
    called_seconds = measure_seconds(timers, _CALLED_ROUND_COUNT, wait_for_device=wait_for_device)
    wait_for_device()
    for label, step in steps.items():
        replay = capture_step(step) if images.is_cuda else step
        row = {
            "backend": label,
            "error": errors[label] / reference.norm().item(),
            "called": called_seconds[label] * 1e3,
            "replayed": measure_median(make_host_timer(replay), _REPLAYED_ROUND_COUNT) * 1e3,
        }
        row |= {"note": ", ".join(notes)} if label == backend else {}
        if arguments.profile and label == "graphconv":
            row["profile"] = profile_kernels(replay)
        yield row


def make_case(name: str, batch: int, arguments: Namespace) -> tuple[nn.Module, Tensor, Tensor]:
    """Return the model, its input, and its reference output in float32 without TF32."""
    torch.manual_seed(0)
    with torch.device(arguments.device):
        model = torchvision.models.get_model(name)
        images = torch.randn(max(batch, 8), 3, arguments.size, arguments.size)
    # With the default initialization, some models' activations vanish, which hides errors.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
        if hasattr(module, "layer_scale"):
            nn.init.constant_(module.layer_scale, 0.1)
    with torch.no_grad():
        model(images)
        model.train(training := arguments.mode == "training")
        for module in model.modules():
            if isinstance(module, nn.Dropout | torchvision.ops.StochasticDepth):
                module.eval()  # Eager and compiled code would draw different random numbers.
        reference = model(images[:batch])
    dtype = torch.float32 if training else torch.float16
    conversion = {"dtype": dtype, "memory_format": torch.channels_last}
    return model.to(**conversion), images[:batch].to(**conversion), reference


def make_step(model: nn.Module, images: Tensor, training: bool) -> ModelStep:
    if not training:
        return torch.no_grad()(partial(model, images))
    labels = torch.arange(len(images), device=images.device) % 1000
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, fused=True)

    def run_step() -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(images.device.type, torch.bfloat16, cache_enabled=False):
            logits = model(images)
        nn.functional.cross_entropy(logits.float(), labels).backward()
        optimizer.step()
        return logits.detach()

    return run_step


def prepare_graphs(found_fusions: list[Fusion], arguments: Namespace) -> list[graphconv.Graph]:
    """Do all planning that needs no timing. Return the distinct graphs, most expensive first."""
    costs: dict[graphconv.Graph, float] = defaultdict(float)
    for fusion in found_fusions:
        problem = fusion.graph.problem
        costs[fusion.graph] += problem.nbytes + problem.flops / _FLOPS_PER_BYTE
    graphs = sorted(costs, key=costs.__getitem__)[::-1]
    options = graphconv.Options(tune=arguments.tune)
    for graph in graphs:
        graphconv.plan(graph, device=arguments.device)
    for graph in graphs:
        internals.start_compilation(graph.problem, options, arguments.device)
    synchronize_gpu()
    return graphs


def tune_graphs(graphs: list[graphconv.Graph], arguments: Namespace, seconds: float) -> list[str]:
    """Tune for `seconds` and return notes. The remaining graphs keep their heuristic choice."""
    if not graphs or arguments.tune == "heuristic":
        return []
    deadline, tuned_count = time.monotonic() + seconds, 0
    while tuned_count < len(graphs) and time.monotonic() < deadline:
        graphconv.plan(
            graphs[tuned_count], graphconv.Options(tune=arguments.tune), arguments.device
        )
        tuned_count += 1
    return [f"tuned {tuned_count} of {len(graphs)} problems"]


def capture_step(step: ModelStep) -> TimedCall:
    """Warm `step` up, capture it in a CUDA graph, and return the replay function."""
    step()
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
        step()
    return graph.replay


def profile_kernels(replay: TimedCall) -> list[tuple[str, int, float]]:
    """Return each kernel category's launch count and microseconds in one step, slowest first."""
    with torch.profiler.profile() as profiler:
        replay()
        synchronize_gpu()
    durations = defaultdict(list)
    for event in profiler.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            matches = (
                name
                for pattern, name in _KERNEL_CATEGORIES.items()
                if re.search(pattern, event.name)
            )
            durations[next(matches, event.name[:60])].append(event.time_range.elapsed_us())
    totals = [(name, len(us), sum(us)) for name, us in durations.items()]
    return sorted(totals, key=lambda total: -total[2])
