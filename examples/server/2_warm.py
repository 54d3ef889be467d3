"""Step 2: tune the recorded convolutions, with the server's GPU model and library versions.

From a shell: GRAPHCONV_CACHE_DIR=warmed graphconv warm traffic.jsonl
"""

import os

from steps import require_output

import graphconv

recording = require_output("1_record.py", "traffic.jsonl")

# A separate cache directory contains only this model's plans.
os.environ["GRAPHCONV_CACHE_DIR"] = "warmed"
for result in graphconv.warm(recording):
    print(f"{result.workload.name}: {result.record.winner} ({result.source})")
