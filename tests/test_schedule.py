"""Schedules: workspace reuse, prepacking of any constant, and validated copies."""

import itertools
import random

import numpy as np
import pytest

from graphconv import NoPlanError, TensorDesc
from graphconv.arrays import get_default_backend
from graphconv.devices import CPU
from graphconv.devices.host import view_host_memory
from graphconv.engines.copies import Copy, build_copy_program
from graphconv.graph import Signature
from graphconv.planning import copies
from graphconv.runtime.constants import prepack_constant
from graphconv.runtime.program import Program
from graphconv.runtime.schedule import BufferRef, Schedule, Stage, link_schedule
from graphconv.runtime.workspace import WorkspaceAllocator

MATRIX = TensorDesc((16, 16), "float32")
TRANSPOSE = Copy(MATRIX.permuted((1, 0)), MATRIX)


class SumAndDifference(Program):
    def run(self, addresses, scales, stream):
        a, b, total, difference = (view_host_memory(MATRIX, address) for address in addresses[:4])
        total[...], difference[...] = a + b, a - b


def make_refs(*names):
    return [BufferRef(name) for name in names]


def run_on_arrays(program, *operands):
    workspace = np.empty(program.workspace_size, np.uint8)
    arrays = (*operands, workspace)
    program.run([a if isinstance(a, int) else a.ctypes.data for a in arrays], (), 0)


@pytest.mark.parametrize("seed", range(20))
def test_buffers_with_overlapping_lifetimes_never_share_memory(seed):
    rng, allocator = random.Random(seed), WorkspaceAllocator()
    buffers = []
    for _ in range(12):
        nbytes, (first_stage, last_stage) = (
            rng.randrange(1, 2000),
            sorted(rng.choices(range(8), k=2)),
        )
        offset = allocator.allocate_buffer(nbytes, first_stage, last_stage)
        assert offset % 256 == 0 and offset + nbytes <= allocator.nbytes
        buffers.append(
            (set(range(offset, offset + nbytes)), set(range(first_stage, last_stage + 1)))
        )

    for (bytes_a, stages_a), (bytes_b, stages_b) in itertools.combinations(buffers, 2):
        assert not (bytes_a & bytes_b and stages_a & stages_b)


def test_chain_of_temporaries_reuses_two_buffers():
    names = ["source", "t0", "t1", "t2", "t3", "target"]
    transpose = build_copy_program(TRANSPOSE, CPU)
    stages = [Stage(transpose, make_refs(a), make_refs(b)) for a, b in itertools.pairwise(names)]
    signature = Signature({"source": MATRIX}, {"target": MATRIX})
    program = link_schedule(Schedule(signature, stages, dict.fromkeys(names[1:-1], MATRIX.nbytes)))
    source, target = np.random.default_rng(0).random((2, 16, 16), np.float32)

    run_on_arrays(program, source, target)

    assert program.workspace_size == 2 * MATRIX.nbytes
    np.testing.assert_array_equal(target, source.T)


@pytest.mark.parametrize(("constant", "workspace_size"), [("a", 0), ("b", MATRIX.nbytes)])
def test_any_input_of_a_program_with_two_outputs_can_be_prepacked(constant, workspace_size):
    signature = Signature({"a": MATRIX, "b": MATRIX}, {"total": MATRIX, "difference": MATRIX})
    stages = [
        Stage(build_copy_program(TRANSPOSE, CPU), make_refs("a"), make_refs("transposed")),
        Stage(SumAndDifference(), make_refs("transposed", "b"), make_refs("total", "difference")),
    ]
    program = link_schedule(Schedule(signature, stages, {"transposed": MATRIX.nbytes}))
    a, b, total, difference = np.random.default_rng(0).random((4, 16, 16), np.float32)
    inputs = {"a": a.copy(), "b": b.copy()}

    source = inputs[constant]
    program, inputs[constant] = prepack_constant(
        program, signature, constant, source.ctypes.data, get_default_backend(CPU), CPU
    )
    source[...] = np.nan
    run_on_arrays(program, *inputs.values(), total, difference)

    assert program.workspace_size == workspace_size
    np.testing.assert_array_equal([total, difference], [a.T + b, a.T - b])


def test_incorrect_staging_copy_fails_validation(monkeypatch):
    untransposed = build_copy_program(Copy(MATRIX, MATRIX), CPU)
    monkeypatch.setattr(copies, "build_copy_program", lambda copy, device: untransposed)

    with pytest.raises(NoPlanError, match="an element differs from its source"):
        copies.plan_copy(TRANSPOSE, get_default_backend(CPU), CPU)
