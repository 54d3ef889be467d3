"""The sort keys and layer traits with which engines define their heuristic order."""

from enum import IntEnum, auto
from typing import NamedTuple

from graphconv.devices import Device
from graphconv.graph import ConvKind, DType, EpilogueOp, PointwiseDesc, Problem

# A layer with at most this many input channels is a stem.
STEM_CHANNELS = 4

_ADD_TENSOR = EpilogueOp("add", tensor=True)
_RELU = EpilogueOp("apply", function=PointwiseDesc("relu"))
# cuDNN has precompiled engines for these epilogues, each with or without a final ReLU.
_PRECOMPILED_EPILOGUES = ((), (_ADD_TENSOR,), (_ADD_TENSOR, _ADD_TENSOR))


class Tier(IntEnum):
    """The coarse order of engines. A specialized kernel handles one class of layer."""

    PREFERRED_SPECIALIZED = auto()
    BEFORE_CUDNN = auto()
    CUDNN = auto()
    AFTER_CUDNN = auto()
    OTHER_SPECIALIZED = auto()
    FALLBACK = auto()


class Priority(NamedTuple):
    """A sort key, lowest first. Engines of equal priority keep the order of the registry."""

    tier: Tier
    order: tuple[int, ...] = ()


class LayerTraits:
    """The class of layer that a problem belongs to. Priority rules never name particular shapes.

    Attributes:
        is_pointwise: Whether the layer is a 1x1 stride-1 convolution.
        is_exact_float32: Whether the layer is float32 without TF32.
        has_small_groups: Whether groups are too small to fill a tensor core tile.
        needs_crsk_filter: Whether tensor cores need the filter transposed, which they can do
            themselves only for 16-bit types.
        has_precompiled_epilogue: Whether cuDNN fuses the whole epilogue without compiling.
        cudnn_rounds_once: Whether, without compiling, cuDNN fuses every step that must precede
            rounding to 16 bits. Always true for other dtypes, whose accumulator it can store.
    """

    def __init__(self, problem: Problem, device: Device, allow_tf32: bool) -> None:
        self.problem, self.device = problem, device
        self.is_wgrad = problem.kind is ConvKind.WGRAD
        self.is_depthwise = problem.groups > 1 and problem.w.shape[1] == 1
        self.is_grouped = problem.groups > 1 and not self.is_depthwise
        self.is_stem = problem.a.shape[1] <= STEM_CHANNELS
        self.is_channels_last = problem.a.order[-1] == 1
        self.is_pointwise = max(problem.w.shape[2:]) == max(problem.stride) == 1
        self.is_exact_float32 = problem.dtype is DType.FLOAT32 and not allow_tf32
        self.has_small_groups = self.is_grouped and problem.w.shape[1] < 16
        self.needs_crsk_filter = problem.kind is ConvKind.DGRAD and problem.dtype.itemsize != 2
        steps = problem.steps[:-1] if problem.steps[-1:] == (_RELU,) else problem.steps
        self.has_precompiled_epilogue = steps in _PRECOMPILED_EPILOGUES
        self.cudnn_rounds_once = problem.dtype.itemsize != 2 or (
            strip_trailing_clamps(problem.steps) in _PRECOMPILED_EPILOGUES
            and all(tensor.dtype is problem.dtype for tensor in problem.tensors)
            and (self.is_channels_last or not problem.signature.aliases)
        )


def get_specialized_priority(is_preferred: bool) -> Priority:
    return Priority(Tier.PREFERRED_SPECIALIZED if is_preferred else Tier.OTHER_SPECIALIZED)


def strip_trailing_clamps(steps: tuple[EpilogueOp, ...]) -> tuple[EpilogueOp, ...]:
    """Remove the last steps that commute with rounding, including overflow to infinity."""
    while steps and steps[-1].function and steps[-1].function.name in ("relu", "relu6", "clamp"):
        steps = steps[:-1]
    return steps
