"""Descriptors and GraphBuilder: validation, immutability, serialization and pointwise chains."""

import dataclasses

import numpy as np
import pytest

import graphconv
from graphconv import (
    ConvDesc,
    GraphBuilder,
    InvalidTypeError,
    InvalidValueError,
    PointwiseDesc,
    TensorDesc,
)
from graphconv.graph.serialization import deserialize_problem, serialize_problem
from tests.support import backends
from tests.support.accuracy import assert_close
from tests.support.cases import Example
from tests.support.layers import FUSED, PLAIN
from tests.support.strategies import KINDS, cases, sample_cases

X, W = TensorDesc(PLAIN.x, "float32"), TensorDesc(PLAIN.w, "float32")


def make_conv_builder():
    return GraphBuilder().conv(X, W, ConvDesc(padding=1))


@pytest.mark.parametrize(
    ("first_value", "second_value"),
    [
        (X, TensorDesc(list(PLAIN.x), np.float32, (800, 100, 10, 1), alignment=256)),
        (ConvDesc(padding="valid"), ConvDesc(stride=[1], padding=[(0, 0)])),
        (PointwiseDesc("leaky_relu"), PointwiseDesc("leaky_relu", slope=0.01)),
        (make_conv_builder().build(), graphconv.conv_graph(X, W, padding=1, output_padding=(0, 0))),
        (
            make_conv_builder().apply("relu").build(),
            graphconv.conv_graph(X, W, padding=1, activation="relu"),
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_equivalent_arguments_create_equal_frozen_hashable_values(first_value, second_value):
    assert len({first_value, second_value}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(first_value, dataclasses.fields(first_value)[0].name, None)


def test_arrays_and_descriptors_produce_equal_graphs(backend):
    example = Example(FUSED, backend)
    graph = graphconv.conv_graph(**example.make_operands(), padding=1, activation="relu")

    assert graph == example.graph
    assert graph.names == ("x", "w", "bias", "residual")
    assert graphconv.plan(graph).selection.key.device.is_gpu == backend.is_gpu


@backends.on_each_device
def test_pointwise_chain_with_broadcast_operands_matches_reference(backend):
    example, rng = Example(PLAIN, backend), np.random.default_rng(0)
    tensors = [TensorDesc(shape, "float32") for shape in [(2, 8, 1, 1), (10, 1), (10,)]]
    gate, row_offsets, divisor = (rng.uniform(0.5, 2, t.shape).astype(np.float32) for t in tensors)
    builder = make_conv_builder().multiply(tensors[0]).apply("tanh").add(0.25)
    builder.add(tensors[1], scale=-0.5).clamp(-1, 0.5).divide(tensors[2])
    plan = graphconv.plan(builder.scale(3.0).build(), device=backend.device)

    result = plan(
        *example.make_operands().values(), *map(backend.from_numpy, (gate, row_offsets, divisor))
    )

    expected = (
        np.clip(np.tanh(example.expected * gate) + 0.25 - 0.5 * row_offsets, -1, 0.5) / divisor * 3
    )
    assert_close(backend.to_numpy(result), expected)


@backends.on_each_device
def test_integer_cast_rounds_ties_away_from_zero_and_saturates(backend):
    values = np.float32([-300, -2.5, -0.5, 0.49999997, 0.5, 1.5, 2.5, 127.5]).reshape(1, 1, -1)
    builder = GraphBuilder().conv(
        TensorDesc(values.shape, "float32"), TensorDesc([1] * 3, "float32")
    )
    # The division makes the cast an intermediate step, and preserves any off-by-one rounding error.
    plan = graphconv.plan(builder.cast("int8").divide(2.0).build(), device=backend.device)

    result = backend.to_numpy(
        plan(backend.from_numpy(values), backend.from_numpy(np.ones((1, 1, 1), np.float32)))
    )

    assert result.ravel().tolist() == [-64, -1.5, -0.5, 0, 0.5, 1, 1.5, 63.5]


@pytest.mark.parametrize("kind", KINDS)
def test_problem_serialization_round_trips(host_backend, kind):
    for case in sample_cases(cases(kind, 2, "float16"), 15, seed=0):
        problem = Example(case, host_backend).graph.problem
        assert deserialize_problem(serialize_problem(problem)) == problem, case


INVALID_CALLS = {
    "shape .* negative": lambda: TensorDesc((2, -1), "float32"),
    "strides .* one entry per axis": lambda: TensorDesc((2, 2), "float32", (1,)),
    "alignment is 3": lambda: TensorDesc((2,), "float32", alignment=3),
    "dtype complex64": lambda: TensorDesc((2,), "complex64"),
    "relu takes no parameters": lambda: PointwiseDesc("relu", slope=1),
    "slope of leaky_relu": lambda: PointwiseDesc("leaky_relu", slope=np.nan),
    "low=1.0 above high=0.0": lambda: make_conv_builder().clamp(1, 0),
    "start the graph": lambda: GraphBuilder().apply("relu"),
    "one convolution": lambda: make_conv_builder().conv(X, W),
    "x must be a TensorDesc": lambda: GraphBuilder().conv(np.ones(PLAIN.x), W),
    "conv must be a ConvDesc": lambda: GraphBuilder().conv(X, W, 2),
    "gate has shape .* does not broadcast": lambda: make_conv_builder().multiply(W, "gate"),
    "'x' is already in use": lambda: make_conv_builder().add(X, "x"),
    "'z' is already in use": lambda: make_conv_builder().add(X, "z", scale=2.0, scale_name="z"),
    "op is 'sub'": lambda: make_conv_builder().per_channel("sub", 1.0),
    "out must be a TensorDesc": lambda: make_conv_builder().build(out=np.ones(PLAIN.x)),
    "must be nonzero": lambda: make_conv_builder().divide(0),
    "output_padding is 1": lambda: GraphBuilder().conv_transpose(X, W, output_padding=1),
    "input_shape is": lambda: GraphBuilder().dgrad(X, W, (2, 8)),
    "graph must come from": lambda: graphconv.plan(make_conv_builder()),
    "device is 'tpu'": lambda: graphconv.plan(make_conv_builder().build(), device="tpu"),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_argument_raises_during_graph_construction(message):
    with pytest.raises((InvalidValueError, InvalidTypeError), match=message):
        INVALID_CALLS[message]()


def test_rejected_operation_leaves_builder_unchanged():
    builder = make_conv_builder()
    with pytest.raises(InvalidValueError, match="'x' is already in use"):
        builder.add(X, "z", scale=2.0, scale_name="x")
    assert builder.build() == make_conv_builder().build()
