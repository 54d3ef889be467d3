"""Printing results. `python -m benchmarks.report FILE.json` prints a saved layer benchmark."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import geometric_mean
from typing import Any

BASELINES = ("eager", "fused", "compiled", "frontend")
# The key of the roofline time in the "us" field of a saved row.
ROOFLINE_FIELD = "floor"

type ResultRow = dict[str, Any]


@contextmanager
def log_failure(description: str) -> Iterator[None]:
    """Print and suppress an exception, so that one failed measurement does not end the run."""
    try:
        yield
    except Exception as error:
        print(f"{description} failed: {error!r:.300}", flush=True)


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table in which all columns but the first are right-aligned."""
    alignment = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, alignment, *rows))


def format_ratios(ratios: list[float], select_worst: Callable[[list[float]], float] = min) -> str:
    """Return the geometric mean, with the worst ratio in parentheses."""
    return f"{geometric_mean(ratios):.2f} ({select_worst(ratios):.2f})" if ratios else "-"


def format_times(times: Mapping[str, float]) -> str:
    return "  ".join(
        f"{'roofline' if name == ROOFLINE_FIELD else name} {time:.1f}"
        for name, time in times.items()
    )


def get_best_baseline_time(row: ResultRow) -> float:
    return float(min(time for name, time in row["us"].items() if name in BASELINES))


def format_row(row: ResultRow) -> str:
    return f"{row['layer']}: {format_times(row['us'])}  {[*row['winners'].values()][-1]}"


def format_summary(rows: list[ResultRow]) -> str:
    """Return one table per tuning mode, with the speedups by kind of layer."""
    header = ["kind", "layers", "over PyTorch eager", "over the best baseline"]
    header += ["time over the roofline"]
    kinds = sorted({row["kind"] for row in rows})
    subsets = {kind: [row for row in rows if row["kind"] == kind] for kind in kinds}
    subsets["all"] = [row for row in rows if row["sampled"]]
    sections = []
    for mode in rows[0]["winners"]:
        table = [(kind, *_summarize_rows(subset, mode)) for kind, subset in subsets.items()]
        sections += [f"\ntune={mode}", format_table(header, table)]
    return "\n".join(sections)


def _summarize_rows(rows: list[ResultRow], mode: str) -> tuple[int, str, str, str]:
    over_eager = [row["us"]["eager"] / row["us"][mode] for row in rows if "eager" in row["us"]]
    over_best = [get_best_baseline_time(row) / row["us"][mode] for row in rows]
    over_roofline = geometric_mean(row["us"][mode] / row["us"][ROOFLINE_FIELD] for row in rows)
    return len(rows), format_ratios(over_eager), format_ratios(over_best), f"{over_roofline:.2f}"


if __name__ == "__main__":
    result = json.loads(Path(sys.argv[1]).read_text())
    print(*map(format_row, result["rows"]), sep="\n")
    print(result["device"], format_summary(result["rows"]), sep="\n")
