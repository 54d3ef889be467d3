"""The torch.compile backend: Inductor, with graphconv's passes added."""

from collections.abc import Sequence
from typing import Any

import torch


def compile_graph(
    module: Any,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """Compile a graph from Dynamo, replacing its convolutions with graphconv's fused operators.

    torch.compile calls this function for `backend="graphconv"`.

    Args:
        module: The `torch.fx.GraphModule` that Dynamo captured.
        inputs: Example inputs of `module`.
        mode: An Inductor mode, such as "reduce-overhead", as in torch.compile.
        options: Inductor settings, as in torch.compile. They override those of `mode`.

    Returns:
        The compiled callable, or `module` itself if an input is a negated view.

    Example:
        model = torch.compile(model, backend="graphconv", mode="reduce-overhead")
    """
    # Importing Inductor takes seconds, and programs that only need gradients never get here.
    from graphconv.arrays.torch_private import compile_fx, list_mode_options
    from graphconv.torch.fusion import get_decompositions
    from graphconv.torch.passes import add_passes

    if any(isinstance(value, torch.Tensor) and value.is_neg() for value in inputs):
        return module  # Inductor would ignore the negation.
    settings = dict(list_mode_options(mode)) if mode else {}
    settings |= {name.replace("-", "_"): value for name, value in (options or {}).items()}
    return compile_fx(
        module, inputs, config_patches=add_passes(settings), decompositions=get_decompositions()
    )
