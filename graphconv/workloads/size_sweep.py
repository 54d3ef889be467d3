"""Enumeration of the combinations of sizes that produce every layer of a model.

A layer usually depends on only some of the ranges: a speech model's encoder on the text length, and
its decoder on the frame count. Only ranges that affect the same layer are combined.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from graphconv.errors import InvalidValueError
from graphconv.graph.tensor import Shape
from graphconv.workloads.onnx_sizes import Assignment, Variable
from graphconv.workloads.parse_context import ParseContext
from graphconv.workloads.sizes import MAX_SIZES, RANGE_ADVICE


class LayerKey(NamedTuple):
    """What determines a layer's problem: its operands' sizes, and all other settings."""

    sizes: Shape
    settings: Hashable


def sweep_sizes(
    variables: Sequence[Variable],
    read_layers: Callable[[Assignment], Sequence[LayerKey]],
    context: ParseContext,
) -> None:
    """Call `read_layers` for enough assignments that each layer takes each of its sizes."""
    results: dict[tuple[int, ...], Sequence[LayerKey]] = {}

    def read_once(assignment: Assignment) -> Sequence[LayerKey]:
        if (point := tuple(assignment[variable] for variable in variables)) not in results:
            results[point] = read_layers(assignment)
        return results[point]

    lowest = {variable: min(variable.sizes) for variable in variables}
    highest = {variable: max(variable.sizes) for variable in variables}
    # For each layer, the estimated number of its sizes along each variable that affects it.
    size_counts: list[dict[Variable, int]] = [{} for _ in read_once(lowest)]
    for base, variable in product((lowest, highest), variables):
        ends = [read_once(base | {variable: corner[variable]}) for corner in (lowest, highest)]
        for counts, low, high in zip(size_counts, *ends, strict=True):
            if low != high:
                span = max(abs(a - b) for a, b in zip(low.sizes, high.sizes, strict=False))
                counts[variable] = max(counts.get(variable, 2), min(span + 1, len(variable.sizes)))
    distinct_layers = dict(zip(read_once(highest), size_counts, strict=True))
    context.check_expanded_count(sum(math.prod(c.values()) for c in distinct_layers.values()))
    for group in _find_groups(variables, size_counts, context):
        for sizes in product(*(variable.sizes for variable in group)):
            assignment = highest | dict(zip(group, sizes, strict=True))
            if tuple(assignment.values()) not in results:
                read_layers(assignment)


def _find_groups(
    variables: Sequence[Variable],
    size_counts: Sequence[Mapping[Variable, int]],
    context: ParseContext,
) -> list[list[Variable]]:
    """Return the maximal sets of variables that affect one layer, in a repeatable order."""
    sets = list(dict.fromkeys(map(frozenset, [*size_counts, *([v] for v in variables)])))
    groups = [
        [v for v in variables if v in s] for s in sets if not any(s < other for other in sets)
    ]
    count = sum(math.prod(len(variable.sizes) for variable in group) for group in groups)
    if count > MAX_SIZES:
        raise InvalidValueError(
            f"{context.path}: the ranges have {count} combinations of sizes, but the limit is "
            f"{MAX_SIZES}; {RANGE_ADVICE}"
        )
    return groups
