"""Lowering and engine lists, with cuDNN planning from an H200's device properties."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

pytest.importorskip("cudnn", reason="needs a GPU extra, but no GPU")

from graphconv import ConvDesc, GraphBuilder, Options, TensorDesc
from graphconv.cache.keys import PlanKey
from graphconv.devices import gpu_count
from graphconv.engines.base import Target
from graphconv.engines.candidate_id import CandidateId
from graphconv.engines.cudnn import frontend, get_cudnn_version
from graphconv.engines.cudnn.engine import CudnnEngine
from graphconv.engines.cudnn.lowering import lower_problem
from graphconv.engines.gpu_registry import list_gpu_engines
from graphconv.engines.rewrites import RepackRewrite
from graphconv.errors import UnsupportedError
from graphconv.planning.search import CandidateSearch
from tests.support.described import DescribedGpu, make_problem

if get_cudnn_version().startswith("9.28.") and not gpu_count():
    pytest.skip("cuDNN 9.28 cannot plan without a driver", allow_module_level=True)

ENGINE = CudnnEngine((Path(__file__).parent / "fixtures/h200-device-properties.json").read_text())
GPU = DescribedGpu()
X = TensorDesc((8, 28, 28, 64), "float32")
WGRAD = GraphBuilder("NHWC").wgrad(X, X, (64, 3, 3, 64), ConvDesc(padding=1)).build().problem


def filter_candidates(problem, engines=(ENGINE,), **options):
    """Return the names that pass the filter, and the rejection reason of each other one."""
    key = PlanKey.from_options(problem, GPU, Options(**options))
    search = CandidateSearch(key, engines, Target(GPU, key.allow_tf32))
    names = [str(c.id) for c in search.iter_candidates() if search.fits_workspace_limit(c)]
    return names, {
        result.name: result.dropped for result in search.results.values() if result.dropped
    }


def test_bias_residual_relu_has_precompiled_engines():
    problem = make_problem(bias=True, residual=True, activation="relu")
    candidates = list(ENGINE.iter_candidates(problem, Target(GPU)))
    assert sum(not (c.compiles_per_shape or c.is_fallback) for c in candidates) > 20


def test_fallback_list_follows_heuristic_list_without_duplicates():
    candidates = list(ENGINE.iter_candidates(make_problem(), Target(GPU)))
    is_fallback = [candidate.is_fallback for candidate in candidates]
    assert is_fallback == sorted(is_fallback) and not is_fallback[0] and is_fallback[-1]
    assert len({candidate.id for candidate in candidates}) == len(candidates)


def test_candidate_id_restores_same_config():
    problem = make_problem(bias=True, activation="relu")
    for candidate in list(ENGINE.iter_candidates(problem, Target(GPU)))[:5]:
        restored = ENGINE.restore_candidate(problem, Target(GPU), candidate.id)
        assert (restored.id, restored.get_workspace_size()) == (
            candidate.id,
            candidate.get_workspace_size(),
        )


def test_nondeterministic_engines_are_rejected_unless_allowed():
    nondeterministic = {
        name for name, reason in filter_candidates(WGRAD)[1].items() if "nondeterministic" in reason
    }
    assert nondeterministic & set(filter_candidates(WGRAD, deterministic=False)[0])


def test_tf32_engines_are_rejected_unless_allowed():
    exact_names, reasons = filter_candidates(make_problem(dtype="float32"))
    tf32_names = {name for name, reason in reasons.items() if "TF32" in reason}
    assert exact_names and tf32_names & set(
        filter_candidates(make_problem(dtype="float32"), allow_tf32=True)[0]
    )


def test_float16_tensor_core_engines_are_not_rejected_as_tf32():
    assert not any("TF32" in reason for reason in filter_candidates(make_problem())[1].values())


def test_engines_above_workspace_limit_are_rejected():
    names, reasons = filter_candidates(WGRAD, allow_tf32=True, workspace_limit=0)
    assert any("workspace_limit is 0" in reason for reason in reasons.values())
    assert names and not any(
        ENGINE.restore_candidate(WGRAD, Target(GPU), CandidateId.parse_name(n)).get_workspace_size()
        for n in names
    )


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (make_problem(activation="hardswish"), "cannot fuse the epilogue step hardswish"),
        (make_problem(dtype="int8", out_scale=2.0), "ties away from zero"),
        (make_problem(image_size=2048), "smaller than 2 GiB"),
        (
            replace(make_problem(), output=replace(make_problem().output, alignment=2)),
            "aligned to 16",
        ),
    ],
)
def test_unsupported_problem_is_rejected_with_reason_but_has_rewritten_candidate(problem, reason):
    with pytest.raises(UnsupportedError, match=reason):
        next(ENGINE.iter_candidates(problem, Target(GPU)))
    names, _ = filter_candidates(problem, list_gpu_engines(problem, Target(GPU), ENGINE))
    assert any("/cudnn:" in name for name in names)


def test_filter_orders_of_repack_have_different_names():
    assert str(RepackRewrite(ENGINE).id) == "repack/cudnn"
    assert str(RepackRewrite(ENGINE, crsk_filter=True).id) == "repack-crsk/cudnn"
    engines = [RepackRewrite(ENGINE, crsk_filter=True)]
    assert (
        "exclude_engines"
        in filter_candidates(make_problem(), engines, exclude_engines="repack")[1][
            str(engines[0].id)
        ]
    )


def test_cuda_runtime_is_loaded_before_the_frontend_needs_it():
    script = """
import graphconv.engines.cudnn.frontend
assert any(f"libcudart.so.{major}" in open("/proc/self/maps").read() for major in (12, 13))
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


def test_private_frontend_functions_have_expected_signatures():
    signature = frontend.BackendGraph._execute_with_raw_ptrs.__doc__
    assert "(self, user_ptrs_array: int, n_user: int, workspace: int, handle: int," in signature
    assert callable(frontend._bindings._raw_set_stream)


def test_variant_pack_lists_tensors_in_order_and_then_scales():
    problem = make_problem(bias=True, residual=True, alpha=0.5, beta=2.0, activation="relu")
    graph = lower_problem(problem, device_property=ENGINE._device_properties)
    graph._prepare_variant_pack_template()

    uids = graph._get_variant_pack_uids_sorted()
    shapes = [tuple(graph.query_tensor_attributes_of_uid(uid).get_dim()) for uid in uids]

    assert shapes == [tensor.shape for tensor in problem.tensors] + [(1, 1, 1, 1)] * 2


def test_plans_that_are_cached_at_exit_are_not_reported_as_leaks():
    script = """
import ctypes
from graphconv.planning.planner import PLANNER
from tests.test_cudnn import ENGINE, GPU, PlanKey, Options, Target, make_problem

candidate = next(ENGINE.iter_candidates(make_problem(), Target(GPU)))
candidate.get_workspace_size()
PLANNER._cache.memory.put(PlanKey.from_options(make_problem(), GPU, Options()), 0, candidate)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(PLANNER))  # As torch's registries do.
"""
    command = [sys.executable, "-c", script]
    process = subprocess.run(
        command, cwd=Path(__file__).parent.parent, capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "")
