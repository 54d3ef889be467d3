"""The warm-call path, on signatures that no front end produces yet."""

import pickle

import numpy as np
import pytest

from graphconv import InvalidValueError, TensorDesc
from graphconv.arrays import inspect_array
from graphconv.graph import Signature
from graphconv.megengine import ConvolutionForward, TensorND
from graphconv.runtime.bound_call import BoundCall
from graphconv.runtime.call_cache import CallCache
from graphconv.runtime.placement import Placement
from graphconv.runtime.program import Program

VECTOR = TensorDesc((4,), "float32")
SIGNATURE = Signature(dict.fromkeys("abc", VECTOR), dict.fromkeys("yz", VECTOR), (("c", "z"),))


class RecordingProgram(Program):
    def run(self, addresses, scales, stream):
        self.addresses = list(addresses)


def run_call(arguments, **keywords):
    """Return the outputs, and the addresses that the program received without the workspace's."""

    def bind_call(*_):
        layouts = {name: inspect_array(array)[0] for name, array in arguments.items()}
        placement = Placement.from_layouts(layouts)
        return BoundCall(SIGNATURE, arguments, layouts, placement, (), 0, **keywords)

    program = RecordingProgram()
    call, addresses = CallCache().lookup_call([*arguments.values()], bind_call, None)
    outputs = call.run_program(program, addresses, [arguments.get(name) for name in "yz"], ())
    return outputs, program.addresses[:-1]


def make_arrays(names):
    return {name: np.zeros(4, np.float32) for name in names}


def test_program_receives_addresses_in_signature_order():
    arrays = make_arrays("zcayb")

    assert run_call(arrays)[1] == [arrays[name].ctypes.data for name in "abcyz"]


def test_constant_and_allocated_output_addresses_are_at_their_signature_indices():
    arrays = make_arrays("b")

    (y, z), addresses = run_call(
        arrays, constants={"c": 512, "a": 256}, allocated_outputs=(VECTOR, VECTOR)
    )

    assert addresses == [256, arrays["b"].ctypes.data, 512, y.ctypes.data, z.ctypes.data]


def test_declared_alias_may_share_memory():
    arrays = make_arrays("abcy")

    _, addresses = run_call(arrays | {"z": arrays["c"]})

    assert addresses[2] == addresses[4]


@pytest.mark.parametrize(("output_name", "other_name"), [("y", "c"), ("z", "a"), ("z", "y")])
def test_output_that_overlaps_another_tensor_is_rejected(output_name, other_name):
    arrays = make_arrays("abcyz")

    with pytest.raises(InvalidValueError, match=f"{output_name} overlaps {other_name};"):
        run_call(arrays | {output_name: arrays[other_name]})


def test_operator_with_a_call_cache_can_be_pickled():
    operator = pickle.loads(pickle.dumps(ConvolutionForward()))
    src, filter, dst = (TensorND(np.full((1, 1, 1, 1), value, np.float32)) for value in (2, 3, 0))

    operator.exec(src, filter, dst)

    assert dst.array.item() == 6
