"""The JSON Lines recording format. Users keep recordings, so any change needs a new version."""

import json
import re
from collections.abc import Sequence
from typing import Any

from graphconv.cache.keys import PlanKey
from graphconv.errors import InvalidValueError
from graphconv.graph.serialization import deserialize_problem, serialize_problem
from graphconv.options import Options
from graphconv.workloads.parse_context import ParseContext
from graphconv.workloads.workload import Workload

FORMAT_VERSION = 1
_OPTION_NAMES = ("deterministic", "allow_tf32", "workspace_limit", "exclude_engines")
_PROBLEM_FIELDS = {"kind", "inputs", "output", "stride", "padding", "dilation", "groups", "steps"}
# Every line from `encode_key` starts with the prefix. Only a complete line contains the suffix.
_ENTRY_PREFIX, _ENTRY_SUFFIX = f'{{"format":{FORMAT_VERSION},"problem":{{"kind":"', "}}"
_PARTIAL_TOKEN = re.compile(r'"[^"]*|[\w.+-]*')
_TRAILING_COMMA = re.compile(r",\s*[]}]|}\s*}\s*,$")


def encode_key(key: PlanKey) -> str:
    """Return `key`, without its device, as one line of JSON."""
    options = {name: getattr(key, name) for name in _OPTION_NAMES}
    entry = {
        "format": FORMAT_VERSION,
        "problem": serialize_problem(key.problem),
        "options": options,
    }
    return json.dumps(entry, separators=(",", ":"))


def is_recording(text: str) -> bool:
    """Whether to parse `text` as a recording. Lenient, so that errors can name their line."""
    has_fields = all(re.search(rf'"{name}"\s*:', text) for name in ("format", "problem"))
    return has_fields or all(map(is_recorded_line, text.splitlines()))


def is_recorded_line(line: str) -> bool:
    """Whether `line` is blank, an entry of FORMAT_VERSION, or a truncated entry."""
    try:
        entry = _parse_line(line.strip())
    except InvalidValueError:
        return False
    return entry is None or (
        entry["format"] == FORMAT_VERSION
        and isinstance(entry.get("options"), dict)
        and isinstance(problem := entry.get("problem"), dict)
        and problem.keys() >= _PROBLEM_FIELDS
    )


def read_recording(lines: Sequence[str], context: ParseContext) -> None:
    seen_lines = {""}
    for line_number, line in enumerate(map(str.strip, lines), 1):
        if line in seen_lines:
            continue
        seen_lines.add(line)
        with context.collect_errors(f"line {line_number}"):
            if entry := _parse_line(line):
                context.workloads.append(_decode_entry(entry, context.make_name(line_number)))
            else:
                context.warn(f"{context.path}, line {line_number}: skipping a truncated entry")


def _parse_line(line: str) -> dict[str, Any] | None:
    """Return the object on `line`, or None if `line` is a proper prefix of an entry."""
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and _is_truncated(line, error):
            return None
        # json names a trailing comma only from Python 3.13, and never one after the object.
        comma = _TRAILING_COMMA.search(line)
        cause = f"trailing comma at column {line.index(',', comma.start()) + 1}" if comma else error
        raise InvalidValueError(f"the line is not one JSON object: {cause}") from None
    if not isinstance(entry, dict) or "format" not in entry:
        raise InvalidValueError("the line is not an object with format, problem and options")
    return entry


def _is_truncated(line: str, error: json.JSONDecodeError) -> bool:
    """Whether `line` starts like an entry, and is valid JSON up to an incomplete last token."""
    return (
        _ENTRY_PREFIX.startswith(line[: len(_ENTRY_PREFIX)])
        and _ENTRY_SUFFIX not in line
        and error.msg != "Extra data"
        and _PARTIAL_TOKEN.fullmatch(line, error.pos) is not None
    )


def _decode_entry(entry: dict[str, Any], name: str) -> Workload:
    if entry["format"] != FORMAT_VERSION:
        raise InvalidValueError(
            f"format is {entry['format']!r}, but this version of graphconv reads only "
            f"format {FORMAT_VERSION}"
        )
    options = entry.get("options")
    if not isinstance(options, dict) or not options.keys() <= set(_OPTION_NAMES):
        raise InvalidValueError(f"options must be an object with {', '.join(_OPTION_NAMES)}")
    problem = deserialize_problem(entry.get("problem", {}))
    return Workload(name, problem, options=Options(**options, tune="heuristic"))
