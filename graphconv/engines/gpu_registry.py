"""Every GPU engine, alone and under rewrites. Each engine states its own priority."""

from graphconv.engines.base import Engine, Target
from graphconv.engines.priority import LayerTraits
from graphconv.engines.rewrites import (
    ChunkRewrite,
    MergeGroupsRewrite,
    RepackRewrite,
    StridePhaseRewrite,
    UnfusedEpilogueRewrite,
    UpcastRewrite,
    WgradAsFpropRewrite,
)
from graphconv.engines.rewrites.chunk import needs_chunks
from graphconv.engines.triton.depthwise import DepthwiseEngine
from graphconv.engines.triton.depthwise_wgrad import DepthwiseWgradEngine
from graphconv.engines.triton.direct import DirectEngine
from graphconv.engines.triton.gemm import GemmEngine
from graphconv.engines.triton.grouped import GroupedEngine
from graphconv.engines.triton.tma_gemm import TmaGemmEngine
from graphconv.engines.triton.tma_wgrad import TmaWgradEngine
from graphconv.graph import Problem


def list_gpu_engines(problem: Problem, target: Target, cudnn: Engine) -> list[Engine]:
    """Return the engines that have a priority for `problem`, sorted by it."""
    layer = LayerTraits(problem, target.device, target.allow_tf32)

    def with_repacked(engine: Engine) -> list[Engine]:
        return [engine, RepackRewrite(engine, layer.needs_crsk_filter)]

    unfused = UnfusedEpilogueRewrite(cudnn)
    cudnn_engines = [cudnn, unfused, RepackRewrite(cudnn), RepackRewrite(unfused)]
    cudnn_engines.append(UpcastRewrite(unfused))
    grouped = GroupedEngine()
    engines = [
        DepthwiseEngine(),
        RepackRewrite(DepthwiseEngine(), crsk_filter=True),
        *with_repacked(DepthwiseWgradEngine()),
        grouped,
        UnfusedEpilogueRewrite(grouped),
        RepackRewrite(grouped, layer.needs_crsk_filter),
        StridePhaseRewrite(grouped),
        *with_repacked(TmaGemmEngine()),
        *with_repacked(TmaWgradEngine()),
        WgradAsFpropRewrite(RepackRewrite(TmaGemmEngine())),
        *with_repacked(GemmEngine()),
        StridePhaseRewrite(GemmEngine()),
        *(map(ChunkRewrite, cudnn_engines) if needs_chunks(problem) else cudnn_engines),
        MergeGroupsRewrite(cudnn),
        MergeGroupsRewrite(RepackRewrite(cudnn)),
        DirectEngine(is_fallback=not layer.is_depthwise),
    ]
    priorities = {engine: p for engine in engines if (p := engine.get_priority(layer, engine.id))}
    return sorted(priorities, key=priorities.__getitem__)
