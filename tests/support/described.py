"""A GPU defined only by its properties, for listing and compiling candidates without hardware."""

from dataclasses import replace

from graphconv import TensorDesc, conv_graph
from graphconv.devices.host import HostDevice
from graphconv.graph import ConvKind, PackedDesc


class DescribedGpu(HostDevice):
    ordinal = 0
    sm_count = 132
    max_shared_bytes = 232448
    l2_bytes = 60 << 20
    driver_version = 13000

    def __init__(self, capability=90):
        self.capability = capability


def make_problem(
    channels=64,
    filters=64,
    filter_size=3,
    groups=1,
    image_size=28,
    batch=8,
    dtype="float16",
    **keywords,
):
    """Return a channels-last problem. `bias` and `residual` are True or absent."""
    x = TensorDesc((batch, image_size, image_size, channels), dtype)
    w = TensorDesc((filters, filter_size, filter_size, channels // groups), dtype)
    if keywords.get("bias"):
        keywords["bias"] = TensorDesc((filters,), dtype)
    if keywords.get("residual"):
        keywords["residual"] = TensorDesc((batch, image_size, image_size, filters), dtype)
    keywords |= {"padding": filter_size // 2, "groups": groups, "data_format": "NHWC"}
    return conv_graph(x, w, **keywords).problem


def to_wgrad(forward):
    return replace(forward, kind=ConvKind.WGRAD, inputs=(forward.x, forward.y), output=forward.w)


def to_dgrad(forward):
    return replace(forward, kind=ConvKind.DGRAD, inputs=(forward.y, forward.w), output=forward.x)


def to_packed(forward, lanes):
    x, y = (PackedDesc(tensor.shape, tensor.dtype, lanes) for tensor in (forward.x, forward.y))
    return replace(forward, inputs=(x, *forward.inputs[1:]), output=y)
