"""`graphconv cache`."""

from typing import Annotated

import typer

from graphconv.cache import maintenance
from graphconv.cache.directory import CacheDirectory, expand_user_path
from graphconv.cache.disk import MAX_UNPINNED_BYTES, get_user_directory
from graphconv.cache.ownership import find_owned_files
from graphconv.cache.records import TUNING_LEVEL_NAMES, Record
from graphconv.cli import output
from graphconv.devices import CPU, get_gpu, gpu_count
from graphconv.errors import InvalidValueError
from graphconv.planning.environment import get_environment
from graphconv.workloads.stored_requests import decode_request
from graphconv.workloads.summary import summarize_problem

app = typer.Typer(help="Manage cache directories.", no_args_is_help=True)

# Paths are strings, because Path("") is the current directory.
DirectoryOption = Annotated[
    str | None, typer.Option("--dir", help="The cache directory. Default: graphconv's own.")
]
_STALE_HELP = "Also remove this machine's plans for other software versions, even warmed plans."


@app.command("list")
def list_plans(root: DirectoryOption = None) -> None:
    """List the stored plans, grouped by device and software versions."""
    directory = _resolve_directory(root)
    record_files = list(maintenance.iter_record_files(directory))
    groups: dict[str, list[tuple[str, ...]]] = {}
    for record_file in record_files:
        if record := record_file.record:
            heading = ", ".join(f"{name}: {value}" for name, value in record.environment.items())
            groups.setdefault(heading, []).append(_format_row(record, record_file.warmed))
    for heading, rows in sorted(groups.items()):
        output.print_result(heading)
        output.print_table(
            ("problem", "options", "candidate", ">time", "level", "warmed"), sorted(rows)
        )
    plans = output.format_count(len(record_files), "plan")
    warmed_count = sum(record_file.warmed for record_file in record_files)
    size = _format_mebibytes(maintenance.count_owned_bytes(directory))
    output.print_result(f"{directory.root}: {plans}, {warmed_count} warmed, {size}")
    _report_unreadable(directory, record_files)


@app.command("merge")
def merge_plans(
    sources: Annotated[list[str], typer.Argument(help="Cache directories to copy from.")],
    root: DirectoryOption = None,
) -> None:
    """Copy the plans that the cache directory lacks, with their compiled code."""
    target = _resolve_directory(root, must_exist=False)
    source_directories = [_parse_directory(source, "a source") for source in sources]
    for directory in source_directories:
        if not directory.list_record_paths():
            raise InvalidValueError(f"{directory.root} is not a cache directory, or has no plans")
    for directory in source_directories:
        added = output.format_count(maintenance.merge_directories(directory, target), "plan")
        output.print_result(f"added {added} from {directory.root} to {target.root}")
        _report_unreadable(directory, list(maintenance.iter_record_files(directory)))
    if record_count := maintenance.count_missing_code(target):
        output.print_diagnostic(
            f"warning: {target.root} lacks the compiled code of "
            f"{output.format_count(record_count, 'plan')}, so each process will compile it; "
            "run `graphconv warm` on that directory, with GRAPHCONV_CACHE_DIR set to it"
        )


@app.command("prune")
def prune_plans(
    max_mib: Annotated[
        int, typer.Option(min=0, help="The size limit for plans that were not warmed.")
    ] = MAX_UNPINNED_BYTES >> 20,
    stale: Annotated[bool, typer.Option("--stale", help=_STALE_HELP)] = False,
    root: DirectoryOption = None,
) -> None:
    """Remove corrupt records, and the oldest plans that were not warmed."""
    directory = _resolve_directory(root)
    devices = [CPU, *map(get_gpu, range(gpu_count()))] if stale else []
    environments = [get_environment(device) for device in devices]

    def is_stale(record: Record) -> bool:
        same_hardware = [
            environment
            for environment in environments
            if _get_hardware(environment) == _get_hardware(record.environment)
        ]
        return bool(same_hardware) and record.environment not in same_hardware

    _print_removed(directory, maintenance.prune_directory(directory, max_mib << 20, is_stale))


@app.command("clear")
def clear_plans(
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")] = False,
    root: DirectoryOption = None,
) -> None:
    """Remove every plan, warmed or not, and all compiled code."""
    directory = _resolve_directory(root)
    owned = find_owned_files(directory)
    if not yes and (count := len(owned.records) + len(owned.corrupt_records)):
        question = f"Remove {output.format_count(count, 'plan')} from {directory.root}?"
        typer.confirm(output.escape_unprintable(question), abort=True)
    _print_removed(directory, maintenance.clear_directory(directory))
    if file_count := len({*directory.iter_files(), *directory.list_record_paths()}):
        files = output.format_count(file_count, "file")
        output.print_diagnostic(
            f"{directory.root}: kept {files} that graphconv cannot prove it wrote"
        )


def _resolve_directory(root: str | None, *, must_exist: bool = True) -> CacheDirectory:
    """Return the directory for --dir. The default need not exist, since a first plan creates it."""
    if root is None:
        return get_user_directory()
    directory = _parse_directory(root, "--dir")
    if not directory.root.is_dir() and (must_exist or directory.root.exists()):
        cause = "is not a directory" if directory.root.exists() else "does not exist"
        raise InvalidValueError(f"--dir is {root}, which {cause}")
    return directory


def _parse_directory(path: str, argument_name: str) -> CacheDirectory:
    if not path:
        raise InvalidValueError(f"{argument_name} is an empty string; name a cache directory")
    return CacheDirectory(expand_user_path(path))


def _get_hardware(versions: dict[str, str]) -> tuple[str | None, ...]:
    return versions.get("device"), versions.get("capability")


def _format_row(record: Record, warmed: bool) -> tuple[str, ...]:
    request = record.request
    options = ["deterministic=False"] * (request.get("deterministic") is False)
    options += ["allow_tf32"] * (request.get("allow_tf32") is True)
    options += [f"{name}={value}" for name, value in record.constraints.items()]
    try:
        problem = summarize_problem(decode_request(record, "").problem)
    except InvalidValueError as error:
        problem = f"unsupported: {error}"
    return (
        problem,
        ", ".join(options),
        record.winner,
        output.format_microseconds(record.seconds),
        TUNING_LEVEL_NAMES[record.rank],
        "yes" if warmed else "no",
    )


def _report_unreadable(
    directory: CacheDirectory, record_files: list[maintenance.RecordFile]
) -> None:
    corrupt_count = sum(record_file.is_corrupt for record_file in record_files)
    if corrupt_count:
        advice = "`graphconv cache prune` removes those that graphconv provably wrote"
        output.print_diagnostic(f"{directory.root}: {corrupt_count} corrupt; {advice}")
    unreadable_count = sum(record_file.record is None for record_file in record_files)
    if later_format_count := unreadable_count - corrupt_count:
        output.print_diagnostic(
            f"{directory.root}: {later_format_count} skipped, from a later version of graphconv"
        )


def _print_removed(directory: CacheDirectory, removed: maintenance.RemovalSummary) -> None:
    files = output.format_count(removed.file_count, "file")
    output.print_result(
        f"removed {files} ({_format_mebibytes(removed.nbytes)}) from {directory.root}"
    )


def _format_mebibytes(nbytes: int) -> str:
    return f"{nbytes / 2**20:.1f} MiB"
