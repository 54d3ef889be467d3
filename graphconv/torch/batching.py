"""The rule for `torch.func.vmap`, which merges the mapped axis into the batch or the groups."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphconv.torch.convolution import TENSOR_FIELDS, Convolution
from graphconv.torch.gradients import ConvolutionRunner

_PER_CHANNEL_FIELDS = frozenset(("bias", "channel_alpha", "channel_out_scale"))


def run_batched(
    conv: Convolution, in_dims: Sequence[Any], sample_count: int, run: ConvolutionRunner
) -> tuple[Tensor, int]:
    """Compute `conv` for each of `sample_count` samples. Return the output and its mapped axis.

    `in_dims` starts with the mapped axis of each of the TENSOR_FIELDS, or None for a shared tensor.
    """
    dims = dict(zip(TENSOR_FIELDS, in_dims, strict=False))
    mapped_names = {name for name, dim in dims.items() if dim is not None}
    tensors = {
        name: tensor.movedim(dims[name], 0)
        if name in mapped_names
        else tensor.expand(sample_count, *tensor.shape)
        for name, tensor in zip(TENSOR_FIELDS, conv.get_tensors(), strict=True)
        if tensor is not None
    }
    # Validate one sample, so that errors name the shapes that the caller sees.
    sample = {name: t.new_empty(t.shape[1:], device="meta") for name, t in tensors.items()}
    output = conv._replace(**sample).make_fake_output()
    is_wgrad = conv.conv_kind == "wgrad"
    if not is_wgrad and mapped_names <= {"first", "residual"}:
        output_axis, merge_axes = 0, {"first": 0}
    elif sample_count == 0:  # There would be no groups.
        return conv.first.new_empty((0, *output.shape), dtype=output.dtype), 0
    elif is_wgrad and mapped_names & _PER_CHANNEL_FIELDS:  # All groups share these vectors.
        samples = [{name: t[i] for name, t in tensors.items()} for i in range(sample_count)]
        return torch.stack([run(conv._replace(**sample)) for sample in samples]), 0
    else:
        conv = conv._replace(groups=conv.groups * sample_count)
        if is_wgrad:
            output_axis, merge_axes = 0, {"first": 1, "second": 1}
        else:
            output_axis, merge_axes = 1, dict.fromkeys(tensors, 0) | {"first": 1}
    if conv.residual is not None:
        sizes = [-1] * (output.ndim + 1)
        sizes[output_axis + 1] = output.shape[output_axis]
        residual = tensors["residual"][(slice(None), *[None] * (output.ndim - conv.residual.ndim))]
        tensors["residual"], merge_axes["residual"] = residual.expand(sizes), output_axis
    if conv.conv_kind in ("dgrad", "wgrad"):
        shape = list(conv.extra)
        shape[output_axis] *= sample_count
        conv = conv._replace(extra=shape)
    merged = {
        name: tensors[name].movedim(0, axis).flatten(axis, axis + 1)
        for name, axis in merge_axes.items()
    }
    result = run(conv._replace(**merged))
    return result.unflatten(output_axis, (sample_count, output.shape[output_axis])), output_axis
