"""Proxy problems: smaller versions of large CPU problems, for validation and timing.

A GPU validates a large problem in aliased virtual memory, which the CPU device does not provide.
"""

from dataclasses import replace

from graphconv.cache.keys import PlanKey
from graphconv.graph import ConvKind, TensorDesc

_MAX_BYTES, _MAX_FLOPS = 32 << 20, 1 << 30
_PROXY_BATCH, _PROXY_SPATIAL_SIZE = 2, 1024


def make_proxy_key(key: PlanKey) -> PlanKey:
    """Return `key` with reduced batch and spatial sizes if it is a large CPU problem, else `key`.

    The proxy keeps the convolution's parameters, channel counts, dtypes and axis orders.
    """
    problem = key.problem
    # Validating a small view of a large array requires a buffer of that array's extent.
    extent_bytes = sum(max(t.extent[1] - t.extent[0], t.nbytes) for t in problem.tensors)
    if key.device.is_gpu or (extent_bytes <= _MAX_BYTES and problem.flops <= _MAX_FLOPS):
        return key
    axis_size = round(_PROXY_SPATIAL_SIZE ** (1 / len(problem.axes)))
    (batch, channels, *x_sizes), (_, filters, *y_sizes) = problem.x.shape, problem.y.shape
    for index, axis in enumerate(problem.axes):
        excess = min(y_sizes[index] - axis_size, (x_sizes[index] - 1) // axis.stride)
        x_sizes[index] -= max(excess, 0) * axis.stride
        y_sizes[index] -= max(excess, 0)
    x_shape = (min(batch, _PROXY_BATCH), channels, *x_sizes)
    y_shape = (min(batch, _PROXY_BATCH), filters, *y_sizes)
    w_shape = problem.w.shape
    a, b, output_shape = {
        ConvKind.FORWARD: (x_shape, w_shape, y_shape),
        ConvKind.DGRAD: (y_shape, w_shape, x_shape),
        ConvKind.WGRAD: (x_shape, y_shape, w_shape),
    }[problem.kind]
    shapes = [a, b, *(tuple(map(min, t.shape, output_shape)) for t in problem.tensors[2:])]
    *inputs, output = (
        TensorDesc.dense(shape, tensor.dtype, tensor.order).canonical()
        for shape, tensor in zip(shapes, problem.tensors, strict=True)
    )
    return replace(key, problem=replace(problem, inputs=tuple(inputs), output=output))
