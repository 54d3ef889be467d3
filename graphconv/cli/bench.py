"""`graphconv bench`."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from graphconv.cli import arguments as shared
from graphconv.cli import output
from graphconv.cli.chart_file import check_chart_path
from graphconv.devices import Device, get_default_device, parse_device
from graphconv.errors import make_missing_extra_error
from graphconv.workloads.bench import (
    BenchmarkReport,
    LayerMeasurement,
    find_pytorch_timer,
    measure_workloads,
)

_JSON_FORMAT = 1
_HEADERS = (
    "layer", "problem", "candidate", ">time",
    ">roofline", "bound", ">over roofline", ">PyTorch", ">speed-up",
)  # fmt: skip


def run_bench(
    files: shared.Files,
    batch: shared.Batches = None,
    shape: shared.Shapes = None,
    dtype: shared.DTypeName = None,
    layout: shared.LayoutName = None,
    device: shared.DeviceName = None,
    tune: shared.Tune = None,
    pytorch: Annotated[bool, typer.Option(help="Time PyTorch too, if it is installed.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Save a chart: .png, .svg or .pdf.")] = None,
    deterministic: shared.Deterministic = True,
    allow_tf32: shared.AllowTf32 = False,
    workspace_limit: shared.WorkspaceLimit = None,
    exclude: shared.Exclude = None,
) -> None:
    """Time workloads, and compare them with the device's roofline and with PyTorch."""
    options = shared.make_options(tune, deterministic, allow_tf32, workspace_limit, exclude)
    workloads = shared.read_files(files, batch, dtype, layout, shape)
    plot_report = _make_plot_function(plot) if plot else None
    target_device = get_default_device() if device is None else parse_device(device)
    pytorch_timer = find_pytorch_timer(target_device) if pytorch else None
    if pytorch and not pytorch_timer:
        output.print_diagnostic(
            f"PyTorch is not timed, because no build for {target_device} is installed"
        )
    with output.create_progress_bar() as progress:
        report = measure_workloads(progress.track(workloads), target_device, options, pytorch_timer)
    if as_json:
        print(json.dumps({"format": _JSON_FORMAT, **asdict(report)}, indent=2))
    elif report.layers:
        _print_report(report, target_device)
    for failure in report.failures:
        output.print_error(
            f"{output.escape_control_characters(failure['name'])}: {failure['error']}"
        )
    if plot_report and report.layers:
        plot_report(report.layers, target_device.model)
    raise typer.Exit(bool(report.failures))


def _make_plot_function(path: Path) -> Callable[[list[LayerMeasurement], str], None]:
    """Return a function that saves the chart. Check matplotlib and `path` now, before timing."""
    try:
        from graphconv.cli.chart import save_chart
    except ImportError as cause:
        raise make_missing_extra_error("--plot", "plot", cause) from cause
    check_chart_path(path)
    return lambda rows, title: save_chart(rows, title, path)


def _print_report(report: BenchmarkReport, device: Device) -> None:
    output.print_table(_HEADERS, map(_format_row, [*report.layers, report.total]))
    rates = [
        f"{rate / 1e12:.3g} Top/s in {dtype}"
        for dtype, rate in report.operations_per_second.items()
    ]
    rates.append(f"{report.bytes_per_second / 1e9:.0f} GB/s")
    output.print_result(f"{device.model}, as measured: {', '.join(rates)}")


def _format_row(row: LayerMeasurement) -> tuple[str, ...]:
    pytorch_seconds = row.pytorch_seconds
    return (
        row.name,
        row.problem,
        row.winner,
        output.format_microseconds(row.seconds),
        output.format_microseconds(row.floor_seconds),
        row.bound,
        output.format_ratio(row.seconds / row.floor_seconds),
        output.format_microseconds(pytorch_seconds),
        output.format_ratio(pytorch_seconds and pytorch_seconds / row.seconds),
    )
