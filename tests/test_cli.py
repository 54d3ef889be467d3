"""The commands' output, exit codes and effects on the cache directory."""

import io
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import graphconv
from graphconv.cache import maintenance
from graphconv.cache.directory import CacheDirectory
from graphconv.cli import main
from graphconv.planning.planner import PLANNER
from tests.support.cli import CliResult

ROOT = Path(__file__).parent.parent
TINY = ROOT / "tests" / "fixtures" / "workloads" / "tiny.csv"
ON_CPU = ("--device", "cpu")
MARKUP_NAME = "[red]a[/b] :x: $\\y{$ \x1b[2J"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def run(capsys):
    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return CliResult(exit_info.value.code, *capsys.readouterr())

    return run_command


@pytest.fixture
def markup_table(tmp_path):
    path = tmp_path / "odd.csv"
    path.write_text(f"name,c,spatial,k,kernel\n{MARKUP_NAME},2,8,2,3\n")
    return path


def read_records(root):
    return [
        record_file.record for record_file in maintenance.iter_record_files(CacheDirectory(root))
    ]


def test_version_flag_prints_the_version(run):
    assert run("--version") == (0, f"graphconv {graphconv.__version__}\n", "")


def test_dry_run_lists_problems_and_reports_assumed_defaults(run, cache_dir):
    code, out, err = run("warm", TINY, "--dry-run", "--batch", "2,3", "--batch", "4")
    assert code == 0
    assert re.search(r"tiny:2 +3x1x16x16 -> 8, 3x3 /2, float16 NHWC, bias, relu", out)
    assert "15 distinct problems" in out
    assert "assuming batch 2 and 3 and 4, float16, channels_last" in err
    assert not cache_dir.exists()


def test_warm_prints_candidate_time_and_gain_per_layer(run):
    code, out, _ = run("warm", TINY, *ON_CPU)
    assert code == 0
    assert len(re.findall(r"^tiny:\d .* cpu:\S+ +[\d.]+ us +[\d.]+x$", out, re.MULTILINE)) == 5
    assert "5 tuned" in out
    assert "5 already stored" in run("warm", TINY, *ON_CPU).stdout
    assert "5 tuned" in run("warm", TINY, *ON_CPU, "--retune").stdout


def test_warm_on_terminal_shows_progress_bar_with_remaining_time(run, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert re.search(r"5/5.*elapsed.*left", run("warm", TINY, *ON_CPU).stderr)


def test_warm_resumes_after_ctrl_c(run, monkeypatch, cache_dir):
    def warm_two_then_interrupt(*arguments, warm=PLANNER.warm_plan, **keywords):
        if len(read_records(cache_dir)) == 2:
            raise KeyboardInterrupt
        return warm(*arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(PLANNER, "warm_plan", warm_two_then_interrupt)
        code, out, err = run("warm", TINY, *ON_CPU)
    assert (code, "2 tuned" in out, "interrupted" in err) == (130, True, True)
    assert "3 tuned, 2 already stored" in run("warm", TINY, *ON_CPU).stdout


def test_failed_problem_exits_with_1_and_others_are_warmed(run):
    recording = TINY.with_name("format1.jsonl")  # A recording ignores --exclude.
    code, out, err = run("warm", TINY, recording, *ON_CPU, "--exclude", "cpu")
    assert code == 1
    assert "3 tuned, 5 failed" in out
    assert "error: tiny:2 on cpu: no candidate" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["warm", "absent.csv", TINY], "absent.csv cannot be read"),
        (["warm", TINY, "--batch", "many"], "--batch is 'many'"),
        (["warm", TINY, "--batch", "0"], "batch is 0"),
        (["warm", TINY, "--dtype", "int4"], "dtype int4"),
        (["warm", TINY, "--layout", "HWC"], "layout is 'HWC'"),
        (["warm", TINY, "--device", "tpu"], "device is 'tpu'"),
        (["warm", TINY, "--tune", "cached"], "warms nothing"),
        (["explain", TINY], "there are 5 layers"),
        (["explain", TINY, "--layer", "9"], "there is no layer '9'"),
        (["explain", "c=4", "k=4", "kernel=3"], "'spatial' is missing"),
        (["bench", TINY, "--plot", "chart.doc"], "--plot"),
        (["cache", "merge", "absent"], "absent is not a cache directory"),
    ],
)
def test_invalid_input_exits_with_2_before_any_planning(run, cache_dir, arguments, message):
    code, out, err = run(*arguments)
    assert (code, out) == (2, "")
    assert message in err
    assert not cache_dir.exists()


def test_warm_fails_if_the_cache_cannot_be_written(run, cache_dir):
    cache_dir.touch()
    code, out, err = run("warm", TINY, *ON_CPU)
    assert (code, out) == (2, "")
    assert "plans cannot be stored" in err


def test_names_are_printed_as_plain_text(run, markup_table):
    _, out, err = run("warm", markup_table, *ON_CPU)
    assert MARKUP_NAME.replace("\x1b", "\\x1b") in out
    assert "\x1b" not in out + err


def test_explain_lists_untried_candidates(run):
    out = run("explain", TINY, "--layer", "3", *ON_CPU).stdout
    assert re.search(r"candidates:\n\* cpu:\w+  selected\n  cpu:\w+  not tried", out)


def test_explain_accepts_row_arguments_and_prints_times(run):
    row = ["c=8", "k=8", "groups=8", "spatial=9x9", "kernel=3", "n=2"]
    out = run("explain", *row, "--tune", "quick", *ON_CPU).stdout
    assert "x: float16 (2, 8, 9, 9)" in out
    assert re.search(r"\* cpu:\w+  [\d.]+ us", out)


@pytest.mark.parametrize("device", DEVICES)
def test_bench_roofline_time_is_max_of_three_bounds(run, tmp_path, device):
    path = tmp_path / "bounds.csv"
    path.write_text("c,spatial,k,kernel,groups\n1,4,1,1,1\n64,32x32,64,3,1\n8,128x128,8,1,8")
    code, out, _ = run("bench", path, "--json", "--no-pytorch", "--dtype=fp32", "--device", device)
    report = json.loads(out)
    rate, bandwidth = report["operations_per_second"]["float32"], report["bytes_per_second"]
    tiny, dense, depthwise = report["layers"]
    assert (code, tiny["floor_seconds"], tiny["bound"]) == (0, 1.5e-6, "launch")
    assert dense["floor_seconds"] == pytest.approx(max(2 * 30**2 * 64**2 * 9 / rate, 1.5e-6))
    bounds = 2 * 8 * 128**2 / rate, 4 * (2 * 8 * 128**2 + 8) / bandwidth, 1.5e-6
    assert depthwise["floor_seconds"] == pytest.approx(max(bounds))
    assert all(row["seconds"] > 0 and row["pytorch_seconds"] is None for row in report["layers"])


@pytest.mark.parametrize("device", DEVICES)
def test_bench_prints_pytorch_speedup_per_layer_and_in_total(run, device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this build of torch cannot use the GPU")
    recording = TINY.with_name("format1.jsonl")
    code, out, err = run("bench", TINY, recording, "--device", device)
    assert code == 0, err
    assert len(re.findall(r"^(tiny|format1|total).* us +[\d.]+x$", out, re.MULTILINE)) == 9


def test_bench_reports_failed_layers_and_exits_with_1(run):
    code, out, _ = run("bench", TINY, "--json", "--no-pytorch", "--tune", "cached", *ON_CPU)
    assert (code, len(json.loads(out)["failures"])) == (1, 5)


def test_chart_renders_markup_in_names_as_text(run, markup_table, tmp_path):
    pytest.importorskip("matplotlib")
    chart = tmp_path / "chart.svg"
    assert run("bench", markup_table, "--no-pytorch", "--plot", chart, *ON_CPU).exit_code == 0
    assert "[red]a[/b] :x: $\\y{$" in chart.read_text()


def test_cache_list_prints_plans_and_counts_corrupt_records(run, cache_dir):
    assert "0 plans" in run("cache", "list").stdout
    run("warm", TINY, *ON_CPU)
    CacheDirectory(cache_dir).list_record_paths()[0].write_text("{")
    _, out, err = run("cache", "list")
    assert len(re.findall(r"cpu:\S+ +[\d.]+ us +full +yes", out)) == 4
    assert "1 corrupt" in err


def test_merge_is_idempotent_and_preserves_pins(run, cache_dir, tmp_path, monkeypatch):
    run("warm", TINY, *ON_CPU)
    assert "added 5 plans" in run("cache", "merge", cache_dir, "--dir", tmp_path / "all").stdout
    monkeypatch.setenv("GRAPHCONV_CACHE_DIR", str(tmp_path / "all"))
    assert "added 0 plans" in run("cache", "merge", cache_dir).stdout
    assert "5 plans, 5 warmed" in run("cache", "list").stdout


def test_prune_keeps_warmed_plans_unless_stale(run, cache_dir, markup_table):
    run("warm", markup_table, *ON_CPU)
    (current,) = read_records(cache_dir)
    for change in ({"numpy": "0.1"}, {"device": "elsewhere"}):
        other = replace(current, environment=current.environment | change)
        CacheDirectory(cache_dir).pin_record(other)
        CacheDirectory(cache_dir).add_record(other)
    run("explain", TINY, "--layer", "2", *ON_CPU)
    assert "removed 1 file " in run("cache", "prune", "--max-mib", "0").stdout
    assert "removed 2 files" in run("cache", "prune", "--stale").stdout  # The record and its pin.
    assert [record.environment["numpy"] for record in read_records(cache_dir)].count("0.1") == 0


def test_clear_requires_confirmation_and_keeps_user_files(run, cache_dir, monkeypatch):
    run("warm", TINY, *ON_CPU)
    (cache_dir / "notes.txt").touch()
    monkeypatch.setattr(sys, "stdin", io.StringIO("n\n"))
    assert (run("cache", "clear").exit_code, len(read_records(cache_dir))) == (1, 5)
    assert (run("cache", "clear", "--yes").exit_code, len(read_records(cache_dir))) == (0, 0)
    assert (cache_dir / "notes.txt").exists()


def test_doctor_validates_cpu_without_writing_the_cache(run, cache_dir):
    code, out, _ = run("doctor")
    assert re.search(r"cpu +.*validated engines: cpu", out)
    assert code == ("error:" in out)
    assert not cache_dir.exists()


@pytest.mark.gpu
def test_doctor_reports_no_error_on_working_gpu(run):
    code, out, _ = run("doctor")
    assert code == 0, out
    assert re.search(r"cuda:0 +.*validated engines: .*cudnn", out)


def test_doctor_reports_unwritable_cache_and_empty_shipped_cache(
    run, cache_dir, tmp_path, monkeypatch
):
    cache_dir.touch()
    monkeypatch.setenv("GRAPHCONV_SHIPPED_CACHE", str(tmp_path / "absent"))
    code, out, _ = run("doctor")
    assert code == 1
    assert f"{cache_dir} cannot be written" in out
    assert "absent has no plan for these devices" in out


def test_doctor_reports_empty_world_writable_cache(run, cache_dir):
    cache_dir.mkdir()
    cache_dir.chmod(0o777)
    code, out, _ = run("doctor")
    assert (code, f"{cache_dir} is world-writable" in out) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["doctor"], r"cupy +not installed"),
        (["warm", "--dry-run", TINY], "5 distinct problems"),
        (["warm", "empty.onnx"], r'pip install "\.\[onnx\]"'),
        (["bench", TINY, "--plot", "chart.png"], r'pip install "\.\[plot\]"'),
    ],
)
def test_base_install_works_or_names_the_extra(tmp_path, arguments, message):
    extras = "cuda cudnn cupy matplotlib onnx torch triton"
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({extras.split()})); "
        "from graphconv.cli import main; main()"
    )
    (tmp_path / "empty.onnx").touch()
    process = subprocess.run(
        [sys.executable, "-c", program, *arguments],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])},
        capture_output=True,
        text=True,
    )
    assert re.search(message, process.stdout + process.stderr)
    assert "Traceback" not in process.stderr
