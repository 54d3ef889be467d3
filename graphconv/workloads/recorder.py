"""Recording of the problems that a running program uses."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from graphconv.cache.directory import expand_user_path
from graphconv.cache.keys import PlanKey
from graphconv.errors import InvalidValueError
from graphconv.planning.planner import PLANNER
from graphconv.workloads import recording
from graphconv.workloads.parse_context import MAX_WORKLOADS

# Far larger than any entry. This bounds the read of an unrelated file without line breaks.
_MAX_LINE_BYTES = 1 << 20


@contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Append each distinct problem that any thread runs or plans to `path`, with its options.

    A problem is written before its first run, so a crash loses none. Existing entries are kept, and
    any number of processes may record to one file concurrently. `warm` reads the recording.

    Args:
        path: The JSON Lines file, which is created with its parent directories if it is missing.

    Raises:
        InvalidValueError: If `path` cannot be written, or contains anything but a recording.

    Example:
        >>> with graphconv.record("run.jsonl"):
        ...     model(batch)
        >>> graphconv.warm("run.jsonl")
    """
    recorder = start_recording(path)
    try:
        yield
    finally:
        PLANNER.observers.remove(recorder)


def start_recording(path: str | os.PathLike[str]) -> "_Recorder":
    """Register and return a planner observer that records to `path`."""
    recorder = _Recorder(expand_user_path(path).absolute())
    PLANNER.observers.append(recorder)
    return recorder


class _Recorder:
    """A planner observer. A key that was already recorded costs one set lookup."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._keys: set[PlanKey] = set()
        self._lines: set[str] = set()
        # The last complete line that was verified, and the offset of its end.
        self._last_line, self._offset = b"", 0
        self._is_stopped = False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with _open_locked(path) as file:
                self._read_new_lines(file)
        except OSError as cause:
            raise InvalidValueError(f"cannot record to {path}: {cause}") from cause

    def __call__(self, key: PlanKey) -> None:
        if key in self._keys or self._is_stopped:
            return
        try:
            if key.problem.output.size:  # An empty output needs no plan.
                self._append_line(recording.encode_key(key))
        except (OSError, InvalidValueError) as cause:
            self._stop_recording(str(cause))
        self._keys.add(key)

    def _append_line(self, line: str) -> None:
        with _open_locked(self._path) as file:
            self._read_new_lines(file)
            if line in self._lines:
                return
            if len(self._lines) >= MAX_WORKLOADS:
                self._stop_recording(f"a file may contain at most {MAX_WORKLOADS} problems")
            else:
                # Terminate a line that a crash truncated, so that the new entry stays parseable.
                separator = "\n" if file.tell() > self._offset else ""
                file.write(f"{separator}{line}\n".encode())

    def _read_new_lines(self, file: BinaryIO) -> None:
        """Read what any process appended since the last call, and verify that it is a recording."""
        file.seek(self._offset - len(self._last_line))
        if file.read(len(self._last_line)) != self._last_line:  # The file was replaced.
            self._lines.clear()
            self._last_line, self._offset = b"", file.seek(0)
        while data := file.readline(_MAX_LINE_BYTES):
            line = data.decode("utf-8-sig", errors="replace").strip()
            if not recording.is_recorded_line(line):
                raise InvalidValueError(
                    f"{self._path} exists and is not a recording of format "
                    f"{recording.FORMAT_VERSION}: a line starts with {line[:40]!r}; use a new path"
                )
            self._lines.add(line)
            if data.endswith(b"\n"):
                self._last_line, self._offset = data, file.tell()

    def _stop_recording(self, reason: str) -> None:
        self._is_stopped = True
        warnings.warn(f"graphconv stops recording to {self._path}: {reason}", stacklevel=2)


@contextmanager
def _open_locked(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for appending, under a lock. Without lock support, entries may be duplicated."""
    with path.open("a+b") as file:
        _set_lock(file, exclusive=True)
        try:
            yield file
            file.flush()
        finally:
            # Closing does not release the lock if a forked child has inherited the descriptor.
            _set_lock(file, exclusive=False)


def _set_lock(file: BinaryIO, *, exclusive: bool) -> None:
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX if exclusive else fcntl.LOCK_UN)
