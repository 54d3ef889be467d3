"""Runs the Triton kernels and the rewrites on the CPU, in Triton's interpreter.

The interpreter must be enabled before Triton is imported, so this is a separate program:
`python -m tests.support.interpreter SEED COUNT` checks COUNT random problems on each engine path.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"

import math
import random
import sys
from collections import Counter
from itertools import product
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from graphconv import TensorDesc
from graphconv.devices import CPU
from graphconv.devices.host import view_host_memory
from graphconv.engines.cpu import CpuEngine
from graphconv.engines.rewrites import (
    ChunkRewrite,
    MergeGroupsRewrite,
    RepackRewrite,
    StridePhaseRewrite,
    UnfusedEpilogueRewrite,
    WgradAsFpropRewrite,
)
from graphconv.engines.triton import compiler, launch
from graphconv.engines.triton.arguments import (
    IntArg,
    PointerArg,
    ScaleArg,
    TensorMapArg,
    map_leaves,
)
from graphconv.engines.triton.depthwise import DepthwiseEngine
from graphconv.engines.triton.depthwise_wgrad import DepthwiseWgradEngine
from graphconv.engines.triton.direct import DirectEngine
from graphconv.engines.triton.gemm import GemmEngine
from graphconv.engines.triton.grouped import GroupedEngine
from graphconv.engines.triton.kernels import dependent_launch, epilogue, math_functions
from graphconv.engines.triton.tma_gemm import TmaGemmEngine
from graphconv.engines.triton.tma_wgrad import TmaWgradEngine
from graphconv.graph import ConvKind
from graphconv.planning.planner import PLANNER
from graphconv.runtime.program import Program
from tests.support import backends
from tests.support.accuracy import assert_close
from tests.support.candidates import group_by_engine_path, pin_candidate
from tests.support.cases import Case, Example
from tests.support.layouts import CHANNELS_LAST
from tests.support.quantized import QuantizedLayer
from tests.support.strategies import KINDS, cases, sample_cases

# The interpreter's float8 implementation does not preserve NaN.
_CAPABILITY_WITHOUT_FLOAT8 = 80
# Features that random problems rarely reach: merged groups, stride phases, split-K, and filters
# that are too large to unroll.
RARE_CASES = [
    Case((2, 32, 5, 4), (32, 4, 3, 3), groups=8, padding=1, bias=True, activation="relu"),
    Case((1, 32, 4, 4), (32, 8, 3, 3), "dgrad", groups=4, padding=1, residual=True),
    Case((3, 24, 9, 7), (40, 24, 3, 2), stride=(2, 1), padding=1, dilation=(1, 2), bias=True),
    Case((2, 16, 3, 4), (16, 24, 2, 2), "transposed", stride=2, bias=True),
    Case((1, 512, 2, 3), (16, 512, 3, 3), padding=1, residual=True, alpha=0.5),
    Case((1, 16, 9, 8), (16, 1, 7, 7), groups=16, padding=3, bias=True, residual=True),
    Case((2, 8, 9, 8), (8, 1, 3, 3), "dgrad", groups=8, padding=2, dilation=2),
    Case((2, 34, 20), (66, 17, 1), padding=1, groups=2),
    Case((2, 24, 6, 9), (24, 1, 3, 3), "wgrad", groups=24, stride=2, padding=1, flip=True),
    Case((1, 8, 3, 9), (8, 1, 7, 5), "wgrad", groups=8, padding=3, residual=True),
    Case(
        (2, 8, 7, 6), (8, 1, 5, 3), "dgrad", groups=8, stride=2, padding=1, flip=True, residual=True
    ),
    Case((2, 24, 5, 6), (16, 24, 3, 2), "dgrad", padding=1, dilation=(2, 1), flip=True, bias=True),
    Case((2, 16, 7, 6), (24, 16, 3, 3), "dgrad", stride=2, padding=1),
    Case((3, 40, 5), (16, 40, 1), "dgrad"),
    Case((2, 32, 9, 7), (32, 2, 3, 3), groups=16, stride=2, padding=1, dilation=(2, 1)),
    Case((1, 16, 21), (16, 16, 3), padding=1, residual=True, activation="gelu"),
    Case((2, 5, 7, 6), (8, 5, 1, 2), stride=(3, 2)),
    Case((2, 36, 5, 4), (18, 4, 3, 2), "wgrad", groups=9, padding=1),
    Case((7, 24, 6, 8), (40, 24, 3, 3), "wgrad", padding=1, stride=(1, 2), flip=True),
    Case((9, 24, 13, 11), (16, 24, 1, 1), "wgrad", residual=True),
    Case((0, 8, 5, 5), (8, 8, 3, 3), "wgrad"),
]


class InterpretedLauncher(Program):
    def __init__(self, kernel, target):
        self._kernel = kernel

    def run(self, addresses, scales, stream):
        def convert_argument(leaf):
            if isinstance(leaf, TensorMapArg):
                return TmaEmulator(leaf, addresses[leaf.pointer.slot] + leaf.pointer.offset)
            if isinstance(leaf, PointerArg):
                number, dtype = addresses[leaf.slot] + leaf.offset, np.uint64
                assert number % leaf.alignment == 0
            elif isinstance(leaf, IntArg):
                number, dtype = leaf.value, np.int64 if leaf.is_int64 else np.int32
                assert number % leaf.divisibility == 0
            elif isinstance(leaf, ScaleArg):
                number, dtype = scales[leaf.index], leaf.dtype.numpy
            else:
                return leaf
            triton_type = tl.str_to_ty(
                compiler.get_argument_type_name(leaf, _CAPABILITY_WITHOUT_FLOAT8), None
            )
            return tl.tensor(
                interpreter.TensorHandle(np.array([number], dtype), triton_type), triton_type
            )

        function = compiler.get_kernel_function(self._kernel)
        interpreter.interpreter_builder.set_grid_dim(self._kernel.cta_count, 1, 1)
        with np.errstate(all="ignore"):
            for cta in range(self._kernel.cta_count):
                interpreter.interpreter_builder.set_grid_idx(cta, 0, 0)
                function.rewrite()(*map_leaves(convert_argument, self._kernel.arguments))


class TmaEmulator:
    """Loads TMA boxes as the hardware does. The interpreter's descriptors lack element strides."""

    def __init__(self, tensor, address):
        desc = TensorDesc(tensor.shape, tensor.pointer.dtype, tensor.strides)
        self._tensor, self._array = tensor, view_host_memory(desc, address)
        self._type = tl.str_to_ty(
            compiler.get_element_type_name(desc.dtype, _CAPABILITY_WITHOUT_FLOAT8), None
        )
        self.dtype = self._type
        if self._type == tl.uint8:
            self._array = self._array.view(np.uint8)

    def load(self, coordinates):
        tensor, box = self._tensor, self._array
        for axis, box_size in enumerate((*tensor.box_shape, tensor.block_shape[-1])):
            index = int(coordinates[axis].handle.data.item()) + tensor.element_strides[
                axis
            ] * np.arange(box_size)
            box = np.take(box, index, axis, mode="clip")
            np.moveaxis(box, axis, 0)[(index < 0) | (index >= tensor.shape[axis])] = 0
        handle = interpreter.TensorHandle(box.reshape(tensor.block_shape), self._type)
        return tl.tensor(handle, tl.block_type(self._type, list(tensor.block_shape)))


def _wrap_elementwise(function):
    def apply_function(v, *others):
        data = function(v.handle.data, *(other.handle.data for other in others))
        triton_type = tl.int32 if data.dtype == np.int32 else v.dtype
        data = data.astype(np.int32 if triton_type == tl.int32 else v.handle.data.dtype)
        return tl.tensor(
            interpreter.TensorHandle(data, triton_type), v.type.with_element_ty(triton_type)
        )

    return apply_function


def _truncate_to_int8(values):
    return np.nan_to_num(values).clip(-128, 127).astype(np.int32)


def _truncate_to_tf32(operand):
    """Tensor cores ignore the 13 lowest bits of a float32 operand."""
    if operand.data.dtype != np.float32:
        return operand
    data = (operand.data.view(np.int32) & -0x2000).view(np.float32)
    return interpreter.TensorHandle(data, operand.dtype)


def list_engines(problem, target):
    crsk_filter = problem.kind is ConvKind.DGRAD and problem.dtype.itemsize != 2
    return [
        GemmEngine(),
        TmaGemmEngine(),
        TmaWgradEngine(),
        GroupedEngine(),
        DepthwiseWgradEngine(),
        StridePhaseRewrite(GemmEngine()),
        WgradAsFpropRewrite(RepackRewrite(TmaGemmEngine())),
        DirectEngine(),
        DepthwiseEngine(),
        RepackRewrite(DepthwiseEngine(), crsk_filter=True),
        RepackRewrite(GemmEngine(), crsk_filter),
        RepackRewrite(TmaGemmEngine(), crsk_filter),
        RepackRewrite(UnfusedEpilogueRewrite(CpuEngine())),
        UnfusedEpilogueRewrite(CpuEngine()),
        MergeGroupsRewrite(CpuEngine()),
        ChunkRewrite(CpuEngine(), max_chunk_bytes=600),
    ]


def install_interpreter():
    """Emulate what only the compiler provides: libdevice, and attribute access on constexprs."""
    functions = {name: getattr(np, name) for name in ("exp", "expm1", "log1p", "tanh", "copysign")}
    functions["erf"] = np.vectorize(math.erf)
    functions["double2int_rz"] = lambda v: (
        np.nan_to_num(v.astype(np.float64)).clip(-(2**31), 2**31 - 1).astype(np.int32)
    )
    math_functions.libdevice = epilogue.libdevice = SimpleNamespace(
        fast_dividef=lambda a, b: a / b, **{n: _wrap_elementwise(f) for n, f in functions.items()}
    )
    tl.constexpr.__getattr__ = lambda self, name: getattr(self.__dict__["value"], name)
    # Patch the language only once, because the interpreter's `__index__` fails with NumPy 2.4.
    interpreter._patch_lang(math_functions.exp.fn)
    interpreter._patch_lang(tl.zeros.fn)
    interpreter._patch_lang = lambda function: None
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())
    # The interpreter's comparisons keep the operands' type, so a scalar result needs int1 to splat.
    splat, handle = interpreter.interpreter_builder.create_splat, interpreter.TensorHandle
    interpreter.interpreter_builder.create_splat = lambda triton_type, value: splat(
        triton_type, handle(value.data, tl.int1) if value.data.dtype == bool else value
    )
    dot = interpreter.interpreter_builder.create_dot
    interpreter.interpreter_builder.create_dot = lambda a, b, *rest: dot(
        _truncate_to_tf32(a), _truncate_to_tf32(b), *rest
    )
    tl.range = lambda *bounds, **hints: map(interpreter._implicit_cvt, range(*bounds))
    dependent_launch.prefetch_to_l2 = lambda address, nbytes: None
    epilogue.truncate_to_int8 = _wrap_elementwise(_truncate_to_int8)
    dependent_launch.gdc_wait = dependent_launch.gdc_launch_dependents = lambda: None
    CPU.capability, CPU.sm_count, CPU.max_shared_bytes = 90, 2, 232448
    launch.KernelLauncher = InterpretedLauncher
    PLANNER._list_engines = list_engines


def check_erf():
    """Verify the kernels' own approximation of erf."""
    points = np.append(np.linspace(-6, 6, 4093), [np.inf, -np.inf, np.nan]).astype(np.float32)
    triton_type = tl.block_type(tl.float32, [len(points)])
    actual = math_functions.erf(
        tl.tensor(interpreter.TensorHandle(points, tl.float32), triton_type)
    ).handle.data
    np.testing.assert_allclose(actual, [*map(math.erf, points)], rtol=0, atol=2e-7)
    assert actual[-3:-1].tolist() == [1, -1]


def check_float32_range():
    """Verify both GEMM kernels on subnormal operands, on maximal ones, and on infinity."""
    case = Case((1, 32, 4, 4), (16, 32, 3, 3), padding=1, layout=CHANNELS_LAST)
    largest = np.finfo(np.float32).max
    for x_scale, w_scale, outlier in [
        (1e-42, 1e36, 0),
        (1e36, 1e-39, 0),
        (1e-41, 1e10, 0),
        (1e-41, 1e37, np.nan),
        (1e20, 1e-40, np.inf),
        (1, 4, largest),
        (1, 1, -np.inf),
    ]:
        example = Example(case, backends.load_backend("numpy"))
        for name, scale in (("x", x_scale), ("w", w_scale)):
            example.values[name][...] = example.values[name].astype(np.float64) * scale
        example.values["x"][0, 3, 0, 0] = outlier
        names = group_by_engine_path(example.list_candidate_names())
        for engine_path in ("triton:gemm", "triton:boxed"):
            actual = example.run_plan(pin_candidate(example, names[engine_path][0]))
            assert_close(actual, example.expected, 1e-5)


def main(seed, count):
    install_interpreter()
    check_erf()
    check_float32_range()
    rng, run_counts = random.Random(seed), Counter()
    # The interpreter has no arithmetic in bfloat16.
    shards = [*product(KINDS, (1, 2, 3), ("float16", "float32", "float64"))]
    shards += product(["forward"], (1, 2, 2), ("int8", "float8_e4m3fn"))
    selected_cases = [
        case.with_changes(dtype="float16", layout=CHANNELS_LAST) for case in RARE_CASES
    ]
    selected_cases.append(
        Case((2, 3, 9, 5), (3, 1, 3, 3), groups=3, stride=2, padding=1, bias=True)
    )
    selected_cases.append(Case((2, 3, 9, 5), (3, 1, 3, 3), "wgrad", groups=3, padding=1))
    selected_cases.append(
        Case((1, 4, 5, 5), (4, 1, 3, 3), groups=4, dtype="float8_e4m3fn", out_dtype="float16")
    )
    while len(selected_cases) < len(RARE_CASES) + 2 + count:
        (case,) = sample_cases(cases(*rng.choice(shards)), 1, rng.getrandbits(32))
        if (
            math.prod(case.result_shape) * case.reduction_size < 200_000
            and case.out_dtype != "bfloat16"
        ):
            selected_cases.append(case)
    for format in ("NCHW4", "NCHW32"):
        layer = QuantizedLayer(backends.load_backend("numpy"), format, full_bias=True)
        infos = layer.operator.get_all_algorithms_info(**layer.layouts)
        for engine_path, names in group_by_engine_path(info.desc.name for info in infos).items():
            if "triton:gemm" in engine_path or "triton:boxed" in engine_path:
                layer.operator.execution_policy().algo = rng.choice(names)
                layer.run_operator()
                layer.verify_output()
                run_counts[f"packed:{engine_path}"] += 1
    for case in selected_cases:
        example = Example(case, backends.load_backend("numpy"))
        is_strided_dgrad = example.graph.problem.is_strided_dgrad
        for engine_path, names in group_by_engine_path(example.list_candidate_names()).items():
            needs_phases = is_strided_dgrad and "phases/" not in engine_path
            if engine_path != "triton:direct" or case.reduction_size < 300:
                example.run_and_verify(plan=pin_candidate(example, rng.choice(names)))
                run_counts["phased:" * needs_phases + engine_path] += 1
    print(*sorted(run_counts), sep="\n")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
