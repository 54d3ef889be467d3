"""Translation of MegEngine's execution policy to graphconv's options."""

from dataclasses import dataclass, replace
from enum import IntFlag
from typing import Any

from graphconv.cache.keys import PlanKey
from graphconv.errors import InvalidTypeError, InvalidValueError
from graphconv.megengine.algorithms import AlgorithmDesc, AlgorithmInfo
from graphconv.megengine.lowering import LoweredOperator
from graphconv.megengine.tensors import read_nonnegative_integer
from graphconv.options import Options
from graphconv.planning.planner import PLANNER
from graphconv.planning.selection import Selection
from graphconv.runtime.placement import Placement

NO_LIMIT = 2**64 - 1


class Strategy(IntFlag):
    """How an operator selects its algorithm. A value must include HEURISTIC or PROFILE.

    Attributes:
        HEURISTIC: Use a stored plan or the heuristic choice, and time nothing, even with PROFILE.
        PROFILE: Tune, as `tune="full"` does.
        REPRODUCIBLE: Allow only deterministic algorithms.
        OPTIMIZED: With PROFILE, time fewer candidates, as `tune="quick"` does.
    """

    HEURISTIC = 1
    PROFILE = 2
    REPRODUCIBLE = 4
    OPTIMIZED = 8


@dataclass(slots=True)
class ExecutionPolicy:
    """The settings for algorithm selection. A change takes effect at the operator's next call.

    Attributes:
        algo: The algorithm to pin, as its info, desc or name. With None, the planner selects one.
        strategy: Sets `tune` and `deterministic`. With None, the operator's Options apply.
        workspace_limit: The maximum size that `get_workspace_in_bytes` may return.

    Example:
        >>> operator.execution_policy().strategy = Strategy.PROFILE | Strategy.REPRODUCIBLE
    """

    algo: AlgorithmInfo | AlgorithmDesc | str | None = None
    strategy: Strategy | None = None
    workspace_limit: int = NO_LIMIT

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "workspace_limit":
            value = read_nonnegative_integer(value, name)
        elif name == "strategy" and value is not None:
            value = Strategy(read_nonnegative_integer(value, name))
            if not value & (Strategy.HEURISTIC | Strategy.PROFILE):
                raise InvalidValueError(
                    f"strategy is {value!r}, but must include HEURISTIC or PROFILE"
                )
        elif name == "algo" and not isinstance(value, AlgorithmInfo | AlgorithmDesc | str | None):
            raise InvalidTypeError(f"algo must be an algorithm's info, desc or name, not {value!r}")
        object.__setattr__(self, name, value)

    def resolve_options(
        self, base: Options, lowered: LoweredOperator, limit: int = NO_LIMIT
    ) -> Options:
        """Return `base` with this policy applied, for a total workspace of up to `limit` bytes."""
        base_limit = NO_LIMIT if base.workspace_limit is None else base.workspace_limit
        if (limit := min(limit, self.workspace_limit, base_limit)) < NO_LIMIT:
            base = replace(base, workspace_limit=lowered.get_program_limit(limit))
        if self.strategy is None:
            return base
        tune = "quick" if Strategy.OPTIMIZED in self.strategy else "full"
        if Strategy.HEURISTIC in self.strategy:
            tune = "heuristic"  # A tuned record also matches this request.
        return replace(
            base,
            tune="cached" if base.tune == "cached" else tune,
            deterministic=Strategy.REPRODUCIBLE in self.strategy,
        )

    def select_algorithm(
        self, base: Options, lowered: LoweredOperator, placement: Placement, limit: int = NO_LIMIT
    ) -> Selection:
        """Return the pinned algorithm or the planner's selection. Tunes on the current stream."""
        (backend, device), problem = placement, lowered.problem
        options = self.resolve_options(base, lowered, limit)
        if self.algo is None or not problem.output.size:
            return PLANNER.get_selection(
                PlanKey.from_options(problem, device, options), options, backend
            )
        if self.strategy is None:  # Only REPRODUCIBLE can reject a pinned algorithm.
            options = replace(options, deterministic=False)
        desc = self.algo.desc if isinstance(self.algo, AlgorithmInfo) else self.algo
        name = desc if isinstance(desc, str) else desc.name
        return PLANNER.select_by_name(PlanKey.from_options(problem, device, options), name, backend)
