"""A quantized layer for the MegEngine-style operators, in any format."""

import numpy as np

from graphconv.megengine import ConvBiasForward, Param, QuantizedS8, QuantizedS32, TensorND
from tests.support import reference

LANES = {"NCHW4": 4, "NCHW32": 32}
ACTIVATIONS = {"IDENTITY": "identity", "RELU": "relu", "SIGMOID": "sigmoid", "H_SWISH": "hardswish"}


def convert_to_format(array, format, groups=1):
    """Convert from NCHW to `format`. If `groups` > 1, add a filter's leading group axis."""
    if lanes := LANES.get(format):
        array = np.moveaxis(array.reshape(len(array), -1, lanes, *array.shape[2:]), 2, -1)
    elif format == "NHWC":
        array = np.moveaxis(array, 1, -1)
    return np.array(array.reshape(groups, -1, *array.shape[1:]) if groups > 1 else array, order="C")


class QuantizedLayer:
    """A quantized ConvBias with bias and z, and its reference result."""

    def __init__(
        self, backend, format="NHWC", groups=1, mode="RELU", output_scale=0.05, full_bias=False
    ):
        rng, self.backend, self.format = np.random.default_rng(0), backend, format
        sparse = "GROUP" if groups > 1 else "DENSE"
        self.param = Param(pad_h=1, pad_w=1, format=format, sparse=sparse, nonline_mode=mode)
        self.operator = ConvBiasForward(self.param, device=backend.device)
        src, z = rng.integers(-128, 128, (2, 2, 64, 5, 6), np.int8)
        filter = rng.integers(-128, 128, (64, 64 // groups, 3, 3), np.int8)
        bias = rng.integers(-9999, 9999, z.shape if full_bias else (1, 64, 1, 1), np.int32)
        geometry = reference.Geometry((1, 1), ((1, 1),) * 2, (1, 1), groups)
        self.accumulators = reference.forward(src, filter, geometry)
        self.bias, self.z = bias, z
        dequantized = reference.ACTIVATIONS[ACTIVATIONS[mode]](
            (self.accumulators + bias) * 2e-5 + z * 0.01
        )
        self.expected = reference.quantize(dequantized / output_scale, np.int8)
        self.tensors = {
            "src": self.make_tensor(src, QuantizedS8(0.02)),
            "filter": self.make_tensor(filter, QuantizedS8(0.001), groups),
            "bias": self.make_tensor(bias, QuantizedS32(2e-5)),
            "z": self.make_tensor(z, QuantizedS8(0.01)),
            "dst": self.make_tensor(np.zeros_like(z), QuantizedS8(output_scale)),
        }

    def make_tensor(self, array, dtype=None, groups=1):
        return TensorND(
            self.backend.from_numpy(convert_to_format(array, self.format, groups)), dtype
        )

    @property
    def layouts(self):
        return {name: tensor and tensor.layout for name, tensor in self.tensors.items()}

    def get_workspace_size(self, **keywords):
        return self.operator.get_workspace_in_bytes(**self.layouts, **keywords)

    def preprocess_filter(self):
        return self.operator.exec_preprocess(**self.layouts | {"filter": self.tensors["filter"]})

    def run_operator(self, **changes):
        self.operator.exec(**self.tensors | changes)

    def verify_output(self, expected=None, tolerance=1):
        expected = convert_to_format(self.expected if expected is None else expected, self.format)
        assert (
            np.abs(self.backend.to_numpy(self.tensors["dst"].array) - expected).max() <= tolerance
        )
