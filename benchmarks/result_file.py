"""The `--json PATH` option, which overwrites nothing but an earlier benchmark result."""

import json
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path
from typing import Any


def add_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--json", type=_parse_path, metavar="PATH", help="a new file or an earlier result file"
    )


def save_result(path: Path | None, result: Any) -> None:
    """Write `result` to `path`, if `--json` was given."""
    if path:
        path.write_text(json.dumps(result))


def _parse_path(text: str) -> Path:
    """Validate the path while parsing, so that a bad one fails before the measurements."""
    path = Path(text)
    if not path.parent.is_dir():
        raise ArgumentTypeError(f"the directory {path.parent} does not exist")
    if path.exists() and not (path.is_file() and _contains_result(path)):
        raise ArgumentTypeError(f"{path} exists and is not a benchmark result; choose another path")
    return path


def _contains_result(path: Path) -> bool:
    """An empty file, such as `mktemp` creates, counts as a result without rows."""
    try:
        content = json.loads(path.read_bytes() or b"[]")
    except (OSError, ValueError):
        return False
    match content:
        case {"device": str(), "rows": list(rows)}:  # From `layers` or `survey`.
            fields = {"layer", "us"}
        case list(rows):  # From `networks`.
            fields = {"model", "backend", "called", "replayed"}
        case _:
            return False
    return all(isinstance(row, dict) and fields <= row.keys() for row in rows)
