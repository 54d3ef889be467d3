"""Splitting a very large problem into chunks that 32-bit offsets can address."""

from collections.abc import Iterator

from graphconv.devices import Device
from graphconv.engines.base import Engine
from graphconv.engines.rewrites.base import Rewrite, RewriteSchedule
from graphconv.engines.triton.arguments import Kernel
from graphconv.errors import UnsupportedError
from graphconv.graph import ConvKind, Problem
from graphconv.runtime.schedule import Schedule, Stage, make_stage

# Half of cuDNN's limit, so that a float32 intermediate of a 16-bit output also fits.
MAX_CHUNK_BYTES = 1 << 30


def needs_chunks(problem: Problem) -> bool:
    """Return whether x or y is too large for cuDNN's 32-bit offsets."""
    return max(problem.x.nbytes, problem.y.nbytes) >= 2 * MAX_CHUNK_BYTES


class ChunkRewrite(Rewrite):
    """Splits the output along the batch axis, then along the spatial axes."""

    prefix = "pieces"

    def __init__(self, inner: Engine, max_chunk_bytes: int = MAX_CHUNK_BYTES) -> None:
        super().__init__(inner)
        self._max_chunk_bytes = max_chunk_bytes

    def build_schedule(self, problem: Problem, device: Device) -> RewriteSchedule:
        if problem.kind is ConvKind.WGRAD:
            raise UnsupportedError("chunking requires forward or dgrad, got wgrad")
        if problem.is_packed:
            raise UnsupportedError("chunking requires unpacked tensors, got a packed tensor")
        signature = problem.signature
        stages: list[Stage[Kernel | Problem]] = [
            make_stage(chunk, signature, offsets)
            for chunk, offsets in self._iter_chunks(problem, (0,) * len(problem.tensors), 0)
        ]
        if len(stages) == 1:
            raise UnsupportedError(
                f"the problem fits in one chunk of max_chunk_bytes={self._max_chunk_bytes}"
            )
        return Schedule(signature, stages)

    def _iter_chunks(
        self, problem: Problem, offsets: tuple[int, ...], axis: int
    ) -> Iterator[tuple[Problem, tuple[int, ...]]]:
        """Yield each chunk and the byte offsets of its tensors, splitting from `axis` on."""
        nbytes = max(problem.x.nbytes, problem.y.nbytes)
        if nbytes <= self._max_chunk_bytes or axis == problem.output.ndim:
            yield problem, offsets
            return
        size = problem.output.shape[axis]
        step = -(-size // min(size, nbytes // self._max_chunk_bytes + 1))
        for start in range(0, size, step):
            chunk, relative_offsets = problem.slice_output(axis, start, min(start + step, size))
            chunk_offsets = tuple(map(sum, zip(offsets, relative_offsets, strict=True)))
            yield from self._iter_chunks(chunk, chunk_offsets, max(axis + 1, 2))
