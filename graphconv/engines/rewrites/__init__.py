"""Rewrites: engines that transform a problem into subproblems for another engine."""

from graphconv.engines.rewrites.chunk import ChunkRewrite
from graphconv.engines.rewrites.merge_groups import MergeGroupsRewrite
from graphconv.engines.rewrites.repack import RepackRewrite, UpcastRewrite
from graphconv.engines.rewrites.stride_phases import StridePhaseRewrite
from graphconv.engines.rewrites.unfused_epilogue import UnfusedEpilogueRewrite
from graphconv.engines.rewrites.wgrad_as_fprop import WgradAsFpropRewrite

__all__ = [
    "ChunkRewrite",
    "MergeGroupsRewrite",
    "RepackRewrite",
    "StridePhaseRewrite",
    "UnfusedEpilogueRewrite",
    "UpcastRewrite",
    "WgradAsFpropRewrite",
]
