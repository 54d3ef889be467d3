"""Calling, freezing, copying and explaining plans."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import graphconv
from graphconv import InvalidTypeError, InvalidValueError, NoPlanError, Options
from graphconv.devices import parse_device
from tests.support import backends
from tests.support.candidates import plan_each_engine_path
from tests.support.cases import Example
from tests.support.engines import MockCandidate
from tests.support.failures import check_each
from tests.support.layers import DEPTHWISE, FUSED, PLAIN, UNFUSED
from tests.support.layouts import CHANNELS_LAST, Layout


def test_plan_result_is_bitwise_equal_to_function_result(backend):
    example = Example(FUSED, backend)
    assert backend.to_bytes(example.run_plan(example.make_plan())) == backend.to_bytes(
        example.call_function()
    )
    assert graphconv.cache_info().misses == 1


@backends.run_on("numpy", "torch_cpu")
def test_plan_keeps_no_reference_to_caller_arrays(backend):
    operands = Example(FUSED, backend).make_operands()
    plan = graphconv.plan(graphconv.conv_graph(**operands, padding=1))
    arrays = [weakref.ref(array) for array in (*operands.values(), plan(*operands.values()))]

    del operands
    gc.collect()

    assert [array() for array in arrays] == [None] * 5


def test_pickled_graph_and_deep_copied_plan_run(backend):
    example = Example(FUSED, backend)
    graph = graphconv.conv_graph(**example.make_operands(), padding=1, activation=FUSED.activation)

    example.run_and_verify(plan=graphconv.plan(pickle.loads(pickle.dumps(graph))))
    example.run_and_verify(plan=copy.deepcopy(example.make_plan()))


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_pickled_or_copied_device_is_the_same_instance(name):
    device = parse_device(name)
    assert pickle.loads(pickle.dumps(device)) is device
    assert copy.deepcopy(device) is device


@backends.on_torch
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[:1], "but the plan is for"),
        (lambda x: x.transpose(0, 1).contiguous().transpose(0, 1), "but the plan is for"),
        (lambda x: x.double(), "but the plan is for"),
        (lambda x: x.new_empty(x.numel() + 1)[1:].as_strided(x.shape, x.stride()), "aligned"),
        (lambda x: x._neg_view(), "negated"),
        (lambda x: x.clone().requires_grad_(), "requires grad"),
        (lambda x: (x.untyped_storage().resize_(0), x)[1], "no memory"),
    ],
)
def test_warm_plan_rejects_changed_operand(backend, change, message):
    example = Example(PLAIN, backend)
    plan, (x, w) = (
        example.make_plan(),
        (array.clone() for array in example.make_operands().values()),
    )
    for _ in range(2):
        example.verify_result(plan(x, w))

    with pytest.raises(graphconv.GraphconvError, match=message):
        plan(change(x), w)


@backends.on_each_device
def test_scale_override_applies_to_one_call_without_replanning(backend):
    example = Example(FUSED.with_changes(alpha=0.5, beta=2.0), backend)
    rescaled = Example(example.case.with_changes(alpha=-1.5, beta=1.0), backend)
    plan = example.make_plan()

    rescaled.verify_result(rescaled.run_plan(plan, alpha=-1.5, beta=1.0))
    example.run_and_verify(plan=plan)
    assert graphconv.cache_info().misses == 1


def test_plan_uses_and_validates_caller_workspace(backend, install_candidates):
    def run_and_mark_workspace(launch):
        launch.run()
        launch.device.fill_memory(launch.workspace_end - 1, 42, 1, launch.stream)

    install_candidates(MockCandidate("scratch", run_and_mark_workspace, workspace_size=4096))
    example = Example(PLAIN, backend)
    plan = example.make_plan()
    workspace = backend.allocate_bytes(plan.workspace_size + 1)

    example.verify_result(example.run_plan(plan, workspace=workspace))

    assert backend.to_numpy(workspace)[-2:].tolist() == [42, 0]
    with pytest.raises(InvalidValueError, match=f"the plan needs {plan.workspace_size}"):
        example.run_plan(plan, workspace=workspace[:-2])
    with pytest.raises(InvalidValueError, match="workspace must be contiguous, and aligned"):
        example.run_plan(plan, workspace=workspace[1:])


@pytest.mark.parametrize(
    "case",
    [FUSED, DEPTHWISE, FUSED.with_changes(layouts={"w": Layout(reversed=0, shift=1)})],
    ids=["dense", "depthwise", "reversed unaligned weights"],
)
@backends.on_each_device
def test_frozen_plan_of_each_engine_path_owns_its_weights(backend, case):
    example = Example(case, backend)

    def check_frozen_plan(plan):
        x, w, bias, residual = example.make_operands().values()
        frozen = plan.freeze(w)
        low, high = example.graph.inputs[1].extent
        with (device := plan.selection.key.device).as_current():
            device.fill_memory(backend.get_address(w) + low, 0, high - low, 0)
        example.verify_result(frozen(x, bias, residual))
        example.run_and_verify(plan=plan)

    check_each(plan_each_engine_path(example).values(), check_frozen_plan)


def test_freezing_a_frozen_plan_raises(host_backend):
    example = Example(PLAIN, host_backend)
    with pytest.raises(InvalidValueError, match="no input w to freeze"):
        example.make_plan().freeze(example.values["w"]).freeze(example.values["w"])


@pytest.mark.parametrize(
    "change",
    [
        {"x": (3, 8, 10, 10)},
        {"dtype": "float64"},
        {"layout": CHANNELS_LAST},
        {"layout": Layout(shift=1)},
    ],
    ids=["shape", "dtype", "strides", "alignment"],
)
def test_plan_rejects_array_with_other_descriptor(host_backend, change):
    with pytest.raises(graphconv.GraphconvError, match=r"x is .* but the plan is for"):
        Example(PLAIN.with_changes(**change), host_backend).run_plan(
            Example(PLAIN, host_backend).make_plan()
        )


def test_invalid_call_arguments_raise_specific_errors(host_backend):
    example = Example(PLAIN.with_changes(alpha=2.0, out=Layout(sliced=1)), host_backend)
    plan, (x, w, out) = example.make_plan(), example.make_operands().values()

    with pytest.raises(InvalidTypeError, match="takes x, w, not 3 arrays"):
        plan(x, w, out)
    with pytest.raises(InvalidValueError, match="out is required"):
        plan(x, w)
    with pytest.raises(InvalidTypeError, match="no scale 'gamma'"):
        plan(x, w, out=out, gamma=1.0)
    with pytest.raises(InvalidValueError, match="alpha is nan"):
        plan(x, w, out=out, alpha=np.nan)
    with pytest.raises(InvalidTypeError, match="stream is 'default'"):
        plan(x, w, out=out, stream="default")


@backends.on_each_device
def test_candidate_list_is_unique_and_compiles_nothing(backend):
    names = Example(UNFUSED, backend).list_candidate_names()
    assert len(names) == len(set(names)) > 0
    assert graphconv.cache_info().compilations == 0


def test_explain_reports_selection_source_and_rejections(host_backend, install_candidates):
    install_candidates(
        MockCandidate("atomics", traits={"deterministic": False}), MockCandidate("regular")
    )
    example = Example(PLAIN, host_backend)

    headline, *details = example.make_plan().explain().splitlines()

    assert headline.startswith("planted:regular on cpu") and "heuristic order" in headline
    assert any("planted:atomics  rejected: nondeterministic" in line for line in details)
    assert "the fastest in a quick tuning" in example.make_plan(Options(tune="quick")).explain()
    graphconv.clear_cache()
    assert "from the disk cache" in example.make_plan().explain()


def test_pinned_candidate_does_not_affect_later_selections(host_backend, install_candidates):
    install_candidates(MockCandidate("first"), MockCandidate("second"))
    example = Example(PLAIN, host_backend)

    assert example.make_plan(candidate="planted:second").name == "planted:second"
    assert example.make_plan().name == "planted:first"
    with pytest.raises(NoPlanError, match="has no candidate planted:third"):
        example.make_plan(candidate="planted:third")
