"""The CPU engine's candidates."""

from collections.abc import Callable, Iterator
from functools import partial

from graphconv.engines.base import Candidate, Engine, Target
from graphconv.engines.candidate_id import CandidateId
from graphconv.engines.cpu.banded import BandedKernel
from graphconv.engines.cpu.correlation import Correlation
from graphconv.engines.cpu.direct import DirectKernel
from graphconv.engines.cpu.kernel import CpuKernel
from graphconv.engines.cpu.matmul import select_matmul_kernel
from graphconv.engines.cpu.program import BlockedProgram
from graphconv.engines.cpu.rows import RowKernel
from graphconv.graph import ConvKind, Problem


def _select_blas_kernel(correlation: Correlation) -> CpuKernel:
    if BandedKernel.is_suitable(correlation):
        return BandedKernel(correlation)
    if RowKernel.is_suitable(correlation):
        return RowKernel(correlation)
    return select_matmul_kernel(correlation)


# Both families support every problem, but "direct" is a candidate only where it may be faster.
KERNEL_FACTORIES: dict[str, Callable[[Correlation], CpuKernel]] = {
    "matmul": _select_blas_kernel,
    "direct": DirectKernel,
}
# The product of a group's input and output channels.
_MAX_DIRECT_CHANNEL_PAIRS = 4
_MIN_DIRECT_GROUPS = 8


class CpuEngine(Engine):
    """Supports every unpacked problem in host memory, and needs no workspace."""

    id = CandidateId("cpu")

    def iter_candidates(self, problem: Problem, target: Target) -> Iterator[Candidate]:
        for family in _rank_families(problem):
            build = partial(BlockedProgram, problem, KERNEL_FACTORIES[family])
            yield Candidate(CandidateId("cpu", family), build)


def _rank_families(problem: Problem) -> list[str]:
    filters, channels = problem.w.shape[:2]
    if problem.groups == 1 or filters // problem.groups * channels > _MAX_DIRECT_CHANNEL_PAIRS:
        return ["matmul"]
    # "direct" vectorizes over groups and "matmul" over rows, so each transposes the other's layout.
    # If "matmul" can reuse the windows of a row, its break-even row length is lower.
    reuses_rows = problem.kind is not ConvKind.WGRAD and max(problem.stride) == 1
    has_short_rows = problem.y.shape[-1] < (48 if reuses_rows else 64)
    is_channels_last = problem.a.strides[1] == 1
    is_direct_faster = problem.groups >= _MIN_DIRECT_GROUPS and (is_channels_last or has_short_rows)
    return ["direct", "matmul"] if is_direct_faster else ["matmul", "direct"]
