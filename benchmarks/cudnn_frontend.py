"""Building, serializing and executing plans directly with the cuDNN frontend."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import cudnn
import torch

from benchmarks.internals import compute_channels_last_strides

UNSUPPORTED_ERRORS = (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError)


@cache
def _get_handle() -> Any:
    return cudnn.create_handle()


def create_graph(io_dtype: Any) -> Any:
    """Return an empty graph whose intermediate and compute types are float32."""
    float32 = cudnn.data_type.FLOAT
    return cudnn.pygraph("baseline", io_dtype, float32, float32, handle=_get_handle())


def make_layout(shape: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """Return channels-last dimensions and strides. A 1-D image gets a height of 1."""
    if len(shape) == 3:
        shape = (*shape[:2], 1, shape[2])
    return list(shape), list(compute_channels_last_strides(shape))


def set_layout(tensor: Any, shape: tuple[int, ...]) -> None:
    dimensions, strides = make_layout(shape)
    tensor.set_dim(dimensions).set_stride(strides)


def finalize_graph(graph: Any, output: Any, shape: tuple[int, ...], dtype: Any, uid: int) -> None:
    output.set_output(True).set_data_type(dtype).set_uid(uid)
    set_layout(output, shape)
    graph.validate()
    graph.build_operation_graph()


def build_plans(
    graph: Any, *, allow_tensor_cores: bool = True, shard_index: int = 0, shard_count: int = 1
) -> list[bytes]:
    """Return one shard of the plans that the frontend's heuristics list, serialized."""
    graph.create_execution_plans([cudnn.heur_mode.A])
    if not allow_tensor_cores:
        graph.deselect_numeric_notes([cudnn.numerical_note.TENSOR_CORE])
    plans = []
    for index in range(shard_index, graph.get_execution_plan_count(), shard_count):
        with suppress(*UNSUPPORTED_ERRORS):
            graph.build_plan_at_index(index)
            plans.append(graph.serialize(as_bytes=True))
    return plans


def load_plan(plan: bytes) -> Callable[[dict[int, int]], None]:
    """Return a function that executes `plan` on the current stream, given addresses by UID."""
    handle = _get_handle()
    graph = cudnn.pygraph(handle=handle)
    graph.deserialize(handle, plan, run_warmup=False)
    workspace = torch.empty(graph.get_workspace_size() + 1, dtype=torch.uint8, device="cuda")

    def execute_plan(addresses: dict[int, int]) -> None:
        cudnn.set_stream(handle, torch.cuda.current_stream().cuda_stream)
        graph.execute(addresses, workspace, handle=handle)

    return execute_plan
