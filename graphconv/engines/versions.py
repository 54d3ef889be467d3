"""The versions of Triton and of graphconv's own code, which stored plans and code depend on."""

import hashlib
import re
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
# The code that builds and validates a program: these packages, and everything that they import.
PROGRAM_SOURCES = (
    "arrays",
    "cache",
    "devices",
    "engines",
    "errors.py",
    "graph",
    "options.py",
    "planning",
    "runtime",
    "validation",
)
# Parsing the sources would add over 100 ms to the start of every process.
_STRING_OR_COMMENT = re.compile(
    r"""
    (?P<prefix>\A|:\n\ +)\"{3}.*?\"{3}  # A docstring.
    | (?P<string>\"{3}.*?\"{3} | "(?:[^"\\]|\\.)*" | '(?:[^'\\]|\\.)*')
    | \#[^\n]*
    """,
    re.VERBOSE | re.DOTALL,
)


@cache
def get_triton_version() -> str:
    """Read the version without importing Triton, which a warm disk cache never needs."""
    from importlib import metadata

    try:
        return metadata.version("triton")
    except metadata.PackageNotFoundError:
        return "not installed"


@cache
def compute_source_digest(*relative_paths: str) -> str:
    """Hash the code in files and directories of this package, without comments and docstrings."""
    paths = [_PACKAGE / relative_path for relative_path in relative_paths]
    files = [file for path in paths for file in (sorted(path.rglob("*.py")) or [path])]
    code = "\n".join(strip_comments(file.read_text("utf-8")) for file in files)
    return hashlib.sha256(code.encode()).hexdigest()[:12]


def strip_comments(source: str) -> str:
    """Remove comments, docstrings, trailing whitespace and blank lines from Python source."""
    code = _STRING_OR_COMMENT.sub(lambda match: match["prefix"] or match["string"] or "", source)
    return "\n".join(filter(None, map(str.rstrip, code.splitlines())))
