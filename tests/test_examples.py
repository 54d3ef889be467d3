"""The examples run unmodified."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLES = sorted([*ROOT.glob("examples/*.py"), *ROOT.glob("examples/server/[0-9]*.py")])


def run_example(example, directory):
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    # Starting the compile pool and probing for vector instructions take longer than the examples.
    environment |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TORCHINDUCTOR_VEC_ISA_OK": "0"}
    process = subprocess.run(
        [sys.executable, example], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example_succeeds_and_prints_output(example, tmp_path):
    for package in re.findall(r"^import (torch\w*)", example.read_text(), re.MULTILINE):
        if not find_spec(package):
            pytest.skip(f"needs {package}")
    assert run_example(example, tmp_path).strip()


def test_residual_block_example_prints_the_selected_plan(tmp_path):
    output = run_example(ROOT / "examples" / "residual_block.py", tmp_path)
    assert "float16 (8, 28, 28, 64)" in output
    assert "in heuristic order that passed validation" in output
