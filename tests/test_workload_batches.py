"""Ranges of batch sizes, and the extension of recordings to other batch sizes."""

from dataclasses import replace
from pathlib import Path

import pytest

import graphconv
from graphconv import ConvDesc, GraphBuilder, InvalidValueError, Options, TensorDesc
from graphconv.cache.keys import PlanKey
from graphconv.devices import CPU
from graphconv.graph.packed import PackedDesc
from graphconv.workloads import read
from graphconv.workloads.recording import encode_key
from tests.support.cli import run_cli

FIXTURES = Path(__file__).parent / "fixtures" / "workloads"
W, BIAS = TensorDesc((8, 8, 3, 3), "float32"), TensorDesc((8,), "float32")


def make_image(batch, order=(0, 1, 2, 3), size=6):
    return TensorDesc.dense((batch, 8, size, size), "float32", order)


def make_fused(x):
    return graphconv.conv_graph(x, W, BIAS, padding=1, residual=x, activation="relu").problem


def make_packed(batch):
    problem = graphconv.conv_graph(make_image(batch), W, padding=1).problem
    packed = PackedDesc(problem.x.shape, "float32", 4)
    return replace(problem, inputs=(packed, problem.w), output=packed)


def make_transposed(batch):
    return GraphBuilder().conv_transpose(make_image(batch), W, ConvDesc(2)).build().problem


def make_wgrad(batch):
    forward = graphconv.conv_graph(make_image(batch), W).problem
    return replace(forward, kind=type(forward.kind).WGRAD, inputs=(forward.x, forward.y), output=W)


LAYERS = {
    "channels first": lambda batch: make_fused(make_image(batch)),
    "channels last": lambda batch: make_fused(make_image(batch, (0, 2, 3, 1))),
    "channel slice": lambda batch: make_fused(
        TensorDesc((batch, 8, 6, 6), "float32", (576, 1, 96, 16))
    ),
    "packed": make_packed,
    "transposed": make_transposed,
    "wgrad": make_wgrad,
}


@pytest.fixture
def write_recording(tmp_path):
    def write(*problems):
        keys = [PlanKey.from_options(p, CPU, Options(workspace_limit=99)) for p in problems]
        (tmp_path / "run.jsonl").write_text("".join(f"{encode_key(key)}\n" for key in keys))
        return tmp_path / "run.jsonl"

    return write


@pytest.mark.parametrize("recorded_batch", [1, 5])
@pytest.mark.parametrize("make_problem", LAYERS.values(), ids=LAYERS)
def test_extended_recording_equals_real_calls(write_recording, make_problem, recorded_batch):
    workloads = read(write_recording(make_problem(recorded_batch)), batch="1..3")
    expected = [make_problem(batch) for batch in dict.fromkeys([recorded_batch, 1, 2, 3])]
    assert [workload.problem for workload in workloads] == expected
    assert {workload.options.workspace_limit for workload in workloads} == {99}


def test_ambiguous_operand_is_extended_as_bias_and_as_residual(write_recording):
    def make_problem(batch, **epilogue):
        return graphconv.conv_graph(make_image(batch, size=3), W, **epilogue).problem

    workloads = read(write_recording(make_problem(1, bias=BIAS)), batch=2)
    assert [workload.problem for workload in workloads[1:]] == [
        make_problem(2, bias=BIAS),
        make_problem(2, residual=make_image(2, size=1)),
    ]


def test_inner_batch_axis_is_extended_only_if_dense(write_recording):
    dense = [make_fused(make_image(batch, (1, 2, 3, 0))) for batch in (2, 3)]
    sliced = make_fused(make_image(4, (1, 2, 3, 0)).sliced(0, 0, 2)[0])
    warnings = []
    workloads = read(write_recording(dense[0], sliced), batch=3, note=warnings.append)
    assert [workload.problem for workload in workloads] == [dense[0], sliced, dense[1]]
    assert "run:2 is not extended" in warnings[0]


def test_extension_keeps_every_entry_of_a_format_1_recording():
    recorded = read(FIXTURES / "format1.jsonl")
    assert read(FIXTURES / "format1.jsonl", batch=7)[: len(recorded)] == recorded


def test_batch_flag_takes_ranges():
    code, out, err = run_cli("warm", FIXTURES / "tiny.csv", "--dry-run", "--batch", "2..10:2")
    assert code == 0
    assert "25 distinct problems" in out
    assert "assuming batch 2..10:2," in err


def test_batch_range_past_the_problem_limit_is_rejected(write_recording, tmp_path):
    table = tmp_path / "layers.csv"
    table.write_text("c,spatial,k,kernel" + "\n4,8,6,3" * 6)
    for path in (table, write_recording(*(make(2) for make in LAYERS.values()))):
        with pytest.raises(InvalidValueError, match=r"about 120000 problems .* limit is 100000"):
            read(path, batch="1..20000")
