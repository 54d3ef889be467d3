"""A check that the installed Triton can compile kernels that a GPU and its driver can load."""

import subprocess
import warnings
from functools import cache
from typing import NamedTuple

from graphconv.devices import Device, make_gpu_extra_error
from graphconv.errors import ToolchainError

_MIN_CAPABILITY = 75


class ToolchainIssue(NamedTuple):
    """Why no kernel can be compiled, and how the user can fix that."""

    cause: str
    fix: str


def require_toolchain(device: Device) -> None:
    """Raise ToolchainError if no kernel can be compiled. The first call also warns."""
    if issue := find_toolchain_error(device):
        error_message = f"{issue.cause}; {issue.fix}"
        _warn_once(error_message)
        raise ToolchainError(error_message)


@cache
def find_toolchain_error(device: Device) -> ToolchainIssue | None:
    """Return the reason why no kernel can be compiled for `device`, with its remedy, or None."""
    try:
        import triton
        from triton.backends.nvidia.compiler import get_ptxas
    except ImportError as cause:
        raise make_gpu_extra_error(cause) from cause

    architecture, name = f"sm_{device.capability}", f"Triton {triton.__version__}"
    if device.capability < _MIN_CAPABILITY:
        return ToolchainIssue(
            f"{name} does not support {architecture}",
            f"use a GPU of sm_{_MIN_CAPABILITY} or later",
        )
    if triton.knobs.runtime.interpret:
        return ToolchainIssue(
            "TRITON_INTERPRET is set, so Triton does not compile kernels", "unset it"
        )
    ptxas = get_ptxas(device.capability)
    if int(ptxas.version.partition(".")[0]) > (driver_major := device.driver_version // 1000):
        return ToolchainIssue(
            f"{name} assembles {architecture} with CUDA {ptxas.version}, which a CUDA "
            f"{driver_major} driver cannot load",
            "install a newer driver or an older Triton",
        )
    command = [ptxas.path, f"--gpu-name={architecture}", "--version"]
    if subprocess.run(command, capture_output=True).returncode:
        return ToolchainIssue(
            f"{name} assembles with CUDA {ptxas.version}, which does not support {architecture}",
            "install a newer Triton",
        )
    return None


@cache
def _warn_once(error_message: str) -> None:
    message = f"graphconv cannot compile its kernels, and uses cuDNN alone: {error_message}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)
