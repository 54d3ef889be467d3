"""Unbatched input and `padding_mode` in each array library, against torch.nn.functional."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

import graphconv
from graphconv import InvalidTypeError, InvalidValueError
from tests.support import backends

torch = pytest.importorskip("torch")
F = torch.nn.functional

CHANNELS_LAST_FORMATS = {1: "NWC", 2: "NHWC", 3: "NDHWC"}
with_each_rank = pytest.mark.parametrize("rank", [1, 2, 3])
with_each_mode = pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
assert_close = partial(np.testing.assert_allclose, rtol=1e-10, atol=1e-10, strict=True)


def make_arrays(*shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape) for shape in shapes]


def call_torch(function, *arrays, **keywords):
    return function(*map(torch.from_numpy, arrays), **keywords).numpy()


def move_channels_last(array, rank):
    return np.ascontiguousarray(np.moveaxis(array, -1 - rank, -1))


@with_each_rank
@pytest.mark.parametrize("kind", ["conv", "conv_transpose"])
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_unbatched_call_with_residual_and_out_matches_torch(backend, rank, kind, is_channels_last):
    name = f"{kind}{rank}d"
    x, w, bias = make_arrays((3, *(4, 5, 6)[:rank]), (3, 3, *[2] * rank), (3,))
    linear = call_torch(getattr(F, name), x, w, bias, stride=2)
    residual = np.cos(linear)
    arrays = [x, w, residual, np.maximum(linear + residual, 0)]
    function = partial(getattr(graphconv, name), stride=2, activation="relu")
    if is_channels_last:
        arrays = [move_channels_last(array, rank) for array in arrays]
        function = partial(function, data_format=CHANNELS_LAST_FORMATS[rank])
    x, w, residual, bias = map(backend.from_numpy, (*arrays[:3], bias))

    for _ in range(2):  # The second call is warm.
        result = backend.to_numpy(function(x, w, bias, residual=residual))
        assert_close(result, arrays[3])
        assert result.flags.c_contiguous
    assert function(x, w, bias, residual=residual, out=residual) is residual
    assert_close(backend.to_numpy(residual), arrays[3])


def test_unbatched_call_shares_its_plan_with_a_batch_of_one():
    x, w, residual = make_arrays((3, 4, 5), (2, 3, 1, 1), (2, 1, 1))

    batched = graphconv.conv2d(x[None], w, residual=residual[None])

    assert_close(graphconv.conv2d(x, w, residual=residual), batched[0])
    assert graphconv.cache_info().misses == 1


@pytest.mark.parametrize("name", ["residual", "out"])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_unbatched_call_rejects_batched_residual_or_out(name, requires_grad):
    x, w = torch.ones(2, 4, requires_grad=requires_grad), torch.ones(2, 2, 1)
    with pytest.raises(InvalidValueError, match=rf"{name} has shape \(1, 2, 4\), but x has no"):
        graphconv.conv1d(x, w, **{name: torch.ones(1, 2, 4)})


@with_each_rank
@with_each_mode
@pytest.mark.parametrize("batch_shape", [(), (0,), (2,)])
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_padding_mode_matches_torch(backend, rank, mode, batch_shape, is_channels_last):
    x, w = make_arrays((*batch_shape, 2, *(4, 5, 6)[:rank]), (3, 2, *[2] * rank))
    padded = call_torch(F.pad, x, pad=(2, 2, 1, 0, 1, 3)[-2 * rank :], mode=mode)
    expected = call_torch(getattr(F, f"conv{rank}d"), padded, w)
    keywords = {"padding": [(1, 3), (1, 0), 2][:rank], "padding_mode": mode}
    if is_channels_last:
        x, w, expected = (move_channels_last(array, rank) for array in (x, w, expected))
        keywords["data_format"] = CHANNELS_LAST_FORMATS[rank]

    result = getattr(graphconv, f"conv{rank}d")(*map(backend.from_numpy, (x, w)), **keywords)

    assert_close(backend.to_numpy(result), expected)


@with_each_mode
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_padding_mode_keeps_memory_order(backend, mode, channels, is_channels_last):
    x, w = make_arrays((2, channels, 4, 5), (3, channels, 3, 3))
    if is_channels_last:
        x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
    convolve = partial(graphconv.conv2d, *map(backend.from_numpy, (x, w)), padding=1)

    actual, expected = map(backend.to_numpy, (convolve(padding_mode=mode), convolve()))

    assert actual.strides == expected.strides


@with_each_mode
@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16])
def test_padding_mode_supports_narrow_dtypes(backend, mode, dtype):
    x, w = (array.round() for array in make_arrays((2, 2, 5), (3, 2, 3)))
    operands = [backend.from_numpy(array.astype(dtype)) for array in (x, w)]

    result = graphconv.conv1d(*operands, padding=1, padding_mode=mode, out_dtype="float32")

    expected = call_torch(F.conv1d, call_torch(F.pad, x, pad=(1, 1), mode=mode), w)
    assert_close(backend.to_numpy(result), expected.astype(np.float32))


def test_unbatched_dlpack_input_is_padded():
    x, w = make_arrays((2, 5), (3, 2, 3))
    operands = map(backends.DLPackOnlyArray, (x, w))

    result = graphconv.conv1d(*operands, padding=1, padding_mode="circular")

    assert_close(result, call_torch(F.conv1d, call_torch(F.pad, x, pad=(1, 1), mode="circular"), w))


@pytest.mark.parametrize(("mode", "limit"), [("reflect", 3), ("circular", 4)])
def test_padding_beyond_torchs_limit_is_rejected(backend, mode, limit):
    x, w = map(backend.from_numpy, make_arrays((1, 1, 8, 4), (1, 1, 1, 1)))

    assert graphconv.conv2d(x, w, padding=limit, padding_mode=mode).shape[3] == 4 + 2 * limit
    with pytest.raises(InvalidValueError, match="at least 5, but spatial axis 1 of x has size 4"):
        graphconv.conv2d(x, w, padding=limit + 1, padding_mode=mode)


def test_invalid_calls_with_padding_mode_name_the_cause():
    x, w = make_arrays((1, 1, 4), (1, 1, 1))
    reflect = {"padding": 1, "padding_mode": "reflect"}

    with pytest.raises(InvalidValueError, match="padding_mode is 'edge'; use 'zeros', "):
        graphconv.conv1d(x, w, padding_mode="edge")
    with pytest.raises(InvalidValueError, match="support only 'zeros'"):
        graphconv.conv_transpose1d(x, w, **reflect)
    with pytest.raises(InvalidValueError, match="support only 'zeros'"):
        graphconv.conv_dgrad(x, w, (1, 1, 2), **reflect)
    with pytest.raises(InvalidValueError, match="2-D convolution needs 4 axes"):
        graphconv.conv2d(x, w, **reflect)
    with pytest.raises(InvalidValueError, match="spatial axis 0 of x has size 0"):
        graphconv.conv1d(x[..., :0], w, padding=1, padding_mode="replicate")
    with pytest.raises(InvalidTypeError, match="x is a masked array"):
        graphconv.conv1d(np.ma.array(x), w, **reflect)
    with pytest.raises(InvalidTypeError, match="w is a NumPy array, but x is a torch array"):
        graphconv.conv1d(torch.from_numpy(x), w, **reflect)
