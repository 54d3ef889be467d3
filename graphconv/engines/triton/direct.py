"""The engine of the direct kernel."""

from typing import NamedTuple

from graphconv.devices import Device
from graphconv.engines.candidate_id import CandidateId
from graphconv.engines.priority import LayerTraits, Priority, Tier
from graphconv.engines.triton.arguments import Kernel
from graphconv.engines.triton.engine import TritonEngine
from graphconv.engines.triton.geometry import ImplicitGemm
from graphconv.engines.triton.iteration_space import A_SLOT, count_elements
from graphconv.engines.triton.pointwise import ceil_to_power_of_two
from graphconv.engines.triton.split_k import schedule_split_k
from graphconv.graph import DType, Problem
from graphconv.runtime.schedule import Schedule

_TILE_SIZE = 512
# With a larger K per slice, sequential float32 additions would lose too much precision.
_MAX_FLOAT32_SLICE_K = 4096
_MIN_SLICE_K = 64


class DirectConfig(NamedTuple):
    """A tile of `columns` output channels, with `split` split-K slices."""

    columns: int
    split: int


class DirectEngine(TritonEngine[DirectConfig]):
    """Supports every problem. With `split1`, it also needs no workspace."""

    id = CandidateId("triton", "direct")

    def __init__(self, is_fallback: bool = True) -> None:
        self.is_fallback = is_fallback

    def get_priority(self, layer: LayerTraits, rewritten_id: CandidateId) -> Priority | None:
        # cuDNN's fast depthwise engines lose infinities or are nondeterministic.
        return Priority(Tier.BEFORE_CUDNN if layer.is_depthwise else Tier.FALLBACK)

    def list_configs(self, problem: Problem, device: Device) -> list[DirectConfig]:
        gemm = ImplicitGemm.from_problem(problem).coalesce_dims()
        channels = problem.groups * gemm.n_dim.size
        is_m_coalesced = gemm.m_dims[-1].strides[A_SLOT] in (1, 2)
        columns = min(ceil_to_power_of_two(channels), 4 if is_m_coalesced else 32)
        max_rows = max(ceil_to_power_of_two(count_elements(gemm.m_dims)), 4)
        columns = max(columns, _TILE_SIZE // max_rows)
        cta_count = _count_ctas(gemm, DirectConfig(columns, 1))
        split = min(16 * device.sm_count // cta_count, count_elements(gemm.k_dims) // _MIN_SLICE_K)
        return [DirectConfig(columns, split if split >= 4 else 1), DirectConfig(columns, 1)]

    def build_schedule(
        self, problem: Problem, device: Device, config: DirectConfig
    ) -> Schedule[Kernel]:
        return schedule_split_k(
            problem, device, config.split, lambda stage: _build_kernel(stage, device, config)
        )


def _count_ctas(gemm: ImplicitGemm, config: DirectConfig) -> int:
    channels = gemm.problem.groups * gemm.n_dim.size
    m_tile_count = -(-count_elements(gemm.m_dims) // (_TILE_SIZE // config.columns))
    n_tile_count = -(-channels // config.columns)
    return m_tile_count * n_tile_count * count_elements(gemm.outer_dims[1:]) * config.split


def _build_kernel(problem: Problem, device: Device, config: DirectConfig) -> Kernel:
    gemm = ImplicitGemm.from_problem(problem).coalesce_dims()
    space, accumulator_dtype = gemm.make_iteration_space(config.split), problem.dtype.accumulator
    has_large_k = count_elements(gemm.k_dims) > config.split * _MAX_FLOAT32_SLICE_K
    # If both operands broadcast along K, the products are equal and their rounding errors add up.
    has_broadcast_k = any(d.size > 1 and not d.is_fixed and not any(d.strides) for d in gemm.k_dims)
    if accumulator_dtype is DType.FLOAT32 and (has_large_k or has_broadcast_k):
        accumulator_dtype = DType.FLOAT64
    params = gemm.make_params(space)
    if gemm.n_dim.size == 1:
        params = params._replace(n_size=1)
    arguments = (
        space.make_settings(device),
        params,
        gemm.make_epilogue(space, config.split),
        space.make_divisor(config.split),
        _TILE_SIZE // config.columns,
        config.columns,
        accumulator_dtype.value,
    )
    return Kernel("direct", arguments, _count_ctas(gemm, config))
