"""Selecting the fastest candidate by timing, within a budget."""

import itertools
import statistics
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from graphconv.cache.records import CandidateResult
from graphconv.engines.base import MEMORY_BOUND_K, Candidate
from graphconv.engines.candidate_id import CandidateId
from graphconv.errors import UnsupportedError
from graphconv.planning.profiler import Profiler
from graphconv.planning.search import CandidateSearch, ValidatedCandidate, defer_slow_candidates
from graphconv.runtime.program import Program
from graphconv.validation import Validator


class TuningBudget(NamedTuple):
    """The limits of one tuning level.

    Attributes:
        seconds: The time for validation and timing, without compilation.
        candidates_per_engine: How many of each engine's candidates are timed, or None for all.
        finalist_count: How many of the fastest candidates are timed again.
        per_shape_compilations: How many candidates, overall and per engine, compile for one shape.
    """

    seconds: float
    candidates_per_engine: int | None
    finalist_count: int
    per_shape_compilations: int


TUNING_BUDGETS = {1: TuningBudget(0.5, 4, 3, 0), 2: TuningBudget(5.0, None, 5, 2)}

# The budget assumes this FLOP/s for a fallback, because a running kernel cannot be interrupted.
_FALLBACK_FLOP_RATE = 2e10
_SCREENING_SECONDS, _FINAL_ROUND_SECONDS = 4e-4, 1e-3
_VALIDATION_OVERHEAD_SECONDS = 5e-3
# A finalist takes at most this multiple of the fastest time in the screening.
_MAX_FINALIST_RATIO = 1.25
# An engine is skipped once this many of its candidates have all exceeded this ratio.
_MIN_ENGINE_SAMPLES, _MAX_ENGINE_RATIO = 4, 1.5


class _Timing(NamedTuple):
    seconds: float
    candidate: Candidate
    program: Program


class Autotuner:
    """Screens a shortlist of one search's candidates, then times the finalists precisely."""

    def __init__(self, search: CandidateSearch, budget: TuningBudget) -> None:
        self._search, self._budget = search, budget
        self._timings: list[_Timing] = []  # Fastest first.
        self._built_ids: set[CandidateId] = set()
        self._timing_seconds = 0.0

    def prepare_shortlist(self) -> list[Candidate]:
        """Return the candidates to time, most promising first, and start their compilations."""
        by_engine = map(self._search.iter_engine_candidates, self._search.engines)
        rounds = itertools.zip_longest(*map(self._truncate_candidates, by_engine))
        interleaved = filter(None, itertools.chain.from_iterable(rounds))
        candidates = _start_compilations(defer_slow_candidates(interleaved))
        # One of the first candidates is often the fastest, so specialize them before any timing.
        return candidates + self._list_specializations(
            candidates, self._budget.per_shape_compilations
        )

    def select_fastest(self, validator: Validator) -> ValidatedCandidate | None:
        """Return the fastest valid candidate, or None if every candidate is rejected."""
        search, budget = self._search, self._budget
        self._measure_candidates(self.prepare_shortlist(), validator)
        if not self._timings:
            return search.select_first(search.iter_candidates(), validator)
        if budget.per_shape_compilations:
            fastest = (timing.candidate for timing in self._list_near_fastest())
            self._measure_candidates(self._list_specializations(fastest, 1), validator)
            self._measure_candidates(
                self._iter_compiled_fusions(), validator, allow_slow_compile=True
            )
        finalists = self._list_near_fastest()[: budget.finalist_count]
        if len(finalists) > 1 and 6 * sum(timing.seconds for timing in finalists) < budget.seconds:
            finalists = list(self._measure_finalists(finalists, Profiler(validator)))
        valid = (t for t in self._timings if not search.results[t.candidate.id].dropped)
        best = min(finalists or valid, key=lambda timing: timing.seconds, default=None)
        return best and ValidatedCandidate(best.candidate, best.program)

    def _measure_candidates(
        self,
        candidates: Iterable[Candidate],
        validator: Validator,
        allow_slow_compile: bool = False,
    ) -> None:
        for candidate in candidates:
            with self._search.record_rejection(candidate.id):
                if self._timings:
                    self._check_expected_gain(candidate, allow_slow_compile)
                self._built_ids.add(candidate.id)
                start = self._search.validation_seconds
                program = self._search.build_validated(candidate, validator)
                # Validation runs a program at least three times, which reveals a very slow one.
                elapsed = self._search.validation_seconds - start - _VALIDATION_OVERHEAD_SECONDS
                estimate = max(self._timings[0].seconds if self._timings else 0, elapsed / 3, 1e-6)
                repetitions = min(max(round(_SCREENING_SECONDS / estimate), 1), 16)
                rounds = 2 if estimate < 1e-3 else 1
                start = time.perf_counter()
                seconds = min(Profiler(validator).time_program(program, repetitions, rounds))
                self._timing_seconds += time.perf_counter() - start
                self._timings.append(self._record_timing(_Timing(seconds, candidate, program)))
                self._timings.sort(key=lambda timing: timing.seconds)

    def _measure_finalists(self, finalists: list[_Timing], profiler: Profiler) -> Iterator[_Timing]:
        for timing in finalists:
            with self._search.record_rejection(timing.candidate.id):
                repetitions = min(max(round(_FINAL_ROUND_SECONDS / timing.seconds), 1), 32)
                samples = profiler.time_program(timing.program, repetitions, rounds=5)
                yield self._record_timing(timing._replace(seconds=statistics.median(samples)))

    def _check_expected_gain(self, candidate: Candidate, allow_slow_compile: bool) -> None:
        """Raise UnsupportedError if a candidate is too unlikely to win to justify its cost."""
        fastest = self._timings[0]
        seconds = self._search.validation_seconds + self._timing_seconds
        if candidate.is_fallback:
            seconds += 6 * self._search.key.problem.flops / _FALLBACK_FLOP_RATE
        if seconds > self._budget.seconds:
            raise UnsupportedError(f"not timed: exceeds the budget of {self._budget.seconds} s")
        if candidate.is_fallback and not fastest.candidate.is_fallback:
            raise UnsupportedError("not timed: fallbacks run only if no other candidate is valid")
        blocks_caller = candidate.compiles_per_shape and not candidate.compiles_in_background
        if blocks_caller and not allow_slow_compile and not fastest.candidate.id.rewrites:
            raise UnsupportedError("not timed: compiles for seconds, and a fused kernel is fastest")
        engine_id = candidate.id.engine_id
        times = [t.seconds for t in self._timings if t.candidate.id.engine_id == engine_id]
        if len(times) >= _MIN_ENGINE_SAMPLES and min(times) > _MAX_ENGINE_RATIO * fastest.seconds:
            raise UnsupportedError(
                f"not timed: the first candidates of {engine_id} were far slower"
            )

    def _record_timing(self, timing: _Timing) -> _Timing:
        candidate_id = timing.candidate.id
        self._search.results[candidate_id] = CandidateResult(str(candidate_id), timing.seconds)
        return timing

    def _list_near_fastest(self) -> list[_Timing]:
        max_seconds = _MAX_FINALIST_RATIO * self._timings[0].seconds
        return [timing for timing in self._timings if timing.seconds <= max_seconds]

    def _truncate_candidates(self, engine_candidates: Iterable[Candidate]) -> list[Candidate]:
        candidates, budget = list(engine_candidates), self._budget
        reusable = [candidate for candidate in candidates if not candidate.compiles_per_shape]
        per_shape = [candidate for candidate in candidates if candidate.compiles_per_shape]
        return reusable[: budget.candidates_per_engine] + per_shape[: budget.per_shape_compilations]

    def _list_specializations(self, candidates: Iterable[Candidate], count: int) -> list[Candidate]:
        """Return the new per-shape variants of the first `count` candidates that have one."""
        ids = [candidate.specialized_id for candidate in candidates if candidate.specialized_id]
        new_ids = [
            candidate_id for candidate_id in ids[:count] if candidate_id not in self._search.results
        ]
        return _start_compilations(self._search.find_candidates(new_ids))

    def _iter_compiled_fusions(self) -> Iterator[Candidate]:
        """Yield the untimed candidates of engines that can fuse this epilogue only by compiling.

        With a small GEMM K the layer is memory-bound, so those compilations gain nothing.
        """
        timed = [timing.candidate for timing in self._timings]
        precompiled_ids = {c.id.engine_id for c in timed if not c.compiles_per_shape}
        has_large_k = self._search.key.problem.reduction_size > MEMORY_BOUND_K
        for engine in self._search.engines:
            if has_large_k and not engine.id.rewrites and engine.id not in precompiled_ids:
                for candidate in self._search.iter_engine_candidates(engine):
                    if candidate.compiles_per_shape and candidate.id not in self._built_ids:
                        yield candidate


def _start_compilations(candidates: Iterable[Candidate]) -> list[Candidate]:
    candidates = list(candidates)
    for candidate in candidates:
        if not candidate.is_fallback:
            candidate.start_compilation()
    return candidates
