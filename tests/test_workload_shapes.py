"""Sizes and ranges of sizes for the tensors of ONNX models."""

import re

import numpy as np
import pytest

import graphconv
from graphconv import InvalidTypeError, InvalidValueError, NoPlanError, Options
from graphconv.workloads import read
from tests.support.cli import run_cli

onnx = pytest.importorskip("onnx")

CONV = "y = Conv(x, w)"
# As in a speech synthesizer: an encoder, predicted durations, an alignment, and a decoder.
SPEECH = """
    text = Conv<pads=[1,1]>(x, w) total = ReduceSum<keepdims=0>(text) count = Cast<to=7>(total)
    zero = Constant<value_int=0>() one = Constant<value_int=1>() frames = Range(zero, count, one)
    frames_shape = Shape(frames) length = Shape<start=2>(text)
    size = Concat<axis=0>(length, frames_shape) alignment = ConstantOfShape(size)
    aligned = MatMul(text, alignment) up = ConvTranspose<strides=[2]>(aligned, w)
    y = Conv<dilations=[2], pads=[2,2]>(up, w)
"""


@pytest.fixture
def save_model(tmp_path):
    def save(body, inputs="float[1,4,length] x", kernel=(3,)):
        header = '<ir_version: 9, opset_import: ["": 20, "custom": 1]>'
        output = f"float[{','.join('?' * (2 + len(kernel)))}] y"
        model = onnx.parser.parse_model(f"{header} net ({inputs}) => ({output}) {{ {body} }}")
        weights = np.ones((4, 4, *kernel), np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
        onnx.save(model, tmp_path / "net.onnx")
        return tmp_path / "net.onnx"

    return save


def read_input_shapes(path, **keywords):
    return [workload.problem.a.shape for workload in read(path, **keywords)]


@pytest.mark.parametrize(
    ("shape", "lengths"),
    [
        ("1x4x30", [30]),
        ("1x4x5..8", [5, 6, 7, 8]),
        ("1x4x8..30:8,9,16", [8, 9, 16, 24]),
        ((1, 4, range(5, 8)), [5, 6, 7]),
    ],
)
def test_each_size_yields_one_problem(save_model, shape, lengths):
    assert read_input_shapes(save_model(CONV), shapes={"x": shape}) == [(1, 4, n) for n in lengths]


def test_range_equals_the_union_of_its_sizes(save_model):
    path = save_model("""
        a = Conv<auto_pad="SAME_UPPER", strides=[2]>(x, w) size = Shape(a) r = Relu(a)
        noise = ConstantOfShape(size) b = Conv<pads=[1,1]>(r, w) s = Add(b, noise)
        y = Conv<auto_pad="SAME_UPPER", strides=[3]>(s, w)
    """)
    expected = {w.problem for n in range(1, 14) for w in read(path, shapes={"x": (1, 4, n)})}
    actual = [workload.problem for workload in read(path, shapes={"x": "1x4x1..13"})]
    assert (set(actual), len(actual)) == (expected, len(expected))


def test_equal_layers_are_merged_and_counted(save_model):
    path = save_model("a = Conv<pads=[1,1]>(x, w) y = Conv<pads=[1,1]>(a, w)")
    workloads = read(path, shapes={"x": "1x4x5..6"})
    assert [(workload.name, workload.count) for workload in workloads] == [("net:a", 2)] * 2


def test_ranges_that_affect_one_layer_are_combined(save_model):
    path = save_model(CONV, "float[n,4,h,w] x", kernel=(3, 3))
    assert read_input_shapes(path, shapes={"x": "1,2x4x3..5x3..5"}) == [
        (n, 4, h, w) for n in (1, 2) for h in (3, 4, 5) for w in (3, 4, 5)
    ]


@pytest.mark.parametrize("shapes", [{"x": "1x4x5..7"}, {"x": "1x4x5..7", "mask": "1x4x5..7"}])
def test_axes_with_the_same_name_vary_together(save_model, shapes):
    path = save_model("m = Mul(x, mask) y = Conv(m, w)", "float[1,4,t] x, float[n,4,t] mask")
    assert read_input_shapes(path, shapes=shapes) == [(1, 4, 5), (1, 4, 6), (1, 4, 7)]


def test_branch_that_depends_on_the_size_is_selected_for_each_size(save_model):
    path = save_model("""
        size = Size(x) limit = Constant<value_int=24>() is_short = Less(size, limit)
        chosen = If(is_short) <
            then_branch = first () => (float[?,?,?] a) { a = Concat<axis=2>(x, x) },
            else_branch = second () => (float[?,?,?] b) { b = Neg(x) }>
        y = Conv(chosen, w)
    """)
    assert [shape[2] for shape in read_input_shapes(path, shapes={"x": "1x4x4..7"})] == [
        6,
        7,
        8,
        10,
    ]


def test_dynamic_axes_are_named_once_with_the_flag(save_model):
    code, _, err = run_cli("warm", save_model(SPEECH), "--dry-run")
    assert code == 2
    assert err.count("'length'") == len(err.splitlines()) == 1
    assert err.endswith("--shape x=1x4xMIN..MAX\n")


def test_data_dependent_size_error_names_the_tensor_to_specify(save_model):
    with pytest.raises(InvalidValueError, match=r"Range node .* --shape frames=MIN\.\.MAX$"):
        read(save_model(SPEECH), shapes={"x": "1x4x9"})


def test_independent_ranges_are_not_combined(save_model):
    # The 40,000 combinations would exceed the limit.
    workloads = read(save_model(SPEECH), shapes={"x": "1x4x1..200", "frames": "1..200"})
    assert [(workload.name, workload.problem.a.shape[2]) for workload in workloads] == [
        *(("net:text", n) for n in range(1, 201)),
        *(("net:up", n) for n in range(1, 201)),
        *(("net:y", 2 * n + 1) for n in range(1, 201)),
    ]


@pytest.mark.parametrize("operator", ["custom.Shrink", "Identity"])
def test_intermediate_tensor_can_be_named(save_model, operator):
    path = save_model(f"s = {operator}(x) y = Conv(s, w)")
    assert read_input_shapes(path, shapes={"s": "1x4x5..6"}) == [(1, 4, 5), (1, 4, 6)]


def test_stft_accepts_a_signal_of_rank_2(save_model):
    body = """
        step = Constant<value_int=2>() size = Constant<value_int=6>()
        spectrum = STFT<onesided=1>(x, step, , size) zero = Constant<value_int=0>()
        real = Gather<axis=3>(spectrum, zero) bins = Transpose<perm=[0,2,1]>(real) y = Conv(bins, w)
    """
    assert read_input_shapes(save_model(body, "float[1,n] x"), shapes={"x": "1x20"}) == [(1, 4, 8)]


def test_size_that_the_model_rejects_is_named(save_model):
    path = save_model("""
        down = Conv<strides=[2], pads=[1,1]>(x, w)
        up = ConvTranspose<strides=[2], pads=[1,1], output_padding=[1]>(down, w)
        joined = Mul(up, x) y = Conv(joined, w)
    """)
    with pytest.raises(InvalidValueError, match="length=9: node joined rejects its inputs"):
        read(path, shapes={"x": "1x4x8..12"})
    assert len(read(path, shapes={"x": "1x4x8..12:2"})) == 9


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["1x4x9"], "use NAME=DIMS"),
        (["x=1x4x9", "x=1x4x8"], "names x twice"),
        (["x=1x4x9..5"], "axis 2 of x is '9..5'"),
        (["x=1x4x5..9:0"], "axis 2 of x is '5..9:0'"),
        (["x=1x4x"], "axis 2 of x is ''"),
        (["x=1x4x0..9"], "axis 2 of x is 0, but must be at least 1"),
        (["x=1x4x1..999999999999"], "more than 20000 sizes; narrow the ranges"),
        (["x=1x9"], "the rank and the fixed sizes of its declared shape, [1,4,length]"),
        (["x=1x5x9"], "the rank and the fixed sizes"),
        (["frame=9"], "did you mean 'frames'? the inputs are x"),
        (["x=1x4x9", "text=1x4x8"], "contradicts its inferred shape, 1x4x9"),
    ],
)
def test_invalid_shape_is_rejected(save_model, flags, message):
    code, out, err = run_cli("warm", save_model(SPEECH), *(f"--shape={flag}" for flag in flags))
    assert (code, out) == (2, "")
    assert message in err


@pytest.mark.parametrize("shapes", ["x=1x4x9", {"x": 9}, {"x": (1, 4, 9.5)}])
def test_shapes_of_the_wrong_type_are_rejected(save_model, shapes):
    with pytest.raises(InvalidTypeError, match=r"shapes must|of x must"):
        read(save_model(CONV), shapes=shapes)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("1x4x3..1002x3..1002", "about 1000000 problems .* the limit is 100000; narrow"),
        ("1x4x3..202x3..202", "40000 combinations of sizes, but the limit is 20000; narrow"),
    ],
)
def test_ranges_past_a_limit_are_rejected(save_model, shape, message):
    with pytest.raises(InvalidValueError, match=message):
        read(save_model(CONV, "float[1,4,h,w] x", kernel=(3, 3)), shapes={"x": shape})


def test_every_size_in_a_warmed_range_runs_from_the_cache(save_model):
    shapes = {"x": "1x4x5..12"}
    graphconv.warm(save_model(CONV), device="cpu", tune="heuristic", layout="NCW", shapes=shapes)
    graphconv.clear_cache()

    def convolve(length):
        x, w = np.ones((1, 4, length), np.float32), np.ones((4, 4, 3), np.float32)
        return graphconv.conv1d(x, w, options=Options(tune="cached"))

    for length in range(5, 13):
        np.testing.assert_array_equal(convolve(length), np.full((1, 4, length - 2), 12))
    info = graphconv.cache_info()
    assert (info.disk_hits, info.tunings, info.compilations) == (8, 0, 0)
    with pytest.raises(NoPlanError, match=re.escape("x.shape: (1, 4, 12) (here: (1, 4, 13))")):
        convolve(13)


@pytest.mark.parametrize("command", [["explain"], ["bench", "--no-pytorch"]])
def test_explain_and_bench_accept_a_shape(save_model, command):
    code, out, _ = run_cli(*command, save_model(CONV), "--shape", "x=1x4x37", "--device", "cpu")
    assert code == 0
    assert re.search(r"1x4x37|\(1, 4, 37\)", out)
