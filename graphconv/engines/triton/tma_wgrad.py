"""The engine of the TMA wgrad kernel."""

import math
from functools import partial

from graphconv.devices import Device
from graphconv.engines.candidate_id import CandidateId
from graphconv.engines.priority import LayerTraits, Priority, get_specialized_priority
from graphconv.engines.triton.arguments import Kernel
from graphconv.engines.triton.engine import TritonEngine
from graphconv.engines.triton.gemm_priority import LARGE_WGRAD_K, get_gemm_shape
from graphconv.engines.triton.geometry import ImplicitGemm
from graphconv.engines.triton.iteration_space import A_SLOT, B_SLOT, Dim, merge_dims
from graphconv.engines.triton.kernel_params import TileConfig
from graphconv.engines.triton.prefetch import plan_prefetches
from graphconv.engines.triton.split_k import schedule_split_k
from graphconv.engines.triton.tiles import GemmConfig, GemmShape, list_tma_wgrad_configs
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
from graphconv.graph.tensor import get_channels_last_order
from graphconv.runtime.schedule import Schedule

# The numbers of positions of dy that one K step may load.
_K_STEPS = (64, 128)
# The maximum ratio of the positions that the boxes cover to the positions of dy.
_MAX_PADDING_RATIO = 1.3
# Up to this FLOP count, latency matters more than cuDNN's wider choice of tiles.
_MAX_LATENCY_BOUND_FLOPS = 8e9
# The gradient of a filter with more elements has enough tiles to suffer from wave quantization.
_MAX_SMALL_FILTER_SIZE = 1 << 20


class TmaWgradEngine(TritonEngine[GemmConfig]):
    """An implicit GEMM with TMA loads, for a channels-last 16-bit wgrad with one group."""

    id = CandidateId("triton", "boxed-wgrad")

    def get_priority(self, layer: LayerTraits, rewritten_id: CandidateId) -> Priority | None:
        if not layer.is_wgrad or layer.problem.groups > 1 or layer.problem.dtype is DType.FLOAT32:
            return None
        return get_specialized_priority(_is_preferred(layer))

    def list_configs(self, problem: Problem, device: Device) -> list[GemmConfig]:
        if problem.kind is not ConvKind.WGRAD:
            raise UnsupportedError(
                f"the TMA wgrad kernel requires kind=wgrad, got kind={problem.kind}"
            )
        if problem.dtype.itemsize != 2:
            raise UnsupportedError(
                f"the TMA wgrad kernel requires a 16-bit dtype, got dtype={problem.dtype}"
            )
        gemm = ImplicitGemm.from_problem(problem)
        axes, _ = _describe_x(gemm)
        require_tma(gemm, axes, device)
        x, dy = (problem.a, problem.b)
        require_tma_layout(x, axes, x.strides[1])
        require_tma_layout(dy, _describe_dy(axes), dy.strides[1])
        k_steps = [k_step for k_step in _K_STEPS if _can_tile_efficiently(axes, k_step)]
        if not k_steps:
            raise UnsupportedError(
                f"the batch and spatial sizes of dy (shape={dy.shape}) do not divide into TMA "
                f"boxes of {' or '.join(map(str, _K_STEPS))} positions"
            )
        out_channels, in_channels, *filter_size = problem.w.shape
        shape = GemmShape.from_gemm(gemm)._replace(
            gemm_count=math.prod(filter_size),
            m=out_channels,
            n=in_channels,
            inner_k=min(k_steps),  # TMA loads a box as efficiently as a contiguous range.
            count_m_tiles=lambda tile_m: -(-out_channels // tile_m),
        )
        return list_tma_wgrad_configs(shape, device, k_steps)

    def build_schedule(
        self, problem: Problem, device: Device, config: GemmConfig
    ) -> Schedule[Kernel]:
        tile = config.make_tile_config(problem)
        build_kernel = partial(_build_kernel, device=device, config=config, tile=tile)
        return schedule_split_k(
            problem, device, config.split, build_kernel, get_channels_last_order(problem.w.ndim)
        )


def _is_preferred(layer: LayerTraits) -> bool:
    """Return whether this engine should precede cuDNN and the gather kernel."""
    problem, gemm_k = layer.problem, get_gemm_shape(layer).k
    if not layer.is_channels_last or layer.is_stem or gemm_k <= 64:
        return False
    if layer.is_pointwise:  # cuDNN runs this as cuBLAS would, with an inefficient split-K.
        return problem.flops <= _MAX_LATENCY_BOUND_FLOPS / 4 or problem.w.size <= 256 * 256
    fills_tiles = (problem.w.shape[0] | problem.w.shape[1]) % 128 == 0
    if fills_tiles and gemm_k >= LARGE_WGRAD_K:
        return True
    has_few_tiles = max(problem.stride) > 1 or problem.w.size <= _MAX_SMALL_FILTER_SIZE
    return problem.flops <= _MAX_LATENCY_BOUND_FLOPS and has_few_tiles


def _describe_x(gemm: ImplicitGemm) -> tuple[list[TmaAxis], list[Dim]]:
    """Return the axes that map positions of dy to x, and the dim of the filter taps along each."""
    *_, batch_dim = gemm.k_dims
    unit_dim = Dim(1, (0,) * len(batch_dim.strides))
    if all(window.m_dim.size == 1 and window.is_always_in_bounds for window in gemm.windows):
        dims = merge_dims([batch_dim, *gemm.k_dims[:-1]])
        return [TmaAxis.from_dim(dim, A_SLOT) for dim in dims], [unit_dim] * len(dims)
    axes = [
        TmaAxis(
            output_dim=window.k_dim,
            input_size=window.input_size,
            input_stride=window.input_stride,
            tap_count=window.m_dim.size,
            output_step=window.k_step,
            tap_step=window.m_step,
            origin=window.origin,
        )
        for window in gemm.windows
    ]
    return [TmaAxis.from_dim(batch_dim, A_SLOT), *axes], [unit_dim, *gemm.m_dims[1:]]


def _describe_dy(x_axes: list[TmaAxis]) -> list[TmaAxis]:
    return [TmaAxis.from_dim(axis.output_dim, B_SLOT) for axis in x_axes]


def _select_box_shape(axes: list[TmaAxis], k_step: int) -> BoxShape | None:
    """Return the shape that covers dy with the fewest boxes. Ties favor long inner axes."""
    shapes = (
        shape for shape in iter_box_shapes(axes, k_step) if all(map(_is_nan_safe, axes, shape))
    )
    return min(shapes, key=lambda shape: (count_boxes(axes, shape), shape), default=None)


def _can_tile_efficiently(axes: list[TmaAxis], k_step: int) -> bool:
    if not (box_shape := _select_box_shape(axes, k_step)):
        return False
    covered_size = (count_boxes(axes, box_shape) - 1) * k_step  # The last box may be partial.
    return covered_size < _MAX_PADDING_RATIO * math.prod(axis.output_dim.size for axis in axes)


def _is_nan_safe(axis: TmaAxis, box_dim: int) -> bool:
    """Return whether a box that extends past the end of dy is also past the end of x there.

    TMA fills dy with zeros, which would spread a NaN in x to taps that never read it.
    """
    min_tap_offset = min((axis.tap_count - 1) * axis.tap_step, 0)
    x_position = axis.output_dim.size * axis.output_step + axis.origin + min_tap_offset
    return axis.output_dim.size % box_dim == 0 or x_position >= axis.input_size


def _build_kernel(problem: Problem, device: Device, config: GemmConfig, tile: TileConfig) -> Kernel:
    gemm = ImplicitGemm.from_problem(problem)
    space, (axes, tap_dims) = gemm.make_iteration_space(config.split), _describe_x(gemm)
    box_shape = _select_box_shape(axes, config.k) or ()
    # The kernel computes the transpose of `gemm`: M is dy's channel, and N is x's channel.
    n_dim, m_dim = gemm.m_dims[0], gemm.n_dim
    cta_count = -(-m_dim.size // config.m) * -(-n_dim.size // config.n) * config.split
    cta_count *= math.prod(axis.tap_count for axis in axes)
    outer_dims = [gemm.make_slice_dim(config.split), *tap_dims]
    arguments = (
        space.make_settings(device, plan_prefetches(problem, device, cta_count)),
        make_tensor_map(space.make_pointer(A_SLOT), axes, box_shape, n_dim.size, config.n),
        make_tensor_map(
            space.make_pointer(B_SLOT), _describe_dy(axes), box_shape, m_dim.size, config.m
        ),
        make_tma_tiling(space, axes, box_shape),
        space.make_size(m_dim),
        space.make_size(n_dim),
        space.make_epilogue(problem.steps, problem.epilogue_dtype, outer_dims, [m_dim], n_dim),
        space.make_divisor(config.split),
        tile,
    )
    return Kernel("tma_wgrad", arguments, cta_count, config.warps, config.stages)
