"""`padding_mode`, as a padded copy of the input. Dynamo traces this module for tensors."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphconv.arrays import dlpack, inspect_array
from graphconv.arrays.torch_tracing import disable_dynamo
from graphconv.dispatch.parameters import ConvParameters
from graphconv.errors import InvalidValueError
from graphconv.graph import ConvDesc
from graphconv.graph.formats import DataFormat
from graphconv.runtime.placement import Placement

# The name of each of torch's modes in `numpy.pad` and `cupy.pad`.
_NUMPY_MODES: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}

# The (before, after) padding of each spatial axis.
type _Pads = Sequence[tuple[int, int]]


def pad_input(x: Any, w: Any, mode: Any, parameters: ConvParameters) -> tuple[Any, ConvParameters]:
    """Return `x` padded in a `mode` other than "zeros", and `parameters` without the padding."""
    if not isinstance(mode, str) or mode not in _NUMPY_MODES:
        raise InvalidValueError(
            f"padding_mode is {mode!r}; use 'zeros', 'reflect', 'replicate' or 'circular'"
        )
    if parameters.conv_kind != "conv":
        raise InvalidValueError(
            f"padding_mode is {mode!r}, but transposed convolutions, conv_dgrad and conv_wgrad "
            "support only 'zeros'"
        )
    torch: Any = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor) and isinstance(w, torch.Tensor):
        padded = _pad_operand(x, w.shape, mode, parameters, torch)
    else:
        padded = _import_and_pad(x, w, mode, parameters)
    return padded, parameters._replace(padding=0)


@disable_dynamo
def _import_and_pad(x: Any, w: Any, mode: str, parameters: ConvParameters) -> Any:
    with dlpack.import_foreign_arrays({"x": x, "w": w}) as arrays:
        layouts = {name: inspect_array(array)[0] for name, array in arrays.items()}
        placement = Placement.from_layouts(layouts)
        with placement.device.as_current():  # CuPy allocates on the current device.
            return _pad_operand(arrays["x"], arrays["w"].shape, mode, parameters, None)


def _pad_operand(
    x: Any, w_shape: Sequence[int], mode: str, parameters: ConvParameters, torch: Any
) -> Any:
    """Pad the spatial axes of `x`, which is a NumPy or CuPy array if `torch` is None."""
    is_unbatched = parameters.is_unbatched(x.ndim, len(w_shape))
    if not is_unbatched and not parameters.spatial_rank == x.ndim - 2 == len(w_shape) - 2:
        return x  # The convolution raises the error for the wrong number of axes.
    data_format = DataFormat.from_name(parameters.data_format, len(w_shape), "w")
    spatial_axes = slice(1, -1) if data_format.is_channels_last else slice(2, None)
    batched = x[None] if is_unbatched else x
    sizes = batched.shape[spatial_axes]
    conv = ConvDesc(parameters.stride, parameters.padding, parameters.dilation)
    axes = conv.axes(sizes, tuple(w_shape[spatial_axes]))
    pads = [(axis.pad_before, axis.pad_after) for axis in axes]
    if not any(map(max, pads)):
        return x
    _check_pads(pads, sizes, mode)
    if torch is None:
        padded = _pad_array(batched, pads, mode, data_format)
    else:
        padded = _pad_tensor(batched, pads, mode, data_format, torch)
    return padded[0] if is_unbatched else padded


def _check_pads(pads: _Pads, sizes: Sequence[int], mode: str) -> None:
    """Enforce torch's limits. NumPy would instead reflect or wrap around more than once."""
    for axis, (pair, size) in enumerate(zip(pads, sizes, strict=True)):
        min_size = 1 if mode == "replicate" else max(pair) + (1 if mode == "reflect" else 0)
        if size < min_size:
            raise InvalidValueError(
                f"padding_mode={mode!r} with padding {pair} requires a size of at least "
                f"{min_size}, but spatial axis {axis} of x has size {size}"
            )


def _pad_array(x: Any, pads: _Pads, mode: str, data_format: DataFormat) -> Any:
    desc = data_format.to_canonical(inspect_array(x)[0].to_tensor_desc("x"))
    order = data_format.infer_memory_order(desc)
    axes = [data_format.order.index(axis) for axis in order]
    widths = [(0, 0), (0, 0), *pads]
    # The result is row-major, so pad in memory order. CuPy has no kernels for some dtypes, so copy
    # the bits. `np.pad` dispatches to `cupy.pad`.
    bits = x.transpose(axes).view(f"u{x.itemsize}")
    padded = np.pad(bits, [widths[axis] for axis in order], _NUMPY_MODES[mode])
    return padded.view(x.dtype).transpose(np.argsort(axes).tolist())


def _pad_tensor(x: Any, pads: _Pads, mode: str, data_format: DataFormat, torch: Any) -> Any:
    if data_format.is_channels_last:
        x = x.movedim(-1, 1)
    sides = [side for pair in reversed(pads) for side in pair]
    if x.dtype.itemsize == 1 and not x.requires_grad:  # torch has no padding kernels for float8.
        padded = torch.nn.functional.pad(x.view(torch.uint8), sides, mode).view(x.dtype)
    else:
        padded = torch.nn.functional.pad(x, sides, mode)
    if 0 < x.stride(1) <= x.stride(-1):
        # Most of torch's padding kernels return channels first. Unlike `contiguous`, this also
        # resets the stride of a single channel, which determines the result's memory order.
        channels_last = padded.movedim(1, -1)
        padded = channels_last.flatten().view(channels_last.shape).movedim(-1, 1)
    return padded.movedim(1, -1) if data_format.is_channels_last else padded
