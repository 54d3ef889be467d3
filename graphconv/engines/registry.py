"""The engines of each device type. They are imported on first use, to keep imports fast."""

from graphconv.engines.base import Engine, Target
from graphconv.errors import NoPlanError
from graphconv.graph import Problem


def list_engines(problem: Problem, target: Target) -> list[Engine]:
    """Return the engines that may support `problem`, in heuristic order."""
    if not target.device.is_gpu:
        from graphconv.engines.cpu import CpuEngine

        if problem.is_packed:
            raise NoPlanError(f"packed tensors require a GPU, but the device is the CPU\n{problem}")
        return [CpuEngine()]
    from graphconv.engines.cudnn.engine import CudnnEngine
    from graphconv.engines.gpu_registry import list_gpu_engines

    return list_gpu_engines(problem, target, CudnnEngine())
