"""The packages and libraries that are installed and loaded. This needs no GPU and no extra."""

import ctypes
import importlib
import re
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from graphconv.engines.cudnn import get_cudnn_version, get_frontend_version

NOT_INSTALLED = "not installed"
_MODULES = ("numpy", "cuda.bindings", "cupy", "triton", "torch")
_WHEEL_PATTERN = re.compile(r"cupy(-cuda\d+x)?|nvidia-cudnn-cu\d+")
_LIBRARY_PATTERN = re.compile(r"/(?:.*/)?lib(?:cuda|cudart|cudnn\w*|nvrtc|cublas\w*)\.so[.\d]*$")


@dataclass(frozen=True, slots=True, kw_only=True)
class Installation:
    """The input of `check_installation`.

    Attributes:
        versions: The version of each component that loaded, or NOT_INSTALLED, by name.
        failures: The error message of each installed component that failed to load, by name.
        wheels: The version of each package that is built for one CUDA major version, by name.
        libraries: The paths of the NVIDIA libraries that are mapped into the process.
        driver: The latest CUDA version that the driver supports, such as (13, 0).
        torch_cuda: The CUDA version that PyTorch was built for.
    """

    versions: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    wheels: dict[str, str] = field(default_factory=dict)
    libraries: tuple[Path, ...] = ()
    driver: tuple[int, int] | None = None
    torch_cuda: str | None = None


def inspect_installation() -> Installation:
    """Import every component that graphconv may use, and report what was loaded."""
    versions, failures, torch_cuda = {}, {}, None
    for name, get_version in (
        ("cuDNN", get_cudnn_version),
        ("cuDNN frontend", get_frontend_version),
    ):
        try:
            versions[name] = get_version()
        except Exception as cause:  # A broken installation may raise anything.
            failures[name] = str(cause)
    for name in _MODULES:
        try:
            module = importlib.import_module(name)
            versions[name] = str(module.__version__)
            if name == "torch":
                torch_cuda = module.version.cuda
                module.backends.cudnn.version()  # Raises if cuDNN is older than torch's build.
        except Exception as cause:
            missing_module = cause.name if isinstance(cause, ModuleNotFoundError) else None
            if missing_module in (name, name.partition(".")[0]):
                versions[name] = NOT_INSTALLED
            else:
                failures[name] = str(cause)
    driver = _get_driver_version()
    return Installation(
        versions=versions,
        failures=failures,
        wheels=_list_cuda_wheels(),
        libraries=_list_loaded_libraries(),
        driver=driver,
        torch_cuda=torch_cuda,
    )


def _get_driver_version() -> tuple[int, int] | None:
    """Query libcuda through ctypes, so that a driver is detected without the GPU extra."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def _list_cuda_wheels() -> dict[str, str]:
    named_wheels = (
        (str(wheel.name).lower().replace("_", "-"), wheel) for wheel in metadata.distributions()
    )
    return dict(
        sorted(
            (name, wheel.version) for name, wheel in named_wheels if _WHEEL_PATTERN.fullmatch(name)
        )
    )


def _list_loaded_libraries() -> tuple[Path, ...]:
    maps = Path("/proc/self/maps")
    lines = maps.read_text(errors="replace").splitlines() if maps.exists() else []
    return tuple(
        sorted({Path(match[0]) for line in lines if (match := _LIBRARY_PATTERN.search(line))})
    )
