"""Coordinating the memory cache, the disk cache and the search."""

import atexit
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from graphconv.arrays import ArrayBackend
from graphconv.arrays.torch_tracing import disable_dynamo
from graphconv.cache.disk import DiskCache
from graphconv.cache.keys import PlanKey
from graphconv.cache.records import CandidateResult, Record
from graphconv.devices import Device
from graphconv.engines import registry
from graphconv.engines.base import Candidate, Engine, Target, compilation_counts
from graphconv.engines.candidate_id import CandidateId
from graphconv.errors import NoPlanError, UnsupportedError
from graphconv.graph import Problem
from graphconv.options import Options
from graphconv.planning import environment
from graphconv.planning.autotuner import TUNING_BUDGETS, Autotuner
from graphconv.planning.plan_cache import (
    MAX_TUNING_LEVEL,
    PlanCache,
    RecordMatches,
    check_toolchain,
    format_record_note,
)
from graphconv.planning.proxy_problem import make_proxy_key
from graphconv.planning.search import CandidateSearch
from graphconv.planning.selection import Selection, make_no_plan_error
from graphconv.planning.streams import acquire_planning_stream
from graphconv.runtime.program import Program
from graphconv.validation import Validator
from graphconv.validation.probes import build_problem_suite


class CacheInfo(NamedTuple):
    """The result of `graphconv.cache_info()`. Counts start at the last `clear_cache()`.

    Attributes:
        hits: Lookups that hit the memory cache.
        misses: Lookups that missed the memory cache.
        maxsize: The capacity of the memory cache, in plans.
        currsize: The number of plans in the memory cache.
        disk_hits: Misses that were resolved from the disk cache.
        tunings: Misses that were resolved by timing candidates.
        compilations: Kernels that Triton or cuDNN compiled.
    """

    hits: int
    misses: int
    maxsize: int
    currsize: int
    disk_hits: int
    tunings: int
    compilations: int


class _EmptyProgram(Program):
    """The program of a result with no elements."""

    def run(self, addresses: Sequence[int], scales: Sequence[float], stream: int) -> None:
        pass


class Planner:
    """Returns the selection for a plan key. It is thread-safe.

    Searches on one device are serialized, so that they do not disturb each other's timings. They
    run on the backend's current stream, and synchronize it.

    Attributes:
        observers: Functions that are called with every requested key.
    """

    def __init__(
        self,
        list_engines: Callable[[Problem, Target], Sequence[Engine]] = registry.list_engines,
        get_disk: Callable[[], DiskCache] = DiskCache.from_environment,
    ) -> None:
        self._list_engines, self._cache = list_engines, PlanCache(get_disk)
        self._locks: dict[Device, threading.RLock] = {}
        self.observers: list[Callable[[PlanKey], None]] = []
        self.clear_memory_cache()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._locks.clear)

    def get_selection(self, key: PlanKey, options: Options, backend: ArrayBackend) -> Selection:
        """Return the selection from memory, from disk or from a search, or raise NoPlanError."""
        for observer in self.observers:
            observer(key)
        if selection := self._cache.get_selection(key, options.tuning_level):
            return selection
        with self._lock_device(key.device):
            if not (selection := self._cache.get_selection(key, options.tuning_level)):
                selection = self._handle_miss(key, options, backend)
                if selection.source != "disk":
                    self._cache.get_disk().prune_periodically(selection.record)
            return selection

    def make_program_getter(
        self, key: PlanKey, options: Options, backend: ArrayBackend
    ) -> Callable[[], Program]:
        """Return a fast equivalent of `lambda: get_selection(key, options, backend).program`.

        The getter repeats the lookup once after each change to the memory cache. That lookup also
        marks `key` as recently used, which protects it from eviction.
        """
        latest: tuple[object, Any] = None, None
        cache = self._cache

        def get_program() -> Program:
            nonlocal latest
            memory, (version, program) = cache.memory, latest
            if version is memory.version and not self.observers:
                memory.hits += 1
            else:
                version = memory.version  # Read first, since the lookup may change the cache.
                program = self.get_selection(key, options, backend).program
                latest = version, program
            return program  # type: ignore[no-any-return]

        return get_program

    def warm_plan(
        self, key: PlanKey, options: Options, backend: ArrayBackend, *, retune: bool = False
    ) -> Selection:
        """Select a program without consulting the memory cache, and pin its record on disk."""
        with self._lock_device(key.device):
            selection = self._handle_miss(key, options, backend, retune)
            self._cache.get_disk().pin_record(selection.record, selection.program.export_code())
        return selection

    def start_compilations(self, key: PlanKey, options: Options, *, retune: bool = False) -> None:
        """Start, in the background, the compilations that a search for `key` will need."""
        if options.tune == "cached" or not key.problem.output.size:
            return
        with self._lock_device(key.device):
            if retune or not self._cache.find_records(key, options.tuning_level).records:
                search = self._create_search(key)
                if budget := TUNING_BUDGETS.get(options.tuning_level):
                    Autotuner(search, budget).prepare_shortlist()
                elif candidate := next(search.iter_candidates(), None):
                    candidate.start_compilation()

    def filter_candidates(self, key: PlanKey) -> tuple[list[Candidate], list[CandidateResult]]:
        """Return the candidates that pass the filter, and the rejected ones. Nothing is run."""
        search = self._create_search(key)
        with self._lock_device(key.device):
            candidates = search.iter_candidates() if key.problem.output.size else ()
            accepted = list(filter(search.fits_workspace_limit, candidates))
        return accepted, [result for result in search.results.values() if result.dropped]

    def list_candidate_results(self, key: PlanKey) -> list[CandidateResult]:
        """Return the accepted candidates in heuristic order, then the rejected ones."""
        accepted, rejected = self.filter_candidates(key)
        return [CandidateResult(str(candidate.id)) for candidate in accepted] + rejected

    @disable_dynamo
    def select_by_name(self, key: PlanKey, name: str, backend: ArrayBackend) -> Selection:
        """Filter and validate the candidate `name` in place of a search. Nothing is cached."""
        with (
            self._lock_device(key.device),
            acquire_planning_stream(backend, key.device, key.problem) as stream,
        ):
            return self._run_search(key, 0, backend, stream, CandidateId.parse_name(name))

    def get_cache_info(self) -> CacheInfo:
        memory, counts = self._cache.memory, self._counts
        return CacheInfo(
            memory.hits,
            counts["misses"],
            memory.maxsize,
            len(memory),
            counts["disk"],
            counts["tuned"],
            compilation_counts.total() - self._earlier_compilations,
        )

    def clear_memory_cache(self) -> None:
        self._cache.memory.clear()
        self._counts: Counter[str] = Counter()
        self._earlier_compilations = compilation_counts.total()

    @contextmanager
    def _lock_device(self, device: Device) -> Iterator[None]:
        with device.as_current(), self._locks.setdefault(device, threading.RLock()):
            yield

    @disable_dynamo
    def _handle_miss(
        self, key: PlanKey, options: Options, backend: ArrayBackend, retune: bool = False
    ) -> Selection:
        self._counts["misses"] += 1
        with acquire_planning_stream(backend, key.device, key.problem) as stream:
            selection = self._load_or_search(key, options, backend, stream, retune)
        self._counts[selection.source] += 1
        self._cache.put_selection(selection)
        return selection

    def _load_or_search(
        self, key: PlanKey, options: Options, backend: ArrayBackend, stream: int, retune: bool
    ) -> Selection:
        if not key.problem.output.size:
            record = _make_record(key, MAX_TUNING_LEVEL, "nothing", _EmptyProgram(), ())
            return Selection(key, _EmptyProgram(), record, "heuristic")
        matches = (
            RecordMatches([], []) if retune else self._cache.find_records(key, options.tuning_level)
        )
        if selection := self._load_first_record(key, *matches):
            return selection
        if options.tune == "cached":
            message = "tune is 'cached', and no plan is stored for this problem; warm it first"
            notes = matches.notes or self._cache.describe_nearest_request(key)
            raise NoPlanError("\n".join([message, str(key.problem), *notes]))
        try:
            selection = self._run_search(key, options.tuning_level, backend, stream)
        except NoPlanError as error:
            self._cache.put_failure(key, error)
            raise
        # A record of a higher level that did not load here may load elsewhere, so it is kept.
        code, should_replace = selection.program.export_code(), retune or bool(matches.records)
        disk = self._cache.get_disk()
        stored = disk.add_record(
            selection.record, code, replace=should_replace, delete_other_levels=retune
        )
        # If another process stored its record first, both must produce the same bits.
        is_own = stored.winner == selection.record.winner
        adopted = self._load_first_record(key, [] if is_own else [stored], matches.notes)
        return adopted or replace(selection, notes=tuple(matches.notes))

    def _load_first_record(
        self, key: PlanKey, records: Iterable[Record], notes: list[str]
    ) -> Selection | None:
        """Return the first record whose program builds. Each failure is added to `notes`."""
        for record in records:
            try:
                check_toolchain(record, key)
                program = self._build_program(key, CandidateId.parse_name(record.winner))
                return Selection(key, program, record, "disk", tuple(notes))
            except UnsupportedError as error:
                notes.append(format_record_note(f"{record.winner}: {error}"))
        return None

    def _run_search(
        self,
        key: PlanKey,
        tuning_level: int,
        backend: ArrayBackend,
        stream: int,
        pinned_id: CandidateId | None = None,
    ) -> Selection:
        proxy_key = make_proxy_key(key)
        search = self._create_search(proxy_key)
        with Validator(build_problem_suite(proxy_key), backend, key.device, stream) as validator:
            if pinned_id:
                selected = search.select_first(search.find_candidates([pinned_id]), validator)
            elif budget := TUNING_BUDGETS.get(tuning_level):
                selected = Autotuner(search, budget).select_fastest(validator)
            else:
                selected = search.select_first(search.iter_candidates(), validator)
        results = tuple(search.results.values())
        if selected is None:
            raise make_no_plan_error(key, results, search.remedies)
        candidate, program = selected
        if proxy_key is not key:
            program = self._build_program(key, candidate.id)
        record = _make_record(key, tuning_level, str(candidate.id), program, results)
        return Selection(key, program, record, "tuned" if tuning_level else "heuristic")

    def _create_search(self, key: PlanKey) -> CandidateSearch:
        target = Target(key.device, key.allow_tf32, self._cache.get_disk().load_code)
        return CandidateSearch(key, self._list_engines(key.problem, target), target)

    def _build_program(self, key: PlanKey, candidate_id: CandidateId) -> Program:
        return self._create_search(key).restore_candidate(candidate_id).build()


def _make_record(
    key: PlanKey,
    tuning_level: int,
    name: str,
    program: Program,
    results: tuple[CandidateResult, ...],
) -> Record:
    return Record(
        request=key.to_request(),
        constraints=key.to_constraints(),
        environment=environment.get_environment(key.device),
        rank=tuning_level,
        winner=name,
        workspace_size=program.workspace_size,
        outcomes=results,
        code=tuple(program.export_code()),
    )


PLANNER = Planner()
# torch keeps this module alive until exit, and cuDNN's frontend reports live plans as leaks.
atexit.register(PLANNER.clear_memory_cache)
