"""Plot a saved layer benchmark: `python -m benchmarks.chart FILE.json FILE.png`."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.report import get_best_baseline_time


def main(result_path: Path, image_path: Path) -> None:
    result = json.loads(result_path.read_text())
    mode = [*result["rows"][0]["winners"]][-1]
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for kind in sorted({row["kind"] for row in result["rows"]}):
        rows = [row for row in result["rows"] if row["kind"] == kind]
        baseline_times = [get_best_baseline_time(row) for row in rows]
        speedups = [time / row["us"][mode] for time, row in zip(baseline_times, rows, strict=True)]
        axes.scatter(baseline_times, speedups, s=18, label=kind)
    axes.axhline(1, color="gray", linewidth=1)
    axes.set(
        xscale="log", yscale="log", xlabel="best baseline's time, µs", ylabel="graphconv's speedup"
    )
    axes.set_yticks([0.75, 1, 1.5, 2, 4, 8, 32], ["0.75", "1", "1.5", "2", "4", "8", "32"])
    axes.tick_params(which="minor", left=False)
    axes.set_title(f"One dot per layer, tune={mode!r}, {result['device']}")
    axes.legend()
    figure.savefig(image_path, dpi=110)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
