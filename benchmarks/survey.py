"""Time every kind of problem on the GPU against eager PyTorch, under default options."""

import argparse
import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cupy
import torch

import graphconv
from benchmarks import catalog, groups, internals, report, result_file
from benchmarks.accuracy import is_close
from benchmarks.catalog import ModelLayer
from benchmarks.environment import configure_torch, use_empty_cache
from benchmarks.timing import ReplayTimer, TimedCall, measure_seconds, time_calls
from graphconv import TensorDesc
from graphconv.graph import DType
from graphconv.workloads import pytorch
from graphconv.workloads.layers import MemoryFormat

_MAX_FLOPS = 1e11
_MAX_OPERAND_SETS, _CALLS_PER_SET, _MAX_CALLS_PER_ROUND = 8, 8, 32
_REPLAY_ROUND_COUNT, _HOST_ROUND_COUNT = 3, 7
# A multiple of graphconv's error bound.
_BASELINE_TOLERANCE = 8
# Each dtype with its input scale. PyTorch has no 8-bit convolution, and gets the values in float16.
_8_BIT_DTYPES = {"int8": (torch.int8, 127), "float8": (torch.float8_e4m3fn, 1)}
# For each column, the names of graphconv's time and the baseline's.
_COLUMNS = {
    "replayed": ("torch replayed", "PyTorch replayed"),
    "called on torch": ("torch called", "PyTorch called"),
    "called on CuPy": ("CuPy called", "PyTorch called"),
}


def iter_groups(files: list[Path]) -> Iterator[groups.LayerGroup]:
    """Yield groups in float16 and in both layouts, unless the name or the file says otherwise."""
    for name, layers in groups.group_by_operation("float16", 0):
        if name in catalog.KINDS:  # `benchmarks.layers` covers the channels-last half.
            name, layers = f"channels-first {name}", layers[: len(layers) // 2]
        yield name, layers
    yield from groups.group_by_batch("float16", _MAX_FLOPS)
    for dtype in ("bfloat16", "float32"):
        yield dtype, groups.read_both_layouts(dtype, 0)
    for name in _8_BIT_DTYPES:
        layers = groups.read_both_layouts("float16", 0)
        yield name, [layer for layer in layers if not layer.is_transposed]
    for file in files:
        by_layout = (catalog.read_layers([file], layout=layout) for layout in MemoryFormat)
        yield file.stem, list(dict.fromkeys(map(_normalize_layout, itertools.chain(*by_layout))))


def _normalize_layout(layer: ModelLayer) -> ModelLayer:
    """Give all tensors one layout, since PyTorch's output always has the layout of its inputs."""
    problem = layer.problem
    order = (
        MemoryFormat.find_common(problem.x, problem.y) or MemoryFormat.CHANNELS_FIRST
    ).get_axis_order(problem.x.ndim)
    *inputs, output = (
        TensorDesc.dense(tensor.shape, tensor.dtype, order).canonical()
        for tensor in problem.tensors
    )
    return layer._replace(problem=replace(problem, inputs=tuple(inputs), output=output))


def make_calls(layer: ModelLayer, group: str, options: graphconv.Options) -> dict[str, TimedCall]:
    """Return each implementation's call on one new operand set."""
    pytorch_inputs = graphconv_inputs = pytorch.make_inputs(layer.problem, internals.get_device())
    keywords: dict[str, Any] = {"options": options}
    if group in _8_BIT_DTYPES:
        dtype, scale = _8_BIT_DTYPES[group]
        graphconv_inputs = [
            (tensor * scale).to(dtype) for tensor in pytorch_inputs[:2]
        ] + pytorch_inputs[2:]
        pytorch_inputs = [
            tensor.half() / scale for tensor in graphconv_inputs[:2]
        ] + pytorch_inputs[2:]
        keywords |= {"alpha": scale**-2, "out_dtype": "float16"}
    return {
        "PyTorch": pytorch.bind_problem(layer.problem, pytorch_inputs),
        "torch": groups.bind_graphconv(layer, *graphconv_inputs, **keywords),
        "CuPy": groups.bind_graphconv(layer, *map(_as_cupy, graphconv_inputs), **keywords),
    }


def _as_cupy(tensor: Any) -> Any:
    """Export the tensor as integers, since CuPy does not import every dtype through DLPack."""
    bits = cupy.from_dlpack(tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")))
    return cupy.ndarray(
        bits.shape, DType.from_dtype_like(tensor.dtype).numpy, bits.data, bits.strides
    )


def measure_layer(layer: ModelLayer, group: str, options: graphconv.Options) -> dict[str, float]:
    """Return each implementation's microseconds on the same memory. Their results must agree."""
    set_count = min(catalog.count_operand_sets(layer.problem.nbytes), _MAX_OPERAND_SETS)
    call_sets = [make_calls(layer, group, options) for _ in range(set_count)]
    calls = {name: [call_set[name] for call_set in call_sets] for name in call_sets[0]}
    tolerance = _BASELINE_TOLERANCE * layer.problem.get_error_bound()
    if not is_close(calls["torch"][0]().float(), calls["PyTorch"][0]().float(), tolerance):
        raise ArithmeticError(f"graphconv differs from PyTorch by more than {tolerance:.1e}")
    call_count = min(_CALLS_PER_SET * set_count, _MAX_CALLS_PER_ROUND)
    host_timers = {f"{name} called": partial(time_calls, calls[name], call_count) for name in calls}
    # Rounds of at most 32 calls are sensitive to host noise, which the minimum excludes.
    times = measure_seconds(host_timers, _HOST_ROUND_COUNT, statistic=min)
    replay_timers = {f"{name} replayed": ReplayTimer(calls[name]) for name in ("PyTorch", "torch")}
    times |= measure_seconds(replay_timers, _REPLAY_ROUND_COUNT)
    return {name: seconds * 1e6 for name, seconds in times.items()}


def format_summary(rows: list[report.ResultRow]) -> str:
    table = []
    for group in dict.fromkeys(row["group"] for row in rows):
        times = [row["us"] for row in rows if row["group"] == group]
        speedups = (
            report.format_ratios([us[baseline_name] / us[graphconv_name] for us in times])
            for graphconv_name, baseline_name in _COLUMNS.values()
        )
        table.append((group, len(times), *speedups))
    return report.format_table(("group", "problems", *_COLUMNS), table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    groups.add_arguments(parser)
    parser.add_argument("--tune", default="heuristic", choices=["heuristic", "quick", "full"])
    result_file.add_argument(parser)
    arguments = parser.parse_args()
    options, rows = graphconv.Options(tune=arguments.tune), []
    sample = [
        (name, layer)
        for name, layers in groups.sample_groups(iter_groups(arguments.files), arguments)
        for layer in layers
    ]
    torch.set_grad_enabled(False)
    configure_torch(cudnn_benchmark=True)
    device_model, stream = internals.get_device().model, torch.cuda.Stream()
    with use_empty_cache(), torch.cuda.stream(stream), cupy.cuda.Stream.from_external(stream):
        for _, layer in sample:
            internals.start_compilation(layer.problem, options)
        for name, layer in sample:
            with report.log_failure(f"{name}: {layer}"):
                times = measure_layer(layer, name, options)
                rows.append({"group": name, "layer": str(layer), "us": times})
                print(f"{name}: {layer}: {report.format_times(times)}", flush=True)
            result_file.save_result(arguments.json, {"device": device_model, "rows": rows})
    print(f"{device_model}; speedup over PyTorch: geometric means (worst)")
    print(format_summary(rows))


if __name__ == "__main__":
    main()
