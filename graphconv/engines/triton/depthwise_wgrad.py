"""The engine of the depthwise wgrad kernel."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from graphconv.devices import Device
from graphconv.engines.candidate_id import CandidateId
from graphconv.engines.priority import LayerTraits, Priority, Tier
from graphconv.engines.triton.arguments import Kernel
from graphconv.engines.triton.engine import TritonEngine
from graphconv.engines.triton.geometry import ImplicitGemm
from graphconv.engines.triton.iteration_space import B_SLOT, Dim, IterationSpace
from graphconv.engines.triton.pointwise import select_block_size
from graphconv.engines.triton.prefetch import plan_prefetches
from graphconv.engines.triton.split_k import schedule_split_k
from graphconv.engines.triton.thread_tiles import ThreadTiling
from graphconv.errors import UnsupportedError
from graphconv.graph import ConvKind, DType, Problem
from graphconv.graph.tensor import get_filters_last_order
from graphconv.runtime.schedule import Schedule

# The (height, width) of thread tiles, in heuristic order.
_CHANNELS_LAST_TILES = ((2, 7), (4, 7), (1, 7))
_CHANNELS_FIRST_TILES = ((7, 2), (7, 1), (4, 4))
_CHANNELS_FIRST_STRIDED_TILES = ((2, 2), (7, 1))
_THREAD_COUNT, _VECTOR_WIDTH = 128, 2
# With more multiply-adds per thread tile, a thread spills registers.
_MAX_MULTIPLY_ADDS = 400


class DepthwiseWgradConfig(NamedTuple):
    """A CTA processes `m` thread tiles of `h` x `w` positions of dy per step, for `c` channels.

    Attributes:
        passes: The number of passes over the filter's rows. Each pass has its own CTAs.
        split: The number of split-K slices.
    """

    h: int
    w: int
    m: int
    c: int
    passes: int
    split: int


class DepthwiseWgradEngine(TritonEngine[DepthwiseWgradConfig]):
    """Depthwise wgrad in registers, over one or two spatial axes."""

    id = CandidateId("triton", "depthwise-wgrad")
    compiles_slowly = True

    def get_priority(self, layer: LayerTraits, rewritten_id: CandidateId) -> Priority | None:
        return Priority(Tier.PREFERRED_SPECIALIZED) if layer.is_depthwise else None

    def list_configs(self, problem: Problem, device: Device) -> list[DepthwiseWgradConfig]:
        _require_depthwise_wgrad(problem)
        tiling, is_channels_last = ThreadTiling(_to_forward(problem)), problem.a.strides[1] == 1
        pass_count = tiling.count_passes(is_channels_last)
        tap_count = tiling.tap_count // pass_count
        channels = select_block_size(problem.groups, (32, 16)) if is_channels_last else 1
        tiles_per_step = _THREAD_COUNT * min(_VECTOR_WIDTH, channels) // channels
        cta_count, configs = -(-problem.groups // channels) * pass_count, []
        for h, w in _list_thread_tiles(problem, is_channels_last, pass_count):
            if h * w * tap_count > _MAX_MULTIPLY_ADDS and min(h, w) > 1:
                continue
            h, w = tiling.adjust_tile_size(h, w, is_channels_last)
            occupancy = _estimate_occupancy(tap_count, is_channels_last)
            slice_count = max(occupancy * device.sm_count // cta_count, 1)
            # With at least 2, only the channel count decides whether split-K is used, so another
            # batch or image size needs no compilation.
            step_count = max(-(-tiling.count_tiles(h, w) // tiles_per_step), 2)
            split = min(slice_count, step_count)
            configs.append(DepthwiseWgradConfig(h, w, tiles_per_step, channels, pass_count, split))
        return configs

    def build_schedule(
        self, problem: Problem, device: Device, config: DepthwiseWgradConfig
    ) -> Schedule[Kernel]:
        build_kernel = partial(_build_kernel, device=device, config=config)
        return schedule_split_k(
            problem, device, config.split, build_kernel, get_filters_last_order(problem.w.ndim)
        )


def _require_depthwise_wgrad(problem: Problem) -> None:
    subject = "the depthwise wgrad kernel"
    if problem.kind is not ConvKind.WGRAD:
        raise UnsupportedError(f"{subject} requires kind=wgrad, got kind={problem.kind}")
    if problem.w.shape[1] > 1:
        raise UnsupportedError(f"{subject} requires 1 channel per group, got {problem.w.shape[1]}")
    if not problem.reduction_size:
        raise UnsupportedError(f"{subject} requires a reduction size > 0, got 0")
    if problem.dtype.itemsize == 1 or problem.dtype is DType.FLOAT64:
        raise UnsupportedError(f"{subject} does not support dtype={problem.dtype}")
    x_stride, dy_stride = problem.a.strides[1], problem.b.strides[1]
    if (x_stride == 1) != (dy_stride == 1):
        raise UnsupportedError(
            f"{subject} requires a channel stride of 1 in both x and dy or in neither, "
            f"got {x_stride} and {dy_stride}"
        )


def _list_thread_tiles(
    problem: Problem, is_channels_last: bool, pass_count: int
) -> Sequence[tuple[int, int]]:
    if is_channels_last:
        return (
            sorted(_CHANNELS_LAST_TILES, reverse=True) if pass_count > 1 else _CHANNELS_LAST_TILES
        )
    return _CHANNELS_FIRST_STRIDED_TILES if max(problem.stride) > 1 else _CHANNELS_FIRST_TILES


def _estimate_occupancy(tap_count: int, is_channels_last: bool) -> int:
    """Return the number of CTAs for which an SM has registers."""
    if not is_channels_last:
        return 5
    return 4 if tap_count < 9 else 3 if tap_count < 16 else 2


def _to_forward(problem: Problem) -> Problem:
    """Return the forward convolution of a wgrad, which has the same thread tiles."""
    w = replace(problem.w, dtype=problem.dtype, alignment=problem.dtype.itemsize)  # Never read.
    return replace(
        problem, kind=ConvKind.FORWARD, inputs=(problem.x, w), output=problem.y, steps=()
    )


def _build_kernel(problem: Problem, device: Device, config: DepthwiseWgradConfig) -> Kernel:
    tiling, (x, dy, *epilogue_tensors) = ThreadTiling(_to_forward(problem)), problem.tensors
    batch_dim = Dim(1, (x.strides[0], dy.strides[0], *(0 for _ in epilogue_tensors)))
    channel_dim = Dim(
        problem.groups, (x.strides[1], dy.strides[1], *(t.strides[0] for t in epilogue_tensors))
    )
    spatial_strides = ((0,) * (4 - t.ndim) + t.strides[2:] for t in problem.tensors)
    spatial_dims = [Dim(1, strides) for strides in zip(*spatial_strides, strict=True)]
    slice_dim = ImplicitGemm.from_problem(problem).make_slice_dim(config.split)
    space = IterationSpace(
        problem.tensors,
        [batch_dim, channel_dim, slice_dim, *spatial_dims],
        slice_dim.size * problem.w.size,
    )
    cta_count = -(-problem.groups // config.c) * config.passes * config.split
    arguments = (
        tiling.space.make_settings(device, plan_prefetches(problem, device, cta_count)),
        *tiling.make_arguments(config.h, config.w, config.passes)[:-1],
        space.make_pointer(B_SLOT),
        space.make_strides([batch_dim, *spatial_dims, channel_dim], B_SLOT),
        space.make_epilogue(
            problem.steps, problem.epilogue_dtype, [slice_dim], spatial_dims, channel_dim
        ),
        space.make_divisor(config.split),
        config.m,
        config.c,
        problem.flip,
    )
    return Kernel("depthwise_wgrad", arguments, cta_count)
