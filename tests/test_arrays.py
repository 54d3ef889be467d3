"""Array backends: device selection, autograd safety, streams and DLPack import."""

import numpy as np
import pytest

import graphconv
from graphconv import InvalidTypeError, InvalidValueError
from graphconv.arrays.streams import get_stream_handle
from graphconv.devices import gpu_count
from tests.support import backends
from tests.support.accuracy import assert_close
from tests.support.backends import DLPackOnlyArray
from tests.support.cases import Example
from tests.support.layers import PLAIN
from tests.support.layouts import CHANNELS_FIRST, CHANNELS_LAST


def get_dlpack_consumer_backend(backend):
    return backends.load_backend("cupy" if backend.is_gpu else "numpy")


def test_dlpack_inputs_return_numpy_or_cupy_result(backend):
    example = Example(PLAIN, backend)
    x, w = map(DLPackOnlyArray, example.make_operands().values())
    plan = graphconv.plan(graphconv.conv_graph(x, w, padding=1))

    for result in (graphconv.conv2d(x, w, padding=1), plan(x, w)):
        assert_close(get_dlpack_consumer_backend(backend).to_numpy(result), example.expected)


@backends.on_each_device
def test_jax_arrays_are_accepted(backend):
    jax = pytest.importorskip("jax")
    try:
        device = jax.devices(backend.device)[0]
    except RuntimeError:
        pytest.skip("this build of JAX cannot use the GPU")
    example = Example(PLAIN, backend)
    operands = {name: jax.device_put(array, device) for name, array in example.values.items()}

    example.verify_result(example.call_function(operands))
    with pytest.raises(InvalidTypeError, match="out is a"):  # JAX arrays are immutable.
        example.call_function(operands, out=operands["x"])


def test_read_only_out_is_rejected(host_backend):
    out = np.zeros(PLAIN.y, np.float32)
    out.flags.writeable = False
    with pytest.raises(InvalidValueError, match="out is read-only"):
        Example(PLAIN, host_backend).call_function(out=out)


@backends.on_torch
def test_arrays_of_two_backends_are_rejected(backend):
    example = Example(PLAIN, backend)
    with pytest.raises(InvalidTypeError, match=r"w is a .* array, but x is a torch array"):
        example.call_function(
            w=get_dlpack_consumer_backend(backend).from_numpy(example.values["w"])
        )


@backends.on_gpu
def test_arrays_on_two_devices_are_rejected(backend):
    example = Example(PLAIN, backend)
    with pytest.raises(InvalidValueError, match="w is on cpu, but x is on cuda:0"):
        example.call_function(w=example.values["w"])


@backends.run_on("torch_cuda")
def test_call_runs_on_the_arrays_gpu_and_preserves_the_current_device(backend):
    if gpu_count() < 2:
        pytest.skip("needs two GPUs")
    example = Example(PLAIN, backend)
    example.run_and_verify()

    result = example.call_function(
        {name: a.to("cuda:1") for name, a in example.make_operands().items()}
    )

    example.verify_result(result)
    assert (result.device.index, backend.module.cuda.current_device()) == (1, 0)
    assert graphconv.cache_info().misses == 2


@backends.on_torch
@pytest.mark.parametrize("name", ["x", "w", "out"])
def test_requires_grad_with_out_is_rejected_in_grad_mode(backend, name):
    example = Example(PLAIN.with_changes(out=CHANNELS_FIRST), backend)
    operands = example.make_operands()
    operands[name].requires_grad_()

    with backend.module.no_grad():
        example.verify_result(example.call_function(operands))
    with pytest.raises(InvalidValueError, match=f"{name} requires grad"):
        example.call_function(operands)
    with pytest.raises(InvalidValueError, match=f"{name} requires grad"):
        example.run_plan(example.make_plan(), operands)


@backends.on_torch
def test_writing_out_increments_its_autograd_version(backend):
    example = Example(PLAIN.with_changes(out=CHANNELS_FIRST), backend)
    operands = example.make_operands()
    loss = (backend.module.ones((), requires_grad=True) * operands["out"]).sum()

    example.call_function(operands)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@backends.on_torch
def test_out_is_writable_in_inference_mode(backend):
    with backend.module.inference_mode():
        Example(PLAIN.with_changes(out=CHANNELS_FIRST), backend).run_and_verify()


@backends.run_on("torch_cpu")
@pytest.mark.parametrize("convert", [lambda x: x.to_sparse(), lambda x: x.to("meta")])
def test_sparse_or_meta_tensor_is_rejected(backend, convert):
    example = Example(PLAIN, backend)
    with pytest.raises(graphconv.GraphconvError, match=r"strided memory|x is on meta"):
        example.call_function(x=convert(example.make_operands()["x"]))


@backends.on_torch
def test_inference_tensor_out_is_rejected_outside_inference_mode(backend):
    example = Example(PLAIN.with_changes(out=CHANNELS_FIRST), backend)
    operands, plan = example.make_operands(), example.make_plan()
    calls = (lambda: example.call_function(operands), lambda: example.run_plan(plan, operands))
    with backend.module.inference_mode():
        operands["out"] = backend.module.empty_like(operands["out"])
        for call in calls:
            call()
        operands["out"].zero_()

    for call in calls:
        with pytest.raises(InvalidValueError, match="out is an inference tensor"):
            call()
    assert not operands["out"].any()


def test_read_only_workspace_is_rejected(host_backend):
    example, workspace = Example(PLAIN, host_backend), host_backend.allocate_bytes(1024)
    workspace.flags.writeable = False
    with pytest.raises(InvalidValueError, match="workspace is read-only"):
        example.make_plan()(*example.make_operands().values(), workspace=workspace)


@backends.on_torch
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_dlpack_array_of_an_extension_dtype_is_accepted(backend, dtype):
    example = Example(PLAIN.with_changes(dtype=dtype, layout=CHANNELS_LAST), backend)
    tensors = example.make_operands()

    result = example.call_function(
        {name: DLPackOnlyArray(tensor) for name, tensor in tensors.items()}
    )

    assert get_dlpack_consumer_backend(backend).to_bytes(result) == backend.to_bytes(
        example.call_function(tensors)
    )


def test_jax_bfloat16_array_is_accepted():
    jax = pytest.importorskip("jax")
    x = jax.device_put(np.full((1, 1, 2), 1.5, jax.numpy.bfloat16), jax.devices("cpu")[0])
    result = graphconv.conv1d(x, x)
    assert (result.dtype, result.item()) == (x.dtype, 4.5)


@pytest.mark.parametrize("transform", ["jit", "grad", "vmap"])
def test_jax_tracer_is_rejected_with_advice_to_use_concrete_arrays(transform):
    jax = pytest.importorskip("jax")
    x = jax.numpy.ones((1, 1, 3))
    with pytest.raises(InvalidTypeError, match=r"x is a JAX tracer.* concrete arrays"):
        getattr(jax, transform)(graphconv.conv1d)(x, x)


def test_traced_jax_parameter_is_rejected():
    jax = pytest.importorskip("jax")
    x = np.ones((1, 1, 3), np.float32)
    with pytest.raises(InvalidTypeError, match="Tracer is not a valid parameter"):
        jax.jit(lambda stride: graphconv.conv1d(x, x, stride=stride))(1)


def test_jax_pure_callback_returns_the_result_inside_jit():
    jax = pytest.importorskip("jax")
    x = jax.device_put(np.ones((1, 1, 3), np.float32), jax.devices("cpu")[0])
    result_type = jax.ShapeDtypeStruct((1, 1, 1), x.dtype)
    run_conv = jax.jit(lambda x: jax.pure_callback(graphconv.conv1d, result_type, x, x))
    assert run_conv(x).item() == 3


def test_dlpack_producer_without_a_device_is_rejected(host_backend):
    with pytest.raises(InvalidTypeError, match="x cannot be read through DLPack"):
        Example(PLAIN, host_backend).call_function(x=DLPackOnlyArray(None))


@backends.run_on("torch_cpu")
def test_cpu_plan_accepts_torch_streams_and_numpy_handles(backend):
    torch, example = backend.module, Example(PLAIN, backend)
    for stream in (torch.Stream(device="cpu"), torch.cpu.current_stream(), np.int64(0)):
        example.verify_result(example.make_plan()(*example.make_operands().values(), stream=stream))


@backends.run_on("torch_cuda")
def test_gpu_plan_runs_on_a_device_independent_torch_stream(backend):
    torch, example = backend.module, Example(PLAIN, backend)
    plan, inputs, stream = (
        example.make_plan(),
        example.make_operands().values(),
        torch.Stream(device="cuda"),
    )
    torch.cuda.synchronize()

    result = plan(*inputs, stream=stream)
    stream.synchronize()

    example.verify_result(result)
    with stream:
        expected_handle = torch.cuda.current_stream().cuda_stream
    assert get_stream_handle(stream, plan.selection.key.device) == expected_handle != 0
    with pytest.raises(InvalidValueError, match="stream is on cpu, but the arrays are on cuda"):
        plan(*inputs, stream=torch.Stream(device="cpu"))
