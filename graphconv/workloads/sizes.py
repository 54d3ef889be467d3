"""Parsing of sizes, ranges of sizes and shapes, such as "1x80x100..3000"."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice

from graphconv.errors import InvalidTypeError, InvalidValueError
from graphconv.graph.convolution import read_bounded_integers

MAX_SIZES = 20_000
RANGE_ADVICE = (
    "narrow the ranges, or pad the inputs to a multiple and give a step, as in 128..3072:64"
)
_RANGE_PATTERN = re.compile(r"(\d{1,18})(?:\.\.(\d{1,18})(?::(\d{1,18}))?)?")

type Sizes = tuple[int, ...]
type SizesLike = int | str | Iterable[int]
type ShapesLike = Mapping[str, str | Sequence[SizesLike]] | None


def parse_sizes(value: SizesLike, argument: str) -> Sizes:
    """Return the distinct sizes in an integer, an iterable, or text such as "1,8..64:8"."""
    if isinstance(value, str):
        items = value.replace(",", " ").split() or [""]
        value = chain.from_iterable([_parse_range(item, value, argument) for item in items])
    if isinstance(value, Iterable):
        value = list(islice(value, MAX_SIZES + 1))
        if len(value) > MAX_SIZES:
            raise InvalidValueError(f"{argument} has more than {MAX_SIZES} sizes; {RANGE_ADVICE}")
        if len(value) > 1 and all(isinstance(size, int) for size in value):
            read_bounded_integers(1, min(value), argument)  # Its error would list a whole range.
    return tuple(dict.fromkeys(read_bounded_integers(1, value, argument)))


def _parse_range(item: str, text: str, argument: str) -> range:
    if match := _RANGE_PATTERN.fullmatch(item):
        first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if first <= last and step:
            return range(first, last + 1, step)
    raise InvalidValueError(
        f"{argument} is {text!r}; use a size (8), a list (1,8,32), an ascending range (1..32), "
        "or a range with a step (8..64:8)"
    )


def parse_shapes(shapes: ShapesLike) -> dict[str, tuple[Sizes, ...]]:
    """Return the sizes of each axis of each named tensor."""
    if not isinstance(shapes, Mapping | None):
        raise InvalidTypeError(f"shapes must map tensor names to shapes, not {shapes!r}")
    parsed = {}
    for name, shape in (shapes or {}).items():
        if not isinstance(shape, Sequence):
            raise InvalidTypeError(f"the shape of {name} must be text or a sequence, not {shape!r}")
        axes = shape.lower().split("x") if isinstance(shape, str) else shape
        parsed[name] = tuple(
            parse_sizes(sizes, f"axis {index} of {name}") for index, sizes in enumerate(axes)
        )
    return parsed


def format_sizes(sizes: Sizes) -> str:
    """Return `sizes` for a message. More than four evenly spaced sizes become a range."""
    if len(sizes) <= 4:
        return " and ".join(map(str, sizes))
    step = sizes[1] - sizes[0]
    if step > 0 and sizes == tuple(range(sizes[0], sizes[0] + step * len(sizes), step)):
        return f"{sizes[0]}..{sizes[-1]}" + f":{step}" * (step > 1)
    return f"{min(sizes)} to {max(sizes)} ({len(sizes)} sizes)"
