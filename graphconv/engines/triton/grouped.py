"""The engine of the grouped kernel."""

import math
from typing import NamedTuple

from graphconv.devices import Device
from graphconv.engines.candidate_id import CandidateId
from graphconv.engines.priority import LayerTraits, Priority, get_specialized_priority
from graphconv.engines.triton.arguments import Kernel
from graphconv.engines.triton.engine import TritonEngine, schedule_kernel
from graphconv.engines.triton.iteration_space import B_SLOT
from graphconv.engines.triton.kernel_params import MergedGroups
from graphconv.engines.triton.prefetch import plan_prefetches
from graphconv.engines.triton.thread_tiles import ThreadTiling
from graphconv.engines.triton.tiles import require_tensor_cores
from graphconv.errors import UnsupportedError
from graphconv.graph import Problem
from graphconv.runtime.schedule import Schedule

_GROUP_SIZES = (2, 4, 8, 16)
_BUNDLE_CHANNELS = 16
# Each tap's matrix needs registers, and so does each row of accumulators in flight.
_MAX_TAPS, _MAX_DILATED_HEIGHT = 9, 5
# The (strip width, bundles per CTA, CTAs per SM) of each config, in heuristic order.
_CTA_SHAPES = ((4, 2, 4), (2, 2, 3), (4, 2, 3), (2, 4, 2), (4, 4, 1), (2, 2, 6))
_STRIP_COUNT, _STAGE_COUNT = 16, 4


class GroupedConfig(NamedTuple):
    """A CTA computes strips of `h` x `w` outputs, with one warp for each of its `bundles`."""

    h: int
    w: int
    bundles: int


class GroupedEngine(TritonEngine[GroupedConfig]):
    """Channels-last 16-bit forward and dgrad with small groups, as block-diagonal GEMMs."""

    id = CandidateId("triton", "grouped")

    def get_priority(self, layer: LayerTraits, rewritten_id: CandidateId) -> Priority | None:
        if not layer.is_grouped or layer.is_wgrad:
            return None
        return get_specialized_priority(layer.has_small_groups or layer.is_channels_last)

    def list_configs(self, problem: Problem, device: Device) -> list[GroupedConfig]:
        require_tensor_cores(problem, device)
        _require_small_groups(problem)
        tiling = ThreadTiling(problem)
        if (dilated_height := _get_dilated_height(tiling)) > _MAX_DILATED_HEIGHT:
            raise UnsupportedError(
                f"the grouped kernel requires a dilated filter height <= {_MAX_DILATED_HEIGHT}, "
                f"got {dilated_height}"
            )
        height, configs = tiling.h_window.m_dim.size, []
        bundle_count = problem.output.shape[1] // _BUNDLE_CHANNELS
        # With a stride or a dilation, a wide strip reuses few inputs and needs many registers.
        is_sparse = max(*problem.stride, *problem.dilation) > 1
        for w, max_bundles, occupancy in sorted(_CTA_SHAPES, key=lambda s: is_sparse * s[0]):
            full_height = GroupedConfig(height, w, math.gcd(max_bundles, bundle_count))
            row_tile_count = max(occupancy * device.sm_count // _count_ctas(tiling, full_height), 1)
            configs.append(full_height._replace(h=-(-height // row_tile_count)))
        return configs

    def build_schedule(
        self, problem: Problem, device: Device, config: GroupedConfig
    ) -> Schedule[Kernel]:
        tiling = ThreadTiling(problem)
        space, gemm, cta_count = tiling.space, tiling.gemm, _count_ctas(tiling, config)
        rows_in_flight = -(-_get_dilated_height(tiling) // tiling.h_window.m_step)
        groups = MergedGroups(
            bundle_count=config.bundles,
            bundle_channels=_BUNDLE_CHANNELS,
            group_channels=problem.w.shape[1],
            weight_n_stride=space.make_stride(gemm.n_dim, B_SLOT),
            weight_k_stride=space.make_stride(gemm.k_dims[-1], B_SLOT),
        )
        prefetches = plan_prefetches(problem, device, cta_count, is_sequential=False)
        arguments = (
            space.make_settings(device, prefetches),
            *tiling.make_arguments(rows_in_flight, config.w, pass_count=1),
            groups,
            space.make_int(config.h),
            _STRIP_COUNT,
        )
        return schedule_kernel(
            problem, Kernel("grouped", arguments, cta_count, config.bundles, _STAGE_COUNT)
        )


def _require_small_groups(problem: Problem) -> None:
    subject = "the grouped kernel"
    group_size, channels = problem.w.shape[1], problem.output.shape[1]
    if problem.dtype.itemsize != 2:
        raise UnsupportedError(f"{subject} requires a 16-bit dtype, got dtype={problem.dtype}")
    if group_size not in _GROUP_SIZES:
        raise UnsupportedError(
            f"{subject} requires one of {_GROUP_SIZES} channels per group, got {group_size}"
        )
    if channels % _BUNDLE_CHANNELS:
        raise UnsupportedError(
            f"{subject} requires a multiple of {_BUNDLE_CHANNELS} channels, got {channels}"
        )
    if problem.a.strides[1] != 1:
        raise UnsupportedError(
            f"{subject} requires a channel stride of 1, got strides={problem.a.strides}"
        )
    if (tap_count := math.prod(problem.w.shape[2:])) > _MAX_TAPS:
        raise UnsupportedError(f"{subject} requires <= {_MAX_TAPS} filter taps, got {tap_count}")
    if problem.signature.aliases and group_size < _BUNDLE_CHANNELS:
        raise UnsupportedError(
            f"{subject} may store an output twice, so an in-place residual requires "
            f"{_BUNDLE_CHANNELS} channels per group, got {group_size}"
        )
    if problem.is_strided_dgrad:
        raise UnsupportedError(
            f"{subject} requires stride=1 in a dgrad, got stride={problem.stride}"
        )


def _get_dilated_height(tiling: ThreadTiling) -> int:
    return (tiling.h_window.k_dim.size - 1) * abs(tiling.h_window.k_step) + 1


def _count_ctas(tiling: ThreadTiling, config: GroupedConfig) -> int:
    height = tiling.h_window.m_dim.size
    tile_count = -(-tiling.count_tiles(height, config.w) // _STRIP_COUNT) * -(-height // config.h)
    return tile_count * tiling.channel_dim.size // (config.bundles * _BUNDLE_CHANNELS)
