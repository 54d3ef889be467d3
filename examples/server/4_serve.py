"""Step 4: serve from the shipped plans. No request ever waits for tuning or compilation."""

import os

from model import BATCH_SIZES, Model, make_request
from steps import require_output

import graphconv

os.environ["GRAPHCONV_SHIPPED_CACHE"] = str(require_output("3_ship.py", "shipped"))
model = Model(graphconv.Options(tune="cached"))

# One pass at start-up loads each plan, and fails early if the shipped cache does not match.
for batch in BATCH_SIZES:
    print(f"batch {batch} returns {model(make_request(batch)).shape}")

info = graphconv.cache_info()
print(f"{info.disk_hits} plans from disk, {info.tunings} tunings, {info.compilations} compilations")

try:
    model(make_request(3))
except graphconv.NoPlanError as error:
    print(f"batch 3 was not recorded, so it is rejected immediately: {error}")
