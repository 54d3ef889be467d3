"""Small layers for tests that do not depend on the shape. Sharing them saves compilations."""

from tests.support.cases import Case
from tests.support.layouts import CHANNELS_LAST

PLAIN = Case((2, 8, 10, 10), (8, 8, 3, 3), padding=1)
# cuDNN has precompiled engines for this one.
FUSED = Case(
    (2, 16, 14, 14),
    (16, 16, 3, 3),
    dtype="float16",
    padding=1,
    bias=True,
    residual=True,
    activation="relu",
    layout=CHANNELS_LAST,
)
DEPTHWISE = FUSED.with_changes(w=(16, 1, 3, 3), groups=16)
# cuDNN cannot fuse this one, so it needs a rewrite or Triton.
UNFUSED = PLAIN.with_changes(bias=True, residual=True, activation="silu")
