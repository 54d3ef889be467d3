"""Fused convolutions on NVIDIA GPUs: validated, deterministic and cached."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from graphconv.cache.disk import CacheWarning
from graphconv.errors import (
    DeviceError,
    GraphconvError,
    InvalidTypeError,
    InvalidValueError,
    NoPlanError,
)
from graphconv.functional.convolutions import (
    conv1d,
    conv2d,
    conv3d,
    conv_dgrad,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    conv_wgrad,
)
from graphconv.functional.plans import cache_info, clear_cache, conv_graph, engine_configs, plan
from graphconv.graph import ConvDesc, Graph, GraphBuilder, PointwiseDesc, TensorDesc
from graphconv.options import Options
from graphconv.planning.plan import Plan

if TYPE_CHECKING:
    from graphconv.workloads import record, warm

__version__ = "0.1.0"

__all__ = [
    "CacheWarning",
    "ConvDesc",
    "DeviceError",
    "Graph",
    "GraphBuilder",
    "GraphconvError",
    "InvalidTypeError",
    "InvalidValueError",
    "NoPlanError",
    "Options",
    "Plan",
    "PointwiseDesc",
    "TensorDesc",
    "cache_info",
    "clear_cache",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_dgrad",
    "conv_graph",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "conv_wgrad",
    "engine_configs",
    "plan",
    "record",
    "warm",
]


def __getattr__(name: str) -> Any:
    """Lazily import the subpackages that are rarely needed or that import torch."""
    if name in ("megengine", "torch"):
        return import_module(f"{__name__}.{name}")
    if name not in ("record", "warm"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from graphconv import workloads

    return getattr(workloads, name)


if os.environ.get("GRAPHCONV_RECORD"):
    from graphconv.workloads.recorder import start_recording

    start_recording(os.environ["GRAPHCONV_RECORD"])
