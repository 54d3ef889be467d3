"""Hypothesis strategies for every kind of problem that graphconv supports."""

import hypothesis
from hypothesis import strategies as st

from tests.support.cases import PER_CHANNEL, Case, get_normalizing_alpha
from tests.support.layouts import CHANNELS_FIRST, CHANNELS_LAST, Layout
from tests.support.reference import ACTIVATIONS

KINDS = ("forward", "dgrad", "wgrad", "transposed")
FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")
QUANTIZED_DTYPES = ("int8", "float8_e4m3fn")
NAMED_ACTIVATIONS = tuple(name for name in ACTIVATIONS if name != "clamp")

_PARAMETERIZED_ACTIVATIONS = [
    ("leaky_relu", {"slope": 0.2}),
    ("elu", {"alpha": 0.5}),
    ("softplus", {"beta": 2.0}),
    ("clamp", {"low": -0.5, "high": 1.0}),
]
# Fast engines need multiples of 8 or 16, and other counts exercise the rewrites.
_CHANNEL_COUNTS = (8, 16, 16, 32, 32, 64, 24, 1, 2, 3, 5, 7, 12, 17, 33)
_MAX_SIZE_BY_RANK = {1: 70, 2: 18, 3: 7}


def sample_cases(strategy, count, seed):
    """Return `count` cases with distinct shapes. The result is deterministic for a given `seed`."""
    cases_by_shape = {}

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count + 1,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        database=None,
        deadline=None,
    )
    @hypothesis.given(strategy)
    def collect_case(case):
        # Hypothesis tends to vary one detail of a case, which is not worth a compilation.
        hypothesis.assume((case.x, case.w) not in cases_by_shape)
        cases_by_shape[case.x, case.w] = case

    collect_case()
    return list(cases_by_shape.values())[1:]  # The first is the simplest, regardless of the seed.


@st.composite
def cases(draw, kind, rank, dtype):
    def choose_from(*choices):
        return draw(st.sampled_from(choices))

    case = _draw_geometry(choose_from, kind, rank).with_changes(dtype=dtype)
    case = (
        _draw_quantized_epilogue(choose_from, case)
        if dtype in QUANTIZED_DTYPES
        else _draw_epilogue(choose_from, case)
    )
    layout = choose_from(CHANNELS_LAST, CHANNELS_LAST, CHANNELS_FIRST, None)
    if layout is None:
        names = ("x", "w", "dy", "bias", "residual", "alpha")
        case = case.with_changes(layouts={name: draw(layouts(rank + 2)) for name in names})
    out = choose_from(None, None, None, "like the input", "any", "residual")
    if out == "residual":
        can_alias = case.residual is True and not case.residual_repeats and layout
        out = out if can_alias else None
    elif out:
        strided = draw(layouts(rank + 2))._replace(repeated=None)
        out = layout if layout and out != "any" else strided
    return case.with_changes(
        layout=layout or CHANNELS_FIRST, out=out, indexed_last=choose_from(False, False, True)
    )


@st.composite
def layouts(draw, ndim):
    order = draw(st.sampled_from(["first", "last"]) | st.permutations(range(ndim)).map(tuple))
    modifier = draw(st.sampled_from([None, "sliced", "stepped", "reversed", "repeated"]))
    modifiers = {modifier: draw(st.sampled_from(range(ndim)))} if modifier else {}
    return Layout(order, shift=draw(st.sampled_from([0, 0, 1, 3, 4])), **modifiers)


def _draw_geometry(choose_from, kind, rank):
    grouping = choose_from("dense", "dense", "grouped", "depthwise")
    if grouping == "depthwise":
        groups, channels, filters = choose_from(*_CHANNEL_COUNTS), 1, choose_from(1, 1, 2, 3)
    else:
        groups = choose_from(2, 3, 4) if grouping == "grouped" else 1
        channels, filters = choose_from(*_CHANNEL_COUNTS), choose_from(*_CHANNEL_COUNTS)
    is_pointwise = choose_from(False, False, False, False, False, True)
    axes = [_draw_axis(choose_from, kind, rank, is_pointwise) for _ in range(rank)]
    sizes, filter_sizes, stride, padding, dilation, output_padding = zip(*axes, strict=True)
    w = (groups * channels, filters) if kind == "transposed" else (groups * filters, channels)
    return Case(
        (choose_from(2, 1, 3, 4), groups * channels, *sizes),
        (*w, *filter_sizes),
        kind,
        stride=stride,
        padding=padding,
        dilation=dilation,
        output_padding=output_padding if kind == "transposed" else 0,
        groups=groups,
        flip=choose_from(False, False, False, True),
    )


def _draw_axis(choose_from, kind, rank, is_pointwise):
    filter_size = 1 if is_pointwise else choose_from(3, 3, 1, 2, *([4, 5, 7] if rank < 3 else []))
    stride, dilation = choose_from(1, 1, 1, 2, 2, 3), choose_from(1, 1, 1, 1, 2, 3)
    dilated_size = (filter_size - 1) * dilation + 1
    before, after = choose_from(
        (dilated_size // 2,) * 2, (dilated_size // 2,) * 2, (0, 0), None
    ) or (
        choose_from(*range(dilated_size + 2)),
        choose_from(*range(dilated_size + 2)),
    )
    if kind == "transposed":
        min_size = -((dilated_size - before - after - 1) // stride) + 1
    else:
        min_size = dilated_size - before - after
    size = max(choose_from(*range(1, _MAX_SIZE_BY_RANK[rank] + 1)), min_size)
    return (
        size,
        filter_size,
        stride,
        (before, after),
        dilation,
        choose_from(*range(max(stride, dilation))),
    )


def _draw_epilogue(choose_from, case):
    if choose_from(False, False, False, True):
        return case
    is_half = case.dtype in ("float16", "bfloat16")
    case = _draw_activation_and_residual(choose_from, case).with_changes(
        bias=choose_from(True, True, False, "float32" if is_half else True),
        out_dtype=choose_from(*[None] * 7, "float32" if is_half else None),
    )
    if choose_from(False, False, True):
        return case.with_changes(
            alpha=choose_from(0.5, -1.25, 1.0, PER_CHANNEL),
            beta=choose_from(1.0, 0.75, -2.0),
            out_scale=choose_from(None, None, None, 1.5, PER_CHANNEL),
        )
    return case


def _draw_quantized_epilogue(choose_from, case):
    out_dtypes = ("int32", "int8", "int8") if case.dtype == "int8" else ("float16", "bfloat16")
    case = case.with_changes(out_dtype=choose_from(*out_dtypes, "float16", "float32"))
    if case.out_dtype == "int32":
        return case.with_changes(
            bias=choose_from(False, "int32"), activation=choose_from(None, "relu")
        )
    case = _draw_activation_and_residual(choose_from, case).with_changes(
        bias=choose_from("float32", False),
        alpha=choose_from(get_normalizing_alpha(case), PER_CHANNEL),
    )
    if case.out_dtype == "int8":
        return case.with_changes(out_scale=choose_from(1 / 40, PER_CHANNEL), beta=1 / 64)
    return case


def _draw_activation_and_residual(choose_from, case):
    # Real models mostly use ReLU or nothing, and cuDNN's precompiled engines support only those.
    common = ["relu", "relu", None] * 3
    case = case.with_changes(
        activation=choose_from(*common, *NAMED_ACTIVATIONS, *_PARAMETERIZED_ACTIVATIONS)
    )
    if choose_from(False, True):
        repeats = choose_from((), (), (), (), (0,), (1,), tuple(range(2, len(case.x))))
        after = choose_from(False, False, True)
        return case.with_changes(
            residual=True, residual_repeats=repeats, add_after_activation=after
        )
    return case
