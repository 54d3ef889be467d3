"""The test suite's reference agrees with PyTorch, and its assertions detect wrong results."""

import numpy as np
import pytest

from tests.support import reference
from tests.support.accuracy import assert_close
from tests.support.cases import Example
from tests.support.layers import FUSED
from tests.support.layouts import Layout
from tests.support.strategies import NAMED_ACTIVATIONS


@pytest.mark.parametrize("flip", [False, True])
def test_convolutions_agree_with_autograd(flip):
    torch = pytest.importorskip("torch")
    generator = np.random.default_rng(0)
    x, w = generator.normal(size=(2, 6, 9, 8)), generator.normal(size=(4, 3, 3, 2))
    geometry = reference.Geometry((2, 1), ((2, 0), (1, 3)), (1, 2), groups=2, flip=flip)
    torch_x, torch_w = (torch.tensor(array, requires_grad=True) for array in (x, w))
    padded = torch.nn.functional.pad(torch_x, (1, 3, 2, 0))
    y = torch.conv2d(padded, torch_w.flip(2, 3) if flip else torch_w, None, (2, 1), 0, (1, 2), 2)
    dy = generator.normal(size=y.shape)
    y.backward(torch.tensor(dy))

    assert_close(reference.forward(x, w, geometry), y.detach().numpy())
    assert_close(reference.dgrad(dy, w, x.shape, geometry), torch_x.grad.numpy())
    assert_close(reference.wgrad(x, dy, w.shape, geometry), torch_w.grad.numpy())


@pytest.mark.parametrize("name", NAMED_ACTIVATIONS)
def test_activations_agree_with_torch(name):
    torch = pytest.importorskip("torch")
    overrides = {
        "identity": lambda v: v,
        "gelu_tanh": lambda v: torch.nn.functional.gelu(v, approximate="tanh"),
    }
    function = overrides.get(name) or getattr(torch.nn.functional, name)
    values = np.linspace(-9, 9, 181)
    assert_close(reference.ACTIVATIONS[name](values), function(torch.tensor(values)).numpy())


@pytest.mark.parametrize("corrupt", [lambda y: y * 1.002, lambda y: np.where(y > 3, np.nan, y)])
def test_result_just_outside_error_bound_is_rejected(host_backend, corrupt):
    example = Example(FUSED, host_backend)
    with pytest.raises(AssertionError):
        example.verify_result(corrupt(example.expected).astype(np.float16))


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float8_e4m3fn", "int8"])
def test_backends_preserve_values_strides_and_misalignment(backend, dtype):
    layout = Layout((2, 0, 3, 1), stepped=1, reversed=2, repeated=0, shift=3)
    original = Example(FUSED.with_changes(dtype=dtype, layout=layout), backend).values["x"]

    array = backend.from_numpy(original)

    assert backend.get_address(array) % 16 == original.ctypes.data % 16
    assert backend.to_numpy(array).strides == original.strides
    assert backend.to_bytes(array) == original.tobytes()
