"""`graphconv doctor` detects each kind of version mismatch, and reports its fix."""

import tomllib
from dataclasses import replace
from pathlib import Path

import pytest

from graphconv.cli.diagnosis import SUPPORTED_VERSIONS, check_installation
from graphconv.cli.installation import NOT_INSTALLED, Installation

VERSIONS = {
    "cuDNN": "9.19.0",
    "cuDNN frontend": "1.35.1",
    "cuda.bindings": "13.5.1",
    "cupy": "14.2.0",
    "triton": "3.6.0",
}
WHEELS = {"cupy-cuda13x": "14.2.0", "nvidia-cudnn-cu13": "9.19.0.56"}
LIBRARIES = (Path("/site/libcudnn.so.9"), Path("/site/libcudnn_graph.so.9"))
VALID = Installation(
    versions=VERSIONS, wheels=WHEELS, libraries=LIBRARIES, driver=(13, 0), torch_cuda="13.0"
)
CPU_ONLY = Installation(versions=dict.fromkeys(VERSIONS, NOT_INSTALLED))


@pytest.mark.parametrize("installation", [VALID, CPU_ONLY])
def test_valid_installation_has_no_findings(installation):
    assert check_installation(installation) == []


@pytest.mark.parametrize(
    ("installation", "description", "fix"),
    [
        (replace(CPU_ONLY, driver=(12, 8)), "but no cuDNN", '".[cu12]"'),
        (replace(CPU_ONLY, driver=(13, 1)), "but no cuDNN", '".[cu13]"'),
        (replace(VALID, driver=(12, 4)), "driver supports CUDA 12", "update the NVIDIA driver"),
        (replace(VALID, torch_cuda="12.8"), "torch for 12", '".[cu12]"'),
        (replace(VALID, failures={"cupy": "no libnvrtc"}), "no libnvrtc", "reinstall"),
        (replace(VALID, versions=VERSIONS | {"triton": "3.1.0"}), "triton is 3.1.0", "pip install"),
        (replace(VALID, versions=VERSIONS | {"cuDNN": "9.20.0"}), "9.20.0 is loaded", "LD_LIBRARY"),
        (replace(VALID, wheels=WHEELS | {"cupy": "14.0"}), "overwrite", "pip uninstall cupy"),
        (
            replace(VALID, libraries=(*LIBRARIES, Path("/usr/lib/libcudnn_ops.so.9"))),
            "from /site and /usr/lib",
            "LD_LIBRARY_PATH",
        ),
    ],
)
def test_mismatch_is_reported_with_its_fix(installation, description, fix):
    (finding,) = check_installation(installation)
    assert description in finding.description
    assert fix in finding.fix


@pytest.mark.parametrize(
    ("component", "package"),
    [
        ("cuDNN", "nvidia-cudnn-cu13"),
        ("cuDNN frontend", "nvidia-cudnn-frontend"),
        ("cupy", "cupy-cuda13x"),
        ("triton", "triton"),
    ],
)
def test_supported_versions_match_pyproject_extras(component, package):
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    assert (
        "{}>={},<{}".format(package, *SUPPORTED_VERSIONS[component])
        in extras["gpu-common"] + extras["cu13"]
    )
