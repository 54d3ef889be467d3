"""Detecting the errors in an installation, each with its fix."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from graphconv.cli.installation import NOT_INSTALLED, Installation

# The version ranges of the GPU extras. pip does not enforce them against later installs, or a cuDNN
# library that the dynamic loader finds first. Each range excludes its upper bound.
SUPPORTED_VERSIONS = {
    "cuDNN": ("9.19", "10"),
    "cuDNN frontend": ("1.35.1", "1.37"),
    "cuda.bindings": ("12.9", "14"),
    "cupy": ("14", "15"),
    "triton": ("3.6", "4"),
}


class Finding(NamedTuple):
    description: str
    fix: str


def check_installation(installation: Installation) -> list[Finding]:
    checks = (_check_components, _check_cuda_versions, _check_cudnn_copies)
    return [finding for check in checks for finding in check(installation)]


def _format_install_advice(installation: Installation) -> str:
    """Return the pip command for the latest extra that both the driver and PyTorch support."""
    driver, torch_cuda = installation.driver or (), _parse_version(installation.torch_cuda or "")
    major = max(min([13, *driver[:1], *torch_cuda[:1]]), 12)
    return f'in graphconv\'s source directory, run pip install ".[cu{major}]"'


def _check_components(installation: Installation) -> Iterator[Finding]:
    for name, cause in installation.failures.items():
        yield Finding(f"{name} fails to load: {cause}", "reinstall it, and check LD_LIBRARY_PATH")
    if not installation.driver:
        return  # The CPU engine needs none of these components.
    versions, advice = installation.versions, _format_install_advice(installation)
    if missing := [name for name in SUPPORTED_VERSIONS if versions.get(name) == NOT_INSTALLED]:
        yield Finding(f"there is an NVIDIA driver, but no {', '.join(missing)}", advice)
    for name, (min_version, version_limit) in SUPPORTED_VERSIONS.items():
        version = _parse_version(versions.get(name, ""))
        if version and not _parse_version(min_version) <= version < _parse_version(version_limit):
            requirement = f">={min_version},<{version_limit}"
            yield Finding(f"{name} is {versions[name]}, but must be {requirement}", advice)


def _check_cuda_versions(installation: Installation) -> Iterator[Finding]:
    driver, advice = installation.driver, _format_install_advice(installation)
    for prefix in ("cupy", "nvidia-cudnn"):
        conflicting = [name for name in installation.wheels if name.startswith(prefix)]
        if len(conflicting) > 1:
            fix = f"run pip uninstall {' '.join(conflicting)}; then, {advice}"
            yield Finding(f"{' and '.join(conflicting)} overwrite each other's files", fix)
    # A wheel's name contains its CUDA major version, as in cupy-cuda13x.
    versions = {name: _parse_version(name) for name in installation.wheels} | {
        "cuda.bindings": _parse_version(installation.versions.get("cuda.bindings", "")),
        "torch": _parse_version(installation.torch_cuda or ""),
    }
    majors = {name: version[0] for name, version in versions.items() if version}
    if len(set(majors.values())) > 1:
        listed = ", ".join(f"{name} for {major}" for name, major in majors.items())
        fix = f"uninstall those for the other CUDA version; then, {advice}"
        yield Finding(f"packages are built for different CUDA major versions: {listed}", fix)
    if driver and (max_major := max(majors.values(), default=0)) > driver[0]:
        yield Finding(
            f"the driver supports CUDA {driver[0]}, but packages are built for CUDA {max_major}",
            f"update the NVIDIA driver, or uninstall those packages and, {advice}",
        )


def _check_cudnn_copies(installation: Installation) -> Iterator[Finding]:
    libraries, wheels = installation.libraries, installation.wheels
    directories = sorted({str(path.parent) for path in libraries if "libcudnn" in path.name})
    fix = "remove the other cuDNN's directory from LD_LIBRARY_PATH, so that pip's copy is loaded"
    if len(directories) > 1:
        yield Finding(f"cuDNN libraries are loaded from {' and '.join(directories)}", fix)
    loaded = _parse_version(loaded_text := installation.versions.get("cuDNN", ""))
    installed = [version for name, version in wheels.items() if name.startswith("nvidia-cudnn")]
    if loaded and installed and all(_parse_version(version) != loaded for version in installed):
        origin = f" from {directories[0]}" if directories else ""
        description = f"pip installed cuDNN {installed[0]}, but {loaded_text} is loaded{origin}"
        yield Finding(description, fix)


def _parse_version(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))
