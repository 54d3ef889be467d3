"""Tensors above 2**31 elements or bytes, generated on the device and verified by sampling."""

import tracemalloc

import numpy as np
import pytest

import graphconv
from graphconv import Options, TensorDesc
from graphconv.devices.base import PAGE_BYTES
from tests.support import backends, reference
from tests.support.accuracy import ERROR_BOUNDS, assert_close
from tests.support.cases import Case
from tests.support.failures import add_failure_note
from tests.support.layouts import CHANNELS_LAST

MANY_ELEMENTS = Case((1, 514, 2048, 2048), (1, 514, 3, 3), dtype="float16", padding=1)
MANY_BYTES = Case((1, 16, 124, 1282, 722), (16, 16, 1, 3, 3), dtype="bfloat16")
MANY_OUTPUTS = Case((65, 8, 512, 512), (128, 8, 1, 1), dtype="float16", activation="relu")
CASES = {
    "many elements": MANY_ELEMENTS,
    "many elements, channels last": MANY_ELEMENTS.with_changes(layout=CHANNELS_LAST),
    "many bytes": MANY_BYTES,
    "many bytes, channels last": MANY_BYTES.with_changes(layout=CHANNELS_LAST),
    "many outputs": MANY_OUTPUTS.with_changes(layout=CHANNELS_LAST),
    "relu without a bias": Case((256, 3, 224, 224), (32, 3, 5, 5), activation="relu"),
}


@pytest.fixture
def make_normal(backend):
    """A factory of seeded tensors on the device. Their memory is freed after the test."""
    torch = backend.module
    generator = torch.Generator(backend.device).manual_seed(0)

    def make_normal(shape, case, std=1.0):
        is_channels_last = case.layout == CHANNELS_LAST
        shape = (shape[0], *shape[2:], shape[1]) if is_channels_last else shape
        tensor = torch.empty(shape, dtype=getattr(torch, case.dtype), device=backend.device)
        tensor.normal_(std=std, generator=generator)
        return tensor.movedim(-1, 1) if is_channels_last else tensor

    yield make_normal
    torch.cuda.empty_cache()


def to_host(tensor):
    return tensor.double().cpu().numpy()


def compute_expected_pixel(case, x, w, image, position):
    """Return the channels of one output position, computed from the patch of x that they read."""
    slices, padding = [], []
    axes = zip(position, case.geometry.padding, case.w[2:], case.x[2:], strict=True)
    for index, (before, _), filter_size, size in axes:
        start = index - before
        slices.append(slice(max(start, 0), start + filter_size))
        padding.append((max(-start, 0), max(start + filter_size - size, 0)))
    patch = to_host(x[image, :, *slices])[None]
    accumulators = reference.forward(patch, w, case.geometry._replace(padding=tuple(padding)))
    return reference.ACTIVATIONS[case.activation or "identity"](accumulators.ravel())


@backends.run_on("torch_cpu", "torch_cuda", large=True)
@pytest.mark.parametrize("name", CASES)
def test_huge_output_is_correct_at_corners_and_random_positions(backend, make_normal, name):
    case = CASES[name]
    if not backend.is_gpu:  # A small case tests the sampling code itself without a GPU.
        case = case.with_changes(x=(min(case.x[0], 2), case.x[1], *(9,) * (len(case.x) - 2)))
    x, w = make_normal(case.x, case), make_normal(case.w, case, case.reduction_size**-0.5)
    convolve = getattr(graphconv, f"conv{x.ndim - 2}d")
    keywords = {"padding": case.padding, "activation": case.activation}

    y = convolve(x, w, **keywords)

    sizes = np.delete(case.y, 1)
    corners = [np.multiply(corner, sizes - 1) for corner in np.ndindex(*[2] * len(sizes))]
    random_positions = np.random.default_rng(0).integers(0, sizes, (200, len(sizes)))
    samples, weights = np.vstack([*corners, random_positions]).tolist(), to_host(w)
    actual = np.array([to_host(y[image, :, *position]) for image, *position in samples])
    expected = np.array(
        [compute_expected_pixel(case, x, weights, image, position) for image, *position in samples]
    )
    assert y.shape == case.y
    with add_failure_note(graphconv.plan(graphconv.conv_graph(x, w, **keywords)).explain()):
        assert_close(actual, expected, ERROR_BOUNDS[case.dtype])


def make_huge_graph():
    """Return a graph with 8 GiB of operands."""
    x = TensorDesc((128, 512, 512, 64), "float16")
    return graphconv.conv_graph(x, TensorDesc((64, 1, 1, 64), "float16"), data_format="NHWC")


def test_cpu_validation_uses_a_fraction_of_the_problem_memory():
    tracemalloc.start()
    try:
        graphconv.plan(make_huge_graph(), device="cpu")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < make_huge_graph().problem.nbytes / 100


@backends.run_on("torch_cuda", large=True)
def test_gpu_validation_uses_a_fraction_of_the_problem_memory(backend, monkeypatch):
    from graphconv.devices import aliased_mapping

    # The driver reports only the memory of all processes together, so count the mapped pages.
    page_counts, map_aliased_range = [], aliased_mapping.map_aliased_range

    def count_pages(cleanup, ordinal, nbytes, ring_pages, private_pages):
        page_counts.append(ring_pages + len(private_pages))
        return map_aliased_range(cleanup, ordinal, nbytes, ring_pages, private_pages)

    monkeypatch.setattr(aliased_mapping, "map_aliased_range", count_pages)
    cuda, graph = backend.module.cuda, make_huge_graph()
    cuda.init()
    cuda.reset_peak_memory_stats()
    before = cuda.memory_allocated()

    graphconv.plan(graph, Options(workspace_limit=64 << 20), "cuda")

    used_bytes = cuda.max_memory_allocated() - before + sum(page_counts) * PAGE_BYTES
    assert used_bytes < graph.problem.nbytes / 8
