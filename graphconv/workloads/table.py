"""Parsing of CSV layer tables, including the variations that spreadsheets produce."""

import csv
import difflib
import re
from collections.abc import Iterator, Sequence

from graphconv.errors import InvalidValueError
from graphconv.graph import ConvDesc, TensorDesc
from graphconv.graph.activations import ACTIVATIONS
from graphconv.graph.convolution import expand_per_axis, read_bounded_integers
from graphconv.graph.tensor import Shape
from graphconv.workloads.layers import (
    Layer,
    MemoryFormat,
    get_filter_shape,
    normalize_name,
    parse_dtype,
)
from graphconv.workloads.parse_context import ParseContext
from graphconv.workloads.workload import Workload

REQUIRED_COLUMNS = ("c", "spatial", "k", "kernel")
# The value of a missing column or an empty cell.
_DEFAULTS = {
    **dict.fromkeys(("count", "stride", "dilation", "groups"), "1"),
    **dict.fromkeys(("padding", "output_padding", "transposed", "bias", "residual"), "0"),
    **dict.fromkeys(("n", "dtype", "layout", "name", "model", "set"), ""),
    "activation": "identity",
}
_COLUMNS = (*REQUIRED_COLUMNS, *_DEFAULTS)
_COLUMN_ALIASES = {
    "batch": "n",
    "batch_size": "n",
    "in_channels": "c",
    "out_channels": "k",
    "kernel_size": "kernel",
    "pad": "padding",
}
_ACTIVATIONS = {name.replace("_", ""): name for name in ACTIVATIONS} | {"none": "identity"}
_BOOLEANS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_SEPARATORS = ",;\t|"
_MAX_HEADER_LINE = 50
# Spreadsheets write 64 as "64.0" or "64,00". "64,000" is ambiguous, so it does not match.
_INTEGER = re.compile(r"([+-]?\d{1,18})(?:[.,]00?)?")
_SCIENTIFIC_NUMBER = re.compile(r"(\d)(?:[.,](\d+))?[eE]\+?(\d\d?)")
# "#N/A" and "#DIV/0!" are spreadsheet error values, not comments.
_COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)")
_MARKDOWN_SYNTAX = re.compile(r"(?::?-{3,}:?)+|```\w*")
# Affixes of column names in other tools' tables: "pad_h", "has_bias", "stride (px)".
_COLUMN_AFFIX = re.compile(r"^(?:has|use|is|num|conv)_|_(?:[dhwxy]|size|count)$|_?\(.*\)$")


def find_header(lines: Sequence[str]) -> tuple[int, str] | None:
    """Return the index of the header line and its separator, or None if there is no header."""
    # A comment is the header, as numpy.savetxt writes it, only if no other line is.
    candidates = sorted(enumerate(lines[:_MAX_HEADER_LINE]), key=lambda pair: pair[1][:1] == "#")
    for index, line in candidates:
        for separator in _SEPARATORS:
            names = {
                _normalize_column(cell) for cell in line[:4096].replace('"', "").split(separator)
            }
            if len(names & set(_COLUMNS)) >= 3 and names & {"spatial", "kernel"}:
                return index, separator
    return None


def read_table(
    lines: Sequence[str], header_index: int, separator: str, context: ParseContext
) -> None:
    rows = _iter_rows(lines, header_index, separator, context)
    columns = [_normalize_column(cell) for cell in next(rows, (0, []))[1]]
    with context.collect_errors(f"line {header_index + 1}"):
        _check_columns(columns, context)
    if context.errors:
        return
    layer_rows = []
    for line_number, cells in rows:
        if _COMMENT.match(cells[0]):
            if len(cells) == len(columns):  # This may be a layer whose name starts with "#".
                context.warn(f"{context.path}, line {line_number}: skipping a comment row")
        # Concatenated tables repeat their header.
        elif [_normalize_column(cell) for cell in cells] != columns:
            layer_rows.append((line_number, cells))
            context.check_workload_count(len(layer_rows))
    # Rows with their own n are not expanded.
    if count := sum(
        not dict(zip(columns, cells, strict=False)).get("n") for _, cells in layer_rows
    ):
        context.check_expanded_count(count * len(context.get_batch_sizes()))
    for line_number, cells in layer_rows:
        with context.collect_errors(f"line {line_number}"):
            context.workloads += _build_workloads(_TableRow(columns, cells), line_number, context)


def read_row(cells: Sequence[tuple[str, str]], context: ParseContext) -> list[Workload]:
    """Return the workloads of one layer, given as (column, value) pairs."""
    columns = [_normalize_column(name) for name, _ in cells]
    _check_columns(columns, context)
    context.workloads += _build_workloads(
        _TableRow(columns, [text for _, text in cells]), 1, context
    )
    return context.finalize_workloads()


def _iter_rows(
    lines: Sequence[str], header_index: int, separator: str, context: ParseContext
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and cells of the header and of each later nonempty row."""
    rows = csv.reader(lines[header_index:], delimiter=separator, skipinitialspace=True, strict=True)
    line_number = header_index + 1
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if line_number == header_index + 1 or (
                any(cells) and not _MARKDOWN_SYNTAX.fullmatch("".join(cells))
            ):
                yield line_number, cells
            line_number = header_index + rows.line_num + 1
    except csv.Error as cause:
        context.errors.append(
            f"{context.path}, line {line_number}: the row has invalid quoting: {cause}"
        )


def _normalize_column(cell: str) -> str:
    name = normalize_name(cell.lstrip("#"))
    return _COLUMN_ALIASES.get(name, name)


def _check_columns(columns: list[str], context: ParseContext) -> None:
    if missing := [name for name in REQUIRED_COLUMNS if name not in columns]:
        raise InvalidValueError(
            f"column {missing[0]!r} is missing; a layer requires {', '.join(REQUIRED_COLUMNS)}"
        )
    if repeated := [name for name in _COLUMNS if columns.count(name) > 1]:
        raise InvalidValueError(f"column {repeated[0]!r} occurs more than once")
    unknown = [name for name in columns if name and name not in _COLUMNS]
    absent = [
        name for name in (*_COLUMNS, *_COLUMN_ALIASES) if _normalize_column(name) not in columns
    ]
    for name in unknown:
        # Ignoring a misspelled "stride" would silently warm the wrong problems.
        stem = _COLUMN_AFFIX.sub("", name)
        if similar := difflib.get_close_matches(stem, absent, n=1, cutoff=0.82):
            raise InvalidValueError(
                f"column {name!r} is unknown; did you mean {_normalize_column(similar[0])!r}?"
            )
    if unknown:
        context.warn(f"{context.path}: ignoring the columns {', '.join(map(repr, unknown))}")


def _parse_integer(text: str) -> int | None:
    if match := _SCIENTIFIC_NUMBER.fullmatch(text):
        digits, length = match[1] + (match[2] or ""), int(match[3]) + 1
        # 1.024E+03 is exact, but 1.02E+03 may have been rounded.
        is_exact = len(digits.rstrip("0")) <= length <= len(digits)
        return int(digits[:length]) if is_exact else None
    return int(match[1]) if (match := _INTEGER.fullmatch(text)) else None


class _TableRow:
    """The cells of one row, accessed by column name."""

    def __init__(self, columns: list[str], cells: list[str]) -> None:
        column_count = max(index for index, name in enumerate(columns, 1) if name)
        if len(cells) < column_count or any(cells[len(columns) :]):
            raise InvalidValueError(
                f"the row has {len(cells)} cells, but the header has {column_count}"
            )
        self._cells = dict(zip(columns, cells, strict=False))

    def get_text(self, column: str) -> str:
        if not (text := self._cells.get(column)) and column in REQUIRED_COLUMNS:
            raise InvalidValueError(f"{column} is empty")
        return text or _DEFAULTS[column]

    def get_sizes(self, column: str) -> Shape:
        parts = re.split("[xX\N{MULTIPLICATION SIGN}]", self.get_text(column))
        numbers = [_parse_integer(part.strip()) for part in parts]
        if None in numbers or len(numbers) > 3:
            raise self._make_cell_error(column, "up to three plain integers, as in 1024 or 56x56")
        minimum = 0 if column.endswith("padding") else 1
        return read_bounded_integers(minimum, numbers, column)

    def get_integer(self, column: str) -> int:
        first, *rest = self.get_sizes(column)
        if rest:
            raise self._make_cell_error(column, "one integer")
        return first

    def get_boolean(self, column: str) -> bool:
        number = _parse_integer(text := self.get_text(column).lower())
        if (value := _BOOLEANS.get(text if number is None else str(number))) is None:
            raise self._make_cell_error(column, "0 or 1")
        return value

    def _make_cell_error(self, column: str, expected: str) -> InvalidValueError:
        return InvalidValueError(f"{column} is {self.get_text(column)[:40]!r}; use {expected}")


def _build_workloads(row: _TableRow, line_number: int, context: ParseContext) -> Iterator[Workload]:
    c, spatial = row.get_integer("c"), row.get_sizes("spatial")
    transposed = row.get_boolean("transposed")
    if any(row.get_sizes("output_padding")) and not transposed:
        raise InvalidValueError(
            f"output_padding is {row.get_text('output_padding')}, but must be 0 unless "
            "transposed is 1"
        )
    kernel = tuple(expand_per_axis(row.get_sizes("kernel"), len(spatial), "kernel"))
    padding = normalize_name(row.get_text("padding"))
    conv = ConvDesc(
        row.get_sizes("stride"),
        padding if padding in ("same", "valid") else row.get_sizes("padding"),
        row.get_sizes("dilation"),
        row.get_integer("groups"),
    )
    dtype = parse_dtype(row.get_text("dtype") or context.get_dtype())
    layout = MemoryFormat.from_name(row.get_text("layout") or context.get_layout())
    order = layout.get_axis_order(len(spatial) + 2)
    w_shape = get_filter_shape(c, row.get_integer("k"), kernel, conv.groups, transposed)
    activation = row.get_text("activation")
    for batch in [row.get_integer("n")] if row.get_text("n") else context.get_batch_sizes():
        x, w = (TensorDesc.dense(shape, dtype, order) for shape in ((batch, c, *spatial), w_shape))
        problem = Layer(x, w, conv, transposed, row.get_sizes("output_padding")).build_problem(
            bias=row.get_boolean("bias"),
            residual=row.get_boolean("residual"),
            activation=_ACTIVATIONS.get(normalize_name(activation).replace("_", ""), activation),
        )
        name = row.get_text("name") or context.make_name(line_number)
        yield Workload(name, problem, row.get_integer("count"))
