"""Conversion of the requests in a cache directory's records to workloads."""

import warnings
from typing import Any

from graphconv.cache import maintenance
from graphconv.cache.directory import CacheDirectory
from graphconv.cache.disk import CacheWarning
from graphconv.cache.keys import compute_digest
from graphconv.cache.records import Record
from graphconv.errors import GraphconvError, InvalidValueError
from graphconv.graph.serialization import deserialize_problem
from graphconv.options import Options
from graphconv.workloads.parse_context import ParseContext
from graphconv.workloads.workload import Workload

# The `tune` mode that creates a record of each tuning level.
_TUNE_MODES = ("heuristic", "quick", "full")


def read_stored_requests(context: ParseContext) -> None:
    """Add a workload for each request, constraints and device type, at its highest tuning level.

    A record's versions and GPU model are ignored, so stale records are included.
    The directory is not modified.
    """
    workloads: dict[str, Workload] = {}
    entries = list(maintenance.iter_record_files(CacheDirectory(context.path)))
    records = [entry.record for entry in entries if entry.record]
    skipped_count = len(entries) - len(records)
    for record in sorted(records, key=lambda record: record.rank):
        identifier = compute_digest([record.request, record.constraints, _get_device_type(record)])
        try:
            workloads[identifier] = decode_request(record, context.make_name(identifier[:8]))
        except InvalidValueError:
            skipped_count += 1
    if skipped_count:
        message = (
            f"{context.path}: skipped {skipped_count} of {len(entries)} records, which are corrupt "
            "or from a later version of graphconv"
        )
        warnings.warn(message, CacheWarning, stacklevel=2)
    if not workloads:
        raise InvalidValueError(
            f"{context.path} is a directory, but contains no readable plans; "
            "name a workload file or a cache directory (the parent of plans/)"
        )
    context.workloads += [workloads[identifier] for identifier in sorted(workloads)]


def decode_request(record: Record, name: str) -> Workload:
    """Return the workload that `record` was planned for.

    Raises:
        InvalidValueError: If the request has a field or value that this version does not support.
    """
    fields: dict[str, Any] = record.request | record.constraints
    problem = deserialize_problem(fields.pop("problem", {}))
    try:
        options = Options(**fields, tune="heuristic")
    except (TypeError, GraphconvError) as cause:
        raise InvalidValueError(f"the options are malformed: {cause}") from None
    tune, device_type = _TUNE_MODES[record.rank], _get_device_type(record)
    return Workload(name, problem, options=options, tune=tune, device_type=device_type)


def _get_device_type(record: Record) -> str:
    return "cuda" if "capability" in record.environment else "cpu"
