"""Which files in a cache directory graphconv provably wrote. No other file is ever deleted.

The directory may also contain the user's files, so a hexadecimal name is not proof. A valid
checksum is, and so is a name that contains a digest which a valid record derives or lists.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from graphconv.cache.directory import CacheDirectory, get_slot
from graphconv.cache.keys import is_digest
from graphconv.cache.records import CorruptEntryError, Record, decode_code, has_record_header


@dataclass(slots=True)
class OwnedFiles:
    """The files that graphconv wrote, by type. Records of a later format cannot be verified."""

    records: dict[Path, Record] = field(default_factory=dict)
    corrupt_records: list[Path] = field(default_factory=list)
    pins: list[Path] = field(default_factory=list)
    code: list[Path] = field(default_factory=list)
    temporary_files: list[Path] = field(default_factory=list)

    @property
    def paths(self) -> list[Path]:
        return [*self.records, *self.corrupt_records, *self.pins, *self.code, *self.temporary_files]


def find_owned_files(directory: CacheDirectory) -> OwnedFiles:
    """Read every file that is named like a cache entry, and return those that graphconv wrote."""
    owned, corrupt_paths = OwnedFiles(), []
    paths = sorted(directory.iter_files())
    for path in paths:
        if path.suffix != ".json":
            continue
        try:
            if record := Record.decode(path.read_bytes()):
                owned.records[path] = record
        except CorruptEntryError:
            corrupt_paths.append(path)
        except OSError:
            continue  # Unreadable, or deleted by another process.
    slots = {record.slot for record in owned.records.values()}
    code_keys = {key for record in owned.records.values() for key in record.code if is_digest(key)}
    owned.corrupt_records = [path for path in corrupt_paths if is_owned_record(path, slots)]
    slots.update(map(get_slot, owned.corrupt_records))
    for path in paths:
        if path.suffix == ".pin" and get_slot(path) in slots:
            owned.pins.append(path)
        elif path.suffix == ".bin" and (path.stem in code_keys or _has_code_checksum(path)):
            owned.code.append(path)
        elif path.suffix == ".tmp":
            owned.temporary_files.append(path)  # `iter_files` requires the prefix "graphconv-".
    return owned


def is_owned_record(path: Path, known_slots: Collection[str]) -> bool:
    """Return whether the corrupt file `path` was a record, given the slots of valid records."""
    with suppress(OSError):
        return get_slot(path) in known_slots or has_record_header(path.read_bytes())
    return False


def _has_code_checksum(path: Path) -> bool:
    try:
        decode_code(path.read_bytes())
    except (OSError, CorruptEntryError):
        return False
    return True
