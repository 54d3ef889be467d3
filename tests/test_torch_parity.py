"""Unbatched input, `padding_mode` and meta tensors under autograd and tracers."""

import pytest

import graphconv
from graphconv import InvalidValueError

torch = pytest.importorskip("torch")

TRACERS = {
    "eager": lambda module, x: module,
    "compile": lambda module, x: torch.compile(module, backend="aot_eager", fullgraph=True),
    "compile dynamic": lambda module, x: torch.compile(
        module, backend="aot_eager", fullgraph=True, dynamic=True
    ),
    "export": lambda module, x: torch.export.export(module, (x,)).module(),
}


class ChannelsLastConv(torch.nn.Conv2d):
    """Computes `Conv2d(x) + x` for an `x` whose last axis is the channel axis."""

    def forward(self, x):
        return graphconv.conv2d(
            x, self.weight.movedim(1, -1), self.bias, padding=self.padding, dilation=self.dilation,
            padding_mode=self.padding_mode, residual=x, data_format="NHWC",
        )  # fmt: skip


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("batch_shape", [(), (2,)])
def test_result_and_gradients_match_torchs_module(trace, mode, batch_shape):
    torch.manual_seed(0)
    torch.compiler.reset()
    layer = ChannelsLastConv(3, 3, (2, 3), 1, "same", (1, 2), padding_mode=mode).double()
    x = torch.randn(*batch_shape, 5, 6, 3, dtype=torch.float64, requires_grad=True)

    actual = trace(layer, x)(x)

    expected = torch.nn.Conv2d.forward(layer, x.movedim(-1, -3)).movedim(-3, -1) + x
    torch.testing.assert_close(actual, expected)
    leaves, dy = (x, layer.weight, layer.bias), torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, dy) for y in (actual, expected)))


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_meta_result_has_the_layout_of_the_real_result_and_needs_no_plan(mode):
    def run_layer(device):
        x = torch.ones(2, 5, 6, 3, dtype=torch.float16, device=device).movedim(-1, 1)
        w = x.new_ones(4, 3, 3, 3)
        return graphconv.conv2d(x, w, padding=1, padding_mode=mode, out_dtype="float32")

    actual = run_layer("meta")

    assert actual.is_meta and graphconv.cache_info().misses == 0
    expected = run_layer("cpu")
    assert (actual.shape, actual.stride()) == (expected.shape, expected.stride())
    assert actual.dtype is expected.dtype


def test_invalid_calls_with_meta_tensors_name_the_cause():
    x, w = torch.ones(1, 2, 4, device="meta"), torch.ones(2, 2, 1, device="meta")

    with pytest.raises(InvalidValueError, match="x has 1 channel"):
        graphconv.conv1d(x[:, :1], w)
    with pytest.raises(InvalidValueError, match="w is on meta, but x is on cpu"):
        graphconv.conv1d(torch.ones(1, 2, 4), w)
    with pytest.raises(InvalidValueError, match="x is on meta"):
        graphconv.conv1d(x, w, out=torch.empty_like(x))
