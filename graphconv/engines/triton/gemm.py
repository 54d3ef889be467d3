"""The engine of the gather GEMM kernel."""

from functools import partial

from graphconv.devices import Device
from graphconv.engines.candidate_id import CandidateId
from graphconv.engines.priority import LayerTraits, Priority, Tier
from graphconv.engines.triton.arguments import Kernel
from graphconv.engines.triton.engine import TritonEngine
from graphconv.engines.triton.gemm_priority import get_gemm_priority
from graphconv.engines.triton.geometry import ImplicitGemm
from graphconv.engines.triton.iteration_space import A_SLOT
from graphconv.engines.triton.kernel_params import MainloopConfig, TileConfig
from graphconv.engines.triton.prefetch import plan_prefetches
from graphconv.engines.triton.split_k import schedule_split_k
from graphconv.engines.triton.tiles import (
    GemmConfig,
    GemmShape,
    list_gather_configs,
    require_tensor_cores,
)
from graphconv.graph import PackedDesc, Problem
from graphconv.runtime.schedule import Schedule


class GemmEngine(TritonEngine[GemmConfig]):
    """An implicit GEMM on tensor cores, for any kind of convolution and any layout."""

    id = CandidateId("triton", "gemm")

    def get_priority(self, layer: LayerTraits, rewritten_id: CandidateId) -> Priority | None:
        if layer.is_depthwise:
            return None
        if rewritten_id.has_rewrite("phases"):
            return None if layer.is_wgrad and not layer.is_grouped else Priority(Tier.FALLBACK)
        return get_gemm_priority(layer, rewritten_id.has_rewrite("repack"), kernel_order=0)

    def list_configs(self, problem: Problem, device: Device) -> list[GemmConfig]:
        require_tensor_cores(problem, device)
        gemm = ImplicitGemm.from_problem(problem).coalesce_dims()
        return list_gather_configs(GemmShape.from_gemm(gemm), device)

    def build_schedule(
        self, problem: Problem, device: Device, config: GemmConfig
    ) -> Schedule[Kernel]:
        tile = config.make_tile_config(problem)
        build_kernel = partial(_build_kernel, device=device, config=config, tile=tile)
        return schedule_split_k(problem, device, config.split, build_kernel)


def _build_kernel(problem: Problem, device: Device, config: GemmConfig, tile: TileConfig) -> Kernel:
    gemm = ImplicitGemm.from_problem(problem).coalesce_dims()
    space = gemm.make_iteration_space(config.split, flatten_m=True)
    shape = GemmShape.from_gemm(gemm)
    is_m_contiguous = gemm.m_dims[-1].strides[A_SLOT] == 1 or isinstance(problem.x, PackedDesc)
    mainloop = MainloopConfig(
        flatten_k=len(gemm.k_dims) > 1 and shape.inner_k % config.k != 0,
        is_single_step=shape.count_k_steps(config.k) == 1,
        is_k_divisible=shape.k % config.k == 0,
        # Along a contiguous axis, clamping would prevent Triton from vectorizing the loads.
        clamp_m_index=not is_m_contiguous and not shape.has_single_pixel,
        is_n_divisible=shape.n % config.n == 0,
    )
    cta_count = shape.count_ctas(config)
    arguments = (
        space.make_settings(device, plan_prefetches(problem, device, cta_count)),
        gemm.make_params(space),
        gemm.make_epilogue(space, config.split),
        space.make_divisor(config.split),
        tile,
        mainloop,
    )
    return Kernel("gemm", arguments, cta_count, config.warps, config.stages)
