"""Layer names stay text in every output, and no output overwrites a user's file."""

import csv
import json
from xml.etree import ElementTree

import pytest

from graphconv.workloads import bench
from tests.support.cli import run_cli

NAMES = ["卷积 é", "[red]a[/b] $\\y{$ <b>&--", "line\nbreak\x1b[2J\u202e", "Q" * 5000]
BENCH = ("bench", "--device", "cpu", "--no-pytorch")


@pytest.fixture(autouse=True)
def fixed_roofline(monkeypatch):
    """Measuring the device's peak rates takes seconds, and no test here depends on them."""
    monkeypatch.setattr(bench, "measure_bandwidth", lambda device: 1e9)
    monkeypatch.setattr(bench, "measure_gemm_throughput", lambda *arguments: 1e9)
    monkeypatch.setattr(bench, "compute_roofline", lambda key: (1e-6, "launch"))


@pytest.fixture
def table(tmp_path):
    with (path := tmp_path / "layers.csv").open("w", encoding="utf-8", newline="") as file:
        rows = [(name, channels, 8, 2, 3) for channels, name in enumerate(NAMES, 1)]
        csv.writer(file).writerows([("name", "c", "spatial", "k", "kernel"), *rows])
    return path


@pytest.fixture(params=["chart.png", "chart.svg", "chart.PDF"])
def chart_path(request, tmp_path):
    pytest.importorskip("matplotlib")
    return tmp_path / request.param


@pytest.mark.parametrize(
    "command", [("warm", "--dry-run"), ("warm", "--device", "cpu", "--tune", "heuristic"), BENCH]
)
@pytest.mark.parametrize(
    ("encoding", "expected"),
    [("ascii", r"\u5377\u79ef \xe9"), ("latin-1", r"\u5377\u79ef é"), ("utf-8", "卷积 é")],
)
def test_table_escapes_control_and_unencodable_characters(table, command, encoding, expected):
    code, out, err = run_cli(*command, table, encoding=encoding)
    assert code == 0, err
    assert expected in out and NAMES[1] in out and r"line\nbreak\x1b[2J\u202e" in out
    assert out.count("Q") == 5000
    assert "\nbreak" not in err


def test_json_preserves_names_with_ascii_stdout(table):
    report = json.loads(run_cli(*BENCH, table, "--json", encoding="ascii").stdout)
    assert [layer["name"] for layer in report["layers"]] == NAMES


def test_path_after_json_flag_is_not_written(table, tmp_path):
    (path := tmp_path / "results.json").write_text("[1]")
    assert (run_cli(*BENCH, table, "--json", path).exit_code, path.read_text()) == (2, "[1]")


def test_explain_accepts_a_name_longer_than_a_file_name():
    cells = ["c=1", "k=1", "spatial=8", "kernel=3", f"name={NAMES[3]}"]
    assert run_cli("explain", *cells, "--device", "cpu").exit_code == 0


def test_bench_total_reports_excluded_failed_layers(table):
    run_cli("explain", table, "--layer", NAMES[0], "--device", "cpu")
    code, out, _ = run_cli(*BENCH, table, "--tune", "cached")
    assert code == 1 and "excluding 3 that failed" in out


def test_plot_replaces_an_empty_file_and_its_own_chart_but_not_a_modified_one(table, chart_path):
    chart_path.touch()
    for _ in range(2):
        code, _, err = run_cli(*BENCH, table, "--plot", chart_path)
        assert code == 0 and "warning" not in err
    chart_path.write_bytes(modified := chart_path.read_bytes() + b"\n")
    assert run_cli(*BENCH, table, "--plot", chart_path).exit_code == 2
    assert chart_path.read_bytes() == modified


@pytest.mark.parametrize("link_method", ["symlink_to", "hardlink_to"])
def test_plot_rejects_a_user_file_before_timing(table, chart_path, cache_dir, link_method):
    getattr(chart_path, link_method)(table)
    expected = table.read_bytes()
    code, out, err = run_cli(*BENCH, table, "--plot", chart_path)
    assert (code, out, table.read_bytes(), cache_dir.exists()) == (2, "", expected, False)
    assert "exists and is not an unmodified chart" in err


def test_png_chart_has_valid_chunk_checksums(table, tmp_path):
    pytest.importorskip("matplotlib")
    from PIL import Image

    run_cli(*BENCH, table, "--plot", path := tmp_path / "chart.png")
    with Image.open(path) as image:
        assert image.info["Creator"].startswith("graphconv chart")
        image.verify()


def test_svg_labels_are_plain_text_even_if_matplotlib_is_set_to_use_tex(table, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    with matplotlib.rc_context({"svg.fonttype": "none", "text.usetex": True}):
        run_cli(*BENCH, table, "--plot", path := tmp_path / "chart.svg")
    text = "".join(ElementTree.parse(path).getroot().itertext())
    assert r"\u5377\u79ef é" in text and NAMES[1] in text and f"...{'Q' * 37} " in text
