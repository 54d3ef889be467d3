"""The tile configs of the GEMM kernels, and their heuristic order."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphconv.devices import Device
from graphconv.engines.base import MEMORY_BOUND_K
from graphconv.engines.triton.geometry import ImplicitGemm
from graphconv.engines.triton.iteration_space import count_elements
from graphconv.engines.triton.kernel_params import TileConfig
from graphconv.engines.triton.pointwise import MAX_SERIAL_SLICES, ceil_to_power_of_two
from graphconv.errors import UnsupportedError
from graphconv.graph import ConvKind, DType, Problem
from graphconv.graph.activations import CHEAP_ACTIVATIONS
from graphconv.graph.tensor import FULL_ALIGNMENT

# With more accumulator elements per thread, no registers remain for the epilogue's operands or for
# a second accumulator.
_MAX_SMALL_ACCUMULATOR_SIZE = 64
# On products of one sign, a larger K step would lose more precision than float8's bound allows.
_MAX_FLOAT8_TILE_K = 64
# Up to this GEMM K the kernel is bound by memory bandwidth.
STREAMING_K = 128
# Above this GEMM K, more pipeline stages gain more than a second CTA per SM does.
DEEP_PIPELINE_K = 1280
# Above this GEMM K the kernel is compute-bound, and small GEMMs benefit from split-K.
COMPUTE_BOUND_K = 2400
# With a smaller K per split-K slice, a second CTA per SM costs more time than it hides.
_LARGE_SLICE_K = 768
# The cost model measures time in the bytes that an SM transfers meanwhile. These are the costs of
# launching the split-K reduction, of reducing one partial result, and of one K step's latency.
_LAUNCH_COST, _REDUCTION_COST, _STEP_LATENCY_COST = 128 << 10, 32, 8 << 10
# Rows of up to this size load slowly, especially through TMA.
NARROW_ROW_BYTES = 64


class GemmConfig(NamedTuple):
    """An `m` x `n` output tile with a K step of `k`.

    Attributes:
        split: The number of split-K slices.
        resident: The number of persistent CTAs per SM, or 0 for one CTA per tile.
    """

    m: int
    n: int
    k: int
    warps: int
    stages: int
    split: int = 1
    resident: int = 0

    @property
    def accumulator_size(self) -> int:
        """The number of accumulator elements per thread."""
        return self.m * self.n // (32 * self.warps)

    def make_tile_config(self, problem: Problem) -> TileConfig:
        """`problem` is the one before split-K, whose output dtype sets the required precision."""
        has_spare_registers = self.accumulator_size <= _MAX_SMALL_ACCUMULATOR_SIZE
        return TileConfig(
            m=self.m,
            n=self.n,
            k=self.k,
            is_integer=problem.dtype.is_integer,
            preload_operands=has_spare_registers and not self.resident,
            promote_accumulator=_needs_promotion(problem),
        )


# These K steps are for 16-bit elements. Other dtypes load the same number of bytes per step.
_TINY = GemmConfig(16, 16, 256, 2, 4)
_TALL = GemmConfig(128, 64, 64, 4, 3)
_SQUARE = GemmConfig(128, 128, 64, 4, 3)
_DEEP_PIPELINE = GemmConfig(128, 128, 64, 8, 5)
_LARGE = GemmConfig(128, 256, 64, 8, 4)
_WIDE = GemmConfig(64, 128, 64, 4, 3)
_SMALL = GemmConfig(64, 64, 64, 4, 4)
_SMALL_WITH_LARGE_K = GemmConfig(64, 64, 128, 4, 4)
_GATHER_CONFIGS = (
    _TALL,
    _SQUARE,
    GemmConfig(128, 128, 64, 8, 4),
    GemmConfig(128, 64, 32, 4, 3),
    _WIDE,
    _SMALL,
    GemmConfig(256, 32, 32, 4, 3),
    GemmConfig(64, 32, 128, 4, 4),
)
_TMA_CONFIGS = (
    _SQUARE,
    _LARGE,
    _DEEP_PIPELINE,
    GemmConfig(128, 64, 64, 4, 4),
    GemmConfig(128, 128, 64, 8, 3),
    _WIDE,
    _WIDE._replace(stages=4),
    _SMALL._replace(stages=3),
    _SMALL._replace(stages=6),
    _SMALL_WITH_LARGE_K,
    GemmConfig(64, 32, 128, 4, 5),
    GemmConfig(128, 256, 64, 8, 3, resident=1),
    GemmConfig(128, 128, 64, 8, 4, resident=1),
    _SQUARE._replace(resident=2),
    _TALL._replace(resident=2),
    _WIDE._replace(resident=2),
    _SMALL._replace(stages=3, resident=3),
)
_TMA_WGRAD_CONFIGS = (
    _DEEP_PIPELINE,
    _SQUARE,
    _LARGE,
    _WIDE._replace(stages=4),
    _SMALL_WITH_LARGE_K,
    GemmConfig(64, 32, 128, 4, 4),
)
# 3xTF32 needs a second accumulator, so these have fewer accumulator elements per thread.
_FLOAT32_CONFIGS = (
    GemmConfig(128, 64, 64, 4, 3),
    GemmConfig(128, 128, 64, 8, 3),
    GemmConfig(128, 128, 128, 8, 2),
    GemmConfig(128, 64, 128, 8, 2),
    GemmConfig(256, 64, 64, 8, 3),
    GemmConfig(64, 64, 64, 4, 3),
    GemmConfig(64, 64, 128, 4, 2),
)


def _needs_promotion(problem: Problem) -> bool:
    """Tensor cores truncate while accumulating, which is visible in float8 or a wider output."""
    has_wider_output = problem.dtype.itemsize == 2 and problem.output.dtype.itemsize > 2
    return has_wider_output or problem.dtype is DType.FLOAT8


class GemmShape(NamedTuple):
    """The sizes of `gemm_count` GEMMs, and the other properties that select their tiles.

    Attributes:
        inner_k: The size of the innermost K dim.
        has_single_pixel: Whether each output image has only one position.
        count_m_tiles: Returns the number of tiles of a given M that cover the GEMM, or 0 if such
            tiles cannot cover it.
    """

    gemm_count: int
    m: int
    n: int
    k: int
    inner_k: int
    itemsize: int
    has_single_pixel: bool
    is_wgrad: bool
    promote_accumulator: bool
    has_expensive_activation: bool
    count_m_tiles: Callable[[int], int]

    @classmethod
    def from_gemm(cls, gemm: ImplicitGemm) -> "GemmShape":
        gemm_count, m, k = map(count_elements, (gemm.outer_dims, gemm.m_dims, gemm.k_dims))
        problem = gemm.problem
        is_wgrad = problem.kind is ConvKind.WGRAD
        return cls(
            gemm_count=gemm_count,
            m=m,
            n=gemm.n_dim.size,
            k=k,
            inner_k=gemm.k_dims[-1].size,
            itemsize=problem.dtype.itemsize,
            has_single_pixel=not is_wgrad and max(problem.output.shape[2:]) == 1,
            is_wgrad=is_wgrad,
            promote_accumulator=_needs_promotion(problem),
            has_expensive_activation=any(
                step.function and step.function.name not in CHEAP_ACTIVATIONS
                for step in problem.steps
            ),
            count_m_tiles=lambda tile_m: -(-m // tile_m),
        )

    def count_square_waves(self, device: Device) -> float:
        """Return the number of square tiles per SM that the output fills."""
        output_size = self.gemm_count * self.m * max(self.n, 16)
        return output_size / (device.sm_count * _SQUARE.m * _SQUARE.n)

    def is_large(self, device: Device) -> bool:
        return self.count_square_waves(device) > 1

    def is_small(self, device: Device) -> bool:
        """Return whether square tiles would leave more than about half of the SMs idle."""
        return 2.2 * self.count_square_waves(device) <= 1

    @property
    def fits_square_tiles(self) -> bool:
        """Whether square tiles pad N no more than tall tiles do."""
        return -self.n % _SQUARE.n == -self.n % _TALL.n

    @property
    def normalized_k(self) -> int:
        """The K of a 16-bit GEMM that takes the same time."""
        return self.k * self.itemsize // 2

    @property
    def is_compute_bound(self) -> bool:
        return self.normalized_k > COMPUTE_BOUND_K and not self.is_wgrad

    def count_k_steps(self, tile_k: int) -> int:
        return -(-self.k // tile_k)

    def count_ctas(self, config: GemmConfig) -> int:
        tile_count = self.count_m_tiles(config.m) * -(-self.n // config.n)
        return self.gemm_count * tile_count * config.split


def require_tensor_cores(problem: Problem, device: Device) -> None:
    if problem.dtype is DType.FLOAT64:
        raise UnsupportedError("the tensor core kernels do not support dtype=float64")
    if not problem.reduction_size:
        raise UnsupportedError("the tensor core kernels require a reduction size > 0, got 0")
    if device.capability < 80:
        raise UnsupportedError(
            f"the tensor core kernels require sm_80 or later, got sm_{device.capability}"
        )


def list_gather_configs(shape: GemmShape, device: Device) -> list[GemmConfig]:
    """Return the configs of the gather GEMM kernel in heuristic order."""
    if shape.has_single_pixel:
        first = _TINY
    elif shape.is_small(device):
        first = _add_split_k(_SMALL, shape, device) if shape.is_compute_bound else _SMALL
    elif shape.inner_k * shape.itemsize <= NARROW_ROW_BYTES and shape.k > STREAMING_K:
        # Few channels make each load narrow, and small K steps keep more loads in flight.
        first = _TALL._replace(k=32)
    elif shape.n <= 64:
        first = _TALL
    else:
        has_large_k = shape.normalized_k > MEMORY_BOUND_K // 2
        first = _SQUARE if has_large_k and shape.is_large(device) else _WIDE
    configs: tuple[GemmConfig, ...] = (first, *_GATHER_CONFIGS)
    if shape.is_wgrad:  # Its loads are often narrow, and narrow loads need more registers.
        configs = tuple(config for config in configs if config.k <= 64)
    if shape.itemsize == 4 and not shape.has_single_pixel:
        # Square tiles exclude a second CTA per SM, whose MMAs would hide the 3xTF32 decomposition.
        configs = tuple(c for c in _FLOAT32_CONFIGS if c.n == 64 or not shape.is_wgrad)
    clamped = [_clamp_config(config, shape, shape.k, device) for config in configs]
    return _rank_configs(clamped, shape, device, 8)


def list_tma_configs(shape: GemmShape, device: Device, allow_persistent: bool) -> list[GemmConfig]:
    """Return the configs of the TMA GEMM kernel in heuristic order."""
    if shape.is_small(device):
        first = (
            _add_split_k(_TALL._replace(stages=4), shape, device)
            if shape.is_compute_bound
            else _SMALL_WITH_LARGE_K
        )
    elif not shape.is_large(device):
        first = (
            _DEEP_PIPELINE
            if shape.normalized_k > DEEP_PIPELINE_K and shape.n > 64
            else _TALL._replace(stages=4)
        )
    elif shape.normalized_k > MEMORY_BOUND_K or shape.promote_accumulator:
        # Promotion waits for each K step, which more CTAs hide better than persistent CTAs do.
        first = _SQUARE
    else:
        # A persistent CTA has few spare registers, and an expensive activation needs many.
        is_square = (
            shape.normalized_k > STREAMING_K
            and shape.fits_square_tiles
            and not shape.has_expensive_activation
        )
        first = (_SQUARE if is_square else _TALL)._replace(resident=2)
    configs: tuple[GemmConfig, ...] = (first, *_TMA_CONFIGS)
    if shape.itemsize == 4:
        configs = (_FLOAT32_CONFIGS[0]._replace(split=first.split), *_FLOAT32_CONFIGS)
    if not allow_persistent:
        configs = tuple(config._replace(resident=0) for config in configs)
    clamped = [_clamp_config(config, shape, shape.inner_k, device) for config in configs]
    return _rank_configs([c for c in clamped if shape.count_m_tiles(c.m)], shape, device, 14)


def list_tma_wgrad_configs(
    shape: GemmShape, device: Device, k_steps: Sequence[int]
) -> list[GemmConfig]:
    """Return the configs of the TMA wgrad kernel whose `k` is in `k_steps`, in heuristic order."""
    # K depends on the batch and image sizes, so clamping to it would cost more compilations.
    unbounded = shape._replace(k=sys.maxsize)
    clamped = [
        _clamp_config(config, unbounded, unbounded.k, device)
        for config in _TMA_WGRAD_CONFIGS
        if config.k in k_steps
    ]
    return _rank_configs(clamped, shape, device, 8)


def _add_split_k(config: GemmConfig, shape: GemmShape, device: Device) -> GemmConfig:
    """Return `config` with enough split-K slices to fill the GPU."""
    slice_count = 2 * device.sm_count // max(shape.count_ctas(config), 1)
    if shape.normalized_k < slice_count * _LARGE_SLICE_K:
        slice_count //= 2
    # More slices need another variant of the reduction kernel, which only a very large K amortizes.
    max_slice_count = max(MAX_SERIAL_SLICES, shape.normalized_k // (8 * _LARGE_SLICE_K))
    return config._replace(split=min(max(slice_count, 2), max_slice_count))


def _clamp_config(config: GemmConfig, shape: GemmShape, max_k: int, device: Device) -> GemmConfig:
    """Shrink `config` to the problem's channels and the device's shared memory, but not to M."""
    n = min(config.n, max(ceil_to_power_of_two(shape.n), 16))
    min_k = 32 if shape.itemsize == 1 else 16
    k = min(config.k * 2 // shape.itemsize, max(ceil_to_power_of_two(max_k), min_k))
    if shape.promote_accumulator and shape.itemsize == 1:
        k = min(k, _MAX_FLOAT8_TILE_K)
    # float32 also needs shared memory for the high and low parts of 3xTF32.
    stage_bytes = (config.m + n) * k * shape.itemsize
    max_stages = device.max_shared_bytes // stage_bytes - (shape.itemsize == 4)
    useful_stages = config.stages if config.resident else shape.count_k_steps(k)
    config = config._replace(n=n, k=k, stages=min(config.stages, max(max_stages, 1), useful_stages))
    while shape.promote_accumulator and config.accumulator_size > _MAX_SMALL_ACCUMULATOR_SIZE:
        config = config._replace(n=config.n // 2)
    return config


def _rank_configs(
    configs: list[GemmConfig], shape: GemmShape, device: Device, max_count: int
) -> list[GemmConfig]:
    """Add split-K variants, and sort by estimated cost.

    The first config stays first, because it depends only on the class of layer.
    """
    ranked = [c for c in configs if shape.count_ctas(c) > c.resident * device.sm_count]
    for config in (config._replace(split=1) for config in configs):
        # A wgrad streams through K, so it benefits from full occupancy.
        occupancy = _estimate_occupancy(config, shape, device) if shape.is_wgrad else 1
        for cta_count in (device.sm_count * occupancy, device.sm_count):
            split = min(cta_count // shape.count_ctas(config), shape.count_k_steps(config.k) // 4)
            if split > 1 and not config.resident:
                ranked.append(config._replace(split=split))
    ranked.sort(key=lambda config: _estimate_cost(config, shape, device))
    # A wgrad has a small output and a large K, so it normally uses split-K.
    return list(dict.fromkeys(ranked if shape.is_wgrad else configs[:1] + ranked))[:max_count]


def _estimate_occupancy(config: GemmConfig, shape: GemmShape, device: Device) -> int:
    """Return the number of CTAs for which an SM has shared memory and registers."""
    stage_bytes = (config.m + config.n) * config.k * shape.itemsize
    return max(min(device.max_shared_bytes // (config.stages * stage_bytes), 16 // config.warps), 1)


def _estimate_cost(config: GemmConfig, shape: GemmShape, device: Device) -> float:
    """Return roughly the number of bytes that the busiest SM transfers."""
    wave_count = -(-shape.count_ctas(config) // device.sm_count)
    step_count = -(-shape.count_k_steps(config.k) // config.split)
    load_cost = step_count * config.k * (config.m + config.n) * shape.itemsize
    if shape.is_wgrad:
        vector_bytes = math.gcd(shape.inner_k * shape.itemsize, FULL_ALIGNMENT)
        load_cost *= FULL_ALIGNMENT // vector_bytes
        # Each K step also waits for memory, unless other CTAs keep the SM busy.
        round_count = -(-wave_count // _estimate_occupancy(config, shape, device))
        load_cost += step_count * _STEP_LATENCY_COST * round_count // wave_count
    # The epilogue's latency is hidden only if another CTA or the next tile keeps loads in flight.
    epilogue_cost = 2 if config.resident or (wave_count > 1 and config.warps == 4) else 6
    tile_size = config.m * config.n
    split_cost = config.split > 1 and _LAUNCH_COST + _REDUCTION_COST * tile_size * wave_count
    return wave_count * (load_cost + epilogue_cost * tile_size) + split_cost
