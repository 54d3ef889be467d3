"""A framework's convolution backend, running a quantized residual block in NCHW4.

The framework owns all memory: its tensors, and one workspace that every layer shares.
"""

import math
from typing import Any

import numpy as np

import graphconv
from graphconv.devices import gpu_count
from graphconv.megengine import (
    ConvBiasForward,
    Param,
    QuantizedS8,
    QuantizedS32,
    TensorLayout,
    TensorND,
)

xp: Any = np
if gpu_count():
    import cupy as xp


def to_nchw4(values: Any) -> Any:
    """Convert from (N, C, H, W) to (N, C/4, H, W, 4)."""
    blocks = values.reshape(len(values), -1, 4, *values.shape[2:])
    return np.moveaxis(blocks, 2, -1).copy()


def choose_dtype(values: Any) -> QuantizedS8:
    return QuantizedS8(float(np.abs(values).max()) / 127)


def quantize(values: Any, dtype: QuantizedS8 | QuantizedS32) -> TensorND:
    return TensorND(
        xp.asarray(np.rint(to_nchw4(values) / dtype.scale).astype(dtype.storage)), dtype
    )


class Layer:
    """relu(conv(src, filter) + bias + z). Planning and prepacking happen on construction."""

    def __init__(
        self, src: TensorLayout, filter: Any, bias: Any, z: TensorLayout | None, dst: QuantizedS8
    ) -> None:
        operator = ConvBiasForward(Param(pad_h=1, pad_w=1, format="NCHW4", nonline_mode="RELU"))
        weights = quantize(filter, choose_dtype(filter))
        accumulator_dtype = operator.deduce_layout(src, weights.layout).dtype
        self.operator, self.bias = operator, quantize(bias.reshape(1, -1, 1, 1), accumulator_dtype)
        self.dst = operator.deduce_layout(src, weights.layout, dst=dst)
        layouts = self.bias.layout, z, self.dst
        self.filter = operator.exec_preprocess(src, weights, *layouts)
        self.workspace_size = operator.get_workspace_in_bytes(
            src, weights.layout, *layouts, preprocessed_filter=self.filter
        )

    def __call__(self, src: TensorND, z: TensorND | None, workspace: Any) -> TensorND:
        dst = TensorND(xp.empty(self.dst.shape, np.int8), self.dst.dtype)
        self.operator.exec(src, None, self.bias, z, dst, workspace, preprocessed_filter=self.filter)
        return dst


rng = np.random.default_rng(0)
x = rng.standard_normal((8, 64, 28, 28), np.float32)
w1, w2 = rng.standard_normal((2, 64, 64, 3, 3), np.float32) / math.sqrt(64 * 9)
b1, b2 = rng.standard_normal((2, 64), np.float32) / 4

# Running the block in float32 calibrates each activation's scale, and provides the reference.
hidden = graphconv.conv2d(x, w1, b1, padding=1, activation="relu")
y = graphconv.conv2d(hidden, w2, b2, padding=1, residual=x, activation="relu")

src = quantize(x, choose_dtype(x))
first = Layer(src.layout, w1, b1, None, choose_dtype(hidden))
second = Layer(first.dst, w2, b2, src.layout, choose_dtype(y))
workspace = xp.empty(max(first.workspace_size, second.workspace_size), np.uint8)

result = second(first(src, None, workspace), src, workspace)

host_result = result.array if xp is np else result.array.get()
error = np.linalg.norm(host_result * choose_dtype(y).scale - to_nchw4(y)) / np.linalg.norm(y)
print(f"result: {result.layout.dtype} {result.layout.shape} on {result.device}")
print(f"workspace: {workspace.nbytes} bytes; quantization error: {error:.1%}")
