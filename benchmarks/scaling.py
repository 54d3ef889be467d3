"""Measure the import time, and how time and memory grow with a 10x larger job. Needs no GPU."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.report import format_table
from benchmarks.timing import measure_median

_PROBLEM_COUNT = 1000
_IMPORT_SCRIPT = """
import time, numpy
start = time.perf_counter()
import graphconv
print(time.perf_counter() - start)
"""
# One call plans and runs. Its arrays take 196 MiB at scale 1.
_CONV_SCRIPT = """
import sys, numpy, graphconv
batch, height, groups = map(int, sys.argv[1:])
x, w = numpy.ones((batch, 64, height, 224), "f"), numpy.ones((64, 64 // groups, 3, 3), "f")
graphconv.conv2d(x, w, padding=1, groups=groups, activation="relu")
"""


class ProcessCost(NamedTuple):
    seconds: float
    mebibytes: float


def measure_process(*arguments: object) -> ProcessCost:
    """Return the wall time and peak resident memory of `python *arguments`."""
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{command} failed with exit code {os.waitstatus_to_exitcode(status)}")
    return ProcessCost(time.perf_counter() - start, usage.ru_maxrss / 1024)


def write_problem_table(path: Path, row_count: int) -> Path:
    """Write `row_count` distinct problems, all so small that they cost about the same."""
    lines = (
        "1,{},{},{}x{},1\n".format(*(1 + int(d) for d in f"{row:04}")) for row in range(row_count)
    )
    path.write_text("n,c,k,spatial,kernel\n" + "".join(lines))
    return path


def measure_jobs(scale: int, directory: Path) -> dict[str, ProcessCost]:
    os.environ["GRAPHCONV_CACHE_DIR"] = cache = str(directory / f"cache{scale}")
    problems = write_problem_table(directory / "problems.csv", _PROBLEM_COUNT * scale)
    command = ("-m", "graphconv")
    warm = (*command, "warm", problems, "--device", "cpu", "--tune", "heuristic")
    return {
        "`conv2d`, dense, by batch": measure_process("-c", _CONV_SCRIPT, 8 * scale, 224, 1),
        "`conv2d`, depthwise, by height": measure_process(
            "-c", _CONV_SCRIPT, 1, 8 * 224 * scale, 64
        ),
        "`warm --dry-run`": measure_process(*warm, "--dry-run"),
        "`warm`, from nothing": measure_process(*warm),
        "`warm`, all stored": measure_process(*warm),
        "`cache list`": measure_process(*command, "cache", "list"),
        "`cache merge`": measure_process(
            *command, "cache", "merge", cache, "--dir", f"{cache}-merged"
        ),
        "`cache prune`": measure_process(*command, "cache", "prune"),
    }


def measure_import_seconds() -> float:
    command = [sys.executable, "-c", _IMPORT_SCRIPT]
    return measure_median(lambda: float(subprocess.check_output(command)), round_count=21)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        # An installed package has its bytecode, which a checkout may lack.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = f"{directory}/bytecode"
        measure_process("-m", "graphconv", "--help")
        print(f"import graphconv, after NumPy: {measure_import_seconds() * 1e3:.0f} ms")
        costs, scaled_costs = (measure_jobs(scale, Path(directory)) for scale in (1, 10))
    rows = []
    for name, cost in costs.items():
        pair = cost, scaled_costs[name]
        seconds = (f"{each.seconds:.2f}" for each in pair)
        rows.append((name, *seconds, *(f"{each.mebibytes:.0f}" for each in pair)))
    print(format_table(("job", "seconds", "at 10x", "peak MiB", "at 10x"), rows))


if __name__ == "__main__":
    main()
