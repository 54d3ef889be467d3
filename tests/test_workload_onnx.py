"""ONNX models produce the same problems as the equivalent fused calls."""

import numpy as np
import pytest

import graphconv
from graphconv import InvalidValueError, PointwiseDesc, TensorDesc
from graphconv.workloads import read

onnx = pytest.importorskip("onnx")

X, W, VECTOR = (TensorDesc(shape, "float32") for shape in [(2, 4, 8, 8), (4, 4, 3, 3), (4,)])
CONV = "c = Conv<pads=[1,1,1,1]>(x, w)"
SCALARS = {"zero": 0, "half": 0.5, "one": 1, "root": 2**0.5, "six": 6}


@pytest.fixture
def read_model(tmp_path):
    def save_and_read(
        body, x="2,4,8,8", outputs="float[?,?,?,?] y", opset=20, edit_model=None, **keywords
    ):
        header = f'<ir_version: 9, opset_import: ["": {opset}, "custom": 1]>'
        inputs = f"float[{x}] x, float[2,4,8,8] skip"
        model = onnx.parser.parse_model(f"{header} net ({inputs}) => ({outputs}) {{ {body} }}")
        constants = {
            "w": np.ones(W.shape),
            "b": np.ones(4),
            "column": np.ones((4, 1, 1)),
            **SCALARS,
        }
        for name, value in constants.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(value), name))
        if edit_model:
            edit_model(model)
        onnx.save(model, tmp_path / "net.onnx")
        return [w.problem for w in read(tmp_path / "net.onnx", layout="NCHW", **keywords)]

    return save_and_read


def make_problem(bias=None, **epilogue):
    return graphconv.conv_graph(X, W, bias, padding=1, **epilogue).problem


@pytest.mark.parametrize(
    ("nodes", "activation"),
    [
        ("y = Relu(c)", "relu"),
        ("y = Clip(c, zero, six)", "relu6"),
        ("top = Constant<value=float{6}>() y = Clip(c, zero, top)", "relu6"),
        ("top = Constant<value_float=6.0>() y = Clip(c, zero, top)", "relu6"),
        ("i = Constant<value_int=6>() top = CastLike(i, c) y = Clip(c, zero, top)", "relu6"),
        ("top = Mul(six, half) y = Clip(c, zero, top)", PointwiseDesc("clamp", low=0, high=3)),
        ("i = Cast<to=7>(half) low = Cast<to=1>(i) y = Clip(c, low)", "relu"),
        ("top = ReduceMax<keepdims=0>(skip) y = Clip(c, zero, top)", None),
        ("i = Identity(c) d = Dropout(i) y = Relu(d)", "relu"),
        ("y = custom.Relu(c)", None),
        ("d = Div(root, c) e = Erf(d) a = Add(e, one) m = Mul(c, a) y = Mul(m, half)", None),
        ("d = Div(c, root) e = Erf(d) a = Add(e, half) m = Mul(c, a) y = Mul(m, one)", None),
        ("d = Div(c, root) e = Erf(d) a = Add(e, one) m = Mul(half, a) y = Mul(c, m)", "gelu"),
        ("y = Clip(c, half)", PointwiseDesc("clamp", low=0.5)),
        ("y = LeakyRelu<alpha=0.2>(c)", PointwiseDesc("leaky_relu", slope=0.2)),
        ("y = Elu(c)", "elu"),
        ('y = Gelu<approximate="tanh">(c)', "gelu_tanh"),
        ("y = HardSigmoid<alpha=0.16666667>(c)", "hardsigmoid"),
        ("y = HardSigmoid(c)", None),
        ("s = Sigmoid(c) y = Mul(c, s)", "silu"),
        ("s = Sigmoid(c) y = Mul(s, skip)", "sigmoid"),
        ("s = HardSigmoid<alpha=0.16666667>(c) y = Mul(s, c)", "hardswish"),
        ("d = Div(c, root) e = Erf(d) a = Add(e, one) m = Mul(c, a) y = Mul(m, half)", "gelu"),
        ("d = Div(c, six) e = Erf(d) a = Add(e, one) m = Mul(c, a) y = Mul(m, half)", None),
        ("r = Relu(c) y = Concat<axis=0>(r, c)", None),
    ],
)
def test_only_supported_activation_patterns_are_fused(read_model, nodes, activation):
    assert read_model(f"{CONV} {nodes}") == [make_problem(activation=activation)]


def test_batch_norm_folds_into_a_bias_before_the_residual(read_model):
    nodes = "n = BatchNormalization(c, b, b, b, b) a = Add(skip, n) y = Relu(a)"
    assert read_model(f"{CONV} {nodes}") == [make_problem(VECTOR, residual=X, activation="relu")]


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (20, "n, mean, variance = BatchNormalization<training_mode=1>"),
        (20, "n = BatchNormalization<training_mode=1>"),
        (9, "n, mean, variance, saved_mean, saved_variance = BatchNormalization"),
        (7, "n = BatchNormalization<spatial=0>"),
    ],
)
def test_batch_norm_without_stored_channel_statistics_is_not_folded(read_model, opset, node):
    assert read_model(f"{CONV} {node}(c, b, b, b, b) y = Relu(n)", opset=opset) == [make_problem()]


def test_per_channel_add_is_bias_and_trailing_add_follows_activation(read_model):
    expected = make_problem(VECTOR, residual=X, activation="tanh", add_after_activation=True)
    assert read_model(f"{CONV} a = Add(c, column) t = Tanh(a) y = Add(t, skip)") == [expected]


def test_shared_add_is_fused_into_deeper_convolution(read_model):
    nodes = "r = Relu(x) m = Conv<pads=[1,1,1,1]>(r, w, b) y = Add(c, m)"
    assert read_model(f"{CONV} {nodes}") == [make_problem(), make_problem(VECTOR, residual=X)]


def test_graph_output_ends_the_epilogue(read_model):
    assert read_model(f"{CONV} y = Relu(c)", outputs="float[2,4,8,8] y, float[2,4,8,8] c") == [
        make_problem()
    ]


@pytest.mark.parametrize(
    ("node", "padding", "size"),
    [
        ("Conv<pads=[0,1,2,1]>", (0, 1), (8, 8)),
        ('Conv<auto_pad="SAME_UPPER", strides=[2,2]>', (0, 0), (4, 4)),
        ('Conv<auto_pad="SAME_LOWER", strides=[2,2]>', (1, 1), (4, 4)),
        ('Conv<auto_pad="VALID", dilations=[2,1]>', (0, 0), (4, 6)),
        ("ConvTranspose<strides=[2,2], output_padding=[1,0]>", (0, 0), (18, 17)),
        ('ConvTranspose<auto_pad="SAME_UPPER", strides=[2,2]>', (0, 0), (16, 16)),
        ("ConvTranspose<strides=[2,2], output_shape=[18,16]>", (0, 1), (18, 16)),
    ],
)
def test_padding_follows_onnx_specification(read_model, node, padding, size):
    (problem,) = read_model(f"y = {node}(x, w)")
    assert (problem.padding, problem.output.shape[2:]) == (padding, size)


def test_dynamic_batch_is_specialized_for_each_batch_size(read_model):
    problems = read_model("r = Relu(x) y = Conv(r, w)", x="N,4,8,8", batch=[3, 5])
    assert [problem.x.shape[0] for problem in problems] == [3, 5]


def test_pads_from_a_constant_subgraph_are_folded(read_model):
    nodes = """
        weights = Constant<value_ints=[8,3,3,3]>() filter = ConstantOfShape(weights)
        four = Constant<value_ints=[4]>() zeros = ConstantOfShape<value=int64[1]{0}>(four)
        ones = Constant<value_ints=[1,1,1,1]>() joined = Concat<axis=0>(zeros, ones)
        rows = Constant<value_ints=[4,2]>() pairs = Reshape(joined, rows)
        sides = Transpose(pairs) flat = Constant<value_ints=[-1]>() pads = Reshape(sides, flat)
        padded = Pad(x, pads) y = Conv(padded, filter)
    """
    (problem,) = read_model(nodes, x="1,3,16,16")
    assert problem.output.shape == (1, 8, 16, 16)


def test_sizes_computed_from_a_dynamic_batch_are_folded(read_model):
    nodes = """
        shape = Shape(x) scale = Constant<value_ints=[1,1,2,2]>() sizes = Div(shape, scale)
        resized = Resize(x, , , sizes) y = Conv(resized, w)
    """
    problems = read_model(nodes, x="N,4,8,8", batch=[3, 5])
    assert [problem.x.shape for problem in problems] == [(3, 4, 4, 4), (5, 4, 4, 4)]


def test_initializers_that_are_also_inputs_are_constants(read_model):
    def add_input(model):
        model.graph.input.append(onnx.helper.make_tensor_value_info("six", 1, []))

    nodes = "top = Abs(six) y = Clip(c, zero, top)"
    assert read_model(f"{CONV} {nodes}", edit_model=add_input) == [make_problem(activation="relu6")]


def make_shape_declaration(name, shape):
    return lambda model: model.graph.value_info.append(
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
    )


def test_stale_declared_shape_does_not_override_the_batch(read_model):
    stale = make_shape_declaration("r", [1, 4, 8, 8])
    (problem,) = read_model("r = Relu(x) y = Conv(r, w)", x="N,4,8,8", batch=3, edit_model=stale)
    assert problem.x.shape == (3, 4, 8, 8)


def test_custom_operator_requires_a_declared_shape(read_model):
    nodes = "s = custom.Shrink(x) r = Relu(s) y = Conv(r, w)"
    (problem,) = read_model(
        nodes, x="N,4,8,8", batch=3, edit_model=make_shape_declaration("s", ["N", 4, 5, 5])
    )
    assert problem.x.shape == (3, 4, 5, 5)
    with pytest.raises(InvalidValueError, match="the shape of r cannot be inferred"):
        read_model(nodes)


def test_shapes_are_inferred_through_control_flow(read_model):
    nodes = """
        total = ReduceSum<keepdims=0>(x) condition = Less(total, zero)
        chosen = If(condition) <
            then_branch = first () => (float[?,?,?,?] a) { a = Conv<pads=[1,1,1,1]>(x, w) },
            else_branch = second () => (float[?,?,?,?] n) { n = Neg(x) }>
        y = Conv<pads=[1,1,1,1]>(chosen, w)
    """
    warnings = []
    assert read_model(nodes, note=warnings.append) == [make_problem()]
    assert "skipping 1 Conv" in warnings[0]


def test_local_functions_are_inlined(read_model):
    def add_function(model):
        header = '<domain: "custom", opset_import: ["": 20]>'
        body = f"Block (x, w) => (y) {{ {CONV} y = Relu(c) }}"
        model.functions.append(onnx.parser.parse_function(f"{header} {body}"))

    assert read_model("y = custom.Block(x, w)", edit_model=add_function) == [
        make_problem(activation="relu")
    ]


def test_external_constants_are_read_and_external_weights_are_not_needed(read_model, tmp_path):
    def move_data_to_external_files(model):
        onnx.external_data_helper.convert_model_to_external_data(
            model, all_tensors_to_one_file=False, size_threshold=0
        )

    expected = [make_problem(VECTOR, activation="relu6")]
    assert (
        read_model(
            f"{CONV} a = Add(c, column) y = Clip(a, zero, six)",
            edit_model=move_data_to_external_files,
        )
        == expected
    )
    warnings, path = [], tmp_path / "net.onnx"
    for name in ("w", "column"):
        (tmp_path / name).unlink()
    assert [workload.problem for workload in read(path, layout="NCHW")] == expected
    (tmp_path / "six").unlink()
    (workload,) = read(path, layout="NCHW", note=warnings.append)
    assert workload.problem == make_problem(VECTOR)
    assert "the external data of six cannot be read" in warnings[0]


def test_unknown_auto_pad_is_rejected(read_model):
    with pytest.raises(InvalidValueError, match="node y: auto_pad is 'SAME'"):
        read_model('y = Conv<auto_pad="SAME">(x, w)')


def test_dynamic_spatial_size_error_names_the_node(read_model):
    with pytest.raises(InvalidValueError, match=r"net\.onnx, node y: .*'height'.*fixed sizes"):
        read_model("y = Conv(x, w)", x="2,4,height,8")


def test_unsupported_convolution_is_skipped_with_a_warning(read_model):
    warnings = []
    assert read_model(f"{CONV} y = DeformConv(c, w, skip)", note=warnings.append) == [
        make_problem()
    ]
    assert "skipping 1 DeformConv" in warnings[0]


@pytest.mark.parametrize("data", [b"", b"not a model"])
def test_invalid_model_file_is_rejected(tmp_path, data):
    (tmp_path / "net.onnx").write_bytes(data)
    with pytest.raises(InvalidValueError, match=r"net\.onnx"):
        read(tmp_path / "net.onnx")
