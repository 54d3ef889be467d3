"""The small network that the numbered scripts record, warm, ship and serve."""

import numpy as np

import graphconv
from graphconv.devices import gpu_count

if gpu_count():
    import cupy as xp
else:
    xp = np

BATCH_SIZES = (1, 4)
_rng = np.random.default_rng(0)


def make_random_array(*shape, scale=1.0):
    return xp.asarray((scale * _rng.standard_normal(shape)).astype(np.float16))


def make_request(batch):
    return make_random_array(batch, 32, 32, 3)


class Model:
    """A stem and a residual block, in float16 and channels-last."""

    def __init__(self, options=None):
        self.conv_arguments = {"padding": 1, "data_format": "NHWC", "options": options}
        self.stem = make_random_array(32, 3, 3, 3, scale=0.2), make_random_array(32)
        self.block = make_random_array(32, 3, 3, 32, scale=0.06), make_random_array(32)

    def __call__(self, images):
        x = graphconv.conv2d(images, *self.stem, stride=2, activation="relu", **self.conv_arguments)
        return graphconv.conv2d(
            x, *self.block, residual=x, activation="relu", **self.conv_arguments
        )
