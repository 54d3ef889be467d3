"""Benchmarking of workloads against the roofline time and PyTorch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from graphconv.cache.keys import PlanKey
from graphconv.devices import Device
from graphconv.errors import describe_failure
from graphconv.options import Options
from graphconv.planning.environment import get_environment
from graphconv.workloads.roofline import (
    compute_roofline,
    measure_bandwidth,
    measure_gemm_throughput,
)
from graphconv.workloads.summary import summarize_problem
from graphconv.workloads.timing import time_plan
from graphconv.workloads.workload import Workload

# Returns the seconds per call, or None if the baseline does not support the problem.
type BaselineTimer = Callable[[PlanKey], float | None]


@dataclass(frozen=True, slots=True)
class LayerMeasurement:
    """The times of one workload, in seconds per call. The fields are keys of `bench --json`.

    Attributes:
        winner: The name of the selected candidate.
        floor_seconds: The roofline time.
        bound: What limits the roofline time: "compute", "memory" or "launch".
        pytorch_seconds: None if PyTorch was not timed or has no equivalent convolution.
    """

    name: str
    problem: str
    count: int
    winner: str
    seconds: float
    floor_seconds: float
    bound: str
    pytorch_seconds: float | None


@dataclass(slots=True)
class BenchmarkReport:
    """The measurements on one device, and the peak throughputs behind their roofline times."""

    environment: dict[str, str]
    options: Options
    bytes_per_second: float
    operations_per_second: dict[str, float] = field(default_factory=dict)
    layers: list[LayerMeasurement] = field(default_factory=list)
    failures: list[dict[str, str]] = field(default_factory=list)

    @property
    def total(self) -> LayerMeasurement:
        """The sum over all layers, each weighted by its count."""
        rows = self.layers
        seconds = sum(row.count * row.seconds for row in rows)
        roofline_seconds = sum(row.count * row.floor_seconds for row in rows)
        pytorch_times = [row.count * row.pytorch_seconds for row in rows if row.pytorch_seconds]
        pytorch_seconds = sum(pytorch_times) if len(pytorch_times) == len(rows) else None
        description = "each layer times its count"
        if self.failures:
            description += f", excluding {len(self.failures)} that failed"
        return LayerMeasurement(
            "total", description, 1, "", seconds, roofline_seconds, "", pytorch_seconds
        )


def find_pytorch_timer(device: Device) -> BaselineTimer | None:
    """Return the PyTorch timer, or None if PyTorch is missing or cannot use `device`."""
    try:
        from graphconv.workloads import pytorch
    except ImportError:
        return None
    return pytorch.time_pytorch if pytorch.supports_device(device) else None


def measure_workloads(
    workloads: Iterable[Workload],
    device: Device,
    options: Options,
    time_pytorch: BaselineTimer | None,
) -> BenchmarkReport:
    """Time each workload on `device`. Failures are added to the report instead of raised."""
    report = BenchmarkReport(get_environment(device), options, measure_bandwidth(device))
    for workload in workloads:
        key = PlanKey.from_options(workload.problem, device, workload.resolve_options(options))
        try:
            candidate_name, seconds = time_plan(key, options)
            roofline_seconds, bound = compute_roofline(key)
            pytorch_seconds = time_pytorch(key) if time_pytorch else None
        except Exception as cause:  # One failure must not abort the remaining workloads.
            report.failures.append({"name": workload.name, "error": describe_failure(cause)})
            continue
        identity = workload.name, summarize_problem(key.problem), workload.count
        report.layers.append(
            LayerMeasurement(
                *identity, candidate_name, seconds, roofline_seconds, bound, pytorch_seconds
            )
        )
        dtype = key.problem.dtype
        throughput = measure_gemm_throughput(device, dtype, key.allow_tf32)
        report.operations_per_second["tf32" if key.allow_tf32 else dtype] = throughput
    return report
