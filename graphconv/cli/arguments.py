"""The arguments that several commands share."""

from collections.abc import Iterable
from typing import Annotated

from typer import Argument, Option

from graphconv.cli.output import print_diagnostic
from graphconv.errors import InvalidValueError
from graphconv.options import Options
from graphconv.workloads import Workload, read
from graphconv.workloads.sizes import Sizes, parse_sizes

_DEFAULTS_PANEL = "Defaults for values that a file omits"
_PLANNING_PANEL = "Planning options (recordings and cache directories specify their own)"

# Paths are strings, because Path("") is the current directory.
Files = Annotated[
    list[str],
    Argument(
        help="Recordings, CSV tables, MIOpenDriver commands, ONNX models or cache directories."
    ),
]
Batches = Annotated[
    list[str] | None,
    Option(
        metavar="SIZES",
        help="Batch sizes, such as 1,8 or 1..32. Default: 1. Also extends a recording.",
        rich_help_panel=_DEFAULTS_PANEL,
    ),
]
Shapes = Annotated[
    list[str] | None,
    Option(
        metavar="NAME=DIMS",
        help="An ONNX tensor's shape, such as mel=1x80x100..3000. Repeatable.",
        rich_help_panel=_DEFAULTS_PANEL,
    ),
]
DTypeName = Annotated[str | None, Option(help="Default: float16.", rich_help_panel=_DEFAULTS_PANEL)]
LayoutName = Annotated[
    str | None,
    Option(help="channels_last (the default) or channels_first.", rich_help_panel=_DEFAULTS_PANEL),
]
DeviceName = Annotated[str | None, Option(help="cpu, cuda or cuda:N.")]
Tune = Annotated[
    str | None,
    Option(help="Action on a cache miss: heuristic (the default), quick, full or cached."),
]
Deterministic = Annotated[
    bool,
    Option(
        help="Use only candidates with bitwise reproducible results.",
        rich_help_panel=_PLANNING_PANEL,
    ),
]
AllowTf32 = Annotated[
    bool,
    Option(
        "--allow-tf32",
        help="Allow rounding float32 inputs to TF32.",
        rich_help_panel=_PLANNING_PANEL,
    ),
]
WorkspaceLimit = Annotated[
    int | None,
    Option(metavar="BYTES", help="Maximum workspace size.", rich_help_panel=_PLANNING_PANEL),
]
Exclude = Annotated[
    list[str] | None,
    Option(
        metavar="ENGINE", help="Exclude an engine. Repeatable.", rich_help_panel=_PLANNING_PANEL
    ),
]


def parse_batch_sizes(values: list[str] | None) -> Sizes | None:
    return parse_sizes(",".join(values), "--batch") if values else None


def parse_shape_flags(values: list[str] | None) -> dict[str, str]:
    shapes: dict[str, str] = {}
    for value in values or ():
        name, _, dims = value.rpartition("=")
        if not name:
            raise InvalidValueError(f"--shape is {value!r}; use NAME=DIMS, as in mel=1x80x300")
        if shapes.setdefault(name, dims) != dims:
            raise InvalidValueError(
                f"--shape names {name} twice; list an axis's sizes with commas, as in 1x80x100,300"
            )
    return shapes


def read_files(
    paths: Iterable[str],
    batch: list[str] | None,
    dtype: str | None,
    layout: str | None,
    shape: list[str] | None,
) -> list[Workload]:
    """Read every file before any work starts, and report all of their errors together."""
    sizes, shapes = parse_batch_sizes(batch), parse_shape_flags(shape)
    workloads, error_messages = [], []
    for path in paths:
        try:
            workloads += read(path, sizes, dtype, layout, shapes=shapes, note=print_diagnostic)
        except InvalidValueError as error:
            error_messages.append(str(error))
    if error_messages:
        raise InvalidValueError("\n".join(dict.fromkeys(error_messages)))
    return workloads


def make_options(
    tune: str | None,
    deterministic: bool,
    allow_tf32: bool,
    workspace_limit: int | None,
    exclude: list[str] | None,
) -> Options:
    return Options(
        deterministic, allow_tf32, workspace_limit, tune or Options().tune, exclude or ()
    )
