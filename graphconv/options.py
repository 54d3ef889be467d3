"""The options that control plan selection."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Integral

from graphconv.errors import InvalidTypeError, InvalidValueError

# The tuning level of each tune mode. A record matches any request of the same or a lower level.
TUNING_LEVELS = {"cached": 0, "heuristic": 0, "quick": 1, "full": 2}


def get_default_tune_mode() -> str:
    return os.environ.get("GRAPHCONV_TUNE") or "heuristic"


@dataclass(frozen=True, slots=True)
class Options:
    """Constraints on plan selection, and the tuning mode. Instances are immutable and hashable.

    Attributes:
        deterministic: Whether to use only candidates whose results are bitwise reproducible.
        allow_tf32: Whether float32 inputs may be rounded to TF32, as PyTorch allows by default.
        workspace_limit: The maximum workspace size in bytes. None means 1 GiB plus twice the size
            of the operands.
        tune: The behavior on a cache miss. "heuristic" selects a candidate without timing, "quick"
            and "full" time candidates, and "cached" raises NoPlanError. The default is
            $GRAPHCONV_TUNE if that is set, and otherwise "heuristic".
        exclude_engines: The engines, rewrites or candidates to exclude, named as in
            `Plan.explain`, for example "cudnn", "cudnn:eng28", "triton:gemm" or "split".

    Example:
        >>> options = graphconv.Options(tune="quick", exclude_engines=["cudnn"])
        >>> options.exclude_engines
        ('cudnn',)
    """

    deterministic: bool = True
    allow_tf32: bool = False
    workspace_limit: int | None = None
    tune: str = field(default_factory=get_default_tune_mode)
    exclude_engines: Iterable[str] = ()

    def __post_init__(self) -> None:
        for name in ("deterministic", "allow_tf32"):
            if not isinstance(value := getattr(self, name), bool):
                raise InvalidTypeError(f"{name} must be True or False, not {value!r}")
        if not isinstance(self.tune, str) or self.tune not in TUNING_LEVELS:
            raise InvalidValueError(
                f"tune (or GRAPHCONV_TUNE) is {self.tune!r}; use one of {', '.join(TUNING_LEVELS)}"
            )
        if (limit := self.workspace_limit) is not None:
            if not isinstance(limit, Integral) or limit < 0:
                raise InvalidValueError(
                    f"workspace_limit is {limit!r}; use None or a non-negative integer (bytes)"
                )
            object.__setattr__(self, "workspace_limit", int(limit))
        object.__setattr__(self, "exclude_engines", _normalize_engine_names(self.exclude_engines))

    @property
    def tuning_level(self) -> int:
        """The minimum tuning level of a record that matches these options."""
        return TUNING_LEVELS[self.tune]


def _normalize_engine_names(exclude_engines: object) -> tuple[str, ...]:
    names = (
        [exclude_engines]
        if isinstance(exclude_engines, str) or not isinstance(exclude_engines, Iterable)
        else list(exclude_engines)
    )
    if not all(isinstance(name, str) for name in names):
        raise InvalidTypeError(
            f"exclude_engines must contain names such as 'cudnn', not {exclude_engines!r}"
        )
    return tuple(sorted({str(name).lower() for name in names}))


def resolve_options(options: object) -> Options:
    """Validate the `options` argument of a public function. None selects the defaults."""
    if options is None:
        return Options()
    if not isinstance(options, Options):
        raise InvalidTypeError(f"options must be a graphconv.Options or None, not {options!r}")
    return options
