"""A residual block as two fused convolutions: on the GPU if there is one, else on the CPU."""

from typing import Any

import numpy as np

import graphconv
from graphconv.devices import gpu_count

rng = np.random.default_rng(0)


def make_random_array(*shape: int, scale: float = 1.0) -> Any:
    values = (scale * rng.standard_normal(shape)).astype(np.float16)
    if gpu_count():
        import cupy

        return cupy.asarray(values)
    return values


x = make_random_array(8, 28, 28, 64)
w1, w2 = make_random_array(64, 3, 3, 64, scale=0.04), make_random_array(64, 3, 3, 64, scale=0.04)
b1, b2 = make_random_array(64), make_random_array(64)
layer_arguments: dict[str, Any] = {"padding": 1, "activation": "relu", "data_format": "NHWC"}

hidden = graphconv.conv2d(x, w1, b1, **layer_arguments)
y = graphconv.conv2d(hidden, w2, b2, residual=x, **layer_arguments)

print(f"result: {type(y).__module__} {y.dtype} {y.shape}")
print(graphconv.plan(graphconv.conv_graph(hidden, w2, b2, residual=x, **layer_arguments)).explain())
