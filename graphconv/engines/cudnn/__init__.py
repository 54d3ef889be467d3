"""Candidates from cuDNN. Importing this package does not load cuDNN."""

from graphconv.errors import DeviceError

_NOT_INSTALLED = "not installed"


def get_cudnn_version() -> str:
    """Return the version of the loaded cuDNN library, which may differ from the installed wheel."""
    try:
        from graphconv.engines.cudnn.frontend import cudnn

        return str(cudnn.backend_version_string())
    except (DeviceError, RuntimeError):
        return _NOT_INSTALLED


def get_frontend_version() -> str:
    try:
        from graphconv.engines.cudnn.frontend import cudnn
    except DeviceError:
        return _NOT_INSTALLED
    return str(cudnn.__version__)
