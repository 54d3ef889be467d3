"""Private torch APIs are confined to one module, and eager calls do not import Inductor."""

import ast
from pathlib import Path

import pytest

import graphconv
from graphconv.arrays import torch_private
from tests.support import processes

NAMED_TUPLE_MEMBERS = {"_asdict", "_fields", "_make", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def find_private_torch_names(source):
    """Return the private names of torch in imports, attributes and dotted strings of `source`."""
    paths, attributes = [], []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            paths += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            paths += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            paths.append(node.value)
        elif isinstance(node, ast.Attribute):
            paths.append(ast.unparse(node))
            if ast.unparse(node.value) != "self" and node.attr not in NAMED_TUPLE_MEMBERS:
                attributes.append(node.attr)
    torch_paths = [path.split(".") for path in paths if path.split(".")[0] == "torch"]
    # In a module that uses torch, any object may be torch's, as in `tensor._is_view()`.
    names = [name for path in torch_paths for name in path] + (attributes if torch_paths else [])
    return set(filter(is_private, names))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch._dynamo", {"_dynamo"}),
        ("from torch import _C", {"_C"}),
        ("from torch._inductor.config import freezing", {"_inductor"}),
        ("torch.autograd.forward_ad._current_level", {"_current_level"}),
        ("import torch; tensor._is_view()", {"_is_view"}),
        ("import_module('torch._subclasses')", {"_subclasses"}),
        ("import torch; torch.__version__; self._cache; fields._replace()", set()),
    ],
)
def test_scanner_finds_each_form_of_private_name(source, expected):
    assert find_private_torch_names(source) == expected


def test_only_one_module_names_private_torch_apis():
    sources = Path(graphconv.__file__).parent.rglob("*.py")
    names_by_path = {path: find_private_torch_names(path.read_text("utf-8")) for path in sources}

    assert [path for path, names in names_by_path.items() if names] == [
        Path(torch_private.__file__)
    ]


@pytest.mark.parametrize("name", torch_private.SYMBOL_PATHS)
def test_installed_torch_has_private_symbol(name):
    torch = pytest.importorskip("torch")
    if ":_cuda_" in torch_private.SYMBOL_PATHS[name] and not torch.backends.cuda.is_built():
        pytest.skip("torch was built without CUDA")

    assert getattr(torch_private, name) is not None


def test_eager_calls_do_not_import_inductor_compiler():
    pytest.importorskip("torch")

    def list_imported_modules():
        import sys

        import torch

        import graphconv

        x, w = torch.ones(1, 2, 4, 4), torch.ones(2, 2, 3, 3)
        graphconv.conv2d(x, w)
        after_inference = "torch._inductor" in sys.modules
        graphconv.conv2d(x, w.requires_grad_()).sum().backward()
        # Autograd needs the operators, and so Dynamo, which imports a few modules of Inductor.
        return after_inference, "torch._inductor.compile_fx" in sys.modules

    assert not any(processes.run_function(list_imported_modules))
