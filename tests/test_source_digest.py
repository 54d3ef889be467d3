"""Stored plans depend on the code that determines their programs, and not on its comments."""

import ast
import io
import shutil
import subprocess
import sys
import tokenize
from pathlib import Path

import pytest

import graphconv
from graphconv.engines.versions import PROGRAM_SOURCES, strip_comments

PACKAGE = Path(graphconv.__file__).parent
FILES = [
    file
    for source in PROGRAM_SOURCES
    for file in sorted((PACKAGE / source).rglob("*.py")) or [PACKAGE / source]
]
SCRIPT = """
import numpy as np, graphconv
graphconv.conv1d(np.ones((1, 2, 8)), np.ones((2, 2, 3)))
print(graphconv.cache_info().disk_hits)
"""


@pytest.mark.parametrize(
    ("relative_path", "old", "new", "is_hit"),
    [
        ("runtime/schedule.py", "offset: int = 0", "offset: int = 0 + 0", False),
        ("engines/gpu_registry.py", "crsk_filter=True", "crsk_filter=False", False),
        ("graph/tensor.py", "FULL_ALIGNMENT = 16", "FULL_ALIGNMENT = 8 + 8", False),
        ("engines/triton/kernels/epilogue.py", ".reg .s32 a,", ".reg .s32 e, a,", False),
        ("engines/triton/tiles.py", "\n# ", "\n\n# A new comment's line.\n# ", True),
        ("runtime/schedule.py", '    """', '    """A "longer" docstring.\n\n    ', True),
    ],
)
def test_stored_plan_is_a_miss_only_after_a_code_change(tmp_path, relative_path, old, new, is_hit):
    def count_disk_hits():
        command = [sys.executable, "-B", "-c", SCRIPT]
        return int(subprocess.check_output(command, cwd=tmp_path))

    shutil.copytree(PACKAGE, tmp_path / "graphconv", ignore=shutil.ignore_patterns("__pycache__"))
    assert count_disk_hits() == 0
    path = tmp_path / "graphconv" / relative_path
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))

    assert count_disk_hits() == is_hit


def test_stripping_removes_exactly_the_comments_and_docstrings():
    def remove_whitespace(source):
        return "".join(source.split())

    for file in FILES:
        source = file.read_text()
        lines = source.splitlines()
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            if token.type == tokenize.COMMENT:
                lines[token.start[0] - 1] = lines[token.start[0] - 1][: token.start[1]]
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                for docstring in node.body[: bool(ast.get_docstring(node))]:
                    line_count = docstring.end_lineno - docstring.lineno + 1
                    lines[docstring.lineno - 1 : docstring.end_lineno] = [""] * line_count
        assert remove_whitespace(strip_comments(source)) == remove_whitespace("".join(lines)), file


def test_digest_covers_everything_that_its_sources_import():
    covered = {source.removesuffix(".py") for source in PROGRAM_SOURCES}
    for file in FILES:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("graphconv."):
                assert node.module.split(".")[1] in covered, file
