"""The Triton kernels without a GPU: compiled for each architecture, and run in the interpreter."""

import ctypes
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

pytest.importorskip("triton", reason="needs a GPU extra, but no GPU")

from concurrent.futures import Future

from graphconv import PointwiseDesc, TensorDesc, conv_graph
from graphconv.engines.base import Target
from graphconv.engines.triton import binary_cache
from graphconv.engines.triton.arguments import PointerArg, TensorMapArg, iter_leaves
from graphconv.engines.triton.compiler import compile_kernel, compile_with_triton
from graphconv.engines.triton.depthwise import DepthwiseEngine
from graphconv.engines.triton.depthwise_wgrad import DepthwiseWgradEngine
from graphconv.engines.triton.direct import DirectEngine
from graphconv.engines.triton.gemm import GemmEngine
from graphconv.engines.triton.grouped import GroupedEngine
from graphconv.engines.triton.kernel_params import TileConfig
from graphconv.engines.triton.tensor_maps import EncodedTensorMap, patch_small_tensor_map
from graphconv.engines.triton.tma_gemm import TmaGemmEngine
from graphconv.engines.triton.tma_wgrad import TmaWgradEngine
from graphconv.errors import UnsupportedError
from graphconv.graph import DType
from tests.support.described import DescribedGpu, make_problem, to_dgrad, to_packed, to_wgrad

LAYERS = [
    (GemmEngine(), make_problem(bias=True, residual=True, activation="silu")),
    (
        GemmEngine(),
        make_problem(512, 512, image_size=4, batch=1, dtype="bfloat16", activation="gelu"),
    ),
    (GemmEngine(), make_problem(groups=16, dtype="float32")),
    (GemmEngine(), make_problem(filter_size=1, dtype="int8", out_scale=2.0)),
    (GemmEngine(), make_problem(filter_size=1, dtype="float8_e4m3fn")),
    (TmaGemmEngine(), make_problem(bias=True, residual=True, activation="relu")),
    (TmaGemmEngine(), make_problem(filter_size=1, batch=256, dtype="int8", out_scale=2.0)),
    (GroupedEngine(), make_problem(groups=16, activation="relu")),
    (DepthwiseEngine(), make_problem(groups=64, bias=True, activation="relu6")),
    (DepthwiseWgradEngine(), to_wgrad(make_problem(groups=64))),
    (DirectEngine(), make_problem(dtype="float64", activation="softplus")),
    (DirectEngine(), make_problem(dtype="bfloat16", activation="relu")),
    (DirectEngine(), make_problem(dtype="float8_e4m3fn")),
    (TmaGemmEngine(), make_problem(dtype="float8_e4m3fn")),
    (TmaGemmEngine(), to_dgrad(make_problem())),
    (GemmEngine(), to_packed(make_problem(filter_size=1, dtype="int8", out_scale=2.0), lanes=4)),
    (TmaWgradEngine(), to_wgrad(make_problem())),
    (DepthwiseEngine(), make_problem(groups=64, dtype="float8_e4m3fn")),
    (TmaGemmEngine(), to_dgrad(make_problem(stride=2))),
    (DepthwiseEngine(), to_dgrad(make_problem(groups=64, stride=2))),
    (TmaGemmEngine(), make_problem(dtype="float32", bias=True)),
]
MIN_CAPABILITY = {GemmEngine: 80, GroupedEngine: 80, TmaGemmEngine: 90, TmaWgradEngine: 90}


def build_kernels(engine, problem, gpu):
    """Return the kernels of the engine's first config."""
    schedule = engine.build_schedule(problem, gpu, engine.list_configs(problem, gpu)[0])
    return [stage.work for stage in schedule.stages]


@pytest.mark.parametrize("capability", [75, 80, 86, 89, 90, 100])
def test_every_kernel_compiles_or_reports_the_required_architecture(capability):
    gpu = DescribedGpu(capability)
    for engine, problem in LAYERS:
        if capability < MIN_CAPABILITY.get(type(engine), 75):
            with pytest.raises(UnsupportedError, match=r"sm_[89]0"):
                engine.list_configs(problem, gpu)
            continue
        for kernel in build_kernels(engine, problem, gpu):
            assert compile_kernel(kernel.erase_values(), capability).cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize(("engine", "problem"), LAYERS[1:2] + LAYERS[5:11] + LAYERS[16:])
def test_dependent_launch_waits_before_the_first_memory_access(engine, problem):
    for kernel in build_kernels(engine, problem, DescribedGpu(90)):
        prologue, wait, _ = (
            compile_with_triton(kernel, 90).asm["ptx"].partition("griddepcontrol.wait")
        )
        assert wait
        prologue = prologue.replace("cp.async.bulk.prefetch.L2", "")  # L2 is coherent.
        assert not any(access in prologue for access in ("ld.global", "st.global", "cp.async"))


@pytest.mark.parametrize(
    ("engine", "keywords"),
    [
        (GemmEngine(), {"channels": 3}),
        (TmaGemmEngine(), {"filter_size": 1}),
        (TmaGemmEngine(), {"filter_size": 3}),
        (GroupedEngine(), {"groups": 8}),
        (DepthwiseEngine(), {"groups": 64}),
    ],
)
def test_first_config_reuses_its_binary_across_batch_and_image_sizes(engine, keywords):
    keys = {
        binary_cache.compute_code_key(kernel, 90)
        for size, batch in [(28, 8), (33, 1), (70, 3), (7, 2)]
        for kernel in build_kernels(
            engine, make_problem(image_size=size, batch=batch, **keywords), DescribedGpu()
        )
    }
    assert len(keys) == 1
    # A medium-sized layer belongs to another class, for which the GEMM kernels use another tile.
    medium = build_kernels(
        engine, make_problem(image_size=100, batch=3, **keywords), DescribedGpu()
    )
    keys |= {binary_cache.compute_code_key(kernel, 90) for kernel in medium}
    assert len(keys) == (2 if isinstance(engine, GemmEngine | TmaGemmEngine) else 1)


@pytest.mark.parametrize("engine", [GemmEngine(), TmaGemmEngine()])
def test_small_layers_with_large_k_use_split_k_with_the_same_binaries(engine):
    problems = [
        make_problem(512, 128, image_size=size, batch=batch) for size, batch in [(7, 1), (29, 4)]
    ]
    schedules = [build_kernels(engine, problem, DescribedGpu()) for problem in problems]
    first, second = (
        [binary_cache.compute_code_key(kernel, 90) for kernel in kernels] for kernels in schedules
    )
    assert len(first) == 2 and first == second


@pytest.mark.parametrize("engine", [GemmEngine(), TmaGemmEngine()])
@pytest.mark.parametrize("out_dtype", ["float16", "float32"])
def test_split_k_promotes_the_accumulator_only_for_float32_output(engine, out_dtype):
    problem = make_problem(512, 128, image_size=7, batch=1, out_dtype=out_dtype)
    kernel, _ = build_kernels(engine, problem, DescribedGpu())
    (tile,) = (argument for argument in kernel.arguments if isinstance(argument, TileConfig))
    assert tile.promote_accumulator == (out_dtype == "float32")


def test_tma_wgrad_rejects_boxes_that_pair_x_with_zero_filled_dy():
    with pytest.raises(UnsupportedError, match="do not divide"):
        TmaWgradEngine().list_configs(
            to_wgrad(make_problem(image_size=31, batch=1)), DescribedGpu()
        )
    assert TmaWgradEngine().list_configs(
        to_wgrad(make_problem(image_size=31, batch=1, filter_size=1)), DescribedGpu()
    )


@pytest.mark.parametrize(("engine", "problem"), LAYERS)
def test_prefetches_stay_within_their_tensors(engine, problem):
    kernel, *_ = build_kernels(engine, problem, DescribedGpu())
    for pointer, *sizes in kernel.arguments[0].prefetches:
        head_bytes, head_per_cta, nbytes, tail_per_cta = (size.value for size in sizes)
        assert head_bytes <= nbytes <= problem.inputs[pointer.slot].nbytes
        assert head_bytes % 16 == head_per_cta % 16 == nbytes % 16 == tail_per_cta % 16 == 0
        assert max(head_per_cta, tail_per_cta) < 1 << 20


@pytest.mark.parametrize(("engine", "max_count"), [(GemmEngine(), 8), (TmaGemmEngine(), 14)])
def test_config_count_is_bounded(engine, max_count):
    assert (
        len(engine.list_configs(make_problem(256, 256, image_size=14), DescribedGpu())) == max_count
    )


@pytest.mark.parametrize("activation", ["relu", "gelu", "tanh", "softplus"])
def test_first_config_of_a_large_1x1_convolution_spills_no_registers(activation):
    problem = make_problem(192, 768, filter_size=1, batch=32, bias=True, activation=activation)
    (kernel,) = build_kernels(TmaGemmEngine(), problem, DescribedGpu())
    assert " STL" not in compile_with_triton(kernel.erase_values(), 90).asm["sass"].replace(
        "\t", " "
    )


def test_offsets_are_64_bit_only_where_needed():
    small, huge = make_problem(), make_problem(image_size=2048, batch=16)
    uses_int64 = [
        build_kernels(GemmEngine(), p, DescribedGpu())[0].arguments[0].use_int64_offsets
        for p in (small, huge)
    ]
    assert uses_int64 == [False, True]


def test_code_key_depends_on_activation_parameters_but_not_on_cta_count():
    problems = [make_problem(activation=PointwiseDesc("leaky_relu", slope=s)) for s in (0.1, 0.2)]
    first, second = (build_kernels(DirectEngine(), p, DescribedGpu())[0] for p in problems)
    assert binary_cache.compute_code_key(first, 90) != binary_cache.compute_code_key(second, 90)
    assert binary_cache.compute_code_key(first, 90) == binary_cache.compute_code_key(
        replace(first, cta_count=1), 90
    )


def test_kernels_and_rewrites_match_the_reference_in_the_interpreter():
    command = [sys.executable, "-m", "tests.support.interpreter", "0", "2"]
    process = subprocess.run(
        command, cwd=Path(__file__).parent.parent, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    paths = set(process.stdout.split())
    assert {"triton:gemm", "triton:depthwise", "triton:direct", "repack/triton:gemm"} <= paths
    assert {"packed:triton:gemm", "packed:repack/triton:boxed", "phases/triton:gemm"} <= paths
    assert {"diagonal/cpu:matmul", "triton:depthwise-wgrad", "triton:boxed-wgrad"} <= paths
    assert {"phased:triton:boxed", "phased:triton:depthwise", "swap/repack/triton:boxed"} <= paths
    assert {"triton:boxed", "triton:grouped", "split/cpu:matmul", "pieces/cpu:matmul"} <= paths


@pytest.mark.parametrize("engine", [GemmEngine(), DirectEngine(), DepthwiseEngine()])
def test_offsets_are_64_bit_if_only_the_padding_exceeds_32_bits(engine):
    x, w = TensorDesc((1, 1, 2), "float32", (0, 0, 800_000_000)), TensorDesc((1, 1, 3), "float32")
    problem = conv_graph(x, w, padding=2).problem
    (kernel,) = build_kernels(engine, problem, DescribedGpu(80))
    assert kernel.arguments[0].use_int64_offsets
    assert kernel.specialize() == kernel
    # Only the prefetch sizes, which are at most 1 GiB, may become compile-time constants.
    (kernel,) = build_kernels(engine, problem, DescribedGpu())
    assert kernel.arguments[0].use_int64_offsets
    assert kernel.specialize().arguments[1:] == kernel.arguments[1:]


@pytest.mark.parametrize(
    ("row_count", "driver_version", "is_cleared"),
    [(512, 13010, True), (513, 13010, False), (512, 13020, False)],
)
def test_small_tensor_maps_get_the_driver_workaround(row_count, driver_version, is_cleared):
    pointer = PointerArg(1, DType.FLOAT16, 16)
    sliced_weights = TensorMapArg(pointer, (64, 64), (64,), (row_count, 64), (128, 1), (1, 1))
    words = (ctypes.c_int64 * 16)(*[-1] * 16)

    patch_small_tensor_map(ctypes.addressof(words), sliced_weights, driver_version)

    assert list(words) == [-1, ~(is_cleared << 21)] + [-1] * 14


def test_encoded_tensor_maps_are_64_byte_aligned():
    (kernel,) = build_kernels(TmaGemmEngine(), make_problem(), DescribedGpu())
    tensors = [leaf for _, leaf in iter_leaves(kernel.arguments) if isinstance(leaf, TensorMapArg)]
    maps = [EncodedTensorMap(tensor, 0, 64, 13000) for tensor in tensors * 8]
    assert {encoded.host_address % 64 for encoded in maps} == {0}


def test_kernel_compiles_in_process_after_its_worker_is_interrupted():
    (kernel,) = build_kernels(DirectEngine(), make_problem(), DescribedGpu())
    key, interrupted = binary_cache.compute_code_key(kernel, 90), Future()
    interrupted.set_exception(KeyboardInterrupt())
    binary_cache._binaries[key] = interrupted
    assert binary_cache.get_binary(kernel, key, Target(DescribedGpu())).cubin


def test_kernel_compiles_with_an_unwritable_triton_cache_directory(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    (kernel,) = build_kernels(DirectEngine(), make_problem(), DescribedGpu())
    assert compile_kernel(kernel.erase_values(), 90).cubin
