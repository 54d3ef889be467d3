"""The operators match recorded outputs of MegEngine 1.13's naive CPU operators."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from graphconv import megengine
from graphconv.megengine import Param, TensorLayout, TensorND
from tests.support import backends

FIXTURES = Path(__file__).parent / "fixtures" / "megengine"
CASES = json.loads((FIXTURES / "golden.json").read_text())["cases"]
for_each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])


@cache
def load_arrays():
    return dict(np.load(FIXTURES / "golden.npz"))


def create_operator(case, device):
    fields = {key.replace("nonlineMode", "nonline_mode"): v for key, v in case["param"].items()}
    return getattr(megengine, case["operator"])(Param(**fields), device=device)


def make_layouts(case):
    def make_dtype(entry):
        return (
            getattr(megengine, entry["dtype"])(entry["scale"]) if entry["scale"] else entry["dtype"]
        )

    return {name: TensorLayout(t["shape"], make_dtype(t)) for name, t in case["tensors"].items()}


@backends.on_each_device
@for_each_case
def test_exec_matches_megengine(case, backend):
    operator, layouts, output_name = (
        create_operator(case, backend.device),
        make_layouts(case),
        case["output"],
    )
    values = {name: load_arrays()[tensor["key"]] for name, tensor in case["tensors"].items()}
    expected, values[output_name] = values[output_name], np.full_like(values[output_name], 99)
    tensors = {
        name: TensorND(backend.from_numpy(v), layouts[name].dtype) for name, v in values.items()
    }

    operator.exec(
        **tensors, workspace=backend.allocate_bytes(operator.get_workspace_in_bytes(**layouts))
    )

    peak = np.abs(expected.astype(np.float64)).max()
    tolerance = {"float32": 1e-5 * peak, "float16": 5e-3 * peak, "int32": 0, "int8": 1}
    tolerance = 0 if case["id"].endswith("ties") else tolerance[expected.dtype.name]
    assert (
        np.abs(backend.to_numpy(tensors[output_name].array) - expected.astype(np.float64)).max()
        <= tolerance
    )


@pytest.mark.parametrize(
    "case", [case for case in CASES if case["output"] == "dst"], ids=lambda case: case["id"]
)
def test_deduced_layout_matches_megengine(case):
    inputs = make_layouts(case)
    dst = inputs.pop("dst")
    preset = dst.dtype if isinstance(dst.dtype, megengine.QuantizedS8) else None
    assert create_operator(case, "cpu").deduce_layout(**inputs, dst=preset) == dst
