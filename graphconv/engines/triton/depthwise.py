"""The engine of the depthwise kernel."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from graphconv.devices import Device
from graphconv.engines.candidate_id import CandidateId
from graphconv.engines.priority import LayerTraits, Priority, Tier
from graphconv.engines.triton.arguments import Kernel
from graphconv.engines.triton.engine import TritonEngine, schedule_kernel
from graphconv.engines.triton.iteration_space import A_SLOT, B_SLOT, LINE_BYTES
from graphconv.engines.triton.prefetch import plan_prefetches
from graphconv.engines.triton.thread_tiles import MAX_UNROLLED_TAPS, ThreadTiling
from graphconv.errors import UnsupportedError
from graphconv.graph import DType, Problem
from graphconv.runtime.schedule import Schedule

_THREAD_COUNT = 128
# The (height, width, channels) of thread tiles, in heuristic order. Widths of 7 and 14 divide the
# image sizes that derive from 224, and waste little on other sizes.
_UNROLLED_TILES = ((2, 7, 2), (4, 4, 2), (1, 7, 4))
_MULTIPASS_TILES = ((1, 14, 2), (2, 14, 2), (1, 14, 4), (1, 7, 4))
_CHANNELS_FIRST_TILES = ((7, 2, 1), (7, 1, 1), (4, 4, 1))
_CHANNELS_FIRST_STRIDED_TILES = ((7, 1, 1), (7, 2, 1))
# A strided dgrad reads few inputs per output.
_STRIDED_DGRAD_TILES = ((4, 4, 2), (2, 14, 2), (2, 4, 4))
_CHANNELS_FIRST_STRIDED_DGRAD_TILES = ((8, 2, 1), (14, 2, 1), (4, 2, 1))


class DepthwiseConfig(NamedTuple):
    """A thread tile of `h` x `w` outputs and `c` channels.

    Attributes:
        lanes: The number of adjacent threads that compute adjacent channels.
        passes: The number of passes over the filter's rows.
    """

    h: int
    w: int
    c: int
    lanes: int
    passes: int


class DepthwiseEngine(TritonEngine[DepthwiseConfig]):
    """Depthwise forward and dgrad in registers, over one or two spatial axes."""

    id = CandidateId("triton", "depthwise")
    compiles_slowly = True

    def get_priority(self, layer: LayerTraits, rewritten_id: CandidateId) -> Priority | None:
        # Repacking is worthwhile only for a filter that is too large to stay in registers.
        is_unrolled = layer.problem.reduction_size <= MAX_UNROLLED_TAPS
        if not layer.is_depthwise or (is_unrolled and rewritten_id.has_rewrite("repack")):
            return None
        return Priority(Tier.PREFERRED_SPECIALIZED)

    def list_configs(self, problem: Problem, device: Device) -> list[DepthwiseConfig]:
        if problem.w.shape[1] > 1:
            raise UnsupportedError(
                f"the depthwise kernel requires 1 channel per group, got {problem.w.shape[1]}"
            )
        if problem.dtype is DType.FLOAT64:
            raise UnsupportedError("the depthwise kernel does not support dtype=float64")
        tiling = ThreadTiling(problem)
        tap_count, is_channels_last = tiling.tap_count, _is_channels_last(problem)
        configs = []
        for h, w, c in _list_thread_tiles(problem, tap_count, is_channels_last):
            c = math.gcd(c, problem.groups, tiling.space.get_vector_width(A_SLOT))
            # The strided weight loads of a large filter are cheaper if a warp spans few channels.
            target = LINE_BYTES // (1 if tap_count <= 9 else 2) // (c * problem.dtype.itemsize)
            lanes = _find_divisor(problem.groups // c, max(target, 1)) if is_channels_last else 1
            h, w = tiling.adjust_tile_size(h, w, is_channels_last)
            configs.append(DepthwiseConfig(h, w, c, lanes, tiling.count_passes(is_channels_last)))
        return configs

    def build_schedule(
        self, problem: Problem, device: Device, config: DepthwiseConfig
    ) -> Schedule[Kernel]:
        tiling = ThreadTiling(problem)
        tile_count = tiling.count_tiles(config.h, config.w)
        cta_count = -(-tile_count * problem.groups // (config.c * _THREAD_COUNT))
        arguments = (
            tiling.space.make_settings(device, plan_prefetches(problem, device, cta_count)),
            *tiling.make_arguments(config.h, config.w, config.passes),
            tiling.space.make_divisor(config.lanes),
            _THREAD_COUNT,
            config.c,
            tiling.gemm.outer_dims[0].strides[B_SLOT] == 1,
            not _is_channels_last(problem),
        )
        return schedule_kernel(problem, Kernel("depthwise", arguments, cta_count))


def _list_thread_tiles(
    problem: Problem, tap_count: int, is_channels_last: bool
) -> Sequence[tuple[int, int, int]]:
    if problem.is_strided_dgrad:
        return _STRIDED_DGRAD_TILES if is_channels_last else _CHANNELS_FIRST_STRIDED_DGRAD_TILES
    if is_channels_last:
        return _UNROLLED_TILES if tap_count <= MAX_UNROLLED_TAPS else _MULTIPASS_TILES
    return _CHANNELS_FIRST_STRIDED_TILES if max(problem.stride) > 1 else _CHANNELS_FIRST_TILES


def _is_channels_last(problem: Problem) -> bool:
    return problem.a.order[-1] == 1


def _find_divisor(dividend: int, target: int) -> int:
    """Return the divisor of `dividend` nearest to `target`, slightly favoring larger ones."""
    divisors = (d for d in range(1, 4 * target + 1) if dividend % d == 0)
    return min(divisors, key=lambda divisor: abs(math.log(divisor / (1.1 * target))))
