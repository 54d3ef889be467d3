"""The state that the readers of all workload formats share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from graphconv.errors import GraphconvError, InvalidValueError
from graphconv.graph import DType
from graphconv.workloads.layers import MemoryFormat, parse_dtype
from graphconv.workloads.sizes import (
    RANGE_ADVICE,
    ShapesLike,
    Sizes,
    SizesLike,
    format_sizes,
    parse_shapes,
    parse_sizes,
)
from graphconv.workloads.workload import Workload

MAX_WORKLOADS = 10_000
# The limit after each layer is expanded to every size in `batch` and `shapes`.
MAX_EXPANDED_WORKLOADS = 100_000
_MAX_ERRORS = 10

type BatchSizes = SizesLike | None
type WarningCallback = Callable[[str], None]


class ParseContext:
    """The defaults for values that one file omits, and the workloads and errors found so far.

    The getters record which defaults were used, so that `finalize_workloads` can report them.
    """

    def __init__(
        self,
        path: Path,
        batch: BatchSizes,
        dtype: Any,
        layout: str | None,
        warn: WarningCallback,
        shapes: ShapesLike = None,
    ) -> None:
        self.path, self.warn = path, warn
        self.workloads: list[Workload] = []
        self.errors: list[str] = []
        self._batch_sizes = parse_sizes(1 if batch is None else batch, "batch")
        self._shapes = parse_shapes(shapes)
        self._dtype = DType.FLOAT16 if dtype is None else parse_dtype(dtype)
        self._layout = (
            MemoryFormat.CHANNELS_LAST if layout is None else MemoryFormat.from_name(layout)
        )
        arguments = {"batch": batch, "dtype": dtype, "layout": layout, "shapes": shapes or None}
        self._explicit_arguments = [name for name, value in arguments.items() if value is not None]
        self._assumptions: dict[str, str] = {}

    def get_batch_sizes(self) -> tuple[int, ...]:
        self._assumptions["batch"] = f"batch {format_sizes(self._batch_sizes)}"
        return self._batch_sizes

    def get_shapes(self) -> dict[str, tuple[Sizes, ...]]:
        self._assumptions["shapes"] = ""  # They are used, but there is no default to report.
        return self._shapes

    def get_dtype(self) -> DType:
        self._assumptions["dtype"] = self._dtype
        return self._dtype

    def get_layout(self) -> MemoryFormat:
        self._assumptions["layout"] = self._layout
        return self._layout

    def make_name(self, location: int | str) -> str:
        """Return the default name of the workload at `location`, such as "resnet50:7"."""
        return f"{self.path.stem}:{location}"

    @contextmanager
    def collect_errors(self, location: str) -> Iterator[None]:
        """Collect the errors of one line or node, so that several can be reported together."""
        try:
            yield
        except GraphconvError as cause:
            self.errors.append(f"{self.path}, {location}: {cause}")
        if len(self.errors) >= _MAX_ERRORS:
            raise InvalidValueError(
                "\n".join([*self.errors, f"stopped reading after {_MAX_ERRORS} errors"])
            )
        self.check_workload_count(len(self.workloads) // len(self._batch_sizes))

    def check_workload_count(self, count: int) -> None:
        if count > MAX_WORKLOADS:
            raise InvalidValueError(f"{self.path} has more than {MAX_WORKLOADS} problems; split it")

    def check_expanded_count(self, count: int) -> None:
        if count > MAX_EXPANDED_WORKLOADS:
            raise InvalidValueError(
                f"{self.path} has about {count} problems at the given sizes, but the limit is "
                f"{MAX_EXPANDED_WORKLOADS}; {RANGE_ADVICE}"
            )

    def raise_errors(self) -> None:
        if self.errors:
            raise InvalidValueError("\n".join(self.errors))

    def finalize_workloads(self) -> list[Workload]:
        """Raise the collected errors, or report the assumptions and return the workloads."""
        self.raise_errors()
        if not self.workloads:
            raise InvalidValueError(f"{self.path} contains no convolution")
        if assumptions := [value for _, value in sorted(self._assumptions.items()) if value]:
            self.warn(f"{self.path}: assuming {', '.join(assumptions)}")
        if unused_arguments := [
            name for name in self._explicit_arguments if name not in self._assumptions
        ]:
            self.warn(f"{self.path}: the file overrides the given {' and '.join(unused_arguments)}")
        return self.workloads
