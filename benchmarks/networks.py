"""Whole torchvision models under torch.compile: graphconv's backend against the default one.

    python -m benchmarks.networks [--mode training] [--models resnet50] [--batches 32] [--profile]

Inference is in float16 with freezing; training is a forward pass, a backward pass and an SGD
update under bfloat16 autocast. Both are channels-last, and are timed with and without a CUDA graph.
The configurations compile concurrently, one process each, and then share the GPU in round-robin
time slices.
"""

import argparse
import itertools
import multiprocessing
import os
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from statistics import geometric_mean
from typing import Any, NamedTuple

from benchmarks import result_file
from benchmarks.report import ResultRow

MODELS = ("resnet50", "mobilenet_v2", "efficientnet_b0", "convnext_tiny")
DEFAULTS = {
    "inference": {"models": MODELS, "batches": (32, 1), "seconds": 160},
    "training": {"models": ("resnet50", "convnext_tiny"), "batches": (32,), "seconds": 115},
}
# The duration of a time slice without tuning.
_SLICE_SECONDS = 2.5
# The compilation timeout, as a multiple of `--seconds`.
_COMPILE_TIMEOUT_FACTOR = 2
_TIME_FIELDS = ("replayed", "called")


class Configuration(NamedTuple):
    model: str
    batch: int
    backend: str


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--mode", choices=DEFAULTS, default="inference")
    add("--models", nargs="+", help="names from torchvision.models")
    add("--batches", nargs="+", type=int)
    add("--backends", nargs="+", default=["inductor", "graphconv"])
    add("--tune", choices=["heuristic", "quick", "full"], default="quick")
    add("--seconds", type=float, help="the time budget; tuning stops early to meet it")
    add("--size", type=int, default=224, help="the images' height and width")
    add("--device", default="cuda", help="cpu only shows that the benchmark works")
    add("--profile", action="store_true", help="print the time by kernel category")
    result_file.add_argument(parser)
    arguments = parser.parse_args()
    for name, value in DEFAULTS[arguments.mode].items():
        setattr(arguments, name, getattr(arguments, name) or value)
    return arguments


def run_worker(
    configuration: Configuration, arguments: argparse.Namespace, pipe: Connection
) -> None:
    """Send "ready" before each time slice (the first may tune), then the rows, then "done"."""
    from benchmarks.network_run import measure_configuration

    def wait_for_device() -> float:
        pipe.send("ready")
        return pipe.recv()

    for row in measure_configuration(*configuration, arguments, wait_for_device):
        pipe.send({"model": configuration.model, "batch": configuration.batch} | row)
    pipe.send("done")


class Worker:
    """A configuration's process. If it crashes or hangs, only its own rows are lost."""

    def __init__(self, configuration: Configuration, arguments: argparse.Namespace) -> None:
        context = multiprocessing.get_context("spawn")
        self.configuration = configuration
        self._pipe, child_pipe = context.Pipe()
        self.process = context.Process(
            target=run_worker, args=(configuration, arguments, child_pipe)
        )
        self.process.start()
        child_pipe.close()

    def receive_message(self, deadline: float) -> Any:
        """Return the next message, or None if the process has exited or missed `deadline`."""
        with suppress(EOFError, OSError):
            if self._pipe.poll(max(deadline - time.monotonic(), 0)):
                return self._pipe.recv()
        print(*self.configuration, "failed or timed out", flush=True)
        self.process.kill()
        return None

    def run_time_slice(self, tuning_seconds: float, deadline: float, rows: list[ResultRow]) -> bool:
        """Append the results to `rows`, and return whether the worker needs another time slice."""
        with suppress(OSError):
            self._pipe.send(tuning_seconds)
        while isinstance(message := self.receive_message(deadline), dict):
            print(format_row(message), flush=True)
            rows.append(message)
        return bool(message == "ready")


def format_row(row: ResultRow) -> str:
    text = f"{row['model']:16} batch {row['batch']:<3} {row['backend']:10}"
    text += "".join(f" {field} {row[field]:7.3f} ms" for field in _TIME_FIELDS)
    categories = row.get("profile", [])
    return "\n".join(
        [
            f"{text}  error {row['error']:.1e}  {row.get('note', '')}",
            *(f"    {us:8.1f} us {count:4}x  {category}" for category, count, us in categories),
        ]
    )


def format_summary(rows: list[ResultRow]) -> str:
    """Return graphconv's speedup over each baseline."""
    times = {(row["model"], row["batch"], row["backend"]): row for row in rows}
    lines = []
    for field, baseline in itertools.product(_TIME_FIELDS, ("inductor", "eager")):
        ratios = {
            f"{model} at batch {batch}": times[model, batch, baseline][field] / row[field]
            for (model, batch, backend), row in times.items()
            if backend == "graphconv" and (model, batch, baseline) in times
        }
        if ratios:
            mean = geometric_mean(ratios.values())
            lines.append(f"{field}, over {baseline}: {mean:.2f}x, geometric mean")
            lines += [f"    {ratio:.2f}x  {name}" for name, ratio in ratios.items()]
    return "\n".join(lines)


def main() -> None:
    arguments, start = parse_arguments(), time.monotonic()
    deadline = start + arguments.seconds
    compile_deadline = start + _COMPILE_TIMEOUT_FACTOR * arguments.seconds
    product = itertools.product(arguments.models, arguments.batches, arguments.backends)
    # The baselines run first, so that tuning gets all the remaining time.
    configurations = sorted(map(Configuration._make, product), key=lambda c: c[2] == "graphconv")
    core_count = max(len(os.sched_getaffinity(0)) // len(configurations), 1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(core_count))
    os.environ.setdefault("OMP_NUM_THREADS", str(core_count))
    # graphconv's compiler processes keep running while the baselines wait or are timed.
    os.environ.setdefault("LOKY_MAX_CPU_COUNT", str(2 * core_count))
    os.environ["GRAPHCONV_TUNE"] = "heuristic"  # Only `tune_graphs` may tune, in a time slice.

    workers = [Worker(configuration, arguments) for configuration in configurations]
    ready = [worker for worker in workers if worker.receive_message(compile_deadline)]
    print(f"compiled after {time.monotonic() - start:.0f} s", flush=True)
    rows: list[ResultRow] = []
    while queue := ready:
        ready = []
        for index, worker in enumerate(queue):
            tuning_seconds = (deadline - time.monotonic()) / (len(queue) - index) - _SLICE_SECONDS
            if worker.run_time_slice(tuning_seconds, time.monotonic() + arguments.seconds, rows):
                ready.append(worker)
        result_file.save_result(arguments.json, rows)
    print(format_summary(rows))
    print(f"finished after {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
