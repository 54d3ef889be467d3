"""A named problem with its planning options."""

from dataclasses import dataclass, replace

from graphconv.graph import Problem
from graphconv.options import Options


@dataclass(frozen=True, slots=True)
class Workload:
    """A problem to warm or benchmark.

    Attributes:
        name: The layer's name or its location in its file, such as "resnet50:7".
        problem: The convolution and its epilogue, with all shapes, strides and dtypes.
        count: The number of occurrences in one pass of the model.
        options: The options of the original call. Set only for a recording or a cache directory.
        tune: The default tuning mode of `warm`. Set only for a cache directory.
        device_type: "cpu" or "cuda", to which `warm` is restricted. Set only for a cache directory.

    Example:
        >>> graphconv.warm(Workload("stem", graphconv.conv_graph(x, w, stride=2).problem))
    """

    name: str
    problem: Problem
    count: int = 1
    options: Options | None = None
    tune: str | None = None
    device_type: str | None = None

    def resolve_options(self, options: Options) -> Options:
        """Return the options to plan with. Recorded options take priority, except `tune`."""
        return replace(self.options, tune=options.tune) if self.options else options
