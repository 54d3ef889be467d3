"""NCHW4 and NCHW32 images, which GPU kernels read and write without a copy."""

import itertools

import numpy as np
import pytest

from graphconv import InvalidValueError, NoPlanError, Options
from graphconv.arrays.numpy import NUMPY
from graphconv.cache.keys import PlanKey
from graphconv.devices import CPU
from graphconv.engines.cpu import CpuEngine
from graphconv.engines.rewrites import ChunkRewrite
from graphconv.errors import UnsupportedError
from graphconv.graph import ConvKind, PackedDesc
from graphconv.graph.serialization import deserialize_problem, serialize_problem
from graphconv.megengine import ConvBiasForward, Param, TensorND
from graphconv.megengine.lowering import lower_operator
from graphconv.planning.planner import PLANNER
from tests.support import backends, reference
from tests.support.accuracy import assert_close
from tests.support.candidates import group_by_engine_path
from tests.support.described import DescribedGpu
from tests.support.quantized import LANES, QuantizedLayer, convert_to_format


def lower_layer(host_backend, format, capability=90, groups=1):
    layer = QuantizedLayer(host_backend, format, groups)
    return lower_operator(ConvKind.FORWARD, layer.param, layer.layouts, DescribedGpu(capability))


def pin_each_engine_path(operator, layouts):
    """Pin the first and last candidate of each non-cuDNN engine path, and yield that path."""
    names = [info.desc.name for info in operator.get_all_algorithms_info(**layouts)]
    for engine_path, (name, *others) in group_by_engine_path(names).items():
        if "cudnn" not in engine_path:
            for operator.execution_policy().algo in (name, *others[-1:]):
                yield engine_path


@pytest.mark.parametrize("format", LANES)
def test_blocked_view_strides_match_packed_array(format):
    values = np.arange(2 * 64 * 3 * 5).reshape(2, 64, 3, 5)
    packed, memory = (
        PackedDesc(values.shape, "int32", LANES[format]),
        convert_to_format(values, format),
    )
    assert packed.to_blocked_view(packed).strides == tuple(
        s // memory.itemsize for s in memory.strides
    )


@pytest.mark.parametrize("format", LANES)
def test_only_filter_is_staged_for_dense_layer_on_sm_90(host_backend, format):
    assert [*lower_layer(host_backend, format).schedule.temporaries] == ["staged_filter"]
    assert len(lower_layer(host_backend, format, capability=75).schedule.stages) == 1 + 4
    assert not lower_layer(host_backend, format, groups=2).problem.is_packed


def test_chunk_rewrite_rejects_packed_problem(host_backend):
    with pytest.raises(UnsupportedError, match="packed"):
        ChunkRewrite(CpuEngine(), max_chunk_bytes=100).build_schedule(
            lower_layer(host_backend, "NCHW4").problem, CPU
        )


def test_packed_problem_round_trips_and_is_rejected_on_cpu(host_backend):
    problem, options = lower_layer(host_backend, "NCHW4").problem, Options()
    stored = serialize_problem(problem)

    assert deserialize_problem(stored) == problem != lower_layer(host_backend, "NCHW32").problem
    with pytest.raises(InvalidValueError, match="can be packed"):
        deserialize_problem(stored | {"kind": "dgrad"})
    with pytest.raises(NoPlanError, match="require a GPU"):
        PLANNER.get_selection(PlanKey.from_options(problem, CPU, options), options, NUMPY)


@backends.run_on("cupy")
@pytest.mark.parametrize("format", LANES)
def test_every_engine_path_is_correct_on_quantized_layer(backend, format):
    layer, engine_paths = QuantizedLayer(backend, format, full_bias=True), set()
    for engine_path in pin_each_engine_path(layer.operator, layer.layouts):
        layer.tensors["dst"].array.fill(0)
        layer.run_operator()
        layer.verify_output()
        engine_paths.add(engine_path)
    assert {"triton:gemm", "repack/triton:gemm"} <= engine_paths


@backends.run_on("cupy")
@pytest.mark.parametrize(
    ("format", "window", "sizes"),
    [
        *itertools.product(
            LANES,
            [(1, 1), (1, 2), (3, 2)],
            [(3, 96, 160, 7, 5), (1, 1024, 64, 4, 4), (3, 64, 96, 6, 6)],
        )
    ],
)
def test_every_engine_path_is_correct_with_partial_tiles_and_split_k(
    backend, format, window, sizes
):
    (taps, stride), (batch, channels, filters, *spatial) = window, sizes
    generator, pad = np.random.default_rng(0), taps // 2
    x = generator.standard_normal((batch, channels, *spatial)).astype(np.float16)
    w = generator.standard_normal((filters, channels, taps, taps)).astype(np.float16)
    y = reference.forward(x, w, reference.Geometry((stride,) * 2, ((pad, pad),) * 2, (1, 1), 1))
    arrays = {"src": x, "filter": w, "dst": np.zeros(y.shape, np.float16)}
    tensors = {
        name: TensorND(backend.from_numpy(convert_to_format(a, format)))
        for name, a in arrays.items()
    }
    param = Param("CROSS_CORRELATION", pad, pad, stride, stride, format=format)
    operator = ConvBiasForward(param, device=backend.device)

    for _ in pin_each_engine_path(
        operator, {name: tensor.layout for name, tensor in tensors.items()}
    ):
        tensors["dst"].array.fill(np.nan)
        operator.exec(**tensors)
        assert_close(backend.to_numpy(tensors["dst"].array), convert_to_format(y, format))
