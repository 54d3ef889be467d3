"""The result of planning, and its explanation."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from graphconv.cache.keys import PlanKey
from graphconv.cache.records import TUNING_LEVEL_NAMES, CandidateResult, Record
from graphconv.errors import NoPlanError
from graphconv.planning import environment
from graphconv.runtime.program import Program


@dataclass(frozen=True, slots=True)
class Selection:
    """A program, with the record of how it was selected.

    Attributes:
        record: The selected candidate, its tuning level, and the result of every candidate.
        source: "heuristic", "tuned" or "disk".
        notes: Why stored records were not used.
    """

    key: PlanKey
    program: Program = field(repr=False)
    record: Record
    source: str
    notes: tuple[str, ...] = ()

    def explain(self) -> str:
        record = self.record
        origin = {
            "heuristic": "the first candidate in heuristic order that passed validation",
            "tuned": f"the fastest in a {TUNING_LEVEL_NAMES[record.rank]} tuning",
            "disk": f"from the disk cache, at tuning level {TUNING_LEVEL_NAMES[record.rank]}",
        }[self.source]
        return "\n".join(
            [
                f"{record.winner} on {self.key.device} ({self.key.device.model}): {origin}",
                str(self.key.problem),
                f"workspace: {record.workspace_size} bytes",
                *self.notes,
                "candidates:",
                *_format_results(record.outcomes, record.winner),
            ]
        )


def make_no_plan_error(
    key: PlanKey, results: Iterable[CandidateResult], remedies: Iterable[str]
) -> NoPlanError:
    """Return the error that lists the problem, the versions and every rejection reason."""
    options = " or ".join(sorted(remedies))
    advice = f"try Options with {options}" if options else "run `graphconv doctor`"
    versions = environment.get_environment(key.device)
    lines = [
        f"no candidate can run this problem on {key.device}; {advice}",
        str(key.problem),
        ", ".join(f"{name}: {version}" for name, version in versions.items()),
        *_format_results(results),
    ]
    return NoPlanError("\n".join(lines))


def _format_results(results: Iterable[CandidateResult], selected: str | None = None) -> list[str]:
    """Return one line per candidate: timed ones by speed, then the rest in heuristic order."""
    lines = []
    for name, seconds, reason in sorted(results, key=lambda r: r.seconds or float("inf")):
        status = "selected" if name == selected else "not tried"
        if reason:
            status = f"rejected: {reason}"
        elif seconds is not None:
            status = f"{seconds * 1e6:.1f} us"
        lines.append(f"{' *'[name == selected]} {name}  {status}")
    return lines
