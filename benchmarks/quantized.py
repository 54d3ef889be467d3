"""Time resnet50's layers in int8, through the MegEngine-style operators, against baselines."""

import argparse
import math
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from functools import partial
from statistics import geometric_mean
from typing import Any

import cudnn
import numpy as np
import torch

import graphconv
from benchmarks import catalog, cudnn_frontend, host_time, internals, report
from benchmarks.catalog import ModelLayer
from benchmarks.environment import configure_torch, use_empty_cache
from benchmarks.layer_timer import LayerTimer, measure_replay_microseconds
from graphconv.graph import ConvKind
from graphconv.megengine import ConvBiasForward, Param, QuantizedS8, QuantizedS32, TensorND
from graphconv.megengine.lowering import lower_operator

type Int8Operands = dict[str, Any]

_DEVICE = "cuda"
_PACKED_CHANNELS = {"NCHW4": 4, "NCHW32": 32}
_BETA = 0.25
_UIDS = {
    name: uid
    for uid, name in enumerate(["src", "filter", "z", "bias", "dst", "alpha", "beta"], start=1)
}
# A layer's cuDNN plans are built by this many workers, so that it does not stall the pool.
_SHARD_COUNT = 2
_COMPARISONS = {
    "float16 over int8 NHWC (goal: at least 1.3)": ("float16", "NHWC"),
    "the frontend's int8 over int8 NHWC (goal: at least 1)": ("frontend", "NHWC"),
    "NCHW4 over NHWC (goal: at most 1.3)": ("NCHW4", "NHWC"),
    "NCHW32 over NHWC (goal: at most 1.3)": ("NCHW32", "NHWC"),
}


def get_shapes(layer: ModelLayer) -> dict[str, tuple[int, ...]]:
    """Return NCHW shapes. A stem's input is padded to four channels, as int8 deployments do."""
    problem, output_shape = layer.problem, layer.problem.output.shape
    x, w = ((n, c + -c % 4, *spatial) for n, c, *spatial in (problem.x.shape, problem.w.shape))
    shapes = {"src": x, "filter": w, "bias": (1, output_shape[1], 1, 1), "dst": output_shape}
    return shapes | ({"z": output_shape} if layer.has_residual else {})


def compute_alpha(layer: ModelLayer) -> float:
    """Return the scale that gives outputs a standard deviation of about 40 (inputs have 74)."""
    return 40 / (74 * 74 * math.sqrt(layer.problem.reduction_size))


def make_operands(layer: ModelLayer) -> Int8Operands:
    operands = {
        name: torch.randint(-128, 128, shape, dtype=torch.int8, device=_DEVICE)
        for name, shape in get_shapes(layer).items()
    }
    return operands | {"bias": (operands["bias"] * (0.1 / compute_alpha(layer))).int()}


def compute_reference(layer: ModelLayer, operands: Int8Operands) -> Any:
    problem, x, w = layer.problem, operands["src"].float(), operands["filter"].float()
    accumulator = torch.conv2d(x, w, None, problem.stride, problem.padding)
    value = (accumulator + operands["bias"]) * compute_alpha(layer) + operands.get("z", 0) * _BETA
    return value.round().clamp(0 if layer.activation else -128, 127)


def convert_format(tensor: Any, format: str) -> Any:
    """Return a contiguous copy of an NCHW tensor in `format`."""
    if format in _PACKED_CHANNELS:
        tensor = tensor.unflatten(1, (-1, _PACKED_CHANNELS[format]))
    return tensor.movedim(-3, -1).clone(memory_format=torch.contiguous_format)


def make_operator(layer: ModelLayer, format: str, options: graphconv.Options) -> ConvBiasForward:
    problem, mode = layer.problem, layer.activation or "identity"
    param = Param(
        "CROSS_CORRELATION", *problem.padding, *problem.stride, format=format, nonline_mode=mode
    )
    return ConvBiasForward(param, device=_DEVICE, options=options)


def make_tensors(layer: ModelLayer, operands: Int8Operands, format: str) -> dict[str, TensorND]:
    alpha, unit_scale = compute_alpha(layer), QuantizedS8(1)
    dtypes = {"src": QuantizedS8(alpha), "bias": QuantizedS32(alpha), "z": QuantizedS8(_BETA)}
    return {
        n: TensorND(convert_format(t, format), dtypes.get(n, unit_scale))
        for n, t in operands.items()
    }


def get_layouts(tensors: dict[str, TensorND]) -> dict[str, Any]:
    return {name: tensor.layout for name, tensor in tensors.items()}


def validate_result(actual: Any, expected: Any, format: str) -> None:
    if (error := float((actual - convert_format(expected, format)).abs().max())) > 1:
        raise ArithmeticError(f"the {format} result has a max absolute error of {error}, above 1")


def time_int8(
    layer: ModelLayer,
    operand_sets: list[Int8Operands],
    expected: Any,
    format: str,
    options: graphconv.Options,
) -> float:
    """Return the microseconds with a preprocessed filter and a preallocated workspace."""
    operator, calls = make_operator(layer, format, options), []
    for operands in operand_sets:
        tensors = make_tensors(layer, operands, format)
        layouts = get_layouts(tensors)
        preprocessed = operator.exec_preprocess(**layouts | {"filter": tensors["filter"]})
        calls.append(tensors | {"preprocessed_filter": preprocessed})
    workspace_bytes = operator.get_workspace_in_bytes(**layouts, preprocessed_filter=preprocessed)
    workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=_DEVICE)
    run = partial(operator.exec, workspace=workspace)
    for call in calls:
        run(**call)
    validate_result(calls[0]["dst"].array, expected, format)
    return measure_replay_microseconds(run, calls)


def build_frontend_graph(layer: ModelLayer) -> Any:
    """The bias is float32 and pre-scaled, as cuDNN's int8 engines require."""
    problem, types, shapes = layer.problem, cudnn.data_type, get_shapes(layer)
    graph = cudnn_frontend.create_graph(types.INT8)

    def add_input(name: str, dtype: Any = types.INT8) -> Any:
        layout = cudnn_frontend.make_layout(shapes.get(name, (1, 1, 1, 1)))
        return graph.tensor(*layout, dtype, is_pass_by_value=name not in shapes, uid=_UIDS[name])

    y = graph.conv_fprop(
        add_input("src"),
        add_input("filter"),
        padding=list(problem.padding),
        stride=list(problem.stride),
        dilation=[1, 1],
        compute_data_type=types.INT32,
    )
    cudnn_frontend.set_layout(y, shapes["dst"])
    y = graph.mul(y, add_input("alpha", types.FLOAT))
    if layer.has_residual:
        y = graph.add(y, graph.mul(add_input("z"), add_input("beta", types.FLOAT)))
    y = graph.add(y, add_input("bias", types.FLOAT))
    y = graph.relu(y) if layer.activation else y
    cudnn_frontend.finalize_graph(graph, y, shapes["dst"], types.INT8, _UIDS["dst"])
    return graph


def build_frontend_plans(layer: ModelLayer, shard_index: int) -> list[bytes]:
    """Return one shard of the layer's serialized cuDNN plans. Runs in a worker process."""
    graph = build_frontend_graph(layer)
    return cudnn_frontend.build_plans(graph, shard_index=shard_index, shard_count=_SHARD_COUNT)


def time_frontend(
    layer: ModelLayer,
    operand_sets: list[Int8Operands],
    expected: Any,
    plan_shards: list[Future[list[bytes]]],
) -> float:
    """Return the microseconds of the fastest cuDNN frontend plan that passes validation."""
    scales = np.array([compute_alpha(layer), _BETA], np.float32)
    scale_addresses = {_UIDS["alpha"]: scales.ctypes.data}
    if layer.has_residual:
        scale_addresses[_UIDS["beta"]] = scales[1:].ctypes.data
    operand_sets = [
        {name: convert_format(t, "NHWC") for name, t in operands.items()}
        for operands in operand_sets
    ]
    operand_sets = [
        operands | {"bias": operands["bias"] * compute_alpha(layer)} for operands in operand_sets
    ]

    def run_plan(execute_plan: Callable[[dict[int, int]], None], **operands: Any) -> None:
        execute_plan({_UIDS[name]: t.data_ptr() for name, t in operands.items()} | scale_addresses)

    plans, functions = [plan for shard in plan_shards for plan in shard.result()], []
    for plan in plans:
        with report.log_failure("a cuDNN frontend plan"):
            function = partial(run_plan, cudnn_frontend.load_plan(plan))
            operand_sets[0]["dst"].zero_()
            function(**operand_sets[0])
            validate_result(operand_sets[0]["dst"], expected, "NHWC")
            functions.append(function)
    if not functions:
        raise LookupError(f"none of the {len(plans)} cuDNN frontend plans passes validation")
    measure = partial(measure_replay_microseconds, operand_sets=operand_sets)
    return measure(min(functions, key=partial(measure, round_count=1)))


def list_formats(layer: ModelLayer) -> list[str]:
    channels = get_shapes(layer)["src"][1]
    return ["NHWC", *(format for format, size in _PACKED_CHANNELS.items() if channels % size == 0)]


def compile_graphconv(layer: ModelLayer, options: graphconv.Options) -> None:
    """Start compiling the layer's float16 problem and its int8 problems."""
    operands = make_operands(layer)
    problems = [layer.problem]
    for format in list_formats(layer):
        param = make_operator(layer, format, options).param
        layouts = get_layouts(make_tensors(layer, operands, format))
        problems.append(
            lower_operator(ConvKind.FORWARD, param, layouts, internals.get_device()).problem
        )
    for problem in problems:
        internals.start_compilation(problem, options)


def measure_layer(
    layer: ModelLayer, plan_shards: list[Future[list[bytes]]], options: graphconv.Options
) -> dict[str, float]:
    nbytes = sum(map(math.prod, get_shapes(layer).values()))
    operand_sets = [make_operands(layer) for _ in range(catalog.count_operand_sets(nbytes))]
    expected, times = compute_reference(layer, operand_sets[0]), {}
    for format in list_formats(layer):
        with report.log_failure(format):
            times[format] = time_int8(layer, operand_sets, expected, format, options)
    with report.log_failure("float16"):
        times["float16"] = LayerTimer(layer).measure_graphconv(options)
    with report.log_failure("frontend"):
        times["frontend"] = time_frontend(layer, operand_sets, expected, plan_shards)
    print(f"{layer}: {report.format_times(times)}", flush=True)
    return times


def compare_host_time() -> None:
    """Compare an operator with a Plan of the same program, on a layer that is host-bound."""
    shapes = (1, 8, 8, 32), (32, 3, 3, 32), (1, 1, 1, 32), (1, 8, 8, 32), (1, 8, 8, 32)
    arrays = [torch.randn(shape, device=_DEVICE).half() for shape in shapes]
    x, w, bias, z, out = *arrays[:2], arrays[2].flatten(), *arrays[3:]
    keywords: dict[str, Any] = {"residual": z, "activation": "relu", "data_format": "NHWC"}
    plan = graphconv.plan(graphconv.conv_graph(x, w, bias, 1, 1, **keywords))
    operator = ConvBiasForward(Param(pad_h=1, pad_w=1, format="NHWC", nonline_mode="RELU"))
    tensors = list(map(TensorND, arrays))
    raw_tensors = [TensorND.from_address(t.array.data_ptr(), t.layout, _DEVICE) for t in tensors]
    workspace_bytes = operator.get_workspace_in_bytes(*(tensor.layout for tensor in tensors))
    workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=_DEVICE)
    run_plan = partial(plan, x, w, bias, z, out=out, workspace=workspace)
    expected = run_plan().clone()
    for name, operands in (("arrays", tensors), ("raw addresses", raw_tensors)):
        out.zero_()
        operator.exec(*operands, workspace)
        if not torch.equal(out, expected):
            raise ArithmeticError(f"exec on {name} differs from the Plan")
        plan_time, exec_time = host_time.measure_microseconds(
            run_plan, partial(operator.exec, *operands, workspace)
        )
        print(
            f"exec on {name} over a Plan, host time (goal: at most 1.5): "
            f"{exec_time / plan_time:.2f} ({exec_time:.1f} and {plan_time:.1f} us)"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, help="the number of layers, sampled evenly")
    parser.add_argument("--tune", default="heuristic", choices=["heuristic", "quick", "full"])
    arguments = parser.parse_args()
    layers = catalog.read_layers([catalog.TABLE_DIRECTORY / "resnet50.csv"])
    layers = catalog.sample_layers(layers, arguments.sample)
    options = graphconv.Options(tune=arguments.tune)
    configure_torch(cudnn_benchmark=False)
    worker_count = min(len(os.sched_getaffinity(0)), 16)
    with use_empty_cache(), torch.cuda.stream(torch.cuda.Stream()):
        with ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn")) as pool:
            build = partial(pool.submit, build_frontend_plans)
            plan_shards = [
                [build(layer, index) for index in range(_SHARD_COUNT)] for layer in layers
            ]
            for layer in layers:
                with report.log_failure(str(layer)):
                    compile_graphconv(layer, options)
        print(f"{internals.get_device().model}, tune={options.tune}, microseconds")
        rows = [measure_layer(*entry, options) for entry in zip(layers, plan_shards, strict=True)]
        for title, (numerator, denominator) in _COMPARISONS.items():
            complete_rows = [row for row in rows if {numerator, denominator} <= row.keys()]
            if ratios := [row[numerator] / row[denominator] for row in complete_rows]:
                ratio_range = f"{min(ratios):.2f} to {max(ratios):.2f} on {len(ratios)} layers"
                print(f"{title}: {geometric_mean(ratios):.2f} ({ratio_range})")
        compare_host_time()


if __name__ == "__main__":
    main()
