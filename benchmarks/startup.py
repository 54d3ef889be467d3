"""Measure planning time: tuning with empty caches, loading in a new process, and a new shape."""

import argparse
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import graphconv
from benchmarks import internals
from benchmarks.environment import use_empty_cache
from benchmarks.timing import time_calls
from graphconv import workloads

_TABLES = [Path(__file__).parent / "models" / f"{n}.csv" for n in ("resnet50", "efficientnet_b0")]
_BATCH = 32


def time_tuning(table: Path, mode: str) -> float:
    _initialize_cuda()
    options = graphconv.Options(tune=mode)
    return time_calls([lambda: graphconv.warm(workloads.read(table, _BATCH), options)])


def time_loading(table: Path) -> tuple[float, Any]:
    """Return the seconds to load every plan from the disk cache, and `cache_info()`."""
    _initialize_cuda()
    options = graphconv.Options(tune="cached")

    def load_plans() -> None:
        for workload in workloads.read(table, _BATCH):
            internals.select_candidate(workload.problem, options)

    return time_calls([load_plans]), graphconv.cache_info()


def time_new_shapes() -> dict[str, tuple[float, int]]:
    """Return, per small layer, the median seconds of a first call and the compilation count."""
    import cupy
    import numpy as np

    def time_first_call(size: int, channels: int, taps: int, groups: int, activation: str) -> float:
        shapes = (2, size, size, channels), (channels, taps, taps, channels // groups), (channels,)
        arrays = [
            cupy.asarray(np.random.default_rng(0).random(s).astype("float16")) for s in shapes
        ]
        conv_arguments = (1, taps // 2, 1, groups)
        convolve = partial(graphconv.conv2d, activation=activation, data_format="NHWC")
        return time_calls([partial(convolve, *arrays, *conv_arguments)])

    results = {}
    for name, parameters in {
        "3x3, 64 channels, ReLU": (64, 3, 1, "relu"),
        "3x3, 256 channels, SiLU": (256, 3, 1, "silu"),
        "1x1, 128 channels, ReLU": (128, 1, 1, "relu"),
        "depthwise 3x3, 96 channels, ReLU6": (96, 3, 96, "relu6"),
    }.items():
        time_first_call(16, *parameters)
        initial_count = graphconv.cache_info().compilations
        seconds = statistics.median(time_first_call(size, *parameters) for size in range(17, 38))
        results[name] = seconds, graphconv.cache_info().compilations - initial_count
    return results


def _initialize_cuda() -> None:
    """Create the CUDA context, which a GPU program has before its first convolution."""
    import cupy

    cupy.empty(1)


def run_in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", default="full", choices=["quick", "full"])
    parser.add_argument("tables", nargs="*", type=Path, default=_TABLES)
    arguments = parser.parse_args()
    mode = arguments.tune
    for table in arguments.tables:
        with use_empty_cache(include_triton=True):
            tuning = run_in_new_process(time_tuning, table, mode)
            loading, info = run_in_new_process(time_loading, table)
        print(
            f"{table.stem}: {mode} tuning {tuning:.1f} s; a new process needs {loading:.2f} s "
            f"({tuning / loading:.0f}x faster), with {info.tunings} tunings and "
            f"{info.compilations} compilations",
            flush=True,
        )
    with use_empty_cache(include_triton=True):
        for name, (seconds, compilations) in run_in_new_process(time_new_shapes).items():
            print(f"new shape of {name}: {seconds * 1e3:.1f} ms, {compilations} compilations")


if __name__ == "__main__":
    main()
