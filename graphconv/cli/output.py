"""Console output. Results go to stdout, and diagnostics go to stderr."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Column, Table
from rich.text import Text

# A file or a pipe has no width limit, so rows are not wrapped there.
_UNBOUNDED_WIDTH = 1000


def escape_unprintable(text: str) -> str:
    """Escape control characters except newline, and characters that stdout cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    escaped = "\n".join(map(escape_control_characters, text.split("\n")))
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def escape_control_characters(text: str) -> str:
    """Return `text` as one line that a terminal does not interpret."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def print_result(message: str) -> None:
    print(escape_unprintable(message))


def print_diagnostic(message: str) -> None:
    print(escape_unprintable(message), file=sys.stderr)


def print_error(message: str) -> None:
    print_diagnostic(f"error: {message}")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table. A header that starts with ">" marks a right-aligned column."""
    # The default overflow truncates with an ellipsis, which loses digits and is not ASCII.
    columns = [
        Column(header.lstrip(">"), justify="right" if header[0] == ">" else "left", overflow="fold")
        for header in headers
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(escape_unprintable(escape_control_characters(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else _UNBOUNDED_WIDTH).print(table)


def create_progress_bar(*, enabled: bool = True) -> Progress:
    """Return a progress bar that appears only on a terminal, and is erased when it finishes."""
    return Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("elapsed,"),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=Console(stderr=True, markup=False, emoji=False, highlight=False),
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=600,
        disable=not (enabled and sys.stderr.isatty()),
    )


def format_microseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e6:.1f} us"


def format_ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
