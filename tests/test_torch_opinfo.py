"""The functions accept PyTorch's own test samples for its six convolutions."""

from functools import cache

import pytest

import graphconv

torch = pytest.importorskip("torch")

NAMES = [f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)]
pytestmark = [
    pytest.mark.parametrize("name", NAMES),
    pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel"),
]


@cache
def load_opinfo(name):
    # The import freezes torch's backend flags, which other tests set.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    return next(op for op in op_db if op.name == f"nn.functional.{name}")


def list_samples(name, device):
    samples = list(load_opinfo(name).sample_inputs(device, torch.float64, requires_grad=True))
    assert samples
    return [((sample.input, *sample.args), sample.kwargs) for sample in samples]


def test_results_and_gradients_match_torch(name):
    for inputs, keywords in list_samples(name, "cpu"):
        expected = getattr(torch.nn.functional, name)(*inputs, **keywords)
        actual = getattr(graphconv, name)(*inputs, **keywords)
        arrays = [tensor if tensor is None else tensor.detach().numpy() for tensor in inputs]
        numpy_result = getattr(graphconv, name)(*arrays, **keywords)

        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(torch.from_numpy(numpy_result), expected)
        leaves, dy = [tensor for tensor in inputs if tensor is not None], torch.randn_like(expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(y, leaves, dy) for y in (actual, expected))
        )


def test_meta_results_and_gradients_match_torch(name):
    for inputs, keywords in list_samples(name, "meta"):
        expected = getattr(torch.nn.functional, name)(*inputs, **keywords)
        actual = getattr(graphconv, name)(*inputs, **keywords)

        assert (actual.shape, actual.dtype, actual.is_meta) == (
            expected.shape,
            expected.dtype,
            True,
        )
        gradients = torch.autograd.grad(actual.sum(), inputs[:2])
        assert [gradient.shape for gradient in gradients] == [t.shape for t in inputs[:2]]
