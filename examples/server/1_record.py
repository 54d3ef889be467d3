"""Step 1: record the convolutions of every kind of request that the server will receive.

To record a program without editing it, set GRAPHCONV_RECORD=traffic.jsonl.
"""

from model import BATCH_SIZES, Model, make_request

import graphconv

model = Model()
with graphconv.record("traffic.jsonl"):
    for batch in BATCH_SIZES:
        model(make_request(batch))

print("recorded traffic.jsonl")
