"""The named inputs and outputs of a program."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from graphconv.graph.tensor import TensorDesc


@dataclass(frozen=True, slots=True)
class Signature:
    """The tensors of a program, which takes the inputs' addresses and then the outputs', in order.

    Attributes:
        inputs: The tensors that the program reads, by name.
        outputs: The tensors that it writes, by name.
        aliases: The (input, output) pairs that may refer to the same memory.
    """

    inputs: Mapping[str, TensorDesc]
    outputs: Mapping[str, TensorDesc]
    aliases: tuple[tuple[str, str], ...] = ()

    @property
    def tensors(self) -> dict[str, TensorDesc]:
        return {**self.inputs, **self.outputs}

    def get_index(self, name: str) -> int:
        """Return the index of a tensor's address in a program's arguments."""
        return list(self.tensors).index(name)

    def drop_inputs(self, names: Collection[str]) -> "Signature":
        """Return this signature without the inputs in `names`."""
        return Signature(
            {name: tensor for name, tensor in self.inputs.items() if name not in names},
            self.outputs,
            tuple((source, target) for source, target in self.aliases if source not in names),
        )

    def with_names(self, names: Iterable[str]) -> "Signature":
        """Return this signature with its inputs, and then its outputs, renamed in order."""
        new_names = dict(zip(self.tensors, names, strict=True))
        return Signature(
            {new_names[name]: tensor for name, tensor in self.inputs.items()},
            {new_names[name]: tensor for name, tensor in self.outputs.items()},
            tuple((new_names[source], new_names[target]) for source, target in self.aliases),
        )
