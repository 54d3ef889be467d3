"""The chart of `graphconv bench --plot`."""

import io
from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font

from graphconv.cli.chart_file import CHART_METADATA, write_chart
from graphconv.cli.output import escape_control_characters
from graphconv.workloads.bench import LayerMeasurement

_MAX_ROWS = 100
_MAX_NAME_LENGTH = 40


# A matplotlibrc could otherwise have the layer names interpreted by LaTeX.
@rc_context({"text.usetex": False})
def save_chart(rows: Sequence[LayerMeasurement], title: str, path: Path) -> None:
    """Plot one row per layer, limited to the _MAX_ROWS layers with the highest total time."""
    if len(rows) > _MAX_ROWS:
        title += f": the {_MAX_ROWS} of {len(rows)} layers with the highest total time"
        rows = sorted(rows, key=lambda row: -row.count * row.seconds)[:_MAX_ROWS]
    figure = Figure(figsize=(11, 1.5 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for label, marker, color, times in (
        ("roofline", "|", "black", [row.floor_seconds for row in rows]),
        ("PyTorch", "s", "tab:orange", [row.pytorch_seconds for row in rows]),
        ("graphconv", "o", "tab:blue", [row.seconds for row in rows]),
    ):
        if points := [(1e6 * seconds, index) for index, seconds in enumerate(times) if seconds]:
            axes.plot(*zip(*points, strict=True), marker, color=color, label=label)
    labels = [f"{_format_name(row.name)}  {row.problem}" for row in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=7, parse_math=False)
    axes.set(xscale="log", xlabel="microseconds per call", ylim=(len(rows) - 0.5, -0.5))
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower right", ncols=3, frameon=False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format=path.suffix[1:].lower(), dpi=150, metadata=CHART_METADATA)
    write_chart(path, buffer.getvalue())


def _format_name(name: str) -> str:
    """Escape the characters that the font lacks, and keep the end of a long name."""
    font = get_font(findfont(FontProperties()))
    characters = escape_control_characters(name)
    text = "".join(c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in characters)
    return text if len(text) <= _MAX_NAME_LENGTH else "..." + text[3 - _MAX_NAME_LENGTH :]
