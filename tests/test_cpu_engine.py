"""The CPU engine's blocking and memory use, and the host epilogue."""

import itertools
import math
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphconv.engines.cpu import CpuEngine, blocks, kernel, program, threads
from graphconv.engines.cpu.banded import BandedKernel
from graphconv.engines.cpu.correlation import iter_correlations
from graphconv.engines.cpu.engine import KERNEL_FACTORIES
from graphconv.engines.cpu.matmul import ShiftedMatmulKernel
from graphconv.engines.cpu.program import BlockedProgram
from graphconv.engines.cpu.rows import RowKernel
from graphconv.engines.host_epilogue import erf, round_to_dtype, run_epilogue
from graphconv.graph import ConvDesc, ConvKind, DType, GraphBuilder, TensorDesc
from graphconv.graph.activations import ACTIVATIONS

for_each_kind = pytest.mark.parametrize("kind", ConvKind)
for_each_family = pytest.mark.parametrize("family", KERNEL_FACTORIES)

LAYERS = {
    "dense": ((2, 17, 7, 6), (5, 17, 3, 2), ConvDesc(padding=1)),
    "pointwise": ((3, 4, 5, 5), (6, 4, 1, 1), ConvDesc(stride=2)),
    "depthwise": ((2, 3, 12, 9), (6, 1, 3, 3), ConvDesc(padding=1, groups=3, flip=True)),
    "dilated": ((2, 4, 23), (6, 2, 4), ConvDesc(4, [(9, 2)], 6, groups=2, flip=True)),
    "volume": ((1, 2, 5, 4, 6), (3, 2, 2, 3, 2), ConvDesc((1, 2, 3), 1, (2, 1, 1))),
    "filter wider than input": ((2, 2, 3), (2, 2, 8), ConvDesc(padding=5)),
}


def describe_array(array):
    return TensorDesc(array.shape, array.dtype, [step // array.itemsize for step in array.strides])


def make_integers(shape, dtype=np.float32, channels_last=False):
    """Return small integers, whose sums are exact in any order."""
    values = np.random.default_rng(shape).integers(-4, 5, shape, np.int8).astype(dtype)
    return np.moveaxis(np.moveaxis(values, 1, -1).copy(), -1, 1) if channels_last else values


def make_normal(shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def create_builder(kind, x_shape, w_shape, conv, make_array=make_integers):
    """Return a builder with a convolution of `kind`, and the two operands."""
    x, w = make_array(x_shape), make_array(w_shape)
    forward = GraphBuilder().conv(describe_array(x), describe_array(w), conv)
    if kind is ConvKind.FORWARD:
        return forward, [x, w]
    dy = make_array(forward.shape)
    if kind is ConvKind.DGRAD:
        return GraphBuilder().dgrad(describe_array(dy), describe_array(w), x_shape, conv), [dy, w]
    return GraphBuilder().wgrad(describe_array(x), describe_array(dy), w_shape, conv), [x, dy]


def allocate_output(problem):
    output = problem.output
    dense = np.full(output.permuted(output.order).shape, 99, output.dtype.numpy)
    return dense.transpose(np.argsort(output.order))


def run_program(blocked_program, inputs, out):
    blocked_program.run([array.ctypes.data for array in (*inputs, out)] + [0], [], 0)
    return out


def compute_output(problem, inputs, make_kernel):
    return run_program(BlockedProgram(problem, make_kernel), inputs, allocate_output(problem))


def compute_reference(problem, a, b):
    """Compute the convolution in float64, one output position and one tap at a time."""
    result = np.zeros(problem.output.shape)
    a, b = a.astype(np.float64), b.astype(np.float64)
    x, w, y = {
        ConvKind.FORWARD: (a, b, result),
        ConvKind.DGRAD: (result, b, a),
        ConvKind.WGRAD: (a, result, b),
    }[problem.kind]
    if problem.flip:
        w = np.flip(w, range(2, w.ndim))
    for output, tap in itertools.product(np.ndindex(y.shape[2:]), np.ndindex(w.shape[2:])):
        position = np.multiply(output, problem.stride) + np.multiply(tap, problem.dilation)
        position -= problem.padding
        if (position < 0).any() or (position >= x.shape[2:]).any():
            continue
        for xs, ws, ys in zip(
            np.split(x[..., *position], problem.groups, axis=1),
            np.split(w[..., *tap], problem.groups),
            np.split(y[..., *output], problem.groups, axis=1),
            strict=True,
        ):
            if problem.kind is ConvKind.FORWARD:
                ys += xs @ ws.T
            elif problem.kind is ConvKind.DGRAD:
                xs += ys @ ws
            else:
                ws += ys.T @ xs
    return result


@pytest.fixture(params=[16, 150, None], ids=["tiny blocks", "small blocks", "one block"])
def block_size(request, monkeypatch):
    if size := request.param:
        monkeypatch.setattr(blocks, "CACHE_ELEMENTS", size)
        monkeypatch.setattr(blocks, "MAX_COPY_ELEMENTS", 4 * size)
        monkeypatch.setattr(kernel, "_MAX_FLOAT_K", size // 2)
        monkeypatch.setattr(program, "_MAX_CACHED_KERNELS", 2)


@for_each_kind
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("channels_last", [False, True])
def test_result_matches_reference_for_any_block_size(block_size, kind, layer, channels_last):
    make_array = partial(make_integers, channels_last=channels_last)
    builder, inputs = create_builder(kind, *LAYERS[layer], make_array)
    problem = builder.build().problem
    expected = compute_reference(problem, *inputs)

    for make_kernel in KERNEL_FACTORIES.values():
        np.testing.assert_array_equal(compute_output(problem, inputs, make_kernel), expected)


@for_each_kind
@pytest.mark.parametrize("axis_count", [1, 2])
def test_shifted_matmul_matches_reference_for_any_block_size(block_size, kind, axis_count):
    builder, inputs = create_builder(kind, *LAYERS["depthwise"])
    problem = builder.build().problem

    result = compute_output(problem, inputs, partial(ShiftedMatmulKernel, axis_count=axis_count))

    np.testing.assert_array_equal(result, compute_reference(problem, *inputs))


SPECIALIZED_CASES = [
    (RowKernel, (3, 4, 9, 26), (6, 2, 3, 3), ConvDesc(padding=1, groups=2)),
    (RowKernel, (2, 2, 17, 50), (2, 1, 5, 2), ConvDesc(2, [(3, 1), (0, 4)], (1, 3), 2, flip=True)),
    (RowKernel, (1, 3, 6, 5, 7), (2, 3, 3, 2, 2), ConvDesc(padding=1, flip=True)),
    (BandedKernel, (8, 2, 75), (3, 2, 17), ConvDesc(padding=8)),
    (BandedKernel, (8, 2, 150), (2, 1, 33), ConvDesc(2, [(40, 3)], groups=2, flip=True)),
    (BandedKernel, (4, 1, 4, 49), (1, 1, 2, 16), ConvDesc(padding=1, dilation=(2, 1))),
]


@pytest.mark.parametrize("kind", [ConvKind.FORWARD, ConvKind.DGRAD])
@pytest.mark.parametrize(("kernel_class", "x_shape", "w_shape", "conv"), SPECIALIZED_CASES)
@pytest.mark.parametrize("injected_value", [1, np.nan, np.inf])
def test_row_and_banded_kernels_match_reference_with_nonfinite_input(
    block_size, kind, kernel_class, x_shape, w_shape, conv, injected_value
):
    builder, inputs = create_builder(kind, x_shape, w_shape, conv)
    inputs[0].flat[inputs[0].size // 3] = injected_value
    problem = builder.build().problem
    with np.errstate(invalid="ignore"):
        expected = compute_reference(problem, *inputs)

    assert any(map(kernel_class.is_suitable, iter_correlations(problem)))
    np.testing.assert_array_equal(
        compute_output(problem, inputs, KERNEL_FACTORIES["matmul"]), expected
    )


@given(st.data())
@settings(max_examples=60, derandomize=True, deadline=None)
def test_matmul_matches_direct_for_small_groups_and_long_filters(data):
    def draw_choice(*choices):
        return data.draw(st.sampled_from(choices))

    groups, taps = draw_choice(1, 3), (draw_choice(1, 2, 3), draw_choice(1, 3, 16, 35))
    x_shape = (
        draw_choice(1, 4),
        groups * draw_choice(1, 2),
        draw_choice(5, 8),
        draw_choice(70, 71, 97),
    )
    window = [
        (draw_choice(1, 2), (draw_choice(0, 1, 4), draw_choice(0, 2)), draw_choice(1, 1, 2))
        for _ in taps
    ]
    conv = ConvDesc(*zip(*window, strict=True), groups, draw_choice(False, True))
    w_shape = (groups * draw_choice(1, 2), x_shape[1] // groups, *taps)
    make_array = partial(make_integers, channels_last=draw_choice(False, True))
    builder, inputs = create_builder(draw_choice(*ConvKind), x_shape, w_shape, conv, make_array)
    problem = builder.build().problem

    expected = compute_output(problem, inputs, KERNEL_FACTORIES["direct"])
    np.testing.assert_array_equal(
        compute_output(problem, inputs, KERNEL_FACTORIES["matmul"]), expected
    )


@for_each_kind
@for_each_family
def test_output_that_aliases_residual_matches_reference(block_size, kind, family):
    builder, inputs = create_builder(kind, (2, 4, 9), (6, 2, 2), ConvDesc(stride=3, groups=2))
    bias, out = make_integers(builder.shape[1:2]), make_integers(builder.shape)
    builder.bias(describe_array(bias)).add(describe_array(out)).apply("relu")
    problem = builder.build(out=describe_array(out)).problem
    expected = np.maximum(compute_reference(problem, *inputs) + bias[:, None] + out, 0)

    run_program(BlockedProgram(problem, KERNEL_FACTORIES[family]), [*inputs, bias, out], out)

    np.testing.assert_array_equal(out, expected)


@for_each_kind
@for_each_family
def test_nan_reaches_only_the_outputs_that_depend_on_it(kind, family):
    builder, inputs = create_builder(
        kind, (2, 4, 9, 9), (4, 2, 3, 3), ConvDesc((1, 2), 1, 2, groups=2)
    )
    inputs[0][1, 2, 0, 3] = np.nan
    problem = builder.build().problem
    expected = compute_reference(problem, *inputs)

    assert np.isnan(expected).any()
    np.testing.assert_array_equal(
        compute_output(problem, inputs, KERNEL_FACTORIES[family]), expected
    )


@for_each_family
def test_wgrad_of_an_empty_batch_is_zero(family):
    builder, inputs = create_builder(ConvKind.WGRAD, (0, 2, 5, 5), (4, 2, 3, 3), ConvDesc())

    assert not compute_output(builder.build().problem, inputs, KERNEL_FACTORIES[family]).any()


@for_each_family
@pytest.mark.parametrize("reduction_size", [1024, 1025, 100_001])
def test_int8_accumulation_is_exact_beyond_float32_precision(family, reduction_size):
    x = np.full((1, reduction_size, 1), -128, np.int8)
    x[0, 0] = 127
    problem = GraphBuilder().conv(describe_array(x), describe_array(x)).build().problem

    assert (
        compute_output(problem, [x, x], KERNEL_FACTORIES[family]).item()
        == (reduction_size - 1) * 128**2 + 127**2
    )


@for_each_family
def test_large_reduction_is_within_float32_bound(family):
    def make_positive(shape):
        return np.random.default_rng(shape).random(shape, np.float32)

    builder, (x, dy) = create_builder(
        ConvKind.WGRAD, (2, 2, 1 << 20), (2, 1, 1), ConvDesc(groups=2), make_positive
    )

    result = compute_output(builder.build().problem, [x, dy], KERNEL_FACTORIES[family])

    expected = np.sum(x * dy, axis=(0, 2), dtype=np.float64)
    np.testing.assert_allclose(result.ravel(), expected, rtol=1e-5)


@for_each_kind
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "conv"),
    [
        pytest.param((1, 1, 1000, 1000), (1, 1, 3, 3), ConvDesc(padding=1), id="image"),
        pytest.param((1, 1, 1_000_000), (1, 1, 3), ConvDesc(padding=1), id="row"),
        pytest.param((1, 1, 1_000_000), (1, 1, 40), ConvDesc(), id="long filter"),
        pytest.param((1, 1500, 600), (1500, 1, 40), ConvDesc(groups=1500), id="long filters"),
        pytest.param((1, 1, 1024 * 600), (2, 1, 1024 * 16), ConvDesc(1024), id="long stride"),
        pytest.param((20_000, 2, 5, 5), (2, 1, 3, 3), ConvDesc(groups=2), id="batch"),
        pytest.param((1, 330, 3, 3), (330, 330, 3, 3), ConvDesc(), id="filters"),
        pytest.param((1, 1, 1_000_000), (1, 1, 3), ConvDesc(dilation=499_000), id="dilation"),
    ],
)
def test_peak_memory_is_bounded_by_block_size(monkeypatch, kind, x_shape, w_shape, conv):
    monkeypatch.setattr(blocks, "CACHE_ELEMENTS", 1 << 14)
    monkeypatch.setattr(blocks, "MAX_COPY_ELEMENTS", 1 << 16)
    monkeypatch.setattr(threads, "get_thread_count", lambda: 1)  # Each thread allocates a block.
    builder, inputs = create_builder(kind, x_shape, w_shape, conv, partial(np.ones, dtype=np.int8))
    problem = builder.build().problem
    out = allocate_output(problem)

    for candidate in CpuEngine().iter_candidates(problem, None):
        blocked_program = candidate.build()
        tracemalloc.start()
        try:
            run_program(blocked_program, inputs, out)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak < 2 << 20  # A float32 copy of the largest tensor is twice that size.


@for_each_kind
@pytest.mark.parametrize("dilation", [(100_000, 1), (1, 100_000)])
def test_large_dilation_keeps_blocks_large(kind, dilation):
    def make_broadcast_zeros(shape):
        return np.broadcast_to(np.float32(0), shape)

    x_shape = (1, 1, *(3 * step + 50 for step in dilation))
    builder, _ = create_builder(
        kind, x_shape, (1, 1, 3, 3), ConvDesc(dilation=dilation), make_broadcast_zeros
    )
    (correlation,) = iter_correlations(builder.build().problem)

    for make_kernel in KERNEL_FACTORIES.values():
        block = make_kernel(correlation).block
        assert math.prod(block.output_shape + block.reduction_shape) > 1000


@for_each_family
def test_concurrent_runs_of_one_program_are_bitwise_identical(family):
    builder, inputs = create_builder(
        ConvKind.FORWARD, (2, 8, 20, 20), (8, 4, 3, 3), ConvDesc(groups=2), make_normal
    )
    problem = builder.build().problem
    blocked_program = BlockedProgram(problem, KERNEL_FACTORIES[family])

    with ThreadPoolExecutor(4) as pool:
        results = pool.map(
            partial(run_program, blocked_program, inputs),
            [allocate_output(problem) for _ in range(32)],
        )

    assert len({result.tobytes() for result in results}) == 1


@for_each_family
def test_result_is_bitwise_identical_for_any_thread_count(monkeypatch, family):
    monkeypatch.setattr(blocks, "CACHE_ELEMENTS", 1 << 10)
    builder, inputs = create_builder(
        ConvKind.FORWARD, (2, 8, 40, 40), (8, 2, 3, 3), ConvDesc(groups=4), make_normal
    )
    results = set()
    for thread_count in (1, 2, 8):
        monkeypatch.setattr(threads, "get_thread_count", partial(int, thread_count))
        results.add(
            compute_output(builder.build().problem, inputs, KERNEL_FACTORIES[family]).tobytes()
        )

    assert len(results) == 1


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 5e-7), (np.float64, 1e-15)])
def test_erf_is_accurate(dtype, tolerance):
    x = np.concatenate([np.linspace(-7, 7, 50_001), np.logspace(-30, 30, 200)]).astype(dtype)

    assert erf(x).dtype == dtype
    np.testing.assert_allclose(erf(x), [math.erf(point) for point in x], rtol=tolerance)
    np.testing.assert_array_equal(erf(np.array([np.nan, np.inf, -np.inf], dtype)), [np.nan, 1, -1])


@pytest.mark.parametrize("source_dtype", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", [DType.INT8, DType.INT32])
def test_integers_round_ties_away_from_zero_and_saturate(source_dtype, dtype):
    almost_half = np.nextafter(source_dtype(0.5), source_dtype(0))
    value = np.array(
        [almost_half, -almost_half, 0.5, -0.5, 2.5, np.nan, -1e30, np.inf], source_dtype
    )

    rounded = round_to_dtype(value, dtype)

    assert rounded.dtype == dtype.numpy
    assert rounded.tolist() == [0, 0, 1, -1, 3, 0, *dtype.limits]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_epilogue_preserves_nan_and_dtype_without_warnings(activation, dtype):
    value = np.array([[[np.nan, np.inf, -np.inf, 1e30, -1e30, -1, 1]]], dtype)
    builder = GraphBuilder().conv(describe_array(value), TensorDesc((1, 1, 1), dtype))
    problem = builder.apply(activation).cast("float16").build(dtype).problem

    result = run_epilogue(problem, value, [], [])

    assert result.dtype == dtype
    assert np.isnan(result.flat[0])
    assert result.flat[-2] < result.flat[-1] == np.float16(result.flat[-1])
