"""One cache directory, which any number of processes may share without locks.

    plans/<request>/<slot>-<rank>.json    a record
    plans/<request>/<slot>.pin            marks a warmed slot, which is never evicted automatically
    code/<key>.bin                        compiled code

Files are created atomically and never modified. Methods raise OSError and CorruptEntryError.

A method that replaces or deletes a file derives its name from the 128-bit digests of the entry that
it is given, so the name cannot be that of an unrelated file. ownership.py covers all other files.
"""

import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphconv.cache.keys import DIGEST_PATTERN, compute_digest, is_digest
from graphconv.cache.records import (
    TUNING_LEVEL_NAMES,
    CorruptEntryError,
    Record,
    decode_code,
    encode_code,
)

_TEMPORARY_PREFIX = "graphconv-"
_RECORD_NAME = rf"{DIGEST_PATTERN}-({'|'.join(TUNING_LEVEL_NAMES)})\.json"
_TEMPORARY_NAME = rf"{_TEMPORARY_PREFIX}{DIGEST_PATTERN}\.tmp"
_PLAN_FILE_PATTERN = re.compile(rf"{_RECORD_NAME}|{DIGEST_PATTERN}\.pin|{_TEMPORARY_NAME}")
_CODE_FILE_PATTERN = re.compile(rf"[^\W_]+\.bin|{_TEMPORARY_NAME}")
# Far above any record or kernel. Larger files, such as model weights, are not read for a checksum.
_MAX_FILE_BYTES = 64 << 20


def expand_user_path(path: str | os.PathLike[str]) -> Path:
    """Expand a leading "~". As in a shell, it remains if there is no such home directory."""
    return Path(os.path.expanduser(path))  # noqa: PTH111  (Path's own method raises.)


def get_slot(path: Path) -> str:
    """Return the slot digest in the name of a record or a pin."""
    return path.stem.partition("-")[0]


def delete_regular_file(path: Path) -> None:
    """Delete `path` if it is a regular file. graphconv never creates a symbolic link."""
    if _is_regular_file(path):
        path.unlink(missing_ok=True)


def _is_regular_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


@dataclass(frozen=True, slots=True)
class CacheDirectory:
    root: Path

    def check_root(self) -> None:
        """Raise OSError if `root` is unresolved or world-writable. `root` need not exist yet."""
        if str(self.root).startswith("~"):
            raise OSError(
                f"the home directory in {self.root} does not exist; "
                "set GRAPHCONV_CACHE_DIR to an absolute path"
            )
        if self.root.exists():
            self._check_permissions(self.root)

    def list_record_paths(self, request: dict[str, Any] | None = None) -> list[Path]:
        """Return the paths of the records for `request`, or of all records if it is None."""
        paths = self._list_plan_files("*" if request is None else compute_digest(request))
        return sorted(path for path in paths if path.suffix == ".json" and path.is_file())

    def read_record(self, path: Path) -> Record | None:
        return Record.decode(self._read_file(path))

    def add_record(
        self, record: Record, *, replace: bool = False, delete_other_levels: bool = False
    ) -> bool:
        """Store `record` unless its slot has a valid record of that level. Return True if stored.

        Args:
            replace: Overwrite an existing record of the same slot and tuning level.
            delete_other_levels: After storing, delete the slot's records of other tuning levels.
        """
        path = self.get_record_path(record)
        self._delete_if_corrupt(path, Record.decode)
        if not self._write_atomically(path, record.encode(), replace):
            return False
        if delete_other_levels:
            for level_name in set(TUNING_LEVEL_NAMES) - {TUNING_LEVEL_NAMES[record.rank]}:
                delete_regular_file(path.with_name(f"{record.slot}-{level_name}.json"))
        return True

    def get_record_path(self, record: Record) -> Path:
        name = f"{record.slot}-{TUNING_LEVEL_NAMES[record.rank]}.json"
        return self._get_request_directory(record.request) / name

    def pin_record(self, record: Record) -> None:
        self._write_atomically(self.get_pin_path(self.get_record_path(record)), b"", replace=False)

    @staticmethod
    def get_pin_path(record_path: Path) -> Path:
        return record_path.with_name(f"{get_slot(record_path)}.pin")

    def get_code_path(self, key: str) -> Path:
        if not key.isalnum():
            raise OSError(f"a code key must be alphanumeric, got {key!r}")
        return self.root / "code" / f"{key}.bin"

    def read_code(self, key: str) -> bytes:
        return decode_code(self._read_file(self.get_code_path(key)))

    def add_code(self, key: str, code: bytes) -> None:
        path = self.get_code_path(key)
        if is_digest(key):
            self._delete_if_corrupt(path, decode_code)
        self._write_atomically(path, encode_code(code), replace=False)

    def iter_files(self) -> Iterator[Path]:
        """Yield the regular files that are named like cache entries. Some may be the user's."""
        code = (p for p in self.root.glob("code/*") if _CODE_FILE_PATTERN.fullmatch(p.name))
        for path in (*self._list_plan_files("*"), *code):
            with suppress(FileNotFoundError):  # Another process deleted it.
                status = path.lstat()
                max_bytes = 0 if path.suffix == ".pin" else _MAX_FILE_BYTES
                if stat.S_ISREG(status.st_mode) and status.st_size <= max_bytes:
                    yield path

    def _list_plan_files(self, request_glob: str) -> Iterator[Path]:
        for path in self.root.glob(f"plans/{request_glob}/*"):
            if is_digest(path.parent.name) and _PLAN_FILE_PATTERN.fullmatch(path.name):
                yield path

    def _delete_if_corrupt(self, path: Path, decode: Callable[[bytes], object]) -> None:
        try:
            decode(self._read_file(path))
        except CorruptEntryError:
            delete_regular_file(path)
        except OSError:
            return  # Usually the file is absent. Otherwise `_write_atomically` reports the error.

    def _get_request_directory(self, request: dict[str, Any]) -> Path:
        return self.root / "plans" / compute_digest(request)

    def _read_file(self, path: Path) -> bytes:
        self._check_permissions(path)
        if not stat.S_ISREG(path.stat().st_mode):  # Reading a named pipe would block.
            raise OSError(f"{path} is not a regular file")
        return path.read_bytes()

    def _write_atomically(self, path: Path, data: bytes, replace: bool) -> bool:
        if not replace and path.is_file():
            return False
        if path.is_symlink() or (path.exists() and not path.is_file()):
            raise OSError(f"{path} is not a regular file, so it is not replaced; move it")
        self.check_root()
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        for parent in reversed(path.relative_to(self.root).parents):
            (self.root / parent).mkdir(0o775, exist_ok=True)
            self._check_permissions(self.root / parent)
        temporary_path = path.with_name(f"{_TEMPORARY_PREFIX}{os.urandom(16).hex()}.tmp")
        try:
            temporary_path.touch(0o664)
            temporary_path.write_bytes(data)
            if replace:
                temporary_path.replace(path)
            else:
                path.hardlink_to(temporary_path)  # Unlike a rename, this fails if `path` exists.
        except FileExistsError:
            return False
        finally:
            temporary_path.unlink(missing_ok=True)
        return True

    def _check_permissions(self, path: Path) -> None:
        """Reject a world-writable `path` or ancestor up to `root`: the cache contains code."""
        relative_path = path.relative_to(self.root)
        for part in (relative_path, *relative_path.parents):
            if os.name == "posix" and (self.root / part).stat().st_mode & stat.S_IWOTH:
                raise PermissionError(
                    f"{self.root / part} is world-writable, so it is not trusted; "
                    f"use a private directory, or if you own {self.root}, run chmod -R o-w on it"
                )
