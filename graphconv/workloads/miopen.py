"""Extraction of MIOpenDriver command lines from scripts and logs."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphconv.workloads.miopen_flags import DriverCommand
from graphconv.workloads.miopen_problems import build_problems
from graphconv.workloads.parse_context import ParseContext
from graphconv.workloads.workload import Workload

_KEYWORD = re.compile("conv|CBAInfer|[Dd]river|DRIVER")
# One argument. It ends at a shell operator, a comment, or the closing quote of an outer string.
_ARGUMENT = r"""(?:"[^"]*"|'[^']*'|(?!\#|\d>)(?:-\\?&|[^\s"'`;|&<>])+)"""
_COMMAND = re.compile(
    rf"""
    (?:
        # After the program's name, or a shell variable for it, anywhere in the line.
        (?:\[(?P<logger>LogCmd\w*)\][^[]*?)?
        (?:MIOpenDriver(?:\.exe)?|\$\{{?\w*(?i:driver)\w*\}}?)["']?\s+(?!convolution)
        # Or without the program's name. "convert -resize" and "conv1 - done" are not commands.
      | (?:^|;|&&)[\s"'`]*(?=(?:conv|CBAInfer)(?:[a-z]+\d+)?\s+-\S)
    )
    (?P<operation>(?:conv|CBAInfer)\w*)(?P<arguments>(?:\s+{_ARGUMENT})*)
    """,
    re.VERBOSE,
)
# ANSI color codes, and the escaped line break that ends a message in a JSON log.
_LOG_ESCAPE = re.compile(r"""\x1b\[[\d;]*[mK]|(?:\\r)?\\n(?=["'])""")
_HELP_FLAGS = {"-h", "-?", "--help"}


class CommandLine(NamedTuple):
    """A command in a file. `logger` is the MIOpen function that logged it, or empty."""

    line_number: int
    logger: str
    operation: str
    arguments: str


def find_commands(lines: Sequence[str]) -> Iterator[CommandLine]:
    """Yield each convolution command, with the number of its first line."""
    numbered_lines = enumerate(lines, 1)
    for line_number, line in numbered_lines:
        if line.lstrip().startswith("#") or not _KEYWORD.search(line):
            continue
        parts = [line.rstrip()]
        while parts[-1].endswith("\\"):
            parts[-1:] = parts[-1][:-1], next(numbered_lines, (0, ""))[1].rstrip()
        text = _LOG_ESCAPE.sub("", " ".join(parts))
        for match in _COMMAND.finditer(text):
            is_comment = re.search(r"\s#\s", text[: match.start()]) and not match["logger"]
            if not is_comment and _HELP_FLAGS.isdisjoint(match["arguments"].split()):
                yield CommandLine(line_number, **match.groupdict(""))


def read_commands(commands: Sequence[CommandLine], context: ParseContext) -> None:
    """Add the workloads of `commands`. Logs repeat commands, so duplicates are only counted."""
    first_line_numbers: dict[tuple[str, str, bool], int] = {}
    counts: Counter[tuple[str, str, bool]] = Counter()
    for line_number, logger, operation, arguments in commands:
        first_line_numbers.setdefault(key := (operation, arguments, bool(logger)), line_number)
        counts[key] += "Find" not in logger  # An algorithm search is not a call by the model.
    context.check_workload_count(len(first_line_numbers))
    warning_line_numbers: dict[str, int] = {}
    for key, line_number in first_line_numbers.items():
        operation, arguments, is_logged = key
        with context.collect_errors(f"line {line_number}"):
            tokens = [token.strip("\"'") for token in re.findall(_ARGUMENT, arguments)]
            command = DriverCommand(operation, tokens)
            warnings = [f"ignoring the unknown flag {flag}" for flag in command.unknown_flags]
            context.workloads += [
                Workload(context.make_name(line_number), problem, max(counts[key], 1))
                for problem in build_problems(command, is_logged, warnings.append)
            ]
            for warning in warnings:
                warning_line_numbers.setdefault(warning, line_number)
    for warning, line_number in warning_line_numbers.items():
        context.warn(f"{context.path}, line {line_number}: {warning}")
