"""`graphconv warm`."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Annotated

import typer

from graphconv.cache.disk import get_user_directory
from graphconv.cli import arguments as shared
from graphconv.cli import output
from graphconv.devices import Device
from graphconv.options import Options
from graphconv.workloads import Warmed, Workload
from graphconv.workloads.ranks import ProcessRank
from graphconv.workloads.summary import summarize_problem
from graphconv.workloads.warming import (
    apply_tune_override,
    assign_by_device_type,
    deduplicate_workloads,
    warm_shards,
)

_INTERRUPTED_EXIT_CODE = 130
_TUNE_HELP = "full, quick or heuristic. Default: full; for a cache directory, each record's level."
_SOURCE_LABELS = {
    "tuned": "tuned",
    "heuristic": "selected by heuristic",
    "disk": "already stored",
    "failed": "failed",
}


def run_warm(
    files: shared.Files,
    batch: shared.Batches = None,
    shape: shared.Shapes = None,
    dtype: shared.DTypeName = None,
    layout: shared.LayoutName = None,
    device: shared.DeviceName = None,
    tune: Annotated[str | None, typer.Option(help=_TUNE_HELP)] = None,
    retune: Annotated[bool, typer.Option("--retune", help="Replace stored plans.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the problems.")] = False,
    split: Annotated[bool, typer.Option(help="Divide the work among a job's ranks.")] = True,
    deterministic: shared.Deterministic = True,
    allow_tf32: shared.AllowTf32 = False,
    workspace_limit: shared.WorkspaceLimit = None,
    exclude: shared.Exclude = None,
) -> None:
    """Tune workloads ahead of time on every visible GPU, and keep their plans on disk."""
    mode = "full" if tune is None else tune
    options = shared.make_options(mode, deterministic, allow_tf32, workspace_limit, exclude)
    workloads = shared.read_files(files, batch, dtype, layout, shape)
    workloads = deduplicate_workloads(apply_tune_override(workloads, tune), options)
    if dry_run:
        rows = [(workload.name, summarize_problem(workload.problem)) for workload in workloads]
        output.print_table(("layer", "problem"), rows)
        output.print_result(output.format_count(len(workloads), "distinct problem"))
        return
    rank = ProcessRank.from_environment() if split else ProcessRank()
    shards = assign_by_device_type(workloads, device, rank, warn=output.print_diagnostic)
    rank_prefix = f"rank {rank.global_rank} of {rank.world_size}: " if rank.world_size > 1 else ""
    for target_device, shard in shards.items():
        problems = output.format_count(len(shard), "problem")
        output.print_diagnostic(
            f"{rank_prefix}warming {problems} on {target_device} ({target_device.model})"
        )
    results: list[Warmed] = []
    start = time.perf_counter()
    try:
        _warm_with_progress(shards, options, retune, results, show_bar=rank.world_size == 1)
    except KeyboardInterrupt:
        output.print_diagnostic(
            f"{rank_prefix}interrupted; to resume, repeat the command without --retune"
        )
        raise typer.Exit(_INTERRUPTED_EXIT_CODE) from None
    finally:
        _print_results(results, workloads, rank_prefix, time.perf_counter() - start)
    raise typer.Exit(any(result.error for result in results))


def _warm_with_progress(
    shards: dict[Device, Sequence[Workload]],
    options: Options,
    retune: bool,
    results: list[Warmed],
    *,
    show_bar: bool,
) -> None:
    total = sum(map(len, shards.values()))
    with output.create_progress_bar(enabled=show_bar) as progress:
        task = progress.add_task("", total=total)

        def report_result(result: Warmed) -> None:
            results.append(result)
            progress.advance(task)
            name = output.escape_control_characters(result.workload.name)
            if result.error:
                output.print_error(f"{name} on {result.device}: {result.error}")
            elif progress.disable:  # Without a progress bar, log one line per problem.
                remaining_seconds = progress.tasks[0].time_remaining
                estimate = f", about {remaining_seconds:.0f} s left" if remaining_seconds else ""
                output.print_diagnostic(f"{len(results)}/{total} {name}{estimate}")

        warm_shards(shards, options, report_result, retune=retune)


def _print_results(
    results: list[Warmed], workloads: list[Workload], rank_prefix: str, seconds: float
) -> None:
    if not results:
        return
    indices = {workload: index for index, workload in enumerate(workloads)}
    rows = [
        (
            result.workload.name,
            summarize_problem(result.workload.problem),
            result.record.winner if result.record else "failed",
            output.format_microseconds(result.record.seconds if result.record else None),
            output.format_ratio(result.gain),
        )
        for result in sorted(results, key=lambda result: indices[result.workload])
    ]
    output.print_table(("layer", "problem", "candidate", ">time", ">gain"), rows)
    source_counts = Counter(result.source for result in results)
    counts = ", ".join(
        f"{source_counts[source]} {label}"
        for source, label in _SOURCE_LABELS.items()
        if source_counts[source]
    )
    output.print_result(
        f"{rank_prefix}{counts} in {seconds:.1f} s; the cache is {get_user_directory().root}"
    )
