"""One small problem for each engine, rewrite and kernel, to run under compute-sanitizer.

The sizes are odd, so that every kernel has a partial tile at the end of its arrays.
"""

import re

import pytest

import graphconv
from graphconv.cache.disk import get_user_directory
from graphconv.planning.planner import PLANNER
from tests.support import backends
from tests.support.candidates import get_engine_path, pin_candidate, plan_each_engine_path
from tests.support.cases import Case, Example
from tests.support.layers import DEPTHWISE, FUSED
from tests.support.layouts import CHANNELS_LAST, Layout

pytestmark = backends.run_on("cupy")

DENSE = FUSED.with_changes(x=(3, 16, 13, 11), w=(24, 16, 3, 3))
# The first candidate whose name matches the pattern runs.
SAMPLES = {
    "^cudnn:": DENSE,
    "^triton:gemm": DENSE,
    "^triton:boxed": DENSE,
    "^triton:boxed-wgrad": Case(
        DENSE.x, (24, 16, 1, 1), "wgrad", dtype="float16", layout=CHANNELS_LAST
    ),
    "^triton:grouped": DENSE.with_changes(w=(16, 4, 3, 3), groups=4, residual=False),
    "^triton:depthwise": DEPTHWISE.with_changes(x=DENSE.x),
    "^triton:depthwise-wgrad": Case(
        DENSE.x, (16, 1, 3, 3), "wgrad", groups=16, layout=Layout("last")
    ),
    "diagonal/": Case(DENSE.x, (16, 4, 3, 3), "wgrad", groups=4, layout=Layout("last")),
    "swap/": Case(DENSE.x, (24, 16, 3, 3), "wgrad", layout=CHANNELS_LAST),
    "phases/": DENSE.with_changes(kind="dgrad", stride=2),
    "^triton:direct": DENSE.with_changes(kind="dgrad", stride=2),
    "split/": DENSE.with_changes(activation="relu6"),
    "repack-float32/": DENSE.with_changes(activation="hardswish"),
    "repack/": DENSE.with_changes(layouts={"x": Layout("last", stepped=1, shift=1)}),
}


@pytest.mark.parametrize("pattern", SAMPLES)
def test_sample_matches_the_reference(backend, pattern):
    example = Example(SAMPLES[pattern], backend)
    names = [name for name in example.list_candidate_names() if re.search(pattern, name)]

    plan = next(filter(None, (pin_candidate(example, name) for name in names)), None)

    assert plan, f"none of {names} runs, among {example.list_candidate_names()}"
    example.run_and_verify(plan=plan)


def test_reloaded_cudnn_plan_matches_the_reference_without_compiling(backend):
    example = Example(DENSE.with_changes(alpha=0.5, beta=2.0, activation="silu"), backend)
    plan = plan_each_engine_path(example, lambda path: path == "cudnn", max_attempts=6)["cudnn"]
    ((key, code),) = plan.selection.program.export_code().items()
    get_user_directory().add_code(key, code)
    graphconv.clear_cache()

    example.run_and_verify(plan=pin_candidate(example, plan.name))

    assert graphconv.cache_info().compilations == 0


def test_chunk_rewrite_matches_the_reference(backend, monkeypatch):
    from graphconv.engines.cudnn.engine import CudnnEngine
    from graphconv.engines.rewrites import ChunkRewrite, UnfusedEpilogueRewrite

    # Only very large problems are chunked by default, so lower the limit to one image.
    engine = ChunkRewrite(UnfusedEpilogueRewrite(CudnnEngine()), max_chunk_bytes=8000)
    monkeypatch.setattr(PLANNER, "_list_engines", lambda problem, target: [engine])
    example = Example(DENSE, backend)

    example.run_and_verify()

    assert example.make_plan().name.startswith("pieces/")


def test_samples_cover_every_listed_engine_and_rewrite(backend):
    names = [
        name for case in SAMPLES.values() for name in Example(case, backend).list_candidate_names()
    ]
    parts = {part for name in names for part in get_engine_path(name).split("/")}
    assert parts == {pattern.strip("^:/") for pattern in SAMPLES}
