"""The one filter for all engines. Each function raises UnsupportedError to reject a candidate."""

from copy import copy

from graphconv.cache.keys import PlanKey
from graphconv.engines.base import Candidate
from graphconv.engines.candidate_id import CandidateId
from graphconv.errors import UnsupportedError


def check_candidate(candidate: Candidate, key: PlanKey) -> None:
    if key.deterministic and not candidate.deterministic:
        raise UnsupportedError("nondeterministic, but deterministic=True", "deterministic=False")
    check_exclusions(candidate.id, key)
    if candidate.accuracy_issue:
        # Raising the original would form a reference cycle through the caller's frames.
        raise copy(candidate.accuracy_issue)


def check_exclusions(candidate_id: CandidateId, key: PlanKey) -> None:
    for name in filter(candidate_id.matches_exclusion, key.exclude_engines):
        raise UnsupportedError(f"exclude_engines contains {name!r}", "fewer exclude_engines")


def check_workspace_size(workspace_size: int, key: PlanKey) -> None:
    if workspace_size > key.max_workspace_bytes:
        raise UnsupportedError(
            f"needs {workspace_size} bytes of workspace; "
            f"workspace_limit is {key.max_workspace_bytes}",
            "a higher workspace_limit",
        )
