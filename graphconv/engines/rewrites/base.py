"""The base class of rewrites, which wrap another engine's candidates in a schedule."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache

from graphconv.devices import Device
from graphconv.engines.base import Candidate, Engine, Target
from graphconv.engines.candidate_id import CandidateId
from graphconv.engines.priority import LayerTraits, Priority
from graphconv.engines.triton import binary_cache
from graphconv.engines.triton.arguments import Kernel
from graphconv.engines.triton.engine import build_launcher
from graphconv.errors import UnsupportedError
from graphconv.graph import Problem
from graphconv.runtime.program import Program
from graphconv.runtime.schedule import Schedule, link_schedule

# Each stage is a Triton kernel, or a subproblem for the inner engine.
type RewriteSchedule = Schedule[Kernel | Problem]


class Rewrite(Engine):
    """Has one candidate for each of the inner engine's candidates for the first subproblem."""

    prefix: str

    def __init__(self, inner: Engine) -> None:
        self._inner = inner
        self.id = inner.id.with_rewrite(self.prefix)

    @abstractmethod
    def build_schedule(self, problem: Problem, device: Device) -> RewriteSchedule:
        """Raise UnsupportedError if the rewrite does not apply, or would change nothing."""

    def iter_candidates(self, problem: Problem, target: Target) -> Iterator[Candidate]:
        schedule = self.build_schedule(problem, target.device)
        for candidate in self._inner.iter_candidates(_list_subproblems(schedule)[0], target):
            yield self._wrap_candidate(candidate, schedule, target)

    def restore_candidate(
        self, problem: Problem, target: Target, candidate_id: CandidateId
    ) -> Candidate:
        schedule = self.build_schedule(problem, target.device)
        inner_id = replace(candidate_id, rewrites=candidate_id.rewrites[1:])
        candidate = self._inner.restore_candidate(_list_subproblems(schedule)[0], target, inner_id)
        return self._wrap_candidate(candidate, schedule, target)

    def get_priority(self, layer: LayerTraits, rewritten_id: CandidateId) -> Priority | None:
        return self._inner.get_priority(layer, rewritten_id)

    def select_candidate(self, first: Candidate, subproblem: Problem, target: Target) -> Candidate:
        """Return the candidate for a later subproblem, given that of the first."""
        return self._inner.restore_candidate(subproblem, target, first.id)

    def _wrap_candidate(
        self, first: Candidate, schedule: RewriteSchedule, target: Target
    ) -> Candidate:
        @cache
        def get_candidate(subproblem: Problem) -> Candidate:
            is_first = subproblem == _list_subproblems(schedule)[0]
            return first if is_first else self.select_candidate(first, subproblem, target)

        def start_compilation() -> None:
            with suppress(UnsupportedError):  # `build` raises it again.
                for work in dict.fromkeys(stage.work for stage in schedule.stages):
                    if isinstance(work, Kernel):
                        binary_cache.start_compilation(work, target)
                    else:
                        get_candidate(work).start_compilation()

        def build_program() -> Program:
            programs = {p: get_candidate(p).build() for p in _list_subproblems(schedule)}
            return link_schedule(
                schedule.map_work(
                    lambda w: build_launcher(w, target) if isinstance(w, Kernel) else programs[w]
                )
            )

        def get_scratch_size(work: Kernel | Problem) -> int:
            return 0 if isinstance(work, Kernel) else get_candidate(work).get_workspace_size()

        return replace(
            first,
            id=first.id.with_rewrite(self.prefix),
            build=build_program,
            get_workspace_size=lambda: schedule.allocate_workspace(get_scratch_size)[1],
            start_compilation=start_compilation,
            specialized_id=first.specialized_id and first.specialized_id.with_rewrite(self.prefix),
        )


def _list_subproblems(schedule: RewriteSchedule) -> list[Problem]:
    works = (stage.work for stage in schedule.stages)
    return list(dict.fromkeys(work for work in works if isinstance(work, Problem)))
