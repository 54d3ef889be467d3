"""The base class of the engines that launch one of graphconv's kernels."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

from graphconv.devices import Device
from graphconv.engines.base import Candidate, Engine, Target
from graphconv.engines.candidate_id import CandidateId
from graphconv.engines.triton import binary_cache
from graphconv.engines.triton.arguments import Kernel
from graphconv.errors import UnsupportedError
from graphconv.graph import Problem
from graphconv.runtime.program import Program
from graphconv.runtime.schedule import Schedule, link_schedule, make_stage

# The last setting in the ID of a candidate whose sizes are compile-time constants.
_SPECIALIZED_SETTING = "exact"


class TritonEngine[Config: tuple[int, ...]](Engine):
    """The engine of one kernel. A config is a named tuple of integers, listed in candidate IDs.

    Attributes:
        is_fallback: See `Candidate.is_fallback`.
        compiles_slowly: Whether only the first config is worth specializing for one shape.
    """

    is_fallback = False
    compiles_slowly = False

    @abstractmethod
    def list_configs(self, problem: Problem, device: Device) -> list[Config]:
        """Return the configs in heuristic order, or raise UnsupportedError."""

    @abstractmethod
    def build_schedule(self, problem: Problem, device: Device, config: Config) -> Schedule[Kernel]:
        """Return the kernel launches of one config. Nothing is compiled."""

    def iter_candidates(self, problem: Problem, target: Target) -> Iterator[Candidate]:
        for index, config in enumerate(dict.fromkeys(self.list_configs(problem, target.device))):
            candidate = self._make_candidate(problem, target, config, is_specialized=False)
            # A 1x1 filter has too little index arithmetic to gain from constant folding.
            if max(problem.w.shape[2:]) > 1 and not (index and self.compiles_slowly):
                candidate = replace(candidate, specialized_id=self._make_id(config, True))
            yield candidate

    def restore_candidate(
        self, problem: Problem, target: Target, candidate_id: CandidateId
    ) -> Candidate:
        is_specialized = _SPECIALIZED_SETTING in candidate_id.settings
        for config in self.list_configs(problem, target.device):
            if self._make_id(config, is_specialized) == candidate_id:
                return self._make_candidate(problem, target, config, is_specialized)
        raise UnsupportedError(f"{self.id} has no candidate {candidate_id} for this problem")

    def _make_id(self, config: Any, is_specialized: bool) -> CandidateId:
        settings = tuple(f"{field}{value}" for field, value in config._asdict().items())
        return replace(self.id, settings=settings + (_SPECIALIZED_SETTING,) * is_specialized)

    def _make_candidate(
        self, problem: Problem, target: Target, config: Config, is_specialized: bool
    ) -> Candidate:
        @cache
        def get_schedule() -> Schedule[Kernel]:
            schedule = self.build_schedule(problem, target.device, config)
            return schedule.map_work(Kernel.specialize) if is_specialized else schedule

        launch_on_target = partial(build_launcher, target=target)
        compile_for_target = partial(binary_cache.start_compilation, target=target)
        return Candidate(
            self._make_id(config, is_specialized),
            build=lambda: link_schedule(get_schedule().map_work(launch_on_target)),
            get_workspace_size=lambda: get_schedule().allocate_workspace()[1],
            compiles_per_shape=is_specialized,
            compiles_in_background=True,
            is_fallback=self.is_fallback,
            start_compilation=lambda: get_schedule().map_work(compile_for_target),
        )


def schedule_kernel(problem: Problem, kernel: Kernel) -> Schedule[Kernel]:
    """Return the schedule of one kernel that takes all the tensors of `problem`."""
    signature = problem.signature
    return Schedule(signature, [make_stage(kernel, signature)])


def build_launcher(kernel: Kernel, target: Target) -> Program:
    from graphconv.engines.triton.launch import KernelLauncher  # Requires the CUDA bindings.

    return KernelLauncher(kernel, target)
