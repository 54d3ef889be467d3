"""The public functions that create graphs and plans, and that inspect or clear the cache."""

from dataclasses import replace
from typing import Any

from graphconv.arrays import ArrayBackend, dlpack, get_default_backend, inspect_array
from graphconv.arrays.numpy import NUMPY
from graphconv.arrays.torch_tracing import disable_dynamo
from graphconv.cache import maintenance
from graphconv.cache.disk import get_user_directory
from graphconv.cache.keys import PlanKey
from graphconv.cache.records import CandidateResult
from graphconv.devices import get_default_device, parse_device
from graphconv.dispatch.execution import CALL_CACHE
from graphconv.dispatch.parameters import ConvParameters, build_graph, select_arrays
from graphconv.errors import InvalidTypeError, InvalidValueError
from graphconv.graph import Graph, PointwiseDesc, TensorDesc
from graphconv.graph.convolution import Padding, PerAxis, read_bounded_integers
from graphconv.options import Options, resolve_options
from graphconv.planning.plan import Plan
from graphconv.planning.planner import PLANNER, CacheInfo
from graphconv.runtime.placement import Placement


@disable_dynamo
def conv_graph(
    x: Any,
    w: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    residual: Any = None,
    activation: str | PointwiseDesc | None = None,
    add_after_activation: bool = False,
    alpha: Any = 1.0,
    beta: float = 1.0,
    data_format: str | None = None,
    flip: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    out_scale: Any = None,
    transposed: bool = False,
    output_padding: PerAxis = 0,
) -> Graph:
    """Return the Graph that the same call to `conv1d`, `conv2d` or `conv3d` would run.

    Each tensor argument is an array or a TensorDesc. The graph keeps no reference to an array.

    Args:
        x: The input, of shape (N, C, *spatial), with 1 to 3 spatial axes.
        w: The filter, of shape (K, C / groups, *kernel), or (C, K / groups, *kernel) if transposed.
        transposed: If True, describe a transposed convolution, as in `conv_transpose2d`.
        output_padding: As in `conv_transpose2d`. A nonzero value requires `transposed=True`.

    The other arguments are those of `conv2d`.

    Example:
        >>> x, w = TensorDesc((8, 3, 32, 32), "float16"), TensorDesc((16, 3, 3, 3), "float16")
        >>> graphconv.conv_graph(x, w, stride=2, padding=1, activation="relu").output.shape
        (8, 16, 16, 16)
    """
    if not transposed and any(read_bounded_integers(0, output_padding, "output_padding")):
        raise InvalidValueError(f"output_padding is {output_padding}, but needs transposed=True")
    operands = {"x": x, "w": w, "bias": bias, "residual": residual, "alpha": alpha}
    operands |= {"beta": beta, "out_scale": out_scale, "out": out}
    tensors = select_arrays(operands)
    arrays = {name: value for name, value in tensors.items() if not isinstance(value, TensorDesc)}
    with dlpack.import_foreign_arrays(arrays) as native_arrays:
        layouts = {name: inspect_array(array)[0] for name, array in native_arrays.items()}
    origin = Placement.from_layouts(layouts) if layouts else None
    operands |= {name: layout.to_tensor_desc(name) for name, layout in layouts.items()}
    parameters = ConvParameters(
        "conv_transpose" if transposed else "conv", None, output_padding, stride, padding,
        dilation, groups, flip, activation, add_after_activation, data_format, out_dtype,
    )  # fmt: skip
    return replace(build_graph(parameters, operands), origin=origin)


def plan(
    graph: Graph,
    options: Options | None = None,
    device: Any = None,
    *,
    candidate: str | None = None,
) -> Plan:
    """Return a Plan for `graph`, from the cache or by selecting and validating a candidate.

    Args:
        graph: The result of `conv_graph` or `GraphBuilder.build`.
        options: The Options for plan selection, or None for the defaults.
        device: "cpu", "cuda", "cuda:1", or a torch or CuPy device. The default is the device of
            the graph's arrays if it has any, else the current GPU if there is one, else the CPU.
        candidate: A name from `engine_configs` to use instead of searching. The candidate is
            filtered and validated like any other, and bypasses the cache.

    Raises:
        NoPlanError: Every candidate was rejected, or `tune="cached"` found no record.
        DeviceError: The GPU is unusable, or planning is required during a CUDA graph capture.

    Example:
        >>> x, w = np.ones((2, 4, 8, 8), np.float32), np.ones((16, 4, 3, 3), np.float32)
        >>> plan = graphconv.plan(graphconv.conv_graph(x, w, alpha=0.5))
        >>> plan(x, w, alpha=0.25).shape
        (2, 16, 6, 6)
    """
    options = resolve_options(options)
    key, backend = resolve_plan_key(graph, options, device)
    if candidate is not None:
        return Plan(graph, PLANNER.select_by_name(key, candidate, backend))
    return Plan(graph, PLANNER.get_selection(key, options, backend))


def engine_configs(
    graph: Graph, options: Options | None = None, device: Any = None, *, dropped: bool = False
) -> list[CandidateResult]:
    """Return the candidates for `graph` in heuristic order, without compiling or running any.

    Args:
        graph, options, device: As in `plan`.
        dropped: If True, append the rejected candidates, each with the reason in its
            `dropped` field. By default, only the candidates that `options` allows are returned.

    Example:
        >>> x, w = np.ones((2, 4, 8, 8), np.float32), np.ones((16, 4, 3, 3), np.float32)
        >>> graph = graphconv.conv_graph(x, w)
        >>> plan = graphconv.plan(graph, candidate=graphconv.engine_configs(graph)[0].name)
    """
    key, _ = resolve_plan_key(graph, resolve_options(options), device)
    return [
        result for result in PLANNER.list_candidate_results(key) if dropped or not result.dropped
    ]


def cache_info() -> CacheInfo:
    """Return the counts of hits, misses, tunings and compilations since the last `clear_cache`.

    Example:
        >>> graphconv.clear_cache()
        >>> graphconv.cache_info().misses
        0
    """
    return PLANNER.get_cache_info()


def clear_cache(disk: bool = False) -> None:
    """Remove all plans from the memory cache, and reset the counts of `cache_info`.

    Args:
        disk: If True, also clear the user's cache directory, including plans stored by `warm`.

    Example:
        >>> graphconv.clear_cache()
    """
    PLANNER.clear_memory_cache()
    CALL_CACHE.get_slot.cache_clear()
    if disk:
        maintenance.clear_directory(get_user_directory())


def resolve_plan_key(graph: Graph, options: Options, device: Any) -> tuple[PlanKey, ArrayBackend]:
    """Return the plan key of `graph`, and the backend whose allocator and stream planning uses."""
    if not isinstance(graph, Graph):
        raise InvalidTypeError(f"graph must come from conv_graph or GraphBuilder, not {graph!r}")
    backend, origin_device = graph.origin or (NUMPY, None)
    target_device = (
        (origin_device or get_default_device()) if device is None else parse_device(device)
    )
    if target_device is not origin_device:
        backend = get_default_backend(target_device)
    return PlanKey.from_options(graph.problem, target_device, options), backend
