"""Threads, streams and CUDA graphs."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphconv
from graphconv import DeviceError, Options
from graphconv.devices import get_gpu
from tests.support import backends
from tests.support.backends import DLPackOnlyArray
from tests.support.candidates import plan_each_engine_path
from tests.support.cases import Example
from tests.support.failures import add_failure_note, check_each
from tests.support.layers import FUSED, PLAIN, UNFUSED

on_both_layers = pytest.mark.parametrize("case", [FUSED, UNFUSED], ids=["fused", "unfused"])


@on_both_layers
def test_threads_on_separate_streams_plan_once_and_match_serial_results(backend, case):
    thread_count, call_count = 8, 1000 if backend.is_gpu else 20
    example = Example(case, backend)
    # Each thread has different data, so a shared workspace would corrupt the results.
    inputs = [example.make_operands() for _ in range(thread_count)]
    for index, operands in enumerate(inputs):
        operands["x"] = backend.from_numpy(
            case.layout.copy_array(example.values["x"] * (index + 1))
        )
    barrier = threading.Barrier(thread_count, timeout=60)

    def run_calls(operands):
        barrier.wait()
        with backend.enter_new_stream():
            results = [example.call_function(operands) for _ in range(call_count)]
            return {backend.to_bytes(result) for result in results}

    with ThreadPoolExecutor(thread_count) as pool:
        thread_results = list(pool.map(run_calls, inputs))

    mismatches = [
        results != {backend.to_bytes(example.call_function(operands))}
        for results, operands in zip(thread_results, inputs, strict=True)
    ]
    assert not any(mismatches)
    assert graphconv.cache_info().misses == 1


def enqueue_delay(stream):
    """Occupy `stream` for about 0.5 s. Return a function that reports whether it is idle."""
    cuda = backends.load_backend("torch_cuda").module.cuda
    with cuda.stream(external_stream := cuda.ExternalStream(stream.__cuda_stream__()[1])):
        cuda._sleep(10**9)
    return external_stream.query


@backends.on_gpu
@on_both_layers
@pytest.mark.parametrize("is_explicit", [False, True], ids=["current stream", "explicit stream"])
def test_warm_call_enqueues_on_caller_stream_without_synchronizing(backend, case, is_explicit):
    example = Example(case, backend)
    operands, plan, x = example.make_operands(), example.make_plan(), example.values["x"]
    delayed_x = backend.from_numpy(case.layout.copy_array(np.zeros_like(x)))
    with backend.enter_new_stream() as stream:
        example.call_function(operands)  # A stream's first allocation may synchronize.

    is_idle = enqueue_delay(stream)
    with (device := get_gpu(0)).as_current():
        source, target = backend.get_address(operands["x"]), backend.get_address(delayed_x)
        device.copy_memory(target, source, x.nbytes, stream.__cuda_stream__()[1])
    if is_explicit:
        result = example.run_plan(plan, operands | {"x": delayed_x}, stream=stream)
    else:
        with stream:
            result = example.call_function(operands, x=delayed_x)

    assert not is_idle()
    stream.synchronize()
    example.verify_result(result)


@backends.run_on("cupy")
def test_dlpack_operands_are_released_after_kernel_without_breaking_a_capture(backend):
    example, capture_backend = Example(PLAIN, backend), backends.load_backend("torch_cuda")
    other = Example(FUSED, capture_backend)
    other.call_function(captured_operands := other.make_operands())
    with backend.enter_new_stream() as stream:
        example.call_function()
        idle_bytes = backend.get_allocated_bytes()
        operands = {name: DLPackOnlyArray(array) for name, array in example.make_operands().items()}
    enqueue_delay(stream)
    with stream:
        example.call_function(operands)
    del operands
    assert backend.get_allocated_bytes() > idle_bytes

    torch = capture_backend.module
    with torch.cuda.stream(torch.cuda.Stream()):
        (graph := torch.cuda.CUDAGraph()).capture_begin()
        deadline = time.monotonic() + 60
        while backend.get_allocated_bytes() > idle_bytes and time.monotonic() < deadline:
            time.sleep(0.01)
        result = other.call_function(captured_operands)
        graph.capture_end()
    graph.replay()

    assert backend.get_allocated_bytes() <= idle_bytes
    other.verify_result(result)


@backends.run_on("cupy")
def test_stream_argument_does_not_change_current_stream(backend):
    example, cuda = Example(PLAIN, backend), backend.module.cuda
    plan, operands = example.make_plan(), example.make_operands()
    current = cuda.Stream().use()
    try:
        example.run_plan(plan, operands, stream=cuda.Stream.null)
        assert cuda.get_current_stream() is current
    finally:
        cuda.Stream.null.use()


@backends.on_gpu
@on_both_layers
def test_captured_call_replays_after_larger_call_and_plan_eviction(backend, case):
    example = Example(case, backend)
    operands = example.make_operands()
    example.call_function(operands)
    result, replay = backend.capture_graph(lambda: example.call_function(operands))

    Example(case.with_changes(x=(8, case.x[1], 40, 40)), backend).run_and_verify()
    graphconv.clear_cache()
    gc.collect()
    replay()

    example.verify_result(result)


@backends.on_gpu
def test_capture_of_each_engine_path_replays_after_plan_is_deleted(backend):
    example = Example(FUSED.with_changes(alpha=0.5, activation="silu"), backend)
    operands, plans = example.make_operands(), plan_each_engine_path(example)

    def check_replay(engine_path):
        example.run_plan(plans[engine_path], operands)
        result, replay = backend.capture_graph(
            lambda: example.run_plan(plans[engine_path], operands)
        )
        del plans[engine_path]
        gc.collect()
        replay()
        replay()
        with add_failure_note(engine_path):
            example.verify_result(result)

    check_each(list(plans), check_replay)


@backends.on_gpu
def test_cold_call_during_capture_raises_and_capture_stays_valid(backend):
    warm, cold = Example(FUSED, backend), Example(PLAIN, backend)
    warm_operands, cold_operands = warm.make_operands(), cold.make_operands()
    warm.call_function(warm_operands)

    def run_calls():
        with pytest.raises(DeviceError, match="before the capture"):
            cold.call_function(cold_operands, options=Options(tune="quick"))
        return warm.call_function(warm_operands)

    result, replay = backend.capture_graph(run_calls)
    replay()

    warm.verify_result(result)
    cold.run_and_verify()
    assert graphconv.cache_info().tunings == 0
