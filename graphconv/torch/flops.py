"""FLOP formulas of graphconv's operators, for torch's FlopCounterMode."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from graphconv.arrays.torch_private import get_flop_counters

_FORMULAS: dict[Any, Callable[..., int]] = {}


def register_formula(operator: Any, conv_kind: str) -> None:
    packet, formula = operator.overloadpacket, partial(_count_flops, conv_kind)
    register_flop_formula(packet, get_raw=True)(formula)
    _FORMULAS[packet] = formula


def update_active_counters() -> None:
    """Add the formulas to the active FlopCounterMode instances.

    A counter copies torch's registry on construction, which may precede this module's import.
    """
    for counter in get_flop_counters(torch):
        for packet, formula in _FORMULAS.items():
            counter.flop_registry.setdefault(packet, formula)


def _count_flops(conv_kind: str, first: Tensor, second: Tensor, *_: Any, out_val: Tensor) -> int:
    """Like torch, count 2 FLOPs per multiply-add of `y = conv(x, w)`, and no epilogue."""
    if conv_kind == "wgrad":
        y, w = second, out_val
    else:
        y, w = out_val if conv_kind == "conv" else first, second
    flops: int = 2 * math.prod(y.shape) * math.prod(w.shape[1:])
    return flops
