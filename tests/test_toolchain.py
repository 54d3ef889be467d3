"""A Triton that cannot produce loadable kernels is reported once, with the root cause."""

import warnings

import pytest

pytest.importorskip("triton", reason="needs a GPU extra, but no GPU")

from graphconv.engines.base import Target
from graphconv.engines.triton import toolchain
from graphconv.engines.triton.direct import DirectEngine
from graphconv.errors import ToolchainError
from graphconv.planning import plan_cache, planner
from tests.support import backends, processes
from tests.support.cases import Example
from tests.support.described import DescribedGpu, make_problem
from tests.support.engines import MockCandidate
from tests.support.layers import PLAIN


def describe_gpu(capability=90, driver_version=13000):
    gpu = DescribedGpu(capability)
    gpu.driver_version = driver_version
    return gpu


@pytest.mark.parametrize(
    ("gpu", "interpret", "cause"),
    [
        (describe_gpu(), "1", "TRITON_INTERPRET is set"),
        (describe_gpu(driver_version=11080), "0", "a CUDA 11 driver cannot load"),
        (describe_gpu(capability=999), "0", "does not support sm_999; install a newer Triton"),
        (describe_gpu(capability=70), "0", "does not support sm_70"),
    ],
)
def test_unusable_toolchain_warns_once_and_prints_nothing(
    monkeypatch, capfd, gpu, interpret, cause
):
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    monkeypatch.setattr("graphconv.engines.triton.binary_cache._binaries", {})
    candidate = next(DirectEngine().iter_candidates(make_problem(), Target(gpu)))

    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            candidate.start_compilation()
            with pytest.raises(ToolchainError, match=cause):
                candidate.build()

    assert [cause in str(warning.message) for warning in caught] == [True]
    assert capfd.readouterr().out == ""


def test_usable_toolchain_has_no_error():
    assert toolchain.find_toolchain_error(describe_gpu()) is None


@pytest.mark.parametrize(
    ("error_message", "source"), [("still broken", "disk"), (None, "heuristic")]
)
def test_plan_selected_without_triton_is_a_cache_miss_once_triton_works(
    host_backend, install_candidates, monkeypatch, error_message, source
):
    install_candidates(MockCandidate("kernel", build_error=ToolchainError("broken")))
    example = Example(PLAIN, host_backend)
    assert "broken" in example.make_plan().explain()
    planner.PLANNER.clear_memory_cache()
    monkeypatch.setattr(plan_cache, "find_toolchain_error", lambda device: error_message)

    assert example.make_plan().selection.source == source


@backends.run_on("cupy")
def test_interpreter_mode_runs_on_cudnn_and_shows_in_doctor(backend, monkeypatch):
    def run_example():
        import subprocess
        import sys

        from tests.support import backends, cases, layers

        example = cases.Example(layers.FUSED, backends.load_backend("cupy"))
        example.run_and_verify()
        doctor = subprocess.run([sys.executable, "-m", "graphconv", "doctor"], capture_output=True)
        return example.make_plan().name, doctor.stdout.decode()

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    name, report = processes.run_function(run_example)

    assert name.startswith("cudnn:")
    assert report.count("TRITON_INTERPRET") == 1
