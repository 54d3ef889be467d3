"""Time the functions on NumPy arrays against eager PyTorch and SciPy, by group of problems."""

import argparse
import math
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch

import graphconv
from benchmarks import catalog, groups, internals, report, scipy_baseline
from benchmarks.accuracy import is_close
from benchmarks.catalog import ModelLayer
from benchmarks.environment import use_empty_cache
from benchmarks.timing import TimedCall, measure_median, time_calls
from graphconv import TensorDesc
from graphconv.workloads import pytorch

_SECONDS_PER_IMPLEMENTATION, _MIN_ROUND_COUNT = 0.15, 3
# Idle BLAS and OpenMP threads spin for a while, and would slow the next implementation.
_SPIN_WAIT_SECONDS = 0.15
# A multiple of graphconv's error bound.
_BASELINE_TOLERANCE = 8
_MAX_FLOPS = 4e10
# Single-channel images and signals, SciPy's main use case.
_FILTERS = [((1024, 1024), (taps, taps)) for taps in (3, 7, 15, 31)]
_FILTERS += [((1_000_000,), (taps,)) for taps in (7, 63, 511, 4095)]


class CpuSeconds(NamedTuple):
    graphconv: float
    pytorch: float
    scipy: float | None


def iter_groups(files: list[Path]) -> Iterator[groups.LayerGroup]:
    """Yield groups in float32, at batch 4 and in both layouts, unless the name says otherwise."""
    yield from groups.group_by_operation("float32", 4)
    yield from groups.group_by_batch("float32", _MAX_FLOPS)
    for dtype in ("float64", "bfloat16"):
        yield dtype, groups.read_both_layouts(dtype, 1)
    yield "one channel", [_make_filter_layer(*shapes) for shapes in _FILTERS]
    for file in files:
        yield file.stem, catalog.read_layers([file], "float32", "channels_first", 1)


def _make_filter_layer(sizes: tuple[int, ...], taps: tuple[int, ...]) -> ModelLayer:
    x, w = (TensorDesc((1, 1, *shape), "float32") for shape in (sizes, taps))
    return ModelLayer("filter", graphconv.conv_graph(x, w, padding="same").problem)


def measure_layer(layer: ModelLayer) -> CpuSeconds:
    """Time all implementations on the same memory, after checking that their results agree."""
    problem = layer.problem
    tensors = pytorch.make_inputs(problem, internals.get_device("cpu"))
    arrays = list(map(_as_array, tensors))
    graphconv_call = groups.bind_graphconv(layer, *arrays)
    pytorch_call = pytorch.bind_problem(problem, tensors)
    scipy_calls = scipy_baseline.make_calls(problem, arrays)
    result, tolerance = (
        _to_float64(graphconv_call()),
        _BASELINE_TOLERANCE * problem.get_error_bound(),
    )
    for baseline_result in (_as_array(pytorch_call()), *(call() for call in scipy_calls)):
        if not is_close(_to_float64(baseline_result), result, tolerance):
            raise SystemExit(f"the results differ by more than {tolerance:.1e} on {layer}")
    return CpuSeconds(
        _measure_call(graphconv_call),
        _measure_call(pytorch_call),
        min(map(_measure_call, scipy_calls), default=None),
    )


def _to_float64(array: Any) -> Any:
    return torch.from_numpy(array.astype(np.float64))


def _as_array(tensor: Any) -> Any:
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def _measure_call(call: TimedCall) -> float:
    """Return the median seconds of `call`. It is not interleaved: see `_SPIN_WAIT_SECONDS`."""
    time.sleep(_SPIN_WAIT_SECONDS)
    timer = partial(time_calls, [call])
    round_count = math.ceil(_SECONDS_PER_IMPLEMENTATION / timer())
    return measure_median(timer, max(round_count, _MIN_ROUND_COUNT))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    groups.add_arguments(parser)
    arguments = parser.parse_args()
    table = []
    with use_empty_cache():
        for name, layers in groups.sample_groups(iter_groups(arguments.files), arguments):
            rows = []
            for layer in layers:
                rows.append(times := measure_layer(layer))
                cells = (f"{label} {t * 1e3:.3f}" for label, t in times._asdict().items() if t)
                print(f"{name}: {layer}, in ms:", *cells, flush=True)
            over_pytorch = [row.graphconv / row.pytorch for row in rows]
            over_scipy = [row.graphconv / row.scipy for row in rows if row.scipy]
            cells = (report.format_ratios(ratios, max) for ratios in (over_pytorch, over_scipy))
            table.append((name, len(rows), *cells))
    header = ("group", "problems", "time over PyTorch's", "time over SciPy's")
    print(f"{torch.get_num_threads()} threads; geometric means (worst)")
    print(report.format_table(header, table))


if __name__ == "__main__":
    main()
