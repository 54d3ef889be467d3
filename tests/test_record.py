"""A recording contains each problem of a run once, and existing files are never corrupted."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import graphconv
from graphconv import InvalidValueError, Options, PointwiseDesc
from graphconv.workloads import read, recorder, recording

ROOT = Path(__file__).parent.parent
FORMAT_1 = ROOT / "tests" / "fixtures" / "workloads" / "format1.jsonl"
PROGRAM = """
import os, numpy, graphconv
for width in range(3, 13):
    graphconv.conv1d(numpy.ones((1, 2, width)), numpy.ones((2, 2, 3)))
os._exit(9)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def run_conv1d(width, **keywords):
    return graphconv.conv1d(np.ones((1, 2, width)), np.ones((2, 2, 3)), **keywords)


def read_widths(path, **keywords):
    return [workload.problem.x.shape[2] for workload in read(path, **keywords)]


def run_fixture_calls(tune):
    def make_ones(*shape, dtype="float32"):
        return np.ones(shape, dtype)

    graphconv.conv2d(
        *(make_ones(2, 4, 8, 8), make_ones(6, 4, 3, 3), make_ones(6)),
        padding=1,
        residual=make_ones(2, 6, 8, 8),
        activation=PointwiseDesc("leaky_relu", slope=0.2),
        alpha=0.5,
        options=Options(tune=tune),
    )
    dy, w = make_ones(1, 6, 4, dtype="float16"), make_ones(6, 2, 3, dtype="float16")
    nondeterministic = Options(deterministic=False, tune=tune)
    graphconv.conv_dgrad(dy, w, (1, 4, 9), stride=2, groups=2, options=nondeterministic)
    constrained = Options(workspace_limit=4096, exclude_engines=["triton"], tune=tune)
    graphconv.conv_wgrad(
        make_ones(2, 4, 6, 6), make_ones(2, 6, 4, 4), (6, 4, 3, 3), options=constrained
    )


def test_recording_is_written_in_format_1(path):
    with graphconv.record(path):
        run_fixture_calls("heuristic")
    assert path.read_text() == FORMAT_1.read_text()


def test_format_1_recording_warms_calls_with_recorded_options():
    graphconv.warm(FORMAT_1, device="cpu")
    graphconv.clear_cache()
    run_fixture_calls("cached")
    assert graphconv.cache_info().disk_hits == 3


def test_each_problem_in_block_is_recorded_once_even_if_cached(path):
    run_conv1d(5)
    with graphconv.record(path), ThreadPoolExecutor(4) as pool:
        list(pool.map(run_conv1d, [5, 6, 7] * 8))
    run_conv1d(8)
    assert sorted(read_widths(path)) == [5, 6, 7]
    assert len(path.read_text().splitlines()) == 3


def test_second_recording_appends_to_the_first(path):
    for sizes in ([5, 6], [6, 7]):
        with graphconv.record(path):
            list(map(run_conv1d, sizes))
    assert read_widths(path) == [5, 6, 7]
    assert len(path.read_text().splitlines()) == 3


def test_tilde_is_expanded_when_recording_and_reading(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with graphconv.record("~/run.jsonl"):
        run_conv1d(5)
    assert read_widths("~/run.jsonl") == [5]


def test_concurrent_processes_record_each_problem_once_despite_crashing(path):
    environment = os.environ | {"GRAPHCONV_RECORD": str(path)}
    command = [sys.executable, "-c", PROGRAM]
    processes = [subprocess.Popen(command, env=environment, cwd=ROOT) for _ in range(3)]
    assert [process.wait() for process in processes] == [9, 9, 9]
    assert read_widths(path) == list(range(3, 13))
    assert len(path.read_text().splitlines()) == 10


@pytest.mark.parametrize("prefix_length", [1, 4, 200, -3])
def test_truncated_line_is_skipped_and_later_entries_are_read(path, prefix_length):
    path.write_text(FORMAT_1.read_text().splitlines()[0][:prefix_length])
    with graphconv.record(path):
        run_conv1d(5)
    warnings = []
    assert read_widths(path, note=warnings.append) == [5]
    assert "line 1: skipping a truncated entry" in warnings[0]


def test_every_prefix_of_an_entry_is_recognized_as_truncated():
    for line in FORMAT_1.read_text().splitlines():
        assert all(recording.is_recorded_line(line[:length]) for length in range(len(line)))


FOREIGN_FILES = {
    "text": "my notes\n",
    "indented JSON": '{\n  "format": 1\n}\n',
    "format is text": '{"format": "png"}',
    "format 2": '{"format": 2, "title": "my data"}\n{"id": 7}\n',
    "format 1": '{"format":1,"title":"my data"}\n',
    "same top-level fields": '{"format":1,"problem":{"kind":"algebra"},"options":{}}\n',
    "truncated foreign object": '{"format":1,"title":"my',
    "later recording format": FORMAT_1.read_text().replace('"format":1', '"format":2'),
    "text after a long recording": FORMAT_1.read_text() * 10 + "my notes\n",
    "text after blank lines": "\n" * 5000 + "my notes\n",
    "binary": "\0" * 100,
}


@pytest.mark.parametrize("text", FOREIGN_FILES.values(), ids=FOREIGN_FILES)
def test_foreign_file_is_rejected_and_unmodified(path, text):
    path.write_text(text)
    with pytest.raises(InvalidValueError, match="not a recording"), graphconv.record(path):
        run_conv1d(5)
    assert path.read_text() == text


def test_environment_variable_that_names_a_foreign_file_is_rejected(path):
    path.write_text(FOREIGN_FILES["format 2"])
    environment = os.environ | {"GRAPHCONV_RECORD": str(path)}
    command = [sys.executable, "-c", PROGRAM]
    process = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert "not a recording" in process.stderr
    assert path.read_text() == FOREIGN_FILES["format 2"]


def test_foreign_file_that_replaces_the_recording_is_not_appended_to(path):
    with graphconv.record(path), pytest.warns(UserWarning, match="not a recording"):
        list(map(run_conv1d, [5, 6]))
        path.write_text("my notes\n")
        run_conv1d(7)
    assert path.read_text() == "my notes\n"


def test_recording_continues_after_log_rotation(path):
    with graphconv.record(path):
        list(map(run_conv1d, [5, 6]))
        path.unlink()
        list(map(run_conv1d, [7, 8]))
    assert read_widths(path) == [7, 8]
    assert len(path.read_text().splitlines()) == 2


FORMATTING_VARIANTS = {
    "unchanged": str,
    "byte order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "no final newline": str.rstrip,
    "sorted keys": lambda text: "".join(
        json.dumps(json.loads(line), sort_keys=True) + "\n" for line in text.splitlines()
    ),
}


@pytest.mark.parametrize("reformat", FORMATTING_VARIANTS.values(), ids=FORMATTING_VARIANTS)
def test_format_1_is_appendable_after_reformatting(path, reformat):
    path.write_bytes(original := reformat(FORMAT_1.read_text()).encode())
    with graphconv.record(path):
        run_conv1d(5)
    assert path.read_bytes().startswith(original)
    assert read_widths(path) == [8, 9, 6, 5]


def test_write_failure_warns_once_and_calls_succeed(path):
    with graphconv.record(path), pytest.warns(UserWarning, match="stops recording") as caught:
        path.unlink()
        path.mkdir()
        assert [run_conv1d(width).shape[2] for width in (5, 6)] == [3, 4]
    assert len(caught) == 1


def test_recording_stops_at_max_workloads(path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_WORKLOADS", 2)
    with graphconv.record(path), pytest.warns(UserWarning, match="at most 2 problems"):
        list(map(run_conv1d, [5, 6, 7]))
    assert read_widths(path) == [5, 6]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format":1', '"format":2', "format is 2"),
        ('"groups":2', '"groups":3', "the problem is malformed"),
        ('"deterministic":false', '"deterministic":0', "deterministic must be"),
        ('"allow_tf32"', '"tf32"', "options must be"),
        ("}}", "}},", "the line is not one JSON object: trailing comma at column 4"),
        ("[]}}", "[]},}", "the line is not one JSON object: trailing comma at column 4"),
        ("[]}}", "[],}}", "the line is not one JSON object: trailing comma at column 4"),
        ("[]}}", "[]} x }", "the line is not one JSON object: Expecting ','"),
    ],
)
def test_invalid_entry_reports_file_line_and_cause(path, old, new, message):
    first, second, _ = FORMAT_1.read_text().splitlines()
    path.write_text(f"{first}\n{second.replace(old, new)}\n")
    with pytest.raises(InvalidValueError, match=rf"run\.jsonl, line 2: {message}"):
        read(path)


def test_warm_and_record_import_no_optional_package():
    script = (
        "import sys, graphconv; assert 'graphconv.workloads' not in sys.modules; "
        "graphconv.warm, graphconv.record; print(*sys.modules)"
    )
    loaded_modules = subprocess.check_output(
        [sys.executable, "-c", script], cwd=ROOT, text=True
    ).split()
    assert not {"typer", "rich", "onnx", "torch", "matplotlib"} & set(loaded_modules)
