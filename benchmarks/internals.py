"""The benchmarks' access to graphconv's planner and devices, which are not public."""

from graphconv import Options
from graphconv.arrays import get_default_backend
from graphconv.cache.keys import PlanKey
from graphconv.devices import Device, parse_device
from graphconv.graph import Problem
from graphconv.graph.tensor import compute_dense_strides, get_channels_last_order
from graphconv.planning.planner import PLANNER
from graphconv.workloads.roofline import compute_roofline


def get_device(name: str = "cuda") -> Device:
    return parse_device(name)


def get_l2_bytes() -> int:
    return get_device().l2_bytes


def start_compilation(problem: Problem, options: Options, device_name: str = "cuda") -> None:
    """Start, in the background, the compilations that planning `problem` will need."""
    PLANNER.start_compilations(
        PlanKey.from_options(problem, get_device(device_name), options), options
    )


def select_candidate(problem: Problem, options: Options) -> str:
    """Plan `problem` on the GPU, or load its plan, and return the selected candidate's name."""
    device = get_device()
    key = PlanKey.from_options(problem, device, options)
    return PLANNER.get_selection(key, options, get_default_backend(device)).record.winner


def estimate_roofline_seconds(problem: Problem, options: Options) -> float:
    return compute_roofline(PlanKey.from_options(problem, get_device(), options)).seconds


def compute_channels_last_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return compute_dense_strides(
        shape, get_channels_last_order(len(shape)) if len(shape) > 1 else (0,)
    )
