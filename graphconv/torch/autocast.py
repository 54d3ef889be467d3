"""Casting a convolution's tensors under autocast, as torch does for its own convolutions."""

import torch
from torch import Tensor

from graphconv.torch.convolution import Convolution

_ELIGIBLE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def cast_inputs(conv: Convolution, device_type: str) -> Convolution:
    """Return `conv` with its tensors in the autocast dtype.

    Per-channel scales keep their dtype, and so does a bias or residual of dtype `out_dtype`.
    """
    if conv.first.dtype not in _ELIGIBLE_DTYPES:
        return conv
    dtype = torch.get_autocast_dtype(device_type)

    def cast_tensor(tensor: Tensor | None, exempt: torch.dtype | None = None) -> Tensor | None:
        if (
            tensor is None
            or tensor.dtype not in _ELIGIBLE_DTYPES
            or tensor.dtype in (dtype, exempt)
        ):
            return tensor
        return tensor.to(dtype)

    return conv._replace(
        first=cast_tensor(conv.first),
        second=cast_tensor(conv.second),
        bias=cast_tensor(conv.bias, conv.out_dtype),
        residual=cast_tensor(conv.residual, conv.out_dtype),
    )
