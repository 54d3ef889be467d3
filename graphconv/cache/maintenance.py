"""Listing, merging, pruning and clearing cache directories."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from graphconv.cache.directory import CacheDirectory
from graphconv.cache.keys import is_digest
from graphconv.cache.ownership import find_owned_files
from graphconv.cache.records import CorruptEntryError, Record

# No write takes this long, so an older temporary file belongs to a terminated process.
_ABANDONED_SECONDS = 3600
# Every file occupies at least one file system block.
_MIN_FILE_BYTES = 4096


class RecordFile(NamedTuple):
    """One record file. `record` is None if the file is corrupt or has a later format."""

    path: Path
    record: Record | None
    warmed: bool
    is_corrupt: bool


class RemovalSummary(NamedTuple):
    file_count: int
    nbytes: int


def iter_record_files(directory: CacheDirectory) -> Iterator[RecordFile]:
    for path in directory.list_record_paths():
        warmed = directory.get_pin_path(path).exists()
        try:
            yield RecordFile(path, directory.read_record(path), warmed, is_corrupt=False)
        except CorruptEntryError:
            yield RecordFile(path, None, warmed, is_corrupt=True)
        except FileNotFoundError:
            continue  # Another process pruned it.


def merge_directories(source: CacheDirectory, target: CacheDirectory) -> int:
    """Copy the records that `target` lacks, with their code and pins. Return their count."""
    added_count = 0
    for record_file in iter_record_files(source):
        if record_file.record is None:
            continue
        for key in record_file.record.code:
            with suppress(FileNotFoundError, CorruptEntryError):  # Missing code is recompiled.
                target.add_code(key, source.read_code(key))
        if record_file.warmed:
            target.pin_record(record_file.record)
        added_count += target.add_record(record_file.record)
    return added_count


def count_missing_code(directory: CacheDirectory) -> int:
    """Return the number of valid records whose compiled code is missing or corrupt."""
    record_count = 0
    for record_file in iter_record_files(directory):
        try:
            for key in record_file.record.code if record_file.record else ():
                directory.read_code(key)
        except (OSError, CorruptEntryError):
            record_count += 1
    return record_count


def prune_directory(
    directory: CacheDirectory,
    max_bytes: int,
    should_remove: Callable[[Record], bool] = lambda record: False,
) -> RemovalSummary:
    """Evict unpinned records and code, oldest first, until they occupy at most `max_bytes`.

    Corrupt records and those for which `should_remove` is true are removed even if pinned. Only
    files that graphconv provably wrote are counted or removed.
    """
    directory.check_root()
    owned = find_owned_files(directory)
    statuses = _stat_files(owned.paths)
    obsolete_paths = list(owned.corrupt_records)
    pinned_paths: set[Path] = set()
    used_pins: set[Path] = set()
    # Records share kernels, so code is treated as no older than the newest record that loads it.
    mtimes = {path: status.st_mtime for path, status in statuses.items()}
    for path, record in owned.records.items():
        code_paths = [*map(directory.get_code_path, record.code)]
        if should_remove(record):
            obsolete_paths.append(path)
        elif (pin_path := directory.get_pin_path(path)).exists():
            pinned_paths |= {path, *code_paths}
            used_pins.add(pin_path)
        else:
            record_mtime = mtimes.get(path, time.time())
            mtimes |= {
                code_path: max(mtimes.get(code_path, 0), record_mtime) for code_path in code_paths
            }
    # Remove a pin with its slot's last record, which is the only proof of the pin's ownership.
    obsolete_paths += (
        set(map(directory.get_pin_path, obsolete_paths)).intersection(owned.pins) - used_pins
    )
    # Newest first, and code before records of equal mtime, so that no record outlives its code.
    unpinned_paths = statuses.keys() - pinned_paths - set(obsolete_paths)
    for path in sorted(unpinned_paths, key=lambda path: (-mtimes[path], path.suffix != ".bin")):
        if path.suffix in (".json", ".bin"):
            max_bytes -= _get_disk_usage(statuses[path])
            if max_bytes < 0:
                obsolete_paths.append(path)
        elif mtimes[path] < time.time() - _ABANDONED_SECONDS and _is_orphaned(path):
            obsolete_paths.append(path)
    return _remove_files(obsolete_paths)


def clear_directory(directory: CacheDirectory) -> RemovalSummary:
    """Remove all records and code that graphconv wrote, warmed or not."""
    return _remove_files(find_owned_files(directory).paths)


def count_owned_bytes(directory: CacheDirectory) -> int:
    """Return the total size of the files that graphconv wrote."""
    return sum(status.st_size for status in _stat_files(find_owned_files(directory).paths).values())


def estimate_disk_usage(directory: CacheDirectory) -> int:
    """Return an upper bound on the disk usage that `prune_directory` counts. No file is read."""
    return sum(map(_get_disk_usage, _stat_files(directory.iter_files()).values()))


def _get_disk_usage(status: os.stat_result) -> int:
    return max(status.st_size, _MIN_FILE_BYTES)


def _stat_files(paths: Iterable[Path]) -> dict[Path, os.stat_result]:
    statuses = {}
    for path in paths:
        with suppress(FileNotFoundError):  # Another process renamed or deleted the file.
            statuses[path] = path.stat()
    return statuses


def _is_orphaned(path: Path) -> bool:
    """Return whether `path` is a temporary file, or a pin whose slot has no record."""
    return path.suffix == ".tmp" or not any(path.parent.glob(f"{path.stem}-*.json"))


def _remove_files(paths: list[Path]) -> RemovalSummary:
    file_count = nbytes = 0
    for path in paths:
        with suppress(FileNotFoundError):
            file_size = path.stat().st_size
            path.unlink()
            file_count, nbytes = file_count + 1, nbytes + file_size
        if is_digest(path.parent.name):  # plans/ and code/ themselves may be the user's.
            with suppress(OSError):
                path.parent.rmdir()
    return RemovalSummary(file_count, nbytes)
