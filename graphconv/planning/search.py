"""Enumerating, filtering, building and validating the candidates of one plan key."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from graphconv.cache.keys import PlanKey
from graphconv.cache.records import CandidateResult
from graphconv.engines.base import Candidate, Engine, Target
from graphconv.engines.candidate_id import CandidateId
from graphconv.errors import ToolchainError, UnsupportedError, ValidationError
from graphconv.planning import filter
from graphconv.runtime.program import Program
from graphconv.validation import Validator

# The ID under which a record lists the reason why no Triton kernel could be compiled.
TOOLCHAIN_ID = CandidateId("triton")


class ValidatedCandidate(NamedTuple):
    candidate: Candidate
    program: Program


class CandidateSearch:
    """The state of one search.

    Attributes:
        results: The time or rejection reason of each candidate so far, in heuristic order.
        remedies: The changes to `Options` that would allow a rejected candidate.
        validation_seconds: The time spent validating, without compilation.
    """

    def __init__(self, key: PlanKey, engines: Sequence[Engine], target: Target) -> None:
        self.key, self.engines, self._target = key, engines, target
        self.results: dict[CandidateId, CandidateResult] = {}
        self.remedies: set[str] = set()
        self.validation_seconds = 0.0
        self._failed_families: dict[CandidateId, CandidateId] = {}

    def iter_candidates(self) -> Iterator[Candidate]:
        """Yield the candidates that pass the filter, in heuristic order. Engines run lazily."""
        by_engine = map(self.iter_engine_candidates, self.engines)
        return defer_slow_candidates(itertools.chain.from_iterable(by_engine))

    def iter_engine_candidates(self, engine: Engine) -> Iterator[Candidate]:
        with self.record_rejection(engine.id):
            filter.check_exclusions(engine.id, self.key)
            for candidate in engine.iter_candidates(self.key.problem, self._target):
                if self._is_allowed(candidate):
                    yield candidate

    def restore_candidate(self, candidate_id: CandidateId) -> Candidate:
        """Return a candidate without filtering it, or raise UnsupportedError."""
        for engine in self.engines:
            if engine.id in (candidate_id.engine_id, candidate_id.family_id):
                return engine.restore_candidate(self.key.problem, self._target, candidate_id)
        raise UnsupportedError("no engine has this candidate for this problem")

    def find_candidates(self, candidate_ids: Iterable[CandidateId]) -> Iterator[Candidate]:
        """Yield those of the identified candidates that exist and pass the filter."""
        for candidate_id in candidate_ids:
            with self.record_rejection(candidate_id):
                if self._is_allowed(candidate := self.restore_candidate(candidate_id)):
                    yield candidate

    def fits_workspace_limit(self, candidate: Candidate) -> bool:
        """Return False if the candidate's workspace is known to be too large before compiling."""
        with self.record_rejection(candidate.id):
            filter.check_workspace_size(candidate.get_workspace_size(), self.key)
            return True
        return False

    def select_first(
        self, candidates: Iterable[Candidate], validator: Validator
    ) -> ValidatedCandidate | None:
        """Return the first of `candidates` that builds and passes validation."""
        for candidate in candidates:
            with self.record_rejection(candidate.id):
                return ValidatedCandidate(candidate, self.build_validated(candidate, validator))
        return None

    def build_validated(self, candidate: Candidate, validator: Validator) -> Program:
        """Return the candidate's program after validation, or raise UnsupportedError."""
        if failed_id := self._failed_families.get(candidate.id.family_id):
            raise UnsupportedError(f"same engine as {failed_id}, which failed")
        filter.check_workspace_size(candidate.get_workspace_size(), self.key)
        program = candidate.build()
        filter.check_workspace_size(program.workspace_size, self.key)
        start = time.perf_counter()
        try:
            validator.validate_program(program)
        except ValidationError as error:
            # Other configs run the same code, so they may have the same error where it is unseen.
            self._failed_families[candidate.id.family_id] = candidate.id
            raise ValidationError(f"failed validation: {error}") from None
        finally:
            self.validation_seconds += time.perf_counter() - start
        return program

    @contextmanager
    def record_rejection(self, candidate_id: CandidateId) -> Iterator[None]:
        """Suppress an UnsupportedError, and record it as the reason for rejecting a candidate."""
        try:
            yield
        except UnsupportedError as error:
            reason = str(error)
            if isinstance(error, ToolchainError):
                self.results[TOOLCHAIN_ID] = CandidateResult(str(TOOLCHAIN_ID), dropped=reason)
                reason = "requires a Triton kernel"
            self.results[candidate_id] = CandidateResult(str(candidate_id), dropped=reason)
            self.remedies.update([error.remedy] if error.remedy else [])

    def _is_allowed(self, candidate: Candidate) -> bool:
        self.results.setdefault(candidate.id, CandidateResult(str(candidate.id)))
        with self.record_rejection(candidate.id):
            filter.check_candidate(candidate, self.key)
            return True
        return False


def defer_slow_candidates(candidates: Iterable[Candidate]) -> Iterator[Candidate]:
    """Keep the order, but move per-shape compilations to the end, and fallbacks after those."""
    deferred = []
    for candidate in candidates:
        if candidate.compiles_per_shape or candidate.is_fallback:
            deferred.append(candidate)
        else:
            yield candidate
    yield from sorted(deferred, key=lambda candidate: candidate.is_fallback)
