"""Shapes, layouts and values that have broken other libraries."""

import numpy as np
import pytest

import graphconv
from graphconv import InvalidValueError, Options
from tests.support import backends
from tests.support.accuracy import assert_close
from tests.support.candidates import check_every_engine_path, plan_each_engine_path
from tests.support.cases import Case, Example
from tests.support.failures import check_each
from tests.support.layers import DEPTHWISE, FUSED, PLAIN
from tests.support.layouts import CHANNELS_LAST, Layout
from tests.support.strategies import FLOAT_DTYPES, KINDS, NAMED_ACTIVATIONS

pytestmark = backends.on_each_device

WIDE_FILTER = Case(
    (44, 768, 1, 49), (768, 48, 1, 128), "wgrad", "float16", padding=(0, 64), groups=16
)
LARGE_K = Case((1024, 32, 33, 33), (48, 32, 5, 5), "wgrad", "bfloat16", stride=2, padding=1)
LARGE_BATCH = Case((16385, 384, 1), (384, 384, 1))
CAUSAL = Case(
    (2, 64, 32), (64, 1, 4), dtype="float16", padding=((3, 0),), groups=64, layout=CHANNELS_LAST
)
CASES = {
    "filter wider than the input": WIDE_FILTER,
    "batch innermost": WIDE_FILTER.with_changes(layout=Layout((1, 2, 3, 0))),
    "relu without a bias": Case((2, 3, 224, 224), (32, 3, 5, 5), activation="relu"),
    "asymmetric padding": Case(
        (1, 32, 416, 416), (64, 32, 3, 3), stride=2, padding=((1, 0), (1, 0))
    ),
    "large K in bfloat16": LARGE_K.with_changes(layout=CHANNELS_LAST),
    "wgrad of a large batch": LARGE_BATCH.with_changes(kind="wgrad"),
    "dgrad of a large batch": LARGE_BATCH.with_changes(kind="dgrad"),
    "int8 to int32": Case(
        (4, 64, 28, 28),
        (64, 64, 3, 3),
        dtype="int8",
        out_dtype="int32",
        padding=1,
        layout=CHANNELS_LAST,
    ),
    "causal forward": CAUSAL,
    "causal dgrad": CAUSAL.with_changes(kind="dgrad"),
    "causal wgrad": CAUSAL.with_changes(kind="wgrad"),
}


@pytest.mark.parametrize("name", CASES)
def test_hard_case_is_correct_within_default_workspace_limit(backend, name):
    case = CASES[name]
    if not backend.is_gpu:
        case = case.with_changes(x=(case.x[0] // 32 + 1, *case.x[1:]))
    example = Example(case, backend)

    example.run_and_verify()

    assert example.make_plan().workspace_size <= 2**30 + 2 * example.graph.problem.nbytes


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_ambiguous_filter_strides_do_not_change_the_result(backend, dtype):
    case = Case((1, 2, 2, 2), (1, 2, 1, 1), dtype=dtype, stride=2)
    for layout in (Layout("first"), Layout("last")):
        example = Example(case.with_changes(layouts={"w": layout}), backend)
        example.values["x"][...] = np.arange(1, 9).reshape(case.x)
        example.values["w"][...] = np.arange(1, 3).reshape(case.w)
        assert example.run_and_verify().astype(float).item() == 11


@pytest.mark.parametrize("add_after_activation", [False, True])
def test_residual_and_out_may_be_channel_slices_of_one_array(backend, add_after_activation):
    case = Case((2, 256, 20, 20), (256, 256, 3, 3), padding=1, residual=True, activation="relu")
    example = Example(case.with_changes(add_after_activation=add_after_activation), backend)
    host_buffer = np.full((2, 768, 20, 20), 7, np.float32)
    host_buffer[:, 256:512] = example.values["residual"]
    buffer = backend.from_numpy(host_buffer)
    operands = example.make_operands() | {"residual": buffer[:, 256:512]}

    example.verify_result(example.call_function(operands))
    example.call_function(operands, out=buffer[:, 512:])

    assert_close(backend.to_numpy(buffer)[:, 512:], example.expected)
    np.testing.assert_array_equal(backend.to_numpy(buffer)[:, :512], host_buffer[:, :512])


@pytest.mark.parametrize("tune", ["heuristic", "quick"])
def test_residual_may_alias_x_or_out(backend, tune):
    options = Options(tune=tune)
    Example(FUSED.with_changes(out="residual"), backend).run_and_verify(options)

    graphconv.clear_cache(disk=True)
    example = Example(FUSED, backend)
    example.values["residual"] = example.values["x"]
    operands = example.make_operands()
    example.verify_result(example.call_function(operands, residual=operands["x"], options=options))
    assert backend.to_bytes(operands["x"]) == example.values["x"].tobytes()


def test_every_engine_path_is_correct_in_place(backend):
    check_every_engine_path(Example(FUSED.with_changes(out="residual"), backend))


@pytest.mark.parametrize("name", ["x", "residual"])
def test_out_that_overlaps_an_input_is_rejected(backend, name):
    example = Example(FUSED, backend)
    buffer = backend.from_numpy(CHANNELS_LAST.copy_array(np.ones((3, 16, 14, 14), np.float16)))
    with pytest.raises(InvalidValueError, match=f"out overlaps {name}"):
        example.call_function(**{name: buffer[:2], "out": buffer[1:]})
    assert (backend.to_numpy(buffer) == 1).all()


@pytest.mark.parametrize("name", ["x", "w", "bias", "residual", "out"])
def test_misaligned_operand_is_correct_after_aligned_call(backend, name):
    for shift in (0, 1, 3, 4):
        Example(
            FUSED.with_changes(out=CHANNELS_LAST, layouts={name: Layout("last", shift=shift)}),
            backend,
        ).run_and_verify()


@pytest.mark.parametrize("modifier", ["repeated", "reversed"])
@pytest.mark.parametrize("axis", [0, 1, 3])
def test_zero_and_negative_strides_are_supported(backend, modifier, axis):
    out = Layout("last", reversed=axis) if modifier == "reversed" else None
    Example(
        FUSED.with_changes(layout=Layout("last", **{modifier: axis}), out=out), backend
    ).run_and_verify()


@pytest.mark.parametrize("activation", NAMED_ACTIVATIONS)
@pytest.mark.parametrize("layer", [FUSED, DEPTHWISE], ids=["dense", "depthwise"])
def test_nan_and_infinity_propagate_only_to_dependent_outputs(backend, layer, activation):
    case = layer.with_changes(activation=activation)
    # The engine paths that support both layers are compiled for the dense one only.
    plans = plan_each_engine_path(
        Example(case, backend), lambda path: layer is FUSED or "depthwise" in path
    )
    indices = {"x": (1, 5, 6, 7), "bias": 3, "residual": (0, 9, 13, 0)}

    def check_plan(plan):
        for name, index in indices.items():
            for value in (np.nan, np.inf):
                example = Example(case, backend)
                example.values[name][index] = value
                example.run_and_verify(plan=plan)

    check_each([None, *plans.values()], check_plan)


@pytest.mark.parametrize("kind", ["dgrad", "wgrad"])
def test_wrong_dy_shape_raises_the_same_error_in_every_dtype(backend, kind):
    for dtype in FLOAT_DTYPES:
        example = Example(CAUSAL.with_changes(kind=kind, dtype=dtype), backend)
        with pytest.raises(InvalidValueError, match=r"dy has shape \(2, 64, 29\).*\(2, 64, 32\)"):
            example.call_function(dy=example.make_operands()["dy"][:, :, :29])


def test_layers_with_equal_shapes_and_different_parameters_are_correct(backend):
    scaled = FUSED.with_changes(alpha=0.5)
    quantized = FUSED.with_changes(dtype="int8", out_dtype="int8", bias="float32", residual=False)
    quantized = quantized.with_changes(alpha=1e-5)
    layers = [
        FUSED,
        scaled,
        scaled.with_changes(alpha=-2.0, beta=3.0),
        scaled.with_changes(alpha=1.0, beta=0.25),
        FUSED.with_changes(activation=("leaky_relu", {"slope": 0.1})),
        FUSED.with_changes(activation=("leaky_relu", {"slope": 0.5})),
        FUSED.with_changes(flip=True),
        FUSED.with_changes(padding=((2, 0), (0, 2))),
        FUSED.with_changes(layouts={"x": Layout("last", sliced=1)}),
        quantized.with_changes(out_scale=0.02),
        quantized.with_changes(out_scale=0.05),
    ]
    check_each(layers * 2, lambda case: Example(case, backend).run_and_verify())


@pytest.mark.parametrize("kind", KINDS)
def test_empty_batch_returns_empty_result_or_zero_gradient(backend, kind):
    case = PLAIN.with_changes(x=(0, 8, 10, 10), kind=kind)
    result = Example(case, backend).run_and_verify()
    assert result.shape == case.result_shape
    assert not result.any()


def test_filter_larger_than_padded_input_raises_with_both_sizes(backend):
    with pytest.raises(InvalidValueError, match=r"filter of w spans \(13, 13\).*\(12, 12\)"):
        Example(PLAIN, backend).call_function(dilation=6)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize(("layer", "value"), [(FUSED, 25), (DEPTHWISE, 100)])
def test_accumulator_is_scaled_before_conversion_to_output_dtype(backend, dtype, layer, value):
    case = layer.with_changes(dtype=dtype, padding=0, bias=False, residual=False, alpha=1e-3)
    example = Example(case.with_changes(out_scale=1.0) if dtype == "int8" else case, backend)
    example.values["x"][...] = example.values["w"][...] = value

    assert (example.run_and_verify() == 90).all()
    check_every_engine_path(example)
