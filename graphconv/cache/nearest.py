"""The stored request that is most similar to one that missed the cache."""

import heapq
import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from graphconv.cache.directory import CacheDirectory
from graphconv.cache.disk import DiskCache
from graphconv.cache.keys import is_digest

# A miss must not stall a server. Later misses read the requests that earlier ones did not reach.
MAX_READ_SECONDS = 1.0
_MAX_VERIFIED_REQUESTS = 8
_TENSOR_NAMES = {"dgrad": ("dy", "w", "dx"), "wgrad": ("x", "dy", "dw")}
# These identify a layer, so a request that shares them is nearer than any that does not.
_LAYER_FIELDS = {"kind", "stride", "dilation", "groups", "w.shape", "dw.shape"}

type _Field = tuple[str, Any]

# A request's directory is named by its digest, so an entry never becomes stale.
_fields_by_digest: dict[str, tuple[_Field, ...]] = {}
_interned_fields: dict[_Field, _Field] = {}


def describe_nearest_request(disk: DiskCache, request: dict[str, Any]) -> list[str]:
    """Return the lines of a message that names the nearest stored request and its differences."""
    directories = (disk.writable, *disk.shipped)
    stored, unread_count = _index_requests(directories)
    scope = f" (not compared: {unread_count})" if unread_count else ""
    fields = dict(_iter_fields(request))
    items = set(fields.items())
    layer_items = {item for item in items if item[0] in _LAYER_FIELDS}
    distances = {
        path: (len(layer_items.difference(other)), len(items.symmetric_difference(other)))
        for path, other in stored.items()
    }
    cutoff = max(heapq.nsmallest(_MAX_VERIFIED_REQUESTS, distances.values()), default=(0, 0))
    ranking = (
        (distance, _compute_size_distance(fields, stored[path]), path)
        for path, distance in distances.items()
        if distance <= cutoff
    )
    for *_, path in heapq.nsmallest(_MAX_VERIFIED_REQUESTS, ranking):
        # The index skips the checks of checksums and permissions, which `find_records` makes.
        if (nearest := _read_request(path)) and disk.find_records(nearest):
            other = dict(stored[path])
            return [
                f"the nearest stored request{scope} is {path}, which differs in:",
                *(
                    f"  {name}: {other.get(name, 'absent')} (here: {fields.get(name, 'absent')})"
                    for name in fields | other
                    if other.get(name) != fields.get(name)
                ),
            ]
    roots = " or ".join(str(directory.root) for directory in directories)
    return [f"no stored request was found in {roots}{scope}"]


def _index_requests(
    directories: tuple[CacheDirectory, ...],
) -> tuple[dict[str, tuple[_Field, ...]], int]:
    """Return the fields of each request by its directory, and the number left unread."""
    deadline = time.monotonic() + MAX_READ_SECONDS
    stored, unread_count = {}, 0
    for directory in directories:
        with suppress(OSError), os.scandir(directory.root / "plans") as entries:
            directory.check_root()
            for entry in entries:
                if entry.name not in _fields_by_digest and is_digest(entry.name):
                    if time.monotonic() > deadline:
                        unread_count += 1
                    else:
                        _index_request(entry)
                if fields := _fields_by_digest.get(entry.name):
                    stored[entry.path] = fields
    return stored, unread_count


def _index_request(entry: os.DirEntry[str]) -> None:
    with suppress(AttributeError, KeyError, TypeError, ValueError):  # The request is malformed.
        fields = _iter_fields(_read_request(entry.path))
        _fields_by_digest[entry.name] = tuple([_interned_fields.setdefault(f, f) for f in fields])


def _read_request(path: str) -> Any:
    """Return the request in the directory `path`, or None. Only that field is parsed."""
    with suppress(OSError), os.scandir(path) as entries:
        for entry in entries:
            if entry.name.endswith(".json") and entry.is_file():
                with suppress(ValueError, RecursionError), open(entry, "rb") as file:  # noqa: PTH123
                    text = file.read().rpartition(b'"request":')[2].decode()
                    return json.JSONDecoder().raw_decode(text)[0]
    return None


def _iter_fields(request: dict[str, Any]) -> Iterator[_Field]:
    """Yield the request as flat, hashable fields, such as ("x.shape", (1, 80, 300))."""
    fields = {**request["problem"], **request}
    del fields["problem"]
    a, b, *operands = fields.pop("inputs")
    names = _TENSOR_NAMES.get(fields["kind"], ("x", "w", "y"))
    tensors = dict(zip(names, (a, b, fields.pop("output")), strict=True))
    tensors |= {f"operand{index}": operand for index, operand in enumerate(operands)}
    for name, tensor in tensors.items():
        for key, value in tensor.items():
            yield f"{name}.{key}", tuple(value) if isinstance(value, list) else value
    yield "epilogue", ", ".join(map(_format_step, fields.pop("steps"))) or "none"
    for key, value in fields.items():
        yield key, tuple(value) if isinstance(value, list) else value


def _format_step(step: dict[str, Any]) -> str:
    settings = (
        key if value is True else value if isinstance(value, str) else f"{key}={value}"
        for key, value in sorted(step.items())
        if key != "op" and value is not False
    )
    return " ".join([step["op"], *settings])


def _compute_size_distance(fields: dict[str, Any], other: tuple[_Field, ...]) -> float:
    """Return the sum of the relative differences between corresponding sizes."""
    try:
        return sum(
            abs(size - expected) / max(size, expected, 1)
            for name, shape in other
            if name in ("x.shape", "dx.shape")
            for size, expected in zip(shape, fields.get(name, ()), strict=False)
        )
    except TypeError:
        return math.inf
