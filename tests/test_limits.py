"""Edge cases of operand layouts and lifetimes: large offsets, low alignment and shared memory."""

import gc
import tracemalloc

import numpy as np
import pytest

import graphconv
from graphconv import TensorDesc
from graphconv.engines.base import Candidate, Engine
from graphconv.engines.candidate_id import CandidateId
from graphconv.engines.cpu import CpuEngine
from graphconv.planning.planner import PLANNER
from tests.support import backends
from tests.support.cases import Example
from tests.support.layers import FUSED


def test_alignment_below_element_size_is_clamped_to_element_size():
    assert TensorDesc((4,), "float32", alignment=1).alignment == 4


def test_validating_small_view_does_not_allocate_its_base_array_size():
    x, w = np.zeros((1, 3, 4000, 4000), "float32")[:, :, :32, :32], np.ones((4, 3, 3, 3), "float32")
    tracemalloc.start()
    graphconv.conv2d(x, w)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 32 << 20


def test_output_padding_without_transposed_is_rejected():
    x, w = TensorDesc((1, 1, 8), "float32"), TensorDesc((1, 1, 3), "float32")
    with pytest.raises(ValueError, match="needs transposed=True"):
        graphconv.conv_graph(x, w, stride=2, output_padding=1)


def test_workspace_that_overlaps_an_operand_is_rejected(monkeypatch):
    class WorkspaceEngine(Engine):
        id = CandidateId("workspace")

        def iter_candidates(self, problem, target):
            program = next(CpuEngine().iter_candidates(problem, target)).build()
            program.workspace_size = 1024
            yield Candidate(CandidateId("workspace", "1"), lambda: program)

    monkeypatch.setattr(PLANNER, "_list_engines", lambda problem, target: [WorkspaceEngine()])
    workspace = backends.load_backend("numpy").allocate_bytes(1024)
    x, w = workspace[512:544].view("float32").reshape(1, 1, 8), np.ones((1, 1, 3), "float32")
    with pytest.raises(ValueError, match="workspace overlaps x"):
        graphconv.plan(graphconv.conv_graph(x, w))(x, w, workspace=workspace)


@backends.run_on("torch_cuda")
def test_padding_offsets_beyond_32_bits_return_correct_result(backend):
    import torch

    x = torch.empty(800_000_001, dtype=torch.float16, device="cuda")[::800_000_000].view(1, 1, 2)
    x.copy_(torch.tensor([1, 2]))
    w = torch.tensor([[[1, 10, 100]]], dtype=torch.float16, device="cuda")
    graph = graphconv.conv_graph(x, w, padding=2)
    for family in ("triton:gemm", "triton:direct"):
        name = next(c.name for c in graphconv.engine_configs(graph) if c.name.startswith(family))
        assert graphconv.plan(graph, candidate=name)(x, w).tolist() == [[[100, 210, 21, 2]]]


@backends.run_on("cupy", "torch_cuda")
def test_captured_cuda_graph_keeps_frozen_plan_weights_alive(backend):
    example = Example(FUSED, backend)
    operands = example.make_operands()
    frozen_plans = [example.make_plan().freeze(operands["w"])]
    inputs = [operands[name] for name in example.graph.names if name != "w"]
    result, replay = backend.capture_graph(lambda: frozen_plans[0](*inputs))

    frozen_plans.clear()
    gc.collect()
    # These allocations would reuse the weights' memory if it had been freed.
    operands["others"] = [backend.from_numpy(np.zeros_like(example.values["w"])) for _ in range(16)]
    replay()

    example.verify_result(result)
