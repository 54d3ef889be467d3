"""Time layers of real networks against baselines, as CUDA graph replays over rotating operands."""

import argparse
import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

import graphconv
from benchmarks import baselines, catalog, internals, report, result_file
from benchmarks.catalog import ModelLayer
from benchmarks.environment import configure_torch, use_empty_cache
from benchmarks.layer_timer import LayerTimer

# The number of cuDNN frontend plans that are validated and timed in full.
_SHORTLIST_SIZE = 4


def measure_layer(
    layer: ModelLayer, frontend_plans: list[bytes], arguments: argparse.Namespace
) -> report.ResultRow:
    timer, times, selected_candidates = LayerTimer(layer), {}, {}
    for mode in arguments.tune:
        options = graphconv.Options(tune=mode)
        times[mode] = timer.measure_graphconv(options)
        selected_candidates[mode] = internals.select_candidate(layer.problem, options)
    for name, make_baseline in baselines.PYTORCH_FACTORIES.items():
        with report.log_failure(f"{name} on {layer}"):
            if name in arguments.baselines and (function := make_baseline(layer)):
                times[name] = timer.measure_microseconds(function)
    estimates = {}
    for plan in frontend_plans:
        with report.log_failure(f"a cuDNN frontend plan on {layer}"):
            function = baselines.make_frontend(layer, plan)
            estimates[function] = timer.estimate_microseconds(function)
    shortlist = sorted(estimates, key=estimates.__getitem__)[:_SHORTLIST_SIZE]
    times["frontend"] = min(map(timer.measure_microseconds, shortlist), default=math.inf)
    times = {name: time for name, time in times.items() if math.isfinite(time)}
    times[report.ROOFLINE_FIELD] = internals.estimate_roofline_seconds(layer.problem, options) * 1e6
    return {"layer": str(layer), "kind": layer.kind, "us": times, "winners": selected_candidates}


def compile_baselines(layer: ModelLayer, baseline_names: list[str]) -> list[bytes]:
    """Fill Inductor's cache and return the cuDNN frontend's plans. Runs in a worker process."""
    torch.set_grad_enabled(False)
    configure_torch(cudnn_benchmark=False)
    if "compiled" in baseline_names:
        with report.log_failure(f"compiled on {layer}"):
            baselines.make_compiled(layer)(**layer.make_operands())
    return baselines.build_frontend_plans(layer) if "frontend" in baseline_names else []


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("tables", nargs="*", type=Path, help="workload files; by default, those in models/")
    add("--sample", type=int, help="the number of layers, sampled evenly")
    add("--kind", choices=catalog.KINDS)
    add(
        "--whole",
        nargs="+",
        default=[],
        choices=catalog.KINDS,
        help="rare kinds to measure in full; layers outside the sample count only for their kind",
    )
    add("--dtype", default="float16", choices=["float16", "bfloat16", "float32"])
    add("--tune", nargs="+", default=["heuristic"], help="modes, lowest tuning level first")
    add("--baselines", nargs="+", default=report.BASELINES, choices=report.BASELINES)
    result_file.add_argument(parser)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    layers = catalog.read_layers(arguments.tables, arguments.dtype)
    layers = [layer for layer in layers if arguments.kind in (None, layer.kind)]
    sample = catalog.sample_layers(layers, arguments.sample)
    rare_layers = [layer for layer in layers if layer.kind in arguments.whole]
    layers = sample + [layer for layer in rare_layers if layer not in sample]

    # Workers share the GPU, so Inductor's autotuning results from them must not be reused.
    os.environ.update(TORCHINDUCTOR_AUTOTUNE_LOCAL_CACHE="0", TORCHINDUCTOR_COMPILE_THREADS="1")
    plans_by_layer: list[list[bytes]] = [[] for _ in layers]
    if {"compiled", "frontend"} & set(arguments.baselines):
        compile_layer = partial(compile_baselines, baseline_names=arguments.baselines)
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            plans_by_layer = list(pool.map(compile_layer, layers))
    torch.set_grad_enabled(False)
    configure_torch(cudnn_benchmark=True)
    device_model = internals.get_device().model
    rows: list[report.ResultRow] = []
    with use_empty_cache(), torch.cuda.stream(torch.cuda.Stream()):
        for layer in layers:
            internals.start_compilation(layer.problem, graphconv.Options(tune=arguments.tune[-1]))
        for layer, plans in zip(layers, plans_by_layer, strict=True):
            rows.append(measure_layer(layer, plans, arguments) | {"sampled": layer in sample})
            print(report.format_row(rows[-1]), flush=True)
            result_file.save_result(arguments.json, {"device": device_model, "rows": rows})
    print(device_model, report.format_summary(rows), sep="\n")


if __name__ == "__main__":
    main()
