"""The disk cache's records, and their encoding. docs/tuning.md describes the format."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from graphconv.cache.keys import DIGEST_PATTERN, compute_digest, to_canonical_json

RECORD_FORMAT = 1
TUNING_LEVEL_NAMES = ("guess", "quick", "full")
# Canonical JSON sorts the fields, so every record starts with these two.
_HEADER_PATTERN = re.compile(rf'\{{"checksum":"{DIGEST_PATTERN}","code":\['.encode())


class CorruptEntryError(ValueError):
    """A cache file cannot be parsed, or fails its checksum."""


class CandidateResult(NamedTuple):
    """The result of one candidate in a search.

    Attributes:
        name: The candidate's name, or the engine's if the whole engine was rejected.
        seconds: The measured time per run, or None if the candidate was not timed.
        dropped: The reason for the rejection, or None if the candidate was not rejected.
    """

    name: str
    seconds: float | None = None
    dropped: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Record:
    """The result of one search. The attribute names are those of the stored JSON fields.

    Attributes:
        request: The problem, with the requested precision and determinism.
        constraints: The workspace limit and the exclusions that applied to the search.
        environment: The device's model and the versions that the result depends on.
        rank: The tuning level, as an index into TUNING_LEVEL_NAMES.
        winner: The name of the selected candidate.
        workspace_size: The bytes of workspace that the selected candidate requires.
        outcomes: The result of every candidate that the search enumerated, in heuristic order.
        code: The keys of the compiled code that the selected candidate loads.
    """

    request: dict[str, Any]
    constraints: dict[str, Any]
    environment: dict[str, str]
    rank: int
    winner: str
    workspace_size: int
    outcomes: tuple[CandidateResult, ...]
    code: tuple[str, ...]

    @property
    def slot(self) -> str:
        """A digest that is shared by a request's records that differ only in tuning level."""
        return compute_digest([RECORD_FORMAT, self.environment, self.constraints])

    @property
    def seconds(self) -> float | None:
        """The selected candidate's time per run, or None if it was not timed."""
        return next(
            (result.seconds for result in self.outcomes if result.name == self.winner), None
        )

    def encode(self) -> bytes:
        fields = {"format": RECORD_FORMAT, **asdict(self), "rank": TUNING_LEVEL_NAMES[self.rank]}
        return to_canonical_json({**fields, "checksum": compute_digest(fields)}).encode() + b"\n"

    @classmethod
    def decode(cls, data: bytes) -> "Record | None":
        """Return the record, or None if it has a later format. Raises CorruptEntryError."""
        try:
            fields = json.loads(data)
            if fields["format"] > RECORD_FORMAT:
                return None
            if fields.pop("checksum") != compute_digest(fields):
                raise ValueError("checksum mismatch")
            del fields["format"]
            fields["rank"] = TUNING_LEVEL_NAMES.index(fields["rank"])
            fields["outcomes"] = tuple(CandidateResult(*result) for result in fields["outcomes"])
            record = cls(**fields | {"code": tuple(fields["code"])})
            record._check_types()
        except (KeyError, TypeError, ValueError, RecursionError) as cause:
            raise CorruptEntryError(cause) from None
        return record

    def _check_types(self) -> None:
        """A checksum detects corruption, but not a record that another tool wrote incorrectly."""
        expected_types: list[tuple[object, Any]] = [
            *((value, dict) for value in (self.request, self.constraints, self.environment)),
            *((value, str) for value in (self.winner, *self.code)),
            (self.workspace_size, int),
        ]
        for name, seconds, dropped in self.outcomes:
            expected_types += [(name, str), (seconds, float | int | None), (dropped, str | None)]
        for value, expected_type in expected_types:
            if not isinstance(value, expected_type):
                raise TypeError(f"a field has type {type(value).__name__}, not {expected_type}")
        if not all(key.isalnum() for key in self.code):
            raise ValueError(f"the keys in field 'code' must be alphanumeric, got {self.code}")


def has_record_header(data: bytes) -> bool:
    """Return whether `data` starts like a record, as a truncated or altered record still does."""
    return bool(_HEADER_PATTERN.match(data))


def encode_code(code: bytes) -> bytes:
    return hashlib.sha256(code).digest() + code


def decode_code(data: bytes) -> bytes:
    if encode_code(data[32:]) != data:
        raise CorruptEntryError("checksum mismatch")
    return data[32:]
