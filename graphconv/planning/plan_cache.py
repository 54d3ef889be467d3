"""Selections in memory, and the rules for reusing records on disk."""

from collections.abc import Callable
from copy import copy
from typing import NamedTuple

from graphconv.cache import nearest
from graphconv.cache.disk import DiskCache
from graphconv.cache.keys import PlanKey
from graphconv.cache.memory import MemoryCache
from graphconv.cache.records import TUNING_LEVEL_NAMES, Record
from graphconv.engines.candidate_id import CandidateId
from graphconv.engines.triton.toolchain import find_toolchain_error
from graphconv.errors import NoPlanError, UnsupportedError
from graphconv.planning import environment, filter
from graphconv.planning.search import TOOLCHAIN_ID
from graphconv.planning.selection import Selection

MAX_TUNING_LEVEL = len(TUNING_LEVEL_NAMES) - 1


class RecordMatches(NamedTuple):
    """The stored records that match a key, best first, and a note on each of the others."""

    records: list[Record]
    notes: list[str]


class PlanCache:
    """The memory cache over the disk cache. It never searches.

    Attributes:
        memory: The selection, or the error of a search that rejected every candidate, by key.
        get_disk: Called on each miss, because environment variables may change the directory.
    """

    def __init__(self, get_disk: Callable[[], DiskCache]) -> None:
        self.memory: MemoryCache[Selection | NoPlanError] = MemoryCache()
        self.get_disk = get_disk

    def get_selection(self, key: PlanKey, min_level: int) -> Selection | None:
        """Return the selection in memory, if any. A cached failure is raised again."""
        entry = self.memory.get(key, min_level)
        if isinstance(entry, NoPlanError):
            raise copy(entry)  # A traceback would keep the caller's arrays alive in the cache.
        return entry

    def put_selection(self, selection: Selection) -> None:
        self.memory.put(selection.key, selection.record.rank, selection)

    def put_failure(self, key: PlanKey, error: NoPlanError) -> None:
        self.memory.put(key, MAX_TUNING_LEVEL, copy(error))

    def find_records(self, key: PlanKey, min_level: int) -> RecordMatches:
        records, notes = [], []
        for record in self.get_disk().find_records(key.to_request()):
            try:
                _check_record(record, key, min_level)
                records.append(record)
            except UnsupportedError as error:
                notes.append(format_record_note(error))
        records.sort(key=lambda record: (-record.rank, not record.constraints))
        return RecordMatches(records, notes)

    def describe_nearest_request(self, key: PlanKey) -> list[str]:
        return nearest.describe_nearest_request(self.get_disk(), key.to_request())


def format_record_note(reason: object) -> str:
    return f"a stored record was not used: {reason}"


def check_toolchain(record: Record, key: PlanKey) -> None:
    """Raise UnsupportedError if Triton was unusable for the record's search, but now works."""
    lacked_triton = any(result.name == str(TOOLCHAIN_ID) for result in record.outcomes)
    if lacked_triton and not find_toolchain_error(key.device):
        raise UnsupportedError("selected while Triton was unusable")


def _check_record(record: Record, key: PlanKey, min_level: int) -> None:
    differences = [
        f"{name} {record.environment.get(name)} (here: {version})"
        for name, version in environment.get_environment(key.device).items()
        if record.environment.get(name) != version
    ]
    if differences:
        raise UnsupportedError(f"created for {', '.join(differences)}")
    if record.constraints not in ({}, key.to_constraints()):
        raise UnsupportedError(f"selected under other options: {record.constraints}")
    if record.rank < min_level:
        raise UnsupportedError(
            f"tuning level {TUNING_LEVEL_NAMES[record.rank]!r} is below the requested "
            f"{TUNING_LEVEL_NAMES[min_level]!r}"
        )
    filter.check_exclusions(CandidateId.parse_name(record.winner), key)
    filter.check_workspace_size(record.workspace_size, key)
