"""The MegEngine-style operators: formats, scales, memory, algorithms and input validation."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest

import graphconv
from graphconv import GraphconvError, NoPlanError, Options
from graphconv.megengine import (
    AlgoAttribute,
    ConvBiasForward,
    ConvolutionBackwardData,
    ConvolutionBackwardFilter,
    ConvolutionForward,
    Format,
    Param,
    QuantizedS8,
    QuantizedS32,
    Strategy,
    TensorLayout,
    TensorND,
    Workspace,
)
from tests.support import backends, reference
from tests.support.engines import MockCandidate, with_delay
from tests.support.layouts import get_numpy_dtype
from tests.support.quantized import ACTIVATIONS, LANES, QuantizedLayer, convert_to_format


@pytest.mark.parametrize("format", LANES)
@pytest.mark.parametrize("groups", [1, 2])
def test_packed_formats_are_correct_with_full_bias(backend, format, groups):
    layer = QuantizedLayer(backend, format, groups, full_bias=True)
    layer.run_operator()
    layer.verify_output()


@pytest.mark.parametrize("mode", ACTIVATIONS)
def test_nonlinearity_is_applied_to_dequantized_values(host_backend, mode):
    layer = QuantizedLayer(host_backend, mode=mode, output_scale=0.02)
    layer.run_operator()
    layer.verify_output()


@backends.on_each_device
@pytest.mark.parametrize("format", ["NHWC", "NCHW4"])
def test_dst_may_alias_z(backend, format):
    layer = QuantizedLayer(backend, format)
    layer.tensors["dst"] = TensorND(layer.tensors["z"].array, QuantizedS8(0.05))
    layer.run_operator()
    layer.verify_output()


@backends.on_each_device
def test_strided_dst_and_misaligned_src_are_supported(backend):
    layer = QuantizedLayer(backend, "NCHW4")
    layer.run_operator()
    src = backend.to_numpy(layer.tensors["src"].array)
    shifted = np.empty(src.size + 1, np.int8)[1:].reshape(src.shape)
    shifted[...] = src
    wider = backend.from_numpy(np.full((2, 20, 5, 6, 4), 7, np.int8))
    layer.tensors["dst"] = TensorND(wider[:, 4:], QuantizedS8(0.05))
    layer.run_operator(src=TensorND(backend.from_numpy(shifted), QuantizedS8(0.02)))
    layer.verify_output()
    assert (backend.to_numpy(wider)[:, :4] == 7).all()


def test_quantized_s32_output_is_exact(host_backend):
    layer = QuantizedLayer(host_backend)
    layer.tensors["dst"] = layer.make_tensor(np.zeros_like(layer.z, np.int32), QuantizedS32(2e-5))
    layer.run_operator(z=None)
    layer.verify_output(np.maximum(layer.accumulators + layer.bias, 0), tolerance=0)


def test_float_dst_contains_dequantized_values(host_backend):
    layer = QuantizedLayer(host_backend)
    layer.tensors["dst"] = layer.make_tensor(np.zeros_like(layer.z, np.float32))
    layer.run_operator(z=layer.make_tensor(layer.z.astype(np.float32)))
    layer.verify_output(
        np.maximum((layer.accumulators + layer.bias) * 2e-5 + layer.z, 0), tolerance=1e-4
    )


@pytest.mark.parametrize("mode", ["RELU", "H_SWISH"])
def test_float_bias_uses_the_scale_of_dst(host_backend, mode):
    layer = QuantizedLayer(host_backend, mode=mode)
    layer.run_operator(bias=layer.make_tensor((layer.bias * 2e-5 / 0.05).astype(np.float32)))
    layer.verify_output()


def test_zero_dimensional_bias_and_z_are_absent(host_backend):
    layer = QuantizedLayer(host_backend)
    layer.run_operator(
        bias=TensorND(np.zeros(())), z=TensorND.from_address(0, TensorLayout(), "cpu")
    )
    layer.verify_output(
        reference.quantize(np.maximum(layer.accumulators * 2e-5 / 0.05, 0), np.int8)
    )


@backends.on_each_device
def test_gradients_are_correct_in_packed_bfloat16(backend):
    generator, dtype = np.random.default_rng(0), get_numpy_dtype("bfloat16")
    shapes = (2, 16, 6, 6), (16, 8, 3, 3), (2, 16, 2, 2)
    x, w, dy = (generator.standard_normal(shape).astype(dtype) for shape in shapes)
    param = Param(stride_h=2, stride_w=2, format="NCHW4", sparse="GROUP")
    geometry = reference.Geometry((2, 2), ((0, 0),) * 2, (1, 1), 2)
    src, filter, diff, dx, dw = (
        TensorND(backend.from_numpy(convert_to_format(array, "NCHW4", 2 if array is w else 1)))
        for array in (x, w, dy, x, w)
    )
    ConvolutionBackwardData(param).exec(filter, diff, dx)
    ConvolutionBackwardFilter(param).exec(src, diff, dw)
    for actual, expected in (
        (dx, convert_to_format(reference.dgrad(dy, w, x.shape, geometry), "NCHW4")),
        (dw, convert_to_format(reference.wgrad(x, dy, w.shape, geometry), "NCHW4", 2)),
    ):
        error = backend.to_numpy(actual.array).astype(np.float64) - expected
        assert np.linalg.norm(error) <= 6e-3 * np.linalg.norm(expected)
    smallest = ConvolutionBackwardData(param).deduce_layout(filter.layout, diff.layout)
    assert smallest == TensorLayout((2, 4, 5, 5, 4), "BFloat16")


def test_quantized_data_gradient_is_requantized(host_backend):
    layer = QuantizedLayer(host_backend, "NCHW4")
    filter = np.random.default_rng(1).integers(-128, 128, (64, 64, 3, 3), np.int8)
    operator = ConvolutionBackwardData(replace(layer.param, nonline_mode="IDENTITY"))
    operator.exec(
        layer.make_tensor(filter, QuantizedS8(0.002)), layer.tensors["z"], layer.tensors["dst"]
    )
    geometry = reference.Geometry((1, 1), ((1, 1),) * 2, (1, 1))
    accumulators = reference.dgrad(layer.z, filter, layer.z.shape, geometry)
    layer.verify_output(reference.quantize(accumulators * 2e-5 / 0.05, np.int8))


def test_layers_that_differ_in_scales_or_packing_share_a_tuned_plan(host_backend):
    for layer in (
        QuantizedLayer(host_backend),
        QuantizedLayer(host_backend, output_scale=0.11),
        QuantizedLayer(host_backend, "NCHW32", output_scale=1.0),
    ):
        layer.operator.execution_policy().strategy = Strategy.PROFILE
        layer.run_operator()
        layer.verify_output()
    assert graphconv.cache_info().tunings == 1


def test_reused_operator_applies_new_scales(host_backend):
    layer, other = QuantizedLayer(host_backend), QuantizedLayer(host_backend, output_scale=0.11)
    layer.run_operator()
    layer.run_operator(dst=other.tensors["dst"])
    other.verify_output()


def test_float_layer_shares_its_plan_with_conv2d():
    x, w, bias = (
        np.ones(shape, np.float32) for shape in [(2, 4, 5, 5), (4, 4, 1, 1), (1, 4, 1, 1)]
    )
    expected = graphconv.conv2d(x, w, bias.ravel(), residual=x, activation="relu")
    dst = np.empty_like(x)
    ConvBiasForward(Param(nonline_mode="RELU")).exec(*map(TensorND, (x, w, bias, x, dst)))
    assert np.array_equal(dst, expected)
    assert graphconv.cache_info().misses == 1


def test_raw_addresses_run_on_the_callers_stream_and_workspace(backend):
    layer = QuantizedLayer(backend, "NCHW4")
    raw = [
        TensorND.from_address(backend.get_address(tensor.array), tensor.layout, backend.device)
        for tensor in layer.tensors.values()
    ]
    size = layer.get_workspace_size()
    memory = backend.allocate_bytes(size + 2)
    backend.to_numpy(memory)
    with backend.enter_new_stream() as stream:
        pass
    layer.operator.exec(*raw, Workspace(backend.get_address(memory) + 1, size), stream=stream)
    if stream is not None:
        stream.synchronize()
    layer.verify_output()
    assert not backend.to_numpy(memory)[[0, -1]].any()


def test_warm_exec_neither_plans_nor_allocates(backend, monkeypatch):
    layer = QuantizedLayer(backend, "NCHW32")
    workspace = backend.allocate_bytes(layer.get_workspace_size())
    layer.run_operator(workspace=workspace)
    before = graphconv.cache_info()
    monkeypatch.setattr(
        type(graphconv.arrays.find_backend(type(workspace))), "allocate_scratch", None
    )
    layer.run_operator(workspace=workspace)
    assert graphconv.cache_info() == before


@backends.on_gpu
def test_warm_exec_can_be_captured_in_cuda_graph(backend):
    layer = QuantizedLayer(backend, "NCHW32")
    workspace = backend.allocate_bytes(layer.get_workspace_size())
    layer.run_operator(workspace=workspace)
    layer.tensors["dst"] = layer.make_tensor(np.zeros_like(layer.z), QuantizedS8(0.05))
    _, replay = backend.capture_graph(lambda: layer.run_operator(workspace=workspace))
    assert not backend.to_numpy(layer.tensors["dst"].array).any()
    replay()
    layer.verify_output()


@pytest.mark.parametrize("use_preprocessed", [False, True])
def test_reported_workspace_size_stays_sufficient_after_tuning(
    host_backend, install_candidates, use_preprocessed
):
    large_workspace = MockCandidate("large-workspace", workspace_size=1 << 20)
    install_candidates(
        MockCandidate("small-workspace", with_delay(0.01), workspace_size=512),
        large_workspace,
        exclusive=True,
    )
    layer = QuantizedLayer(host_backend, "NCHW4")
    size = layer.get_workspace_size()
    layer.operator.execution_policy().strategy = Strategy.PROFILE | Strategy.REPRODUCIBLE
    assert layer.get_workspace_size() > 1 << 20
    preprocessed_filter = layer.preprocess_filter() if use_preprocessed else None
    layer.run_operator(
        workspace=host_backend.allocate_bytes(size), preprocessed_filter=preprocessed_filter
    )
    layer.verify_output()
    launch_count = large_workspace.launch_count
    layer.run_operator(workspace=host_backend.allocate_bytes(layer.get_workspace_size()))
    assert large_workspace.launch_count == launch_count + 1


def test_undersized_workspace_is_rejected(backend):
    layer = QuantizedLayer(backend, "NCHW4")
    size = layer.get_workspace_size()
    layer.run_operator(workspace=backend.allocate_bytes(size))
    with pytest.raises(ValueError, match=f"workspace has {size - 1} bytes, but .* requires {size}"):
        layer.run_operator(workspace=backend.allocate_bytes(size - 1))


@pytest.mark.parametrize("format", ["NCHW", "NCHW32"])
def test_preprocessed_filter_is_an_independent_copy(backend, format):
    layer = QuantizedLayer(backend, format)
    preprocessed_filter = layer.preprocess_filter()
    size = layer.get_workspace_size(preprocessed_filter=preprocessed_filter)
    assert size <= layer.get_workspace_size()
    layer.tensors["filter"] = layer.make_tensor(
        np.zeros((64, 64, 3, 3), np.int8), QuantizedS8(0.001)
    )
    layer.run_operator(
        preprocessed_filter=preprocessed_filter, workspace=backend.allocate_bytes(size)
    )
    layer.verify_output()
    with pytest.raises(ValueError, match="only the layouts that it was created for"):
        layer.run_operator(filter=None, z=None, preprocessed_filter=preprocessed_filter)


def test_operator_retains_no_tensor_references(host_backend):
    layer = QuantizedLayer(host_backend, "NCHW4")
    preprocessed_filter = layer.preprocess_filter()
    layer.run_operator(preprocessed_filter=preprocessed_filter)
    references = [weakref.ref(preprocessed_filter), weakref.ref(layer.tensors.pop("src").array)]
    del preprocessed_filter
    gc.collect()
    assert [ref() for ref in references] == [None, None]


@backends.on_each_device
def test_heuristic_algorithm_is_listed_and_can_be_pinned(backend):
    layer = QuantizedLayer(backend)
    best = layer.operator.get_algorithm_info_heuristic(**layer.layouts, workspace_limit_in_bytes=0)
    assert best in layer.operator.get_all_algorithms_info(*layer.layouts.values())
    assert AlgoAttribute.REPRODUCIBLE in best.attribute
    layer.operator.execution_policy().algo = best.desc
    assert layer.get_workspace_size() == 0
    layer.run_operator()
    layer.verify_output()


@pytest.fixture
def candidates(install_candidates):
    candidates = {
        "nondeterministic": MockCandidate("nondeterministic", traits={"deterministic": False}),
        "large-workspace": MockCandidate("large-workspace", workspace_size=4096),
        "naive": MockCandidate("naive", traits={"is_fallback": True}),
    }
    install_candidates(*candidates.values(), exclusive=True)
    return candidates


def test_attributes_and_workspace_limit_filter_heuristic_choice(host_backend, candidates):
    layer = QuantizedLayer(host_backend)
    layer.operator.execution_policy().strategy = Strategy.HEURISTIC

    def select_name(**constraints):
        info = layer.operator.get_algorithm_info_heuristic(**layer.layouts, **constraints)
        return info.desc.name.removeprefix("planted:")

    reproducible = {"positive_attr": AlgoAttribute.REPRODUCIBLE}
    assert select_name() == "nondeterministic"
    assert select_name(**reproducible) == "large-workspace"
    assert select_name(**reproducible, workspace_limit_in_bytes=4096) == "naive"
    assert select_name(positive_attr=AlgoAttribute.NAIVE) == "naive"
    with pytest.raises(NoPlanError, match="all of REPRODUCIBLE and none of NAIVE"):
        select_name(**reproducible, negative_attr=AlgoAttribute.NAIVE, workspace_limit_in_bytes=0)


@pytest.mark.parametrize(
    ("field", "value", "expected_name"),
    [
        ("strategy", Strategy.HEURISTIC, "nondeterministic"),
        ("strategy", Strategy.HEURISTIC | Strategy.REPRODUCIBLE, "large-workspace"),
        ("workspace_limit", 100, "naive"),
        ("algo", "planted:nondeterministic", "nondeterministic"),
    ],
)
def test_policy_change_takes_effect_at_next_exec(
    host_backend, candidates, field, value, expected_name
):
    layer = QuantizedLayer(host_backend)
    layer.run_operator()
    setattr(layer.operator.execution_policy(), field, value)
    layer.run_operator()
    before = candidates[expected_name].launch_count
    layer.run_operator()
    assert candidates[expected_name].launch_count == before + 1


def test_profile_with_heuristic_uses_tuned_plan_without_tuning(host_backend, install_candidates):
    install_candidates(
        MockCandidate("slow", with_delay(0.01)),
        MockCandidate("fast", workspace_size=256),
        exclusive=True,
    )
    layer = QuantizedLayer(host_backend)
    sizes = []
    for strategy in (3, Strategy.PROFILE, Strategy.PROFILE | Strategy.HEURISTIC):
        layer.operator.execution_policy().strategy = strategy
        sizes.append(layer.get_workspace_size())
    assert sizes == [0, 512, 512]


def test_strategy_does_not_override_tune_cached(host_backend):
    layer = QuantizedLayer(host_backend)
    layer.operator = ConvBiasForward(layer.param, options=Options(tune="cached"))
    layer.operator.execution_policy().strategy = Strategy.PROFILE
    with pytest.raises(NoPlanError, match="warm it first"):
        layer.run_operator()


def test_empty_batch_is_a_no_op(host_backend):
    layer = QuantizedLayer(host_backend, "NCHW4")
    for name in ("src", "z", "dst"):
        layer.tensors[name] = TensorND(layer.tensors[name].array[:0], layer.layouts[name].dtype)
    layer.run_operator(workspace=host_backend.allocate_bytes(layer.get_workspace_size()))
    assert layer.operator.get_all_algorithms_info(**layer.layouts) == []


def test_enums_are_parsed_from_member_name_or_number():
    assert Param(format="nchw32") == Param(format=5) == Param(format=Format.NCHW32)


def with_dtype(layer, name, dtype):
    return {name: TensorND(layer.tensors[name].array, dtype)}


def slice_tensor(layer, name, index):
    return {name: TensorND(layer.tensors[name].array[index], layer.layouts[name].dtype)}


INVALID_CALLS = {
    "bias has scale .* the product": lambda layer: layer.run_operator(
        **with_dtype(layer, "bias", QuantizedS32(2.04e-5))
    ),
    "filter has dtype int8, but src is QuantizedS8": lambda layer: layer.run_operator(
        **with_dtype(layer, "filter", None)
    ),
    "z has dtype int8": lambda layer: layer.run_operator(**with_dtype(layer, "z", None)),
    "dst has dtype int8": lambda layer: layer.run_operator(**with_dtype(layer, "dst", None)),
    "array has dtype int8, but QuantizedS32": lambda layer: with_dtype(layer, "z", QuantizedS32(1)),
    r"src has shape .* \(N, C/4, H, W, 4\)": lambda layer: layer.run_operator(
        **slice_tensor(layer, "src", np.s_[..., :2])
    ),
    "are incompatible.* 32 channels": lambda layer: layer.run_operator(
        **slice_tensor(layer, "src", np.s_[:, :8])
    ),
    "dst has shape": lambda layer: layer.run_operator(**slice_tensor(layer, "dst", np.s_[:1])),
    "z has shape": lambda layer: layer.run_operator(**slice_tensor(layer, "z", np.s_[:1])),
    "bias has shape": lambda layer: layer.run_operator(**slice_tensor(layer, "bias", np.s_[:, :1])),
    "dst overlaps src": lambda layer: layer.run_operator(dst=layer.tensors["src"]),
    "dst must be a TensorND, not NoneType": lambda layer: layer.run_operator(dst=None),
    "src must be a TensorND, not ndarray": lambda layer: layer.run_operator(
        src=layer.tensors["src"].array
    ),
    "src must be a TensorLayout": lambda layer: layer.operator.get_workspace_in_bytes(
        **layer.tensors
    ),
    "each once": lambda layer: layer.get_workspace_size(grad=None),
    "workspace has 0 bytes": lambda layer: layer.run_operator(workspace=Workspace(0, 1 << 30)),
    "workspace must be contiguous": lambda layer: layer.run_operator(
        workspace=np.empty(1 << 20, np.uint8)[::2]
    ),
    "workspace is a list": lambda layer: layer.run_operator(workspace=[]),
    "must come from exec_preprocess": lambda layer: layer.run_operator(
        preprocessed_filter=layer.tensors["filter"]
    ),
    "address is 0x0": lambda layer: TensorND.from_address(0, layer.layouts["src"], "cpu"),
    "staging buffers of packed tensors require": lambda layer: (
        layer.operator.get_algorithm_info_heuristic(**layer.layouts, workspace_limit_in_bytes=100)
    ),
    "requires a floating-point dtype": lambda layer: ConvolutionBackwardFilter().exec(
        *[layer.tensors["z"]] * 3
    ),
    "only ConvBiasForward": lambda layer: ConvolutionForward(layer.param),
    "no dilation": lambda layer: replace(layer.param, dilate_w=2),
    "format is 'CHWN4'; use one of": lambda layer: Param(format="CHWN4"),
    "stride_h is 0": lambda layer: Param(stride_h=0),
    "scale is 0": lambda layer: QuantizedS8(0),
    "must include HEURISTIC or PROFILE": lambda layer: setattr(
        layer.operator.execution_policy(), "strategy", 4
    ),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_input_is_rejected_with_its_cause(host_backend, message):
    with pytest.raises(GraphconvError, match=message):
        INVALID_CALLS[message](QuantizedLayer(host_backend, "NCHW4"))


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ((1e-30, 1e-30, 1, 1), r"src.scale \* filter.scale is"),
        ((1e15, 1e15, 1, 1e-30), r"src.scale \* filter.scale / dst.scale is"),
        ((1, 1, 1e30, 1e-30), "z.scale / dst.scale is"),
        ((10**400, 1, 1, 1), "scale is outside the range of float64"),
    ],
)
def test_out_of_range_combination_of_scales_is_rejected(scales, message):
    with pytest.raises(GraphconvError, match=message):
        src, filter, z, dst = (
            TensorND(np.ones((1, 1, 1, 1), np.int8), QuantizedS8(scale)) for scale in scales
        )
        ConvBiasForward().exec(src, filter, None, z, dst)


def test_invalid_workspace_is_rejected_after_a_warm_call(host_backend):
    layer, memory = QuantizedLayer(host_backend, "NCHW4"), host_backend.allocate_bytes(1 << 20)
    address, size = host_backend.get_address(memory), memory.nbytes
    layer.run_operator(workspace=Workspace(address, size))
    layer.run_operator(workspace=memory)
    memory.flags.writeable = False

    for workspace, message in [
        (Workspace(address, float(size)), "workspace.size must be"),
        (Workspace(float(address), size), "workspace.raw_ptr must be"),
        (memory, "workspace is read-only"),
    ]:
        with pytest.raises(GraphconvError, match=message):
            layer.run_operator(workspace=workspace)


@backends.run_on("torch_cpu")
def test_inference_tensor_dst_is_rejected_outside_inference_mode(backend):
    torch = backend.module
    with torch.inference_mode():
        dst = torch.zeros(1, 1, 1, 1)
    src = TensorND(torch.ones(1, 1, 1, 1))
    with pytest.raises(GraphconvError, match="is an inference tensor"):
        ConvolutionForward().exec(src, src, TensorND(dst), stream=torch.Stream(device="cpu"))
    assert not dst.any()
