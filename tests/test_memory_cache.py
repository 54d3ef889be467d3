"""The memory cache's keys, eviction, cached failures and bounded memory use."""

import gc
import mmap
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import graphconv
from graphconv import NoPlanError, Options
from graphconv.cache import keys
from graphconv.cache.memory import MemoryCache
from graphconv.dispatch import execution
from graphconv.errors import UnsupportedError
from graphconv.planning.planner import PLANNER
from tests.support import backends
from tests.support.cases import PER_CHANNEL, Example
from tests.support.engines import MockCandidate
from tests.support.layers import FUSED, PLAIN
from tests.support.layouts import CHANNELS_LAST, Layout

SCALED = PLAIN.with_changes(alpha=0.5, residual=True, out_scale=2.0)
MAX_ENTRIES = 16


@pytest.fixture
def small_caches(monkeypatch):
    """Caches that fill up after a few shapes."""
    monkeypatch.setattr(PLANNER._cache, "memory", MemoryCache(MAX_ENTRIES))
    for owner, name in ((keys, "_get_interned_key"), (execution.CALL_CACHE, "get_slot")):
        cached = getattr(owner, name)
        assert cached.cache_parameters()["maxsize"] is not None
        monkeypatch.setattr(owner, name, lru_cache(MAX_ENTRIES, typed=True)(cached.__wrapped__))


def test_each_problem_or_option_change_is_a_cache_miss(host_backend):
    changes = [
        {},
        {"kind": "dgrad"},
        {"x": (3, 8, 10, 10)},
        {"dtype": "float64"},
        {"out_dtype": "float16"},
        {"layout": CHANNELS_LAST},
        {"layout": Layout(shift=1)},
        {"out": CHANNELS_LAST},
        {"stride": 2},
        {"padding": ((2, 0), 1)},
        {"padding": 2, "dilation": 2},
        {"flip": True},
        {"bias": True},
        {"activation": "elu"},
        {"activation": ("elu", {"alpha": 2.0})},
    ]
    option_changes = [
        {"deterministic": False},
        {"workspace_limit": 0},
        {"exclude_engines": ["cudnn"]},
    ]

    for change in changes:
        Example(SCALED.with_changes(**change), host_backend).run_and_verify()
    for change in option_changes:
        Example(SCALED, host_backend).run_and_verify(Options(**change))

    assert graphconv.cache_info().misses == len(changes) + len(option_changes)


def test_scale_values_data_format_and_backend_share_one_plan(backend):
    Example(SCALED, backends.load_backend("cupy" if backend.is_gpu else "numpy")).run_and_verify()
    Example(SCALED.with_changes(alpha=3.0, beta=-1.0, out_scale=0.5), backend).run_and_verify()
    Example(SCALED.with_changes(indexed_last=True), backend).run_and_verify()

    assert graphconv.cache_info().misses == 1


def test_stride_of_size_one_axis_does_not_change_the_key(host_backend):
    for layout in (Layout((0, 1, 2, 3)), Layout((1, 0, 2, 3)), Layout(repeated=0)):
        Example(
            PLAIN.with_changes(x=(1, 8, 10, 10), layouts={"x": layout}), host_backend
        ).run_and_verify()
    assert graphconv.cache_info().misses == 1


def test_cache_info_counts_lookups_and_clear_cache_keeps_disk_by_default(host_backend):
    example = Example(PLAIN, host_backend)
    for _ in range(3):
        example.call_function()
    info = graphconv.cache_info()
    assert (info.hits, info.misses, info.currsize, info.disk_hits) == (2, 1, 1, 0)

    graphconv.clear_cache()
    assert graphconv.cache_info().currsize == 0
    assert example.make_plan().selection.source == "disk"
    graphconv.clear_cache(disk=True)
    assert example.make_plan().selection.source == "heuristic"


def test_least_recently_used_plan_is_evicted_first(host_backend, small_caches):
    recently_used = Example(PLAIN, host_backend)
    for batch in range(3, 3 + 2 * MAX_ENTRIES):
        recently_used.call_function()
        Example(PLAIN.with_changes(x=(batch, 8, 4, 4)), host_backend).call_function()

    info = graphconv.cache_info()
    assert (info.currsize, info.misses) == (MAX_ENTRIES, 1 + 2 * MAX_ENTRIES)


def test_warm_call_switches_to_plan_tuned_later(host_backend):
    example, runs = Example(PLAIN, host_backend), []
    for _ in range(3):
        example.call_function()

    example.make_plan(Options(tune="quick")).selection.program.run = lambda *arguments: runs.append(
        True
    )
    example.call_function()

    assert runs


def test_no_plan_error_is_cached(host_backend, install_candidates):
    unsupported = MockCandidate("unsupported", build_error=UnsupportedError("never"))
    install_candidates(unsupported, exclusive=True)
    for _ in range(2):
        with pytest.raises(NoPlanError, match="never"):
            Example(PLAIN, host_backend).call_function()
    assert unsupported.build_count == 1


@backends.run_on("numpy", "torch_cpu")
@pytest.mark.parametrize("tune", ["heuristic", "quick"])
def test_out_of_memory_propagates_and_is_not_cached(backend, install_candidates, tune):
    best = MockCandidate("best", build_error=MemoryError("transient"))
    install_candidates(best)
    example = Example(PLAIN, backend)
    error = MemoryError if backend.name == "numpy" else backend.module.OutOfMemoryError
    with pytest.raises(error):
        example.call_function(options=Options(tune=tune))
    with pytest.raises(error):
        graphconv.plan(graphconv.conv_graph(**example.make_operands()), candidate="planted:best")

    best.build_error = None

    assert example.make_plan().name == "planted:best"


@backends.on_gpu
def test_nearly_full_gpu_raises_backend_error_and_stays_usable(backend):
    example = Example(
        FUSED.with_changes(x=(32, 16, 160, 160), residual=False, out=CHANNELS_LAST), backend
    )
    gc.collect()

    # The quota fits the operands, but not the additional buffers for validation.
    with backend.set_memory_quota(example.graph.problem.nbytes * 5 // 4) as error:
        operands = example.make_operands()
        with pytest.raises(error):
            example.call_function(operands, options=Options(tune="quick"))

    example.verify_result(example.call_function(operands))
    assert example.make_plan().selection.source == "heuristic"


def get_resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@backends.run_on("numpy", "cupy", "torch_cuda", large=True)
def test_memory_use_is_bounded_over_many_shapes_and_short_lived_threads(backend, small_caches):
    """$GRAPHCONV_TEST_SHAPES sets the number of shapes for each GPU library."""
    shape_count = int(os.environ.get("GRAPHCONV_TEST_SHAPES", 10_000)) if backend.is_gpu else 500
    sizes = list(product(range(1, 9), range(3, 54), range(3, 54)))
    sizes = random.Random(0).sample(sizes, shape_count) if backend.is_gpu else sizes[:shape_count]
    w = backend.from_numpy(CHANNELS_LAST.copy_array(np.ones(FUSED.w, np.float16)))

    def run_convolutions(size_batch):
        for batch, *image in size_batch:
            x = backend.from_numpy(
                CHANNELS_LAST.copy_array(np.ones((batch, 16, *image), np.float16))
            )
            assert backend.to_numpy(graphconv.conv2d(x, w))[-1, -1, -1, -1] == 144

    usage_samples, rounds = [], 10
    for round_sizes in np.array_split(sizes, rounds):
        for size_batch in np.array_split(round_sizes, 10):
            with ThreadPoolExecutor(1) as thread:
                thread.submit(run_convolutions, size_batch.tolist()).result()
        gc.collect()
        usage_samples.append(
            (sys.getallocatedblocks(), get_resident_bytes(), backend.get_allocated_bytes())
        )

    # A leak shows in every round. A new kernel or a growing heap shows in a few.
    block_growth, resident_growth, gpu_growth = np.median(
        np.diff(usage_samples, axis=0), axis=0
    ) / (shape_count / rounds)
    assert graphconv.cache_info().misses == shape_count
    assert block_growth < 4 and resident_growth < 4096 and gpu_growth <= 0, usage_samples


@backends.run_on("torch_cpu", "torch_cuda")
def test_calls_with_equal_shapes_and_different_arguments_use_distinct_plans(backend):
    changes = [
        {},
        {"layout": CHANNELS_LAST},
        {"layout": Layout(shift=1)},
        {"dtype": "float64"},
        {"bias": True},
        {"residual": True},
        {"residual": True, "beta": 0.5},
        {"residual": True, "out": "residual"},
        {"alpha": 0.5},
        {"alpha": PER_CHANNEL},
        {"out_scale": 2.0},
        {"out_scale": PER_CHANNEL},
    ]
    examples = [Example(PLAIN.with_changes(**change), backend) for change in changes]
    for first, second in product(examples, repeat=2):
        first.run_and_verify()
        second.run_and_verify()
    assert graphconv.cache_info().misses == len(changes) - 1  # The key excludes `out`.
