"""Validating and timing one layer as CUDA graph replays over rotating operand sets."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import graphconv
from benchmarks import baselines
from benchmarks.accuracy import is_close
from benchmarks.catalog import LayerFunction, ModelLayer, count_operand_sets
from benchmarks.environment import configure_torch
from benchmarks.timing import ReplayTimer, measure_median

_ROUND_COUNT = 7
# A multiple of graphconv's error bound, since a baseline may round after every operation.
_BASELINE_TOLERANCE = 4


def measure_replay_microseconds(
    function: Callable[..., Any],
    operand_sets: list[dict[str, Any]],
    round_count: int = _ROUND_COUNT,
) -> float:
    """Return the median time of `function(**operands)`, cycling through `operand_sets`."""
    timer = ReplayTimer([partial(function, **operands) for operands in operand_sets])
    return measure_median(timer, round_count) * 1e6


class LayerTimer:
    """Validates and times implementations of one layer, all on the same operands."""

    def __init__(self, layer: ModelLayer) -> None:
        self._layer = layer
        set_count = count_operand_sets(layer.problem.nbytes)
        self._operand_sets = [layer.make_operands() for _ in range(set_count)]
        self._expected = _compute_reference(layer, self._operand_sets[0])

    def estimate_microseconds(self, function: LayerFunction) -> float:
        """Return a rough time without validation, for shortlisting."""
        function(**self._operand_sets[0])
        return measure_replay_microseconds(function, self._operand_sets[:1], round_count=1)

    def measure_microseconds(
        self, function: LayerFunction, tolerance: float = _BASELINE_TOLERANCE
    ) -> float:
        """Return the median time, or infinity if the error exceeds `tolerance` error bounds."""
        actual = function(**self._operand_sets[0])
        if not is_close(actual, self._expected, tolerance * self._layer.problem.get_error_bound()):
            return math.inf
        return measure_replay_microseconds(function, self._operand_sets)

    def measure_graphconv(self, options: graphconv.Options) -> float:
        """Return graphconv's median microseconds. Raise ArithmeticError if it is inaccurate."""
        layer = self._layer
        function = getattr(graphconv, layer.function_name)
        function = partial(function, **layer.keywords, options=options)
        if math.isinf(microseconds := self.measure_microseconds(function, tolerance=1)):
            raise ArithmeticError(f"graphconv's result exceeds its error bound on {layer}")
        return microseconds


def _compute_reference(layer: ModelLayer, operands: dict[str, Any]) -> Any:
    """Run eager PyTorch in a wider dtype. The call is not timed, so cuDNN need not autotune."""
    dtype = torch.float64 if layer.problem.dtype == "float32" else torch.float32
    upcast = {name: t if t is None else t.to(dtype) for name, t in operands.items()}
    cudnn_benchmark = torch.backends.cudnn.benchmark
    configure_torch(cudnn_benchmark=False)
    try:
        return baselines.make_eager(layer)(**upcast)
    finally:
        configure_torch(cudnn_benchmark=cudnn_benchmark)
