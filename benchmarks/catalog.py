"""The layers that are measured, and their operands."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import internals
from graphconv import workloads
from graphconv.graph import ConvKind, Problem

TABLE_DIRECTORY = Path(__file__).parent / "models"
KINDS = ("dense", "pointwise", "depthwise", "grouped", "stem")

_BATCHES = {"sd15_vae_decoder": 1, "sd15_unet": 2}
_BATCHES |= dict.fromkeys(("yolov8s", "wav2vec2_base", "r3d_18", "unet2d"), 8)
_DEFAULT_BATCH = 32
_MAX_OPERAND_SETS = 24

# An implementation of a layer: a function of x, w, bias and residual.
type LayerFunction = Callable[..., Any]


class ModelLayer(NamedTuple):
    name: str
    problem: Problem

    @property
    def kind(self) -> str:
        problem = self.problem
        if problem.groups > 1:
            return "depthwise" if problem.w.shape[1] == 1 else "grouped"
        if math.prod(problem.w.shape[2:]) == 1:
            return "pointwise"
        return "stem" if problem.a.shape[1] <= 4 else "dense"

    @property
    def activation(self) -> str:
        return next((step.function.name for step in self.problem.steps if step.function), "")

    @property
    def has_residual(self) -> bool:
        return bool(self.problem.signature.aliases)

    @property
    def has_bias(self) -> bool:
        return len(self.problem.inputs) > 2 + self.has_residual

    @property
    def is_transposed(self) -> bool:
        return self.problem.kind is ConvKind.DGRAD

    @property
    def function_name(self) -> str:
        """The layer's function, in both graphconv and `torch.nn.functional`."""
        return f"conv{'_transpose' * self.is_transposed}{len(self.problem.stride)}d"

    @property
    def keywords(self) -> dict[str, Any]:
        """The non-array arguments of graphconv's functions."""
        problem = self.problem
        return {
            "stride": problem.stride,
            "padding": problem.padding,
            "dilation": problem.dilation,
            "groups": problem.groups,
            "activation": self.activation or None,
        }

    def make_operands(self) -> dict[str, Any]:
        """Return random channels-last GPU operands, scaled for accumulators of order 1."""
        problem = self.problem
        dtype = getattr(torch, problem.dtype)

        def make_tensor(shape: tuple[int, ...]) -> Any:
            strides = internals.compute_channels_last_strides(shape)
            return torch.empty_strided(shape, strides, dtype=dtype, device="cuda").normal_()

        return {
            "x": make_tensor(problem.a.shape),
            "w": make_tensor(problem.w.shape).mul_(problem.reduction_size**-0.5),
            "bias": make_tensor(problem.output.shape[1:2]) if self.has_bias else None,
            "residual": make_tensor(problem.output.shape) if self.has_residual else None,
        }

    def __str__(self) -> str:
        def format_sizes(sizes: tuple[int, ...]) -> str:
            return "x".join(map(str, sizes))

        problem = self.problem
        _, channels, *spatial_sizes = problem.a.shape
        output_channels = (problem.x if self.is_transposed else problem.y).shape[1]
        return (
            f"{self.name} {channels}>{output_channels} {format_sizes(tuple(spatial_sizes))} "
            f"k{format_sizes(problem.w.shape[2:])} s{problem.stride[-1]} "
            f"{'+' * self.has_residual}{self.activation}"
        ).strip()


def get_default_batch(table: Path) -> int:
    return _BATCHES.get(table.stem, _DEFAULT_BATCH)


def read_layers(
    tables: list[Path], dtype: str = "float16", layout: str = "channels_last", batch: int = 0
) -> list[ModelLayer]:
    return [
        ModelLayer(workload.name, workload.problem)
        for table in tables or sorted(TABLE_DIRECTORY.glob("*.csv"))
        for workload in workloads.read(table, batch or get_default_batch(table), dtype, layout)
    ]


def sample_layers(
    layers: list[ModelLayer], count: int | None, phase: float = 0.5
) -> list[ModelLayer]:
    """Return `count` evenly spaced layers, offset by the fraction `phase` of the spacing."""
    if not count or count >= len(layers):
        return layers
    return [layers[int((index + phase) * len(layers) / count)] for index in range(count)]


def count_operand_sets(set_bytes: int) -> int:
    """Return how many operand sets fill twice the L2 cache, up to `_MAX_OPERAND_SETS`."""
    return min(math.ceil(2 * internals.get_l2_bytes() / set_bytes), _MAX_OPERAND_SETS)
