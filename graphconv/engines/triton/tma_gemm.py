"""The engine of the TMA GEMM kernel."""

import math
from functools import cache, partial

from graphconv.devices import Device
from graphconv.engines.base import MEMORY_BOUND_K
from graphconv.engines.candidate_id import CandidateId
from graphconv.engines.priority import LayerTraits, Priority, Tier, get_specialized_priority
from graphconv.engines.triton.arguments import Kernel
from graphconv.engines.triton.engine import TritonEngine
from graphconv.engines.triton.gemm_priority import (
    get_gemm_priority,
    get_gemm_shape,
    has_contiguous_channels,
)
from graphconv.engines.triton.geometry import ImplicitGemm
from graphconv.engines.triton.iteration_space import A_SLOT, B_SLOT, SECTOR_BYTES, Dim
from graphconv.engines.triton.kernel_params import TileConfig
from graphconv.engines.triton.prefetch import plan_prefetches
from graphconv.engines.triton.split_k import schedule_split_k
from graphconv.engines.triton.tiles import (
    NARROW_ROW_BYTES,
    STREAMING_K,
    GemmConfig,
    GemmShape,
    list_tma_configs,
)
from graphconv.engines.triton.tma_tiling import (
    BoxShape,
    TmaAxis,
    count_boxes,
    iter_box_shapes,
    make_tensor_map,
    make_tma_tiling,
    require_tma,
    require_tma_layout,
)
from graphconv.errors import UnsupportedError
from graphconv.graph import ConvKind, DType, Problem
from graphconv.runtime.schedule import Schedule

# Storing a partial sector takes as long as reducing this many bytes of K into one output.
_K_BYTES_PER_STORE = 14_000
# With a smaller batch, the K steps of a wgrad that runs as a forward convolution are too short.
_MIN_SWAPPED_BATCH = 32


class TmaGemmEngine(TritonEngine[GemmConfig]):
    """An implicit GEMM with TMA loads, for channels-last forward and dgrad with one group."""

    id = CandidateId("triton", "boxed")

    def get_priority(self, layer: LayerTraits, rewritten_id: CandidateId) -> Priority | None:
        problem, is_repacked = layer.problem, rewritten_id.has_rewrite("repack")
        if rewritten_id.has_rewrite("swap"):
            if not layer.is_wgrad or problem.groups > 1 or problem.dtype is not DType.FLOAT32:
                return None
            is_dense = not layer.is_stem and math.prod(problem.w.shape[2:]) > 1
            has_large_batch = problem.x.shape[0] >= _MIN_SWAPPED_BATCH
            return get_specialized_priority(layer.is_exact_float32 and is_dense and has_large_batch)
        if (
            layer.is_depthwise
            or layer.is_stem
            or not (is_repacked or has_contiguous_channels(layer))
        ):
            return None
        priority = get_gemm_priority(layer, is_repacked, 1 if _is_gather_faster(layer) else -1)
        # A box contains one stride phase and wastes no tap. cuDNN launches one kernel per phase.
        uses_tf32 = problem.dtype is DType.FLOAT32 and not layer.is_exact_float32
        has_phases = problem.is_strided_dgrad and problem.groups == 1 and not uses_tf32
        if has_phases and priority.tier is Tier.AFTER_CUDNN:
            return priority._replace(tier=Tier.PREFERRED_SPECIALIZED)
        return priority

    def list_configs(self, problem: Problem, device: Device) -> list[GemmConfig]:
        if problem.kind is ConvKind.WGRAD:
            raise UnsupportedError("the TMA GEMM kernel does not support kind=wgrad")
        gemm, axes = _describe_gemm(problem)
        if any(axis.phase_count > 1 and abs(axis.tap_step) > 1 for axis in axes):
            raise UnsupportedError(
                "the TMA GEMM kernel requires stride=1 or dilation=1 along each axis of a dgrad, "
                f"got stride={problem.stride} and dilation={problem.dilation}"
            )
        require_tma(gemm, axes, device)
        b_axes, b_inner_dim = _describe_b(gemm)
        require_tma_layout(problem.inputs[A_SLOT], axes, gemm.k_dims[-1].strides[A_SLOT])
        require_tma_layout(problem.w, b_axes, b_inner_dim.strides[B_SLOT])

        @cache
        def count_m_tiles(tile_m: int) -> int:
            box_shape = _select_box_shape(problem, axes, tile_m)
            return count_boxes(axes, box_shape) if box_shape else 0

        max_phase_taps = math.prod(-(-axis.tap_count // axis.phase_count) for axis in axes)
        shape = GemmShape.from_gemm(gemm)
        shape = shape._replace(k=max_phase_taps * shape.inner_k, count_m_tiles=count_m_tiles)
        return list_tma_configs(shape, device, allow_persistent=not problem.is_strided_dgrad)

    def build_schedule(
        self, problem: Problem, device: Device, config: GemmConfig
    ) -> Schedule[Kernel]:
        tile = config.make_tile_config(problem)
        build_kernel = partial(_build_kernel, device=device, config=config, tile=tile)
        return schedule_split_k(problem, device, config.split, build_kernel)


def _is_gather_faster(layer: LayerTraits) -> bool:
    """Return whether `GemmEngine` should precede this engine."""
    problem, shape = layer.problem, get_gemm_shape(layer)
    # If a CTA issues few loads, TMA's setup costs more than it saves.
    has_few_loads = (
        layer.is_pointwise and shape.is_small(layer.device) and shape.normalized_k <= MEMORY_BOUND_K
    )
    row_bytes = problem.a.shape[1] * shape.itemsize
    is_narrow = row_bytes <= NARROW_ROW_BYTES or shape.n <= 16
    is_streaming = layer.is_pointwise and shape.normalized_k <= STREAMING_K
    is_unaligned = is_streaming and row_bytes % SECTOR_BYTES != 0
    # Unless the output is channels-last, a box scatters its stores, which only a large K hides.
    has_small_k = shape.normalized_k <= 2 * MEMORY_BOUND_K or problem.dtype is DType.FLOAT32
    has_scattered_stores = problem.output.order[-1] != 1 and has_small_k
    return (
        shape.has_single_pixel or has_few_loads or is_narrow or is_unaligned or has_scattered_stores
    )


def _describe_gemm(problem: Problem) -> tuple[ImplicitGemm, list[TmaAxis]]:
    """Return the GEMM and its M axes, coalesced only if the taps merge with the channels."""
    gemm = ImplicitGemm.from_problem(problem)
    plain = gemm.coalesce_dims()
    if len(plain.k_dims) == len(plain.outer_dims) == 1 and not (plain.windows or plain.a_offset):
        return plain, [TmaAxis.from_dim(dim, A_SLOT) for dim in plain.m_dims]
    return gemm, [TmaAxis.from_dim(gemm.m_dims[0], A_SLOT)] + [
        TmaAxis(
            output_dim=window.m_dim,
            input_size=window.input_size,
            input_stride=window.input_stride,
            tap_count=window.k_dim.size,
            output_step=window.m_step,
            tap_step=window.k_step,
            origin=window.origin,
            phase_count=window.divisor,
        )
        for window in gemm.windows
    ]


def _describe_b(gemm: ImplicitGemm) -> tuple[list[TmaAxis], Dim]:
    """Return B's outer axes and its innermost dim: the taps, then N and the channel by stride."""
    *tap_dims, channel_dim = gemm.k_dims
    dims = (gemm.n_dim, channel_dim)
    outer_dim, inner_dim = dims if channel_dim.strides[B_SLOT] == 1 else reversed(dims)
    return [TmaAxis.from_dim(dim, B_SLOT) for dim in (*tap_dims, outer_dim)], inner_dim


def _select_box_shape(problem: Problem, axes: list[TmaAxis], tile_m: int) -> BoxShape | None:
    """Return the box that covers the output at the lowest cost. Ties favor long inner axes.

    Unless the output is channels-last, a narrow box scatters its stores.
    """
    itemsize, inner_dim = problem.output.dtype.itemsize, axes[-1].output_dim
    pixel_bytes = abs(inner_dim.strides[-1]) * itemsize or SECTOR_BYTES

    def estimate_cost(box_shape: BoxShape) -> float:
        store_size = min(min(box_shape[-1], inner_dim.size) * pixel_bytes, SECTOR_BYTES) / itemsize
        k_bytes = problem.reduction_size * problem.dtype.itemsize
        return count_boxes(axes, box_shape) * (k_bytes + _K_BYTES_PER_STORE / store_size)

    return min(
        iter_box_shapes(axes, tile_m), key=lambda shape: (estimate_cost(shape), shape), default=None
    )


def _build_kernel(problem: Problem, device: Device, config: GemmConfig, tile: TileConfig) -> Kernel:
    gemm, axes = _describe_gemm(problem)
    space = gemm.make_iteration_space(config.split)
    box_shape = _select_box_shape(problem, axes, config.m) or ()
    channel_dim, n_dim = gemm.k_dims[-1], gemm.n_dim
    b_axes, b_inner_dim = _describe_b(gemm)
    b_rows, b_columns = (config.k, config.n) if b_inner_dim is n_dim else (config.n, config.k)
    b_box_shape = (*(1 for _ in b_axes[1:]), b_rows)
    cta_count = count_boxes(axes, box_shape) * -(-n_dim.size // config.n) * config.split
    if config.resident:
        cta_count = min(cta_count, config.resident * device.sm_count)
    outer_dims, m_dims = [gemm.make_slice_dim(config.split)], [axis.output_dim for axis in axes]
    prefetches = plan_prefetches(problem, device, cta_count, is_sequential=not config.resident)
    arguments = (
        space.make_settings(device, prefetches),
        make_tensor_map(space.make_pointer(A_SLOT), axes, box_shape, channel_dim.size, config.k),
        make_tensor_map(
            space.make_pointer(B_SLOT), b_axes, b_box_shape, b_inner_dim.size, b_columns
        ),
        make_tma_tiling(space, axes, box_shape)._replace(
            b_has_tap_axes=len(gemm.k_dims) > 1, b_has_n_innermost=b_inner_dim is n_dim
        ),
        space.make_int(channel_dim.size),
        space.make_size(n_dim),
        space.make_epilogue(problem.steps, problem.epilogue_dtype, outer_dims, m_dims, n_dim),
        space.make_divisor(config.split),
        tile,
        bool(config.resident),
    )
    return Kernel("tma_gemm", arguments, cta_count, config.warps, config.stages)
