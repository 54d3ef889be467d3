"""Writing a chart without overwriting anything but an unmodified chart.

A chart's metadata contains the SHA-256 digest of the file, computed with that digest set to zeros.
"""

import hashlib
import os
import re
import zlib
from pathlib import Path

from graphconv.errors import InvalidValueError

_PREFIX, _ZERO_DIGEST = "graphconv chart sha256:", "0" * 64
# The metadata to render with. All three formats store it uncompressed.
CHART_METADATA = {"Creator": _PREFIX + _ZERO_DIGEST}
_DIGEST_PATTERN = re.compile(_PREFIX.encode() + rb"([0-9a-f]{64})")
_PNG_CHUNK_START = b"tEXtCreator\0" + _PREFIX.encode()


def check_chart_path(path: Path) -> None:
    """Raise InvalidValueError unless a chart can be written to `path` without losing data."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise InvalidValueError(
            f"--plot is {path}; name a .png, .svg or .pdf in an existing directory"
        )
    if os.path.lexists(path) and not (path.is_file() and _is_replaceable(path.read_bytes())):
        raise InvalidValueError(
            f"--plot is {path}, which exists and is not an unmodified chart of graphconv's; "
            "delete it, or name another file"
        )
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InvalidValueError(f"--plot is {path}, which is not writable")


def write_chart(path: Path, data: bytes) -> None:
    """Write `data`, a chart that was rendered with CHART_METADATA."""
    check_chart_path(path)  # The file may have been created during the benchmark.
    path.write_bytes(_add_checksum(data))


def _is_replaceable(data: bytes) -> bool:
    # An empty file, such as one from mktemp, has no content to lose.
    return not data or (bool(_DIGEST_PATTERN.search(data)) and _add_checksum(data) == data)


def _add_checksum(data: bytes) -> bytes:
    return _set_digest(data, hashlib.sha256(_set_digest(data, _ZERO_DIGEST)).hexdigest())


def _set_digest(data: bytes, digest: str) -> bytes:
    start, end = next(_DIGEST_PATTERN.finditer(data)).span(1)
    head, field = data[:start], digest.encode()
    if head.endswith(_PNG_CHUNK_START):  # A PNG chunk ends with its CRC.
        field += zlib.crc32(_PNG_CHUNK_START + field).to_bytes(4)
        end += 4
    return head + field + data[end:]
