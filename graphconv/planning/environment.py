"""The environment that a stored plan was validated in."""

from functools import cache

import numpy as np

from graphconv.devices import Device
from graphconv.engines.cudnn import get_cudnn_version, get_frontend_version
from graphconv.engines.versions import PROGRAM_SOURCES, compute_source_digest, get_triton_version


@cache
def get_environment(device: Device) -> dict[str, str]:
    """Return the device and versions that must match for a stored plan to skip validation."""
    source_digest = compute_source_digest(*PROGRAM_SOURCES)
    if not device.is_gpu:
        return {"device": device.model, "numpy": np.__version__, "kernels": source_digest}
    return {
        "device": device.model,
        "capability": f"sm_{device.capability} x {device.sm_count}",
        "cudnn": get_cudnn_version(),
        "cudnn frontend": get_frontend_version(),
        "triton": get_triton_version(),
        "kernels": source_digest,
    }
