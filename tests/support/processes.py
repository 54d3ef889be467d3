"""Running a function in a new interpreter."""

import inspect
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

_ROOT = Path(__file__).parents[2]


def start_function(function, *arguments, **environment):
    """Start `function(*arguments)` in a subprocess, with additional `environment` variables.

    Only the function's source is sent, so the function must import everything that it uses.
    """
    call = f"import json; print(json.dumps({function.__name__}(*{arguments!r})))"
    script = textwrap.dedent(inspect.getsource(function)) + call
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", script], cwd=_ROOT, env=variables, **pipes)


def wait_for_result(process):
    """Return the function's return value, which is transferred as JSON."""
    with process:
        try:
            stdout, stderr = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 0, stderr
    return json.loads(stdout.splitlines()[-1])


def run_function(function, *arguments, **environment):
    return wait_for_result(start_function(function, *arguments, **environment))
