"""The interface between engines and planning."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from graphconv.devices import Device
from graphconv.engines.candidate_id import CandidateId
from graphconv.engines.priority import LayerTraits, Priority, Tier
from graphconv.errors import UnsupportedError
from graphconv.graph import Problem
from graphconv.runtime.program import Program

# Up to this GEMM K, a convolution is bound by memory or latency, not by arithmetic.
MEMORY_BOUND_K = 512

# The number of kernels that each engine has compiled in this process.
compilation_counts: Counter[str] = Counter()


@dataclass(frozen=True, slots=True)
class Target:
    """The device and precision that programs are built for.

    Attributes:
        load_code: Returns the stored entry of an earlier `Program.export_code` by key, or None.
    """

    device: Device
    allow_tf32: bool = False
    load_code: Callable[[str], bytes | None] = lambda key: None


@dataclass(frozen=True, slots=True)
class Candidate:
    """One implementation of a problem.

    Attributes:
        build: Returns the program, compiling if necessary. May raise UnsupportedError.
        get_workspace_size: Returns the program's workspace size, if known without compiling.
        deterministic: Whether results are bitwise reproducible.
        accuracy_issue: Why the program would miss the error bounds, if that is known in advance.
        compiles_per_shape: Whether every new shape costs a compilation.
        compiles_in_background: Whether `start_compilation` covers all of its compilations.
        is_fallback: Whether the program may be orders of magnitude slower than the best candidate.
        start_compilation: Compiles in the background, so that `build` need not wait.
        specialized_id: The same candidate compiled for this exact shape, if there is one.
    """

    id: CandidateId
    build: Callable[[], Program]
    get_workspace_size: Callable[[], int] = lambda: 0
    deterministic: bool = True
    accuracy_issue: UnsupportedError | None = None
    compiles_per_shape: bool = False
    compiles_in_background: bool = False
    is_fallback: bool = False
    start_compilation: Callable[[], object] = lambda: None
    specialized_id: CandidateId | None = None


class Engine(ABC):
    """Proposes candidates for a problem.

    Attributes:
        id: The common prefix of its candidates' IDs.
        can_store_accumulator: Whether a plain convolution of 16-bit operands can write float32.
    """

    id: CandidateId
    can_store_accumulator = True

    @abstractmethod
    def iter_candidates(self, problem: Problem, target: Target) -> Iterator[Candidate]:
        """Yield candidates lazily, in heuristic order, or raise UnsupportedError."""

    def restore_candidate(
        self, problem: Problem, target: Target, candidate_id: CandidateId
    ) -> Candidate:
        """Return the candidate with `candidate_id`, or raise UnsupportedError."""
        for candidate in self.iter_candidates(problem, target):
            if candidate.id == candidate_id:
                return candidate
        raise UnsupportedError(f"{self.id} has no candidate {candidate_id} for this problem")

    def get_priority(self, layer: LayerTraits, rewritten_id: CandidateId) -> Priority | None:
        """Return this engine's position in the heuristic order, or None to leave it out.

        `rewritten_id` is `id` with the rewrites that are applied around this engine.
        """
        return Priority(Tier.FALLBACK)
