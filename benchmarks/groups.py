"""Groups of problems that each vary one property: operation, dtype, spatial rank or batch size."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import graphconv
from benchmarks import catalog
from benchmarks.catalog import ModelLayer
from benchmarks.timing import TimedCall
from graphconv.graph import ConvKind

type LayerGroup = tuple[str, list[ModelLayer]]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", type=Path, help="workloads to time as further groups")
    parser.add_argument("--sample", type=int, default=10, help="the number of problems per group")
    parser.add_argument("--phase", type=float, default=0.5, help="the sample's offset, from 0 to 1")
    parser.add_argument("--groups", default="", help="a regular expression for group names")


def sample_groups(groups: Iterable[LayerGroup], arguments: Namespace) -> Iterator[LayerGroup]:
    """Apply `--groups`, `--sample` and `--phase`."""
    for name, layers in groups:
        if re.search(arguments.groups, name):
            yield name, catalog.sample_layers(layers, arguments.sample, arguments.phase)


def group_by_operation(dtype: str, batch: int) -> Iterator[LayerGroup]:
    """Yield the networks' layers and their gradients. `batch=0` means each table's default."""
    layers = read_both_layouts(dtype, batch)
    forward_layers = [layer for layer in layers if not layer.is_transposed]
    for kind in catalog.KINDS:
        yield kind, [layer for layer in forward_layers if layer.kind == kind]
    yield "transposed", [layer for layer in layers if layer.is_transposed]
    for kind in (ConvKind.DGRAD, ConvKind.WGRAD):
        gradients = [_make_gradient_layer(layer, kind) for layer in forward_layers]
        yield kind, [layer for layer in gradients if layer.kind != "depthwise"]
        yield f"depthwise {kind}", [layer for layer in gradients if layer.kind == "depthwise"]
    for rank in (1, 3):
        yield f"{rank}-D", [layer for layer in layers if len(layer.problem.stride) == rank]


def group_by_batch(dtype: str, max_flops: float) -> Iterator[LayerGroup]:
    """Yield all layers at batch 1, and those below `max_flops` at batch 256."""
    yield "batch 1", read_both_layouts(dtype, 1)
    large_layers = read_both_layouts(dtype, 256)
    yield "batch 256", [layer for layer in large_layers if layer.problem.flops < max_flops]


def read_both_layouts(dtype: str, batch: int) -> list[ModelLayer]:
    """Return all layers channels-first, followed by all layers channels-last."""
    return [
        layer._replace(name=f"{layer.name} {layout}")
        for layout in ("channels_first", "channels_last")
        for layer in catalog.read_layers([], dtype, layout, batch)
    ]


def _make_gradient_layer(layer: ModelLayer, kind: ConvKind) -> ModelLayer:
    x, w, y = layer.problem.x, layer.problem.w, layer.problem.y
    *inputs, output = (y, w, x) if kind is ConvKind.DGRAD else (x, y, w)
    problem = replace(layer.problem, kind=kind, inputs=tuple(inputs), output=output, steps=())
    return layer._replace(problem=problem)


def bind_graphconv(layer: ModelLayer, a: Any, b: Any, *epilogue: Any, **keywords: Any) -> TimedCall:
    """Bind the public function that computes `layer` to arrays for its problem's inputs."""
    problem = layer.problem
    keywords = layer.keywords | keywords
    keywords["residual"] = epilogue[0] if layer.has_residual else None
    keywords["bias"] = epilogue[-1].ravel() if layer.has_bias else None
    if problem.kind is ConvKind.FORWARD:
        return partial(getattr(graphconv, layer.function_name), a, b, **keywords)
    gradient = getattr(graphconv, f"conv_{problem.kind}")
    return partial(gradient, a, b, problem.output.shape, **keywords)
