"""Imports, missing packages, forks, and bitwise reproducibility between processes.

The inner functions run in a subprocess.
"""

import os

import pytest

from tests.support import backends, processes


def test_cpu_call_imports_no_gpu_package():
    def run_in_subprocess():
        import sys

        import numpy as np

        initial_modules = set(
            sys.modules
        )  # cuda-bindings 12.9 imports `cuda` at interpreter startup.
        import graphconv

        graphconv.conv1d(np.ones((1, 1, 4)), np.ones((1, 1, 3)), activation="gelu")
        imported = {name.partition(".")[0] for name in sys.modules.keys() - initial_modules}
        return sorted(imported & {"torch", "triton", "cupy", "cudnn", "cuda", "jax"})

    assert processes.run_function(run_in_subprocess) == []


def test_missing_gpu_extra_allows_cpu_and_reports_install_command_for_gpu():
    def run_in_subprocess():
        import sys

        sys.modules.update(dict.fromkeys(["cuda", "cudnn", "cupy", "triton"]))
        import graphconv

        x = graphconv.TensorDesc((1, 1, 4), "float32")
        graph = graphconv.conv_graph(x, x)
        try:
            graphconv.plan(graph, device="cuda")
        except graphconv.DeviceError as error:
            return graphconv.plan(graph).name, str(error)

    plan_name, message = processes.run_function(run_in_subprocess)
    assert plan_name.startswith("cpu:")
    assert "pip install" in message and "cu13" in message


@backends.on_each_device
def test_every_engine_path_works_without_torch(backend):
    def run_in_subprocess(name):
        import sys

        sys.modules["torch"] = None
        import pytest

        from tests.support import backends, candidates, cases, layers

        example = cases.Example(layers.FUSED, backends.load_backend(name))
        candidates.check_every_engine_path(example)
        with pytest.raises(TypeError, match="x is a list"):
            example.call_function(x=[])
        return sys.modules["torch"]

    assert processes.run_function(run_in_subprocess, backend.name) is None


@backends.on_each_device
def test_two_processes_with_empty_caches_are_bitwise_identical(backend, tmp_path):
    def run_in_subprocess(name):
        import zlib

        from tests.support import backends, cases, layers

        backend = backends.load_backend(name)
        gradients = [
            layers.PLAIN.with_changes(kind="wgrad", x=(64, 8, 40, 40)),
            layers.PLAIN.with_changes(kind="dgrad", x=(8, 8, 40, 40), stride=2),
        ]
        selected_cases = [layers.FUSED, layers.DEPTHWISE, layers.UNFUSED, *gradients]
        examples = [cases.Example(case, backend) for case in selected_cases]
        return [
            (e.make_plan().name, zlib.crc32(backend.to_bytes(e.call_function()))) for e in examples
        ]

    subprocesses = [
        processes.start_function(
            run_in_subprocess, backend.name, GRAPHCONV_CACHE_DIR=tmp_path / n, PYTHONHASHSEED=n
        )
        for n in "12"
    ]
    first_result, second_result = map(processes.wait_for_result, subprocesses)
    assert first_result == second_result


@backends.on_each_device
def test_concurrent_first_calls_of_a_process_plan_once(backend):
    def run_in_subprocess(name):
        import threading
        from concurrent.futures import ThreadPoolExecutor

        import graphconv
        from tests.support import backends, cases, layers

        example, barrier = (
            cases.Example(layers.FUSED, backends.load_backend(name)),
            threading.Barrier(8),
        )

        def call_and_verify(operands):
            barrier.wait()
            example.verify_result(example.call_function(operands))

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(call_and_verify, [example.make_operands() for _ in range(8)]))
        return graphconv.cache_info().misses

    assert processes.run_function(run_in_subprocess, backend.name) == 1


def call_in_forked_child(name, call_first):
    """Return "ok" if a call in a forked child is correct, else the error message."""
    import multiprocessing

    from tests.support import backends, cases, layers

    example = operands = None
    if call_first:
        example = cases.Example(layers.FUSED, backends.load_backend(name))
        example.call_function(operands := example.make_operands())

    def run_child():
        try:
            child_example = example or cases.Example(layers.FUSED, backends.load_backend(name))
            child_example.verify_result(child_example.call_function(operands))
            sender.send("ok")
        except Exception as error:
            sender.send(f"{type(error).__name__}: {error}")

    receiver, sender = multiprocessing.Pipe(duplex=False)
    multiprocessing.get_context("fork").Process(target=run_child).start()
    sender.close()
    return receiver.recv()


needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")


@needs_fork
@backends.on_each_device
def test_call_succeeds_in_child_forked_after_import(backend):
    assert processes.run_function(call_in_forked_child, backend.name, False) == "ok"


@needs_fork
@backends.run_on("numpy", "cupy", "torch_cuda")
def test_child_forked_after_call_succeeds_on_cpu_and_raises_on_gpu(backend):
    outcome = processes.run_function(call_in_forked_child, backend.name, True)
    if backend.is_gpu:
        assert outcome.startswith("DeviceError") and "'spawn'" in outcome
    else:
        assert outcome == "ok"
