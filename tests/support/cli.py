"""Running the CLI in the test process."""

import io
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import pytest

from graphconv.cli import main


class CliResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


def run_cli(*arguments, encoding="utf-8"):
    """Return the exit code and output. As in a real process, stdout rejects unencodable text."""
    stdout = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    stderr = io.StringIO()
    with redirect_stdout(stdout), redirect_stderr(stderr), pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    return CliResult(
        exit_info.value.code, stdout.buffer.getvalue().decode(encoding), stderr.getvalue()
    )
