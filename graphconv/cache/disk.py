"""The planner's view of the disk cache. An I/O error causes one warning, and never an exception."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphconv.cache import maintenance
from graphconv.cache.directory import CacheDirectory, delete_regular_file, expand_user_path
from graphconv.cache.keys import compute_digest
from graphconv.cache.ownership import is_owned_record
from graphconv.cache.records import CorruptEntryError, Record

# The size limit for records that were not warmed, and for their code.
MAX_UNPINNED_BYTES = 256 << 20
# Measuring the directory's size visits every file, so only about one write in this many does so.
_WRITES_PER_PRUNE = 512

_warned_roots: set[Path] = set()


class CacheWarning(UserWarning):
    """The disk cache could not be read or written. Results are unaffected."""


def get_user_directory() -> CacheDirectory:
    """Return $GRAPHCONV_CACHE_DIR, or else "graphconv" in the platform's user cache directory."""
    import platformdirs

    try:
        root = os.environ.get("GRAPHCONV_CACHE_DIR") or platformdirs.user_cache_dir("graphconv")
    except RuntimeError:  # A container's user may have no home directory. Writes then fail.
        root = "~/.cache/graphconv"
    return CacheDirectory(expand_user_path(root))


@dataclass(frozen=True, slots=True)
class DiskCache:
    """The user's writable directory, layered over any number of read-only shipped directories."""

    writable: CacheDirectory
    shipped: tuple[CacheDirectory, ...] = ()

    @classmethod
    def from_environment(cls) -> "DiskCache":
        roots = os.environ.get("GRAPHCONV_SHIPPED_CACHE", "").split(os.pathsep)
        return cls(
            get_user_directory(),
            tuple(CacheDirectory(expand_user_path(root)) for root in roots if root),
        )

    def find_records(self, request: dict[str, Any]) -> list[Record]:
        """Return the records of `request` for all environments, the writable directory's first."""
        records = []
        for directory in (self.writable, *self.shipped):
            with self._warn_on_error(directory):
                records += self._read_records(directory, request)
        return [record for record in records if record.request == request]

    def _read_records(self, directory: CacheDirectory, request: dict[str, Any]) -> list[Record]:
        records, errors = [], {}
        for path in directory.list_record_paths(request):
            with self._warn_on_error(directory, path):
                try:
                    if record := directory.read_record(path):
                        records.append(record)
                except CorruptEntryError as cause:
                    errors[path] = cause
        for path, error in errors.items():
            # Any other corrupt record stays until `CacheDirectory.add_record` derives its name.
            if is_owned_record(path, {record.slot for record in records}):
                self._delete_corrupt_file(directory, path)
            _warn_once(directory, error, path)
        return records

    def load_code(self, key: str) -> bytes | None:
        for directory in (self.writable, *self.shipped):
            with self._warn_on_error(directory, path := directory.get_code_path(key)):
                try:
                    return directory.read_code(key)
                except CorruptEntryError:
                    self._delete_corrupt_file(directory, path)  # `key` is a digest of the kernel.
                    raise
        return None

    def add_record(
        self,
        record: Record,
        code: dict[str, bytes],
        *,
        replace: bool = False,
        delete_other_levels: bool = False,
    ) -> Record:
        """Store `record` and its code. Return the stored record, which may be another process's."""
        with self._warn_on_error(self.writable):
            for key, blob in code.items():
                self.writable.add_code(key, blob)
            if not self.writable.add_record(
                record, replace=replace, delete_other_levels=delete_other_levels
            ):
                return self.writable.read_record(self.writable.get_record_path(record)) or record
        return record

    def prune_periodically(self, record: Record) -> None:
        """Enforce MAX_UNPINNED_BYTES after a pseudorandom sample of writes, chosen by `record`."""
        if int(compute_digest([record.request, record.rank]), 16) % _WRITES_PER_PRUNE == 0:
            with self._warn_on_error(self.writable):
                # Pruning reads every record, so it frees a quarter of the limit to run less often.
                if maintenance.estimate_disk_usage(self.writable) > MAX_UNPINNED_BYTES:
                    maintenance.prune_directory(self.writable, MAX_UNPINNED_BYTES * 3 // 4)

    def pin_record(self, record: Record, code: dict[str, bytes]) -> None:
        """Store `record` and its code in the writable directory, exempt from automatic eviction."""
        with self._warn_on_error(self.writable):
            self.writable.pin_record(record)
        self.add_record(record, code)

    def _delete_corrupt_file(self, directory: CacheDirectory, path: Path) -> None:
        """Delete `path` if `directory` is writable, so that later processes do not warn again."""
        if directory is self.writable:
            with suppress(OSError):
                delete_regular_file(path)

    @contextmanager
    def _warn_on_error(
        self, directory: CacheDirectory, read_path: Path | None = None
    ) -> Iterator[None]:
        """Convert a cache error to a warning. An absent `read_path` is an ordinary miss."""
        try:
            yield
        except (OSError, CorruptEntryError) as cause:
            if not (read_path and isinstance(cause, FileNotFoundError | NotADirectoryError)):
                _warn_once(directory, cause, read_path)


def _warn_once(directory: CacheDirectory, error: Exception, path: Path | None) -> None:
    if directory.root not in _warned_roots:
        _warned_roots.add(directory.root)
        cause = (
            f"{path or 'a file'} is corrupt ({error})"
            if isinstance(error, CorruptEntryError)
            else error
        )
        message = f"graphconv is skipping part of its cache in {directory.root}: {cause}"
        warnings.warn(message, CacheWarning, stacklevel=2)
