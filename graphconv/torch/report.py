"""Reporting of the fusions that the torch.compile backend performs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from graphconv.graph import Graph

listeners: list[list["Fusion"]] = []


@dataclass(frozen=True, slots=True)
class Fusion:
    """The operations of a model that were fused into one graphconv call.

    Attributes:
        module: The path of the submodule that contains the convolution, such as "layer1.0.conv1".
            It is empty for the model itself, and if torch did not record a path.
        operations: The convolution and the fused operations, such as ("conv", "bias", "relu").
        graph: The Graph that the call runs, for the input sizes at the time of compilation.
    """

    module: str
    operations: tuple[str, ...]
    graph: Graph

    def __str__(self) -> str:
        shapes = f"{self.graph.inputs[0].shape} -> {self.graph.output.shape}"
        return f"{self.module or 'model'}: {' + '.join(self.operations)}, {shapes}"


@contextmanager
def fusions() -> Iterator[list[Fusion]]:
    """Collect the fusions of every graph that is compiled within the `with` block.

    Inductor's graph cache is bypassed within the block, because a hit would skip the fusion pass.
    A function that is already compiled reports nothing.

    Yields:
        A list, to which one Fusion is appended for each fused call.

    Example:
        compiled = torch.compile(model, backend="graphconv")
        with graphconv.torch.fusions() as fusions:
            compiled(images)
        for fusion in fusions:
            print(fusion)
    """
    collected: list[Fusion] = []
    listeners.append(collected)
    try:
        yield collected
    finally:
        listeners[:] = [listener for listener in listeners if listener is not collected]
