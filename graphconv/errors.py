"""The exception types that graphconv raises."""


class GraphconvError(Exception):
    """The base class of graphconv's exceptions."""


class InvalidValueError(GraphconvError, ValueError):
    """An argument has a valid type but an invalid value."""


class InvalidTypeError(GraphconvError, TypeError):
    """An argument has an invalid type or dtype."""


class NoPlanError(GraphconvError):
    """The problem is valid, but no plan is available under the given options.

    Either every candidate was rejected, or `tune="cached"` found no matching record. The message
    lists the reasons.
    """


class DeviceError(GraphconvError, RuntimeError):
    """The GPU or its libraries cannot be used as requested, regardless of the problem."""


class UnsupportedError(GraphconvError):
    """An engine or candidate rejects a problem. Planning records the reason and continues.

    Attributes:
        remedy: The change to `Options` that would allow the candidate, if there is one.
    """

    def __init__(self, message: str, remedy: str | None = None) -> None:
        super().__init__(message)
        self.remedy = remedy


class ValidationError(UnsupportedError):
    """A program computed a wrong result, or wrote outside its buffers."""


class ToolchainError(UnsupportedError):
    """No Triton kernel can be compiled for a device, regardless of the problem."""


def describe_failure(cause: Exception) -> str:
    """Return the message of `cause`, prefixed with its type unless it is a GraphconvError."""
    return str(cause) if isinstance(cause, GraphconvError) else f"{type(cause).__name__}: {cause}"


def make_missing_extra_error(purpose: str, extra: str, cause: ImportError) -> InvalidValueError:
    """Return the error for a feature, `purpose`, that requires the uninstalled extra `extra`."""
    return InvalidValueError(
        f"{purpose} needs graphconv's {extra} extra ({cause}). In graphconv's source directory, "
        f'run pip install ".[{extra}]"'
    )
