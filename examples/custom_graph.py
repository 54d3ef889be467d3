"""A convolution with a custom epilogue, planned from descriptors and then called repeatedly."""

import numpy as np

import graphconv
from graphconv import ConvDesc, GraphBuilder, PointwiseDesc, TensorDesc

graph = (
    GraphBuilder()
    .conv(
        TensorDesc((2, 8, 16, 16), "float32"), TensorDesc((4, 8, 3, 3), "float32"), ConvDesc(2, 1)
    )
    .apply(PointwiseDesc("leaky_relu", slope=0.2))
    .multiply(TensorDesc((2, 4, 1, 1), "float32"), "gate")
    .scale(10.0, "gain")
    .clamp(-100, 100)
    .cast("int8")
    .build()
)
plan = graphconv.plan(graph, device="cpu")

rng = np.random.default_rng(0)
x, w, gate = (rng.standard_normal(tensor.shape, np.float32) for tensor in graph.inputs)
frozen = plan.freeze(w)
for gain in (1.0, 10.0):
    y = frozen(x, gate, gain=gain)
    print(f"gain {gain}: {y.dtype} {y.shape}, from {y.min()} to {y.max()}")
