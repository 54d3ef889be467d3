"""Plan keys, and the digests that name cache files."""

import hashlib
import json
import re
from dataclasses import dataclass, field, fields
from functools import lru_cache
from typing import Any

from graphconv.devices import Device
from graphconv.graph import DType, Problem
from graphconv.graph.serialization import serialize_problem
from graphconv.options import Options

MAX_MEMORY_ENTRIES = 4096
DIGEST_PATTERN = "[0-9a-f]{32}"


def to_canonical_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)


def compute_digest(value: Any) -> str:
    """Return 128 bits of the SHA-256 digest of `value`'s canonical JSON, in hexadecimal."""
    return hashlib.sha256(to_canonical_json(value).encode()).hexdigest()[:32]


def is_digest(text: str) -> bool:
    return bool(re.fullmatch(DIGEST_PATTERN, text))


@dataclass(frozen=True, slots=True)
class PlanKey:
    """Everything that determines a plan. `Options.tune` and the values of scales are excluded."""

    problem: Problem
    device: Device
    deterministic: bool
    allow_tf32: bool
    workspace_limit: int | None
    exclude_engines: tuple[str, ...]
    _hash: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        # Every warm call looks its key up, and a Problem is slow to hash.
        key_fields = tuple(
            getattr(self, key_field.name) for key_field in fields(self) if key_field.compare
        )
        object.__setattr__(self, "_hash", hash(key_fields))

    @staticmethod
    def from_options(problem: Problem, device: Device, options: Options) -> "PlanKey":
        allow_tf32 = options.allow_tf32 and problem.dtype is DType.FLOAT32 and device.is_gpu
        limit, excluded = options.workspace_limit, tuple(options.exclude_engines)
        return _get_interned_key(
            problem, device, options.deterministic, allow_tf32, limit, excluded
        )

    def __hash__(self) -> int:
        return self._hash

    @property
    def max_workspace_bytes(self) -> int:
        """The workspace limit, which by default is 1 GiB plus twice the operands' size."""
        if self.workspace_limit is None:
            return (1 << 30) + 2 * self.problem.nbytes
        return self.workspace_limit

    def to_request(self) -> dict[str, Any]:
        """Return the fields that a stored record must match exactly."""
        return {
            "problem": serialize_problem(self.problem),
            "deterministic": self.deterministic,
            "allow_tf32": self.allow_tf32,
        }

    def to_constraints(self) -> dict[str, Any]:
        """Return the fields that only restrict the candidates, omitting those at their defaults."""
        constraints = {
            "workspace_limit": self.workspace_limit,
            "exclude_engines": [*self.exclude_engines],
        }
        return {name: value for name, value in constraints.items() if value not in (None, [])}


@lru_cache(maxsize=MAX_MEMORY_ENTRIES)
def _get_interned_key(*key_fields: Any) -> PlanKey:
    """Return one shared object for equal keys, so that a dictionary lookup matches by identity."""
    return PlanKey(*key_fields)
