"""The `graphconv` command."""

import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from graphconv import __version__
from graphconv.cli import bench, cache, doctor, explain, warm
from graphconv.cli.output import print_diagnostic, print_error, print_result
from graphconv.errors import GraphconvError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("warm")(warm.run_warm)
app.command("bench")(bench.run_bench)
app.command("explain")(explain.run_explain)
app.command("doctor")(doctor.run_doctor)
app.add_typer(cache.app, name="cache")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_result(f"graphconv {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Tune, time and inspect fused convolutions."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. The exit code is 0 on success, 1 on partial failure and 2 on a fatal error."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print_diagnostic(f"warning: {message}")
        try:
            app(arguments, prog_name="graphconv")
        except (GraphconvError, OSError) as error:
            print_error(str(error))
            sys.exit(2)
