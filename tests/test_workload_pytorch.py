"""The PyTorch baseline of `graphconv bench` computes the same result as graphconv."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

import graphconv
from graphconv import TensorDesc
from graphconv.cache.keys import PlanKey
from graphconv.devices import CPU
from graphconv.graph.activations import ACTIVATIONS
from graphconv.workloads import read

torch = pytest.importorskip("torch")
pytorch = pytest.importorskip("graphconv.workloads.pytorch")

TINY_TABLE = Path(__file__).parent / "fixtures" / "workloads" / "tiny.csv"
X, W = TensorDesc((2, 4, 9, 8), "float32"), TensorDesc((6, 2, 3, 2), "float32")


def assert_same_result(problem):
    inputs = pytorch.make_inputs(problem, CPU)
    names = tuple(f"input{index}" for index in range(len(inputs)))
    graph = graphconv.Graph(problem, names, problem.inputs, problem.output, names, ())
    expected = graphconv.plan(graph, device="cpu")(*inputs)
    assert pytorch.has_equivalent(problem)
    torch.testing.assert_close(
        pytorch.bind_problem(problem, inputs)(), expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
def test_layer_baseline_matches_graphconv(layout):
    for workload in read(TINY_TABLE, batch=2, dtype="float32", layout=layout):
        assert_same_result(workload.problem)


@pytest.mark.parametrize("mode", ["conv", "trans"])
def test_gradient_baseline_matches_graphconv(tmp_path, mode):
    path = tmp_path / "passes.txt"
    path.write_text(f"conv -n 2 -c 4 -k 6 -g 2 -H 10 -W 9 -u 2 -v 3 -p 1 -j 2 -Y 1 -m {mode}")
    for workload in read(path):
        assert_same_result(workload.problem)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_baseline_matches_graphconv(activation):
    assert_same_result(graphconv.conv_graph(X, W, groups=2, activation=activation).problem)


def test_bias_after_activation_is_not_fused_into_convolution():
    builder = graphconv.GraphBuilder().conv(X, W, graphconv.ConvDesc(groups=2)).apply("relu")
    assert_same_result(builder.bias(TensorDesc((6,), "float32")).build().problem)


@pytest.mark.parametrize(
    ("dtype", "keywords"),
    [("int8", {}), ("float32", {"flip": True}), ("float32", {"padding": [(0, 1), (0, 0)]})],
)
def test_unsupported_problem_has_no_pytorch_equivalent(dtype, keywords):
    x, w = (replace(tensor, dtype=dtype) for tensor in (X, W))
    assert not pytorch.has_equivalent(graphconv.conv_graph(x, w, groups=2, **keywords).problem)


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_timing_works_with_fp32_precision_and_restores_it(request, precision):
    cudnn = torch.backends.cudnn
    request.addfinalizer(partial(setattr, cudnn.conv, "fp32_precision", cudnn.conv.fp32_precision))
    cudnn.conv.fp32_precision = precision
    problem = graphconv.conv_graph(X, W, groups=2).problem

    assert pytorch.time_pytorch(PlanKey.from_options(problem, CPU, graphconv.Options())) > 0
    assert (cudnn.conv.fp32_precision, cudnn.benchmark) == (precision, False)
