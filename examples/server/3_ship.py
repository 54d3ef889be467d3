"""Step 3: merge the warmed plans into the directory that is copied into the server's image.

To support several GPU models with one image, pass one directory for each to `merge`.
"""

import subprocess
import sys
from pathlib import Path

from steps import require_output

warmed, shipped = require_output("2_warm.py", "warmed"), Path("shipped")
command = ["graphconv", "cache", "merge", warmed, "--dir", shipped]
subprocess.run([sys.executable, "-m", *command], check=True)

# Only its owner can read a new cache, but the server may run as another user: chmod -R a+rX shipped
for path in (shipped, *shipped.rglob("*")):
    path.chmod(0o755 if path.is_dir() else 0o644)
