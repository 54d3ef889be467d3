"""Runs the earlier steps on demand, so that each numbered script works on its own."""

import subprocess
import sys
from pathlib import Path


def require_output(script, name):
    """Return the path `name`, after running the `script` that writes it if it does not exist."""
    if not Path(name).exists():
        subprocess.run([sys.executable, Path(__file__).with_name(script)], check=True)
    return Path(name)
