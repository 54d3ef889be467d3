"""The PyTorch front end: differentiable operators, and the "graphconv" backend of torch.compile.

graphconv's functions and torch.compile import this package on first use.
"""

from importlib.metadata import entry_points

from graphconv.arrays.torch_private import register_backend
from graphconv.torch import operators as operators
from graphconv.torch.backend import compile_graph
from graphconv.torch.report import Fusion, fusions

__all__ = ["Fusion", "compile_graph", "fusions"]

# The entry point of an installed graphconv registers the backend, and torch rejects a duplicate.
if not entry_points(group="torch_dynamo_backends", name="graphconv"):
    register_backend(compile_graph, name="graphconv")
