"""graphconv deletes or replaces only files that it provably wrote."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import graphconv
from graphconv import CacheWarning, GraphconvError
from graphconv.cache import disk, maintenance
from graphconv.cache.directory import CacheDirectory
from graphconv.cache.keys import compute_digest
from graphconv.cache.records import CandidateResult, CorruptEntryError, Record
from tests.support.cli import run_cli

FORMAT_1 = Path(__file__).parent / "fixtures" / "cache-format-1"
HEX = "0123456789abcdef" * 2
GRAPH = graphconv.conv_graph(np.ones((1, 1, 8)), np.ones((1, 1, 3)))


def warm_record(**keywords):
    (result,) = graphconv.warm(GRAPH, device="cpu", **{"tune": "heuristic", **keywords})
    return result.record


def run_convolution(length=8):
    graphconv.clear_cache()
    return graphconv.conv1d(np.ones((1, 1, length)), np.ones((1, 1, 3)))


def read_tree(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def directory(cache_dir):
    return CacheDirectory(cache_dir)


@pytest.fixture
def user_files(directory):
    """Create old user files, some beside the record of a warmed plan with compiled code."""
    record = warm_record()
    directory.add_code(compute_digest("kernel"), b"cubin")
    request = directory.get_record_path(record).parent.relative_to(directory.root)
    contents = {
        "plans/2026/q1.json": b'{"revenue": 1}',
        "plans/2026/q1.pin": b"",
        "plans/2026/draft.tmp": b"draft",
        "code/weights.bin": bytes(100),
        "code/empty.bin": b"",
        f"code/{HEX}.bin": bytes(100),
        f"code/{HEX}.tmp": b"draft",
        f"plans/{HEX}/{HEX}-full.json": b'{"format": 1, "revenue": 1}',
        f"plans/{HEX}/{HEX}-quick.json": b'{"format": 2}',
        f"plans/{HEX}/{HEX}.pin": b"",
        f"plans/{HEX}/{HEX}.tmp": b"",
        f"{request}/notes.json": b"{}",
        f"{request}/{HEX}-guess.json": b"[]",
        f"{request}/{record.slot}-backup.json": record.encode(),
    }
    files = {directory.root / name: data for name, data in contents.items()}
    for path, data in files.items():
        path.parent.mkdir(0o755, exist_ok=True)
        path.write_bytes(data)
        os.utime(path, (0, 0))
    return files


@pytest.mark.filterwarnings("ignore::graphconv.CacheWarning")
@pytest.mark.parametrize(
    "operation",
    [
        lambda: run_cli("cache", "prune", "--max-mib", "0", "--stale"),
        lambda: run_cli("cache", "merge", FORMAT_1),
        lambda: warm_record(tune="quick", retune=True),
        lambda: [run_convolution(length) for length in (8, 9, 10)],
    ],
    ids=["prune", "merge", "retune", "automatic size limit"],
)
def test_maintenance_preserves_user_files(directory, user_files, monkeypatch, operation):
    monkeypatch.setattr(disk, "MAX_UNPINNED_BYTES", 0)
    monkeypatch.setattr(disk, "_WRITES_PER_PRUNE", 1)
    before = read_tree(directory.root)
    operation()
    after = read_tree(directory.root)
    assert after != before
    assert user_files.items() <= after.items()


def test_clear_cache_deletes_all_entries_and_no_user_file(directory, user_files):
    graphconv.clear_cache(disk=True)
    assert read_tree(directory.root) == user_files


def test_clear_command_reports_the_files_that_it_kept(directory, user_files):
    code, out, err = run_cli("cache", "clear", "--yes")
    assert (code, read_tree(directory.root)) == (0, user_files)
    assert "removed 3 files" in out
    assert "kept 7 files that graphconv cannot prove it wrote" in err


def test_clear_deletes_a_whole_format_1_cache(directory):
    shutil.copytree(FORMAT_1, directory.root)
    assert maintenance.clear_directory(directory).file_count == 5
    assert sorted(path.name for path in directory.root.rglob("*")) == ["code", "plans"]


def test_clear_keeps_symbolic_links_their_targets_and_empty_directories(directory, tmp_path):
    link = directory.get_record_path(record := warm_record())
    link.symlink_to(link.rename(tmp_path / "record.json"))
    directories = [directory.root / "plans" / HEX, directory.root / "code" / f"{HEX}.bin"]
    for path in directories:
        path.mkdir(parents=True)
    maintenance.clear_directory(directory)
    assert link.is_symlink() and directory.read_record(link) == record
    assert all(path.is_dir() for path in directories)


@pytest.mark.filterwarnings("ignore::graphconv.CacheWarning")
def test_retune_fails_instead_of_replacing_a_symbolic_link(directory, tmp_path):
    link = directory.get_record_path(warm_record())
    link.symlink_to(link.rename(tmp_path / "record.json"))
    with pytest.raises(GraphconvError, match="is not a regular file, so it is not replaced"):
        warm_record(retune=True)
    assert link.is_symlink()


@pytest.mark.skipif(os.name != "posix", reason="needs named pipes")
def test_named_pipe_at_a_record_path_warns_and_does_not_block(directory):
    (path := directory.get_record_path(warm_record())).unlink()
    os.mkfifo(path)
    with pytest.warns(CacheWarning, match="not a regular file"):
        assert run_convolution().sum() == 18
    assert path.is_fifo()


def test_prune_deletes_corrupt_records_and_abandoned_temporary_files(directory):
    record = warm_record()
    emptied = directory.get_record_path(replace(record, rank=1))
    truncated = directory.get_record_path(replace(record, environment={}))
    abandoned, active = (emptied.with_name(f"graphconv-{compute_digest(n)}.tmp") for n in range(2))
    expected = {*read_tree(directory.root), active}
    truncated.write_bytes(record.encode()[:100])
    for path in (emptied, abandoned, active):
        path.touch()
    os.utime(abandoned, (0, 0))
    maintenance.prune_directory(directory, 1 << 20)
    assert read_tree(directory.root).keys() == expected


def test_corrupt_record_of_other_tuning_level_is_deleted_on_lookup(directory):
    (path := directory.get_record_path(replace(warm_record(), rank=2))).touch()
    with pytest.warns(CacheWarning, match=f"{path.name} is corrupt"):
        run_convolution()
    assert not path.exists()


@pytest.mark.parametrize(
    "fields",
    [
        {"environment": []},
        {"winner": 1},
        {"workspace_size": "0"},
        {"code": ("../kernel",)},
        {"outcomes": (CandidateResult("cpu:direct", "fast"),)},
    ],
)
def test_record_with_valid_checksum_and_invalid_field_is_corrupt(fields):
    with pytest.raises(CorruptEntryError, match="field"):
        Record.decode(replace(warm_record(), **fields).encode())


def test_merge_replaces_corrupt_entries_and_reports_missing_code(directory, tmp_path):
    source = CacheDirectory(tmp_path / "source")
    record = replace(warm_record(), code=(key := compute_digest("kernel"),))
    source.add_record(record)
    directory.get_record_path(record).write_text("{")
    directory.add_code(key, b"cubin")
    directory.get_code_path(key).write_text("corrupt")

    _, out, err = run_cli("cache", "merge", source.root)
    assert "added 1 plan" in out and "lacks the compiled code of 1 plan" in err

    source.add_code(key, b"cubin")
    assert run_cli("cache", "merge", source.root).stderr == ""
    assert directory.read_code(key) == b"cubin"


@pytest.mark.parametrize("command", [["list"], ["prune", "--max-mib", "0"], ["clear", "--yes"]])
@pytest.mark.parametrize(
    ("path_argument", "message"),
    [("", "an empty string"), ("absent", "does not exist"), (__file__, "is not a directory")],
    ids=["empty", "absent", "file"],
)
def test_invalid_dir_is_an_error_and_changes_nothing(
    directory, monkeypatch, command, path_argument, message
):
    run_convolution()
    monkeypatch.chdir(directory.root)
    before = read_tree(directory.root)
    code, out, err = run_cli("cache", *command, "--dir", path_argument)
    assert (code, out, read_tree(directory.root)) == (2, "", before)
    assert message in err


@pytest.mark.parametrize(
    "arguments", [["warm", ""], ["cache", "merge", ""], ["cache", "merge", ".", "--dir", ""]]
)
def test_empty_path_does_not_mean_the_current_directory(directory, monkeypatch, arguments):
    run_convolution()
    monkeypatch.chdir(directory.root)
    code, _, err = run_cli(*arguments)
    assert code == 2 and "an empty string" in err
