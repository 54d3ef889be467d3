"""Format detection and reading of workload files and cache directories."""

import io
import os
from pathlib import Path
from typing import Any

from graphconv.cache.directory import expand_user_path
from graphconv.errors import InvalidValueError, make_missing_extra_error
from graphconv.workloads import miopen, recording, table
from graphconv.workloads.parse_context import BatchSizes, ParseContext, WarningCallback
from graphconv.workloads.rebatching import extend_to_batch_sizes
from graphconv.workloads.sizes import ShapesLike
from graphconv.workloads.stored_requests import read_stored_requests
from graphconv.workloads.workload import Workload

MAX_TEXT_BYTES = 64 << 20
# Protobuf's limit on a message. Weights in external data files are never read.
MAX_MODEL_BYTES = 2 << 30


def read(
    path: str | os.PathLike[str],
    batch: BatchSizes = None,
    dtype: Any = None,
    layout: str | None = None,
    *,
    shapes: ShapesLike = None,
    note: WarningCallback = lambda message: None,
) -> list[Workload]:
    """Read the workloads of a file or a cache directory.

    `batch`, `dtype` and `layout` apply only where the file does not specify a value.

    Args:
        path: A CSV table, a file of MIOpenDriver commands, a recording, an ONNX model, or a cache
            directory, whose stored requests become the workloads.
        batch: One batch size, several, or text such as "1..32". The default is 1. A recording is
            extended to these sizes.
        dtype: A dtype or its name. The default is float16.
        layout: "channels_last", which is the default, or "channels_first".
        shapes: The shapes of an ONNX model's inputs or intermediate tensors by name, such as
            {"mel": "1x80x100..3000"} or {"mel": (1, 80, range(100, 3001))}.
        note: Called with a warning message for each assumption and each skipped part of the file.

    Returns:
        A nonempty list, with a workload for each layer, batch size and pass.

    Raises:
        InvalidValueError: If `path` is unreadable or invalid. The message names the file, the line
            and the cause of up to ten errors.

    Example:
        >>> for workload in read("resnet50.csv", batch=[1, 32], dtype="bfloat16", note=print):
        ...     print(workload.name, workload.count, workload.problem)
    """
    if not os.fspath(path):
        raise InvalidValueError("path is an empty string; name a file or a cache directory")
    context = ParseContext(expand_user_path(path), batch, dtype, layout, note, shapes)
    try:
        if context.path.is_dir():
            read_stored_requests(context)
        elif context.path.suffix.lower() == ".onnx":
            _read_onnx_file(context)
        else:
            _read_text_file(context, extend_recording=batch is not None)
    except OSError as cause:
        raise InvalidValueError(f"{path} cannot be read: {cause.strerror or cause}") from cause
    return context.finalize_workloads()


def _read_onnx_file(context: ParseContext) -> None:
    data = _read_bounded_bytes(context.path, MAX_MODEL_BYTES)
    try:
        from graphconv.workloads.onnx_model import read_model
    except ImportError as cause:
        raise make_missing_extra_error(f"reading {context.path}", "onnx", cause) from cause
    read_model(data, context)


def _read_text_file(context: ParseContext, *, extend_recording: bool) -> None:
    data = _read_bounded_bytes(context.path, MAX_TEXT_BYTES)
    # Invalid UTF-8 is tolerated: only titles, names and unrelated log lines are not ASCII.
    text = data.decode("utf-8-sig", errors="replace")
    lines = io.StringIO(text, newline=None).readlines()
    if header := table.find_header(lines):
        table.read_table(lines, *header, context)
    elif commands := list(miopen.find_commands(lines)):
        miopen.read_commands(commands, context)
    elif recording.is_recording(text):
        recording.read_recording(lines, context)
        if extend_recording:
            extend_to_batch_sizes(context)
    else:
        raise InvalidValueError(
            f"{context.path} has an unrecognized format; expected an .onnx model, or UTF-8 text "
            "with a recording, MIOpenDriver commands, or a CSV table with the columns "
            f"{', '.join(table.REQUIRED_COLUMNS)}"
        )


def _read_bounded_bytes(path: Path, max_bytes: int) -> bytes:
    with path.open("rb") as file:
        # A pipe reports size 0, so the read itself must be bounded too.
        size = os.fstat(file.fileno()).st_size
        if size > max_bytes or len(data := file.read(size or max_bytes + 1)) > max_bytes:
            raise InvalidValueError(f"{path} is larger than the limit of {max_bytes >> 20} MiB")
    return data
