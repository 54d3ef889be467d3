"""Each kernel's first configs on the GPU, with layers that random problems rarely produce."""

import numpy as np
import pytest

from tests.support import backends
from tests.support.candidates import group_by_engine_path, pin_candidate
from tests.support.cases import Case, Example
from tests.support.layouts import CHANNELS_FIRST, CHANNELS_LAST

pytestmark = backends.run_on("cupy")

DENSE = Case((5, 72, 23, 18), (136, 72, 3, 3), padding=1, dtype="float16", layout=CHANNELS_LAST)
GROUPED = DENSE.with_changes(
    x=(3, 64, 19, 13), w=(64, 4, 3, 3), groups=16, bias=True, activation="relu"
)
WGRAD = DENSE.with_changes(x=(8, 72, 16, 12), kind="wgrad")
DEPTHWISE = DENSE.with_changes(w=(72, 1, 3, 3), groups=72)
LAYERS = {
    "groups of 4": ("triton:grouped", GROUPED),
    "tall strips": ("triton:grouped", GROUPED.with_changes(x=(16, 64, 61, 45))),
    "groups of 8, strided": (
        "triton:grouped",
        GROUPED.with_changes(w=(64, 8, 3, 3), groups=8, stride=2),
    ),
    "groups of 2, dilated": (
        "triton:grouped",
        GROUPED.with_changes(w=(64, 2, 3, 2), groups=32, dilation=2),
    ),
    "groups of 16": (
        "triton:grouped",
        GROUPED.with_changes(w=(64, 16, 3, 3), groups=4, out="residual", residual=True),
    ),
    "groups with a residual": (
        "split/triton:grouped",
        GROUPED.with_changes(out="residual", residual=True),
    ),
    "grouped dgrad": ("triton:grouped", GROUPED.with_changes(kind="dgrad", dtype="bfloat16")),
    "dgrad": ("triton:boxed", DENSE.with_changes(kind="dgrad", flip=True)),
    "strided dgrad": ("triton:boxed", DENSE.with_changes(kind="dgrad", stride=2)),
    "strided dgrad with phases that have no taps": (
        "triton:boxed",
        DENSE.with_changes(kind="dgrad", w=(136, 72, 2, 1), padding=0, stride=(3, 2), bias=True),
    ),
    "strided depthwise dgrad": ("triton:depthwise", DEPTHWISE.with_changes(kind="dgrad", stride=2)),
    "strided depthwise dgrad, channels-first": (
        "triton:depthwise",
        DEPTHWISE.with_changes(
            kind="dgrad", w=(72, 1, 5, 5), padding=2, stride=2, layout=CHANNELS_FIRST
        ),
    ),
    "strided float32 dgrad": (
        "repack-crsk/triton:boxed",
        DENSE.with_changes(kind="dgrad", stride=2, dtype="float32", layout=CHANNELS_FIRST),
    ),
    "float32 dgrad": (
        "repack-crsk/triton:boxed",
        DENSE.with_changes(kind="dgrad", dtype="float32"),
    ),
    "float8": (
        "triton:boxed",
        DENSE.with_changes(
            x=(2, 256, 9, 9), w=(80, 256, 3, 3), dtype="float8_e4m3fn", out_dtype="float16"
        ),
    ),
    "strided 1x1": (
        "repack/triton:gemm",
        DENSE.with_changes(w=(136, 72, 1, 1), padding=0, stride=2, layout=CHANNELS_FIRST),
    ),
    "TMA wgrad": ("triton:boxed-wgrad", WGRAD),
    "strided TMA wgrad": ("triton:boxed-wgrad", WGRAD.with_changes(stride=(2, 1), flip=True)),
    "TMA wgrad with partial boxes": (
        "triton:boxed-wgrad",
        DENSE.with_changes(kind="wgrad", w=(136, 72, 1, 1), padding=0, stride=2, x=(8, 72, 29, 31)),
    ),
    "float32 wgrad": (
        "swap/repack/triton:boxed",
        WGRAD.with_changes(dtype="float32", stride=(1, 2)),
    ),
    "float32 wgrad with many split-K slices": (
        "swap/repack/triton:boxed",
        WGRAD.with_changes(x=(32, 16, 47, 45), w=(24, 16, 3, 3), dtype="float32"),
    ),
    "strided depthwise wgrad, channels-first": (
        "triton:depthwise-wgrad",
        DEPTHWISE.with_changes(kind="wgrad", stride=2, layout=CHANNELS_FIRST),
    ),
    "depthwise wgrad": ("triton:depthwise-wgrad", DEPTHWISE.with_changes(kind="wgrad")),
    "depthwise wgrad, channels-first": (
        "triton:depthwise-wgrad",
        DEPTHWISE.with_changes(kind="wgrad", layout=CHANNELS_FIRST),
    ),
    "7x7 depthwise, channels-first": (
        "triton:depthwise",
        DEPTHWISE.with_changes(w=(72, 1, 7, 7), layout=CHANNELS_FIRST),
    ),
    "float8 depthwise": (
        "triton:depthwise",
        DEPTHWISE.with_changes(dtype="float8_e4m3fn", out_dtype="float16"),
    ),
    "large K": ("triton:boxed", DENSE.with_changes(x=(2, 520, 7, 9), w=(40, 520, 3, 3), bias=True)),
    "many split-K slices": (
        "triton:gemm",
        DENSE.with_changes(x=(9, 16, 61, 61), w=(24, 16, 1, 1), kind="wgrad"),
    ),
}


@pytest.mark.parametrize("engine_path", ["triton:boxed", "triton:gemm"])
@pytest.mark.parametrize(
    "case",
    [
        LAYERS["float8"][1],
        LAYERS["float8"][1].with_changes(x=(2, 1024, 9, 9), w=(80, 1024, 3, 3)),
        DENSE.with_changes(x=(2, 2048, 9, 9), w=(80, 2048, 3, 3), out_dtype="float32"),
    ],
    ids=["float8", "float8 with split-K", "float16 to float32 with split-K"],
)
def test_large_k_with_positive_values_meets_the_error_bound(backend, engine_path, case):
    example = Example(case, backend)
    for values in example.values.values():
        values[...] = np.abs(values)
    example.run_and_verify(
        plan=pin_candidate(
            example, group_by_engine_path(example.list_candidate_names())[engine_path][0]
        )
    )


@pytest.mark.parametrize("name", LAYERS)
def test_first_configs_match_the_reference_and_do_not_spread_nan(backend, name):
    engine_path, case = LAYERS[name]
    example, example_with_nan = Example(case, backend), Example(case, backend)
    next(iter(example_with_nan.values.values()))[1, 5, 6, 7] = np.nan

    for candidate in group_by_engine_path(example.list_candidate_names())[engine_path][:4]:
        plan = pin_candidate(example, candidate)
        example.run_and_verify(plan=plan)
        example_with_nan.run_and_verify(plan=plan)


@pytest.mark.parametrize(
    ("engine_path", "case"),
    [
        ("triton:boxed-wgrad", WGRAD),
        ("triton:depthwise-wgrad", DEPTHWISE.with_changes(kind="wgrad")),
        ("swap/repack/triton:boxed", WGRAD.with_changes(dtype="float32")),
        ("cudnn", WGRAD.with_changes(dtype="float32", layout=CHANNELS_FIRST)),
    ],
)
@pytest.mark.parametrize("padding", [0, 1])
def test_nan_in_the_last_pixel_reaches_only_the_taps_that_read_it(
    backend, engine_path, case, padding
):
    example = Example(case.with_changes(x=(64, 72, 9, 13), padding=padding), backend)
    next(iter(example.values.values()))[-1, 5, -1, -1] = np.nan
    reversed_names = reversed(group_by_engine_path(example.list_candidate_names())[engine_path])
    for first_name in {name.partition("_")[0]: name for name in reversed_names}.values():
        example.run_and_verify(plan=pin_candidate(example, first_name))
