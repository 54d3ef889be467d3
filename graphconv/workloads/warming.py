"""Ahead-of-time tuning of workloads, distributed over devices and ranks."""

import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from graphconv.arrays import get_default_backend
from graphconv.cache.disk import DiskCache
from graphconv.cache.keys import PlanKey, compute_digest
from graphconv.cache.records import CorruptEntryError, Record
from graphconv.devices import CPU, Device, get_gpu, gpu_count, parse_device
from graphconv.errors import (
    DeviceError,
    GraphconvError,
    InvalidTypeError,
    InvalidValueError,
    NoPlanError,
    describe_failure,
)
from graphconv.graph import Graph
from graphconv.graph.serialization import serialize_problem
from graphconv.options import Options, resolve_options
from graphconv.planning.planner import PLANNER
from graphconv.workloads.files import read
from graphconv.workloads.parse_context import BatchSizes, WarningCallback
from graphconv.workloads.ranks import ProcessRank
from graphconv.workloads.sizes import ShapesLike, parse_sizes
from graphconv.workloads.workload import Workload

type WorkloadSource = str | os.PathLike[str] | Graph | Workload

# The number of upcoming problems that compile in the background while one is timed.
_COMPILE_LOOKAHEAD = 32
_LOGGER = logging.getLogger("graphconv")


@dataclass(frozen=True, slots=True)
class Warmed:
    """The result of warming one problem on one device.

    Attributes:
        workload: The workload that was warmed.
        device: The device that the plan is for.
        source: "tuned", "heuristic", "disk" if the plan was already stored, or "failed".
        record: The selected candidate and each candidate's result, or None after a failure.
        error: The error message of a failure, or None.
    """

    workload: Workload
    device: Device
    source: str
    record: Record | None = None
    error: str | None = None

    @property
    def gain(self) -> float | None:
        """The speedup of the selected candidate over the heuristic choice, or None if untimed."""
        if not self.record or not self.record.seconds:
            return None
        heuristic_seconds = next(
            result.seconds for result in self.record.outcomes if result.seconds
        )
        return heuristic_seconds / self.record.seconds


def warm(
    workloads: WorkloadSource | Iterable[WorkloadSource],
    options: Options | None = None,
    device: Any = None,
    *,
    tune: str | None = None,
    retune: bool = False,
    split: bool = True,
    batch: BatchSizes = None,
    dtype: Any = None,
    layout: str | None = None,
    shapes: ShapesLike = None,
) -> list[Warmed]:
    """Tune workloads, and store their plans on disk, exempt from automatic eviction.

    Stored plans are not tuned again, so an interrupted call resumes where it stopped. Assumptions
    about a file, and skipped parts of it, are logged as warnings on the "graphconv" logger.

    Args:
        workloads: One or several paths, Graphs or Workloads. A path names a workload file or a
            cache directory, whose requests are planned again into the user's own cache.
        options: The options that the program will run with. Workloads from a recording or a cache
            directory use their stored options instead.
        device: One device, as for `plan`. The default is all visible GPUs, or the CPU if there are
            none. A stored request keeps its device type, and is skipped if `device` has another.
        tune: "full", "quick" or "heuristic". The default is "quick" if `options.tune` is "quick",
            and otherwise "full", or the record's tuning level for a stored request.
        retune: Whether to tune again and replace the stored plans.
        split: Whether to warm only this rank's shard under torchrun or srun. Ranks do not
            synchronize.
        batch: One batch size, several, or text such as "1..32", for files that specify none. The
            default is 1. A recording is extended to these sizes.
        dtype: The dtype for files that specify none. The default is float16.
        layout: "channels_last" (the default) or "channels_first", for files that specify none.
        shapes: The shapes of an ONNX model's inputs or intermediate tensors by name, such as
            {"mel": "1x80x100..3000"} or {"mel": (1, 80, range(100, 3001))}.

    Returns:
        One result for each distinct problem and device model.

    Raises:
        NoPlanError: If any problem failed, after all the others are warmed.
        DeviceError: Immediately, if stored requests are for a GPU, no GPU is visible, and `device`
            is None.
        GraphconvError: Immediately, if the cache cannot be written.

    Example:
        >>> for result in graphconv.warm("resnet50.csv", batch=[1, 32], tune="quick"):
        ...     print(result.workload.name, result.record.winner, result.gain)
    """
    tune = tune or ("quick" if options and resolve_options(options).tune == "quick" else None)
    options = replace(resolve_options(options), tune=tune or "full")
    rank = ProcessRank.from_environment() if split else ProcessRank()
    unique_workloads = deduplicate_workloads(
        apply_tune_override(_iter_workloads(workloads, batch, dtype, layout, shapes), tune), options
    )
    results: list[Warmed] = []
    warm_shards(
        assign_by_device_type(unique_workloads, device, rank, _LOGGER.warning),
        options,
        results.append,
        retune=retune,
    )
    if failures := [f"{r.workload.name}: {r.error}" for r in results if r.error]:
        headline = f"{len(failures)} of {len(results)} problems failed; the others are warmed"
        raise NoPlanError("\n".join([headline, *failures]))
    return results


def _iter_workloads(
    sources: Any, batch: BatchSizes, dtype: Any, layout: str | None, shapes: ShapesLike
) -> Iterator[Workload]:
    if isinstance(sources, str) or not isinstance(sources, Iterable):
        sources = [sources]
    batch = parse_sizes(batch, "batch") if isinstance(batch, Iterator) else batch
    for index, source in enumerate(sources):
        if isinstance(source, Workload):
            yield source
        elif isinstance(source, Graph):
            yield Workload(f"graph {index}", source.problem)
        elif isinstance(source, str | os.PathLike):
            yield from read(source, batch, dtype, layout, shapes=shapes, note=_LOGGER.warning)
        else:
            raise InvalidTypeError(f"workloads must be paths, Graphs or Workloads, not {source!r}")


def apply_tune_override(workloads: Iterable[Workload], tune: str | None) -> Iterable[Workload]:
    """Discard the workloads' own tuning levels if the caller specified `tune`."""
    return workloads if tune is None else [replace(workload, tune=None) for workload in workloads]


def deduplicate_workloads(workloads: Iterable[Workload], options: Options) -> list[Workload]:
    """Keep the first workload of each request, in an order that is the same on every rank."""
    first_by_key: dict[object, Workload] = {}
    for workload in workloads:
        key = workload.problem, _resolve_options(workload, options), workload.device_type
        first_by_key.setdefault(key, workload)
    return list(first_by_key.values())


def _resolve_options(workload: Workload, options: Options) -> Options:
    return replace(workload.resolve_options(options), tune=workload.tune or options.tune)


def assign_by_device_type(
    workloads: Sequence[Workload],
    device: Any,
    rank: ProcessRank,
    warn: WarningCallback = lambda message: None,
) -> dict[Device, Sequence[Workload]]:
    """Like `assign_workloads`, but restrict each workload to devices of its `device_type`."""
    groups = defaultdict(list)
    for workload in workloads:
        groups[workload.device_type].append(workload)
    unrestricted = groups.pop(None, [])
    shards = assign_workloads(unrestricted, device, rank) if unrestricted or not groups else {}
    for device_type, group in groups.items():
        devices = _select_devices(CPU if device is None and device_type == "cpu" else device, rank)
        if devices[0].is_gpu == (device_type == "cuda"):
            # Other ranks may be adding records, so a shard must not depend on list indices.
            shard = [w for w in group if _hash_problem(w) % rank.world_size == rank.global_rank]
            for assigned_device, assigned in _distribute_shard(shard, devices).items():
                shards[assigned_device] = [*shards.get(assigned_device, ()), *assigned]
        elif device is None:
            raise DeviceError(
                f"{len(group)} of the stored requests are for a GPU, but no GPU can be used; run "
                "`graphconv doctor`, or set device to 'cpu' to warm only the requests for the CPU"
            )
        else:
            warn(
                f"skipping the stored requests for {device_type} ({len(group)}): device is {device}"
            )
    if not shards:
        raise InvalidValueError(
            f"device is {device}, but all stored requests are for {' or '.join(map(str, groups))}"
        )
    return shards


def _hash_problem(workload: Workload) -> int:
    return int(compute_digest(serialize_problem(workload.problem)), 16)


def assign_workloads(
    workloads: Sequence[Workload], device: Any, rank: ProcessRank
) -> dict[Device, Sequence[Workload]]:
    """Return the workloads of this rank's shard for each of the rank's devices."""
    return _distribute_shard(
        workloads[rank.global_rank :: rank.world_size], _select_devices(device, rank)
    )


def _select_devices(device: Any, rank: ProcessRank) -> list[Device]:
    if device is not None:
        return [parse_device(device)]
    if not (count := gpu_count()):
        return [CPU]
    # A launcher may expose all of the machine's GPUs to each rank, or only the rank's own GPU.
    ordinals = range(count) if rank.world_size == 1 else [rank.local_rank % count]
    return [get_gpu(ordinal) for ordinal in ordinals]


def _distribute_shard(
    shard: Sequence[Workload], devices: list[Device]
) -> dict[Device, Sequence[Workload]]:
    """Split `shard` round-robin among the devices of each model, since plans are per model."""
    devices_by_model = defaultdict(list)
    for device in devices:
        devices_by_model[device.model, device.sm_count].append(device)
    return {
        device: shard[index :: len(same_model)]
        for same_model in devices_by_model.values()
        for index, device in enumerate(same_model)
    }


def warm_shards(
    shards: dict[Device, Sequence[Workload]],
    options: Options,
    report_result: Callable[[Warmed], None],
    *,
    retune: bool = False,
) -> None:
    """Warm each device's shard in its own thread, which calls `report_result` for each problem."""
    if options.tune == "cached":
        raise InvalidValueError("tune is 'cached', which warms nothing; use 'full' or 'quick'")
    stop_event = threading.Event()

    def warm_shard(device: Device) -> None:
        for result in _warm_on_device(device, shards[device], options, retune):
            report_result(result)
            if stop_event.is_set():
                return

    first_device, *other_devices = shards
    with ThreadPoolExecutor(len(shards), "graphconv-warm") as pool:
        try:
            futures = [pool.submit(warm_shard, device) for device in other_devices]
            warm_shard(first_device)  # Ctrl-C interrupts the caller's thread immediately.
            for future in futures:
                future.result()
        finally:
            stop_event.set()


def _warm_on_device(
    device: Device, workloads: Sequence[Workload], options: Options, retune: bool
) -> Iterator[Warmed]:
    backend = get_default_backend(device)
    resolved = [_resolve_options(workload, options) for workload in workloads]
    requests = [
        (PlanKey.from_options(w.problem, device, o), o)
        for w, o in zip(workloads, resolved, strict=True)
    ]
    submitted_count = 0
    for index, workload in enumerate(workloads):
        for upcoming in requests[submitted_count : index + _COMPILE_LOOKAHEAD]:
            with suppress(Exception):  # `warm_plan` raises the same error later.
                PLANNER.start_compilations(*upcoming, retune=retune)
        submitted_count = index + _COMPILE_LOOKAHEAD
        try:
            selection = PLANNER.warm_plan(*requests[index], backend, retune=retune)
        except Exception as cause:  # One failure must not abort the remaining workloads.
            yield Warmed(workload, device, "failed", error=describe_failure(cause))
        else:
            _require_stored_record(selection.record, retune)
            yield Warmed(workload, device, selection.source, selection.record)


def _require_stored_record(record: Record, retune: bool) -> None:
    """Raise unless `record` is on disk. The planner only warns about a failed write."""
    disk_cache = DiskCache.from_environment()
    directory = disk_cache.writable
    try:
        # These writes are no-ops if the planner's writes succeeded, and otherwise raise the cause.
        directory.pin_record(record)
        directory.add_record(record, replace=retune, delete_other_levels=retune)
        stored = directory.read_record(directory.get_record_path(record))
        if stored and not all(map(disk_cache.load_code, stored.code)):
            raise OSError("the plan's compiled code was not written")
    except (OSError, CorruptEntryError) as cause:
        raise GraphconvError(
            f"warming stopped, because plans cannot be stored in {directory.root}: {cause}. "
            "Fix that, or set GRAPHCONV_CACHE_DIR to another directory"
        ) from cause
