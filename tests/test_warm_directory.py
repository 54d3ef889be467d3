"""Warming a cache directory plans the requests of its records again."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import graphconv
from graphconv import CacheWarning, DeviceError, InvalidValueError, Options
from graphconv.cache import maintenance
from graphconv.cache.directory import CacheDirectory
from graphconv.devices import CPU
from graphconv.planning import environment
from graphconv.workloads import read, warming
from graphconv.workloads.ranks import ProcessRank
from tests.support.cli import run_cli

FORMAT_1 = Path(__file__).parent / "fixtures" / "cache-format-1"
OPTIONS = [
    Options(tune="heuristic"),
    Options(tune="quick", deterministic=False),
    Options(tune="full", workspace_limit=1 << 20, exclude_engines=["cudnn"]),
]


def run_conv1d(length, options):
    x, w = np.ones((1, 1, length), np.float32), np.ones((1, 1, 3), np.float32)
    return graphconv.conv1d(x, w, options=options)


def read_records(root):
    return [entry.record for entry in maintenance.iter_record_files(CacheDirectory(root))]


def add_gpu_record(root):
    record = min(read_records(root), key=lambda record: record.rank)
    environment = {"device": "another GPU", "capability": "sm_90 x 132"}
    request = record.request | {"allow_tf32": True}
    CacheDirectory(root).add_record(replace(record, environment=environment, request=request))


@pytest.fixture
def stale_cache(cache_dir, monkeypatch):
    """The user's cache, with one record for each of OPTIONS under an earlier version."""
    versions = environment.get_environment(CPU) | {"kernels": "earlier"}
    with monkeypatch.context() as patch:
        patch.setattr(environment, "get_environment", lambda device: versions)
        for length, options in enumerate(OPTIONS, 4):
            run_conv1d(length, options)
    graphconv.clear_cache()
    return cache_dir


def test_stale_requests_keep_their_options_and_tuning_levels(stale_cache):
    expected = sorted((r.rank, r.request, r.constraints) for r in read_records(stale_cache))
    records = [result.record for result in graphconv.warm(stale_cache)]
    assert sorted((r.rank, r.request, r.constraints) for r in records) == expected

    graphconv.clear_cache()
    for length, options in enumerate(OPTIONS, 4):
        run_conv1d(length, replace(options, tune="cached"))
    assert graphconv.cache_info().disk_hits == 3


def test_upgrade_in_place_is_idempotent_and_prune_deletes_the_stale_records(stale_cache):
    assert "2 tuned, 1 selected by heuristic" in run_cli("warm", stale_cache).stdout
    assert "3 already stored" in run_cli("warm", stale_cache).stdout
    assert "removed 3 files" in run_cli("cache", "prune", "--stale").stdout
    assert "3 plans, 3 warmed" in run_cli("cache", "list").stdout


def test_tune_argument_overrides_the_stored_levels(stale_cache):
    assert "3 selected by heuristic" in run_cli("warm", stale_cache, "--tune", "heuristic").stdout
    assert [result.record.rank for result in graphconv.warm(stale_cache, tune="quick")] == [1] * 3
    assert sorted(workload.tune for workload in read(stale_cache)) == ["full", "quick", "quick"]


def test_format_1_source_is_not_modified_and_unreadable_records_are_skipped(cache_dir, tmp_path):
    source = CacheDirectory(shutil.copytree(FORMAT_1, tmp_path / "shipped"))
    for path in (source.root, *source.root.rglob("*")):
        path.chmod(0o700)
    record = read_records(source.root)[0]
    source.add_record(replace(record, constraints={"later_option": 1}))
    source.add_record(replace(record, request={"problem": {"kind": "later"}}))
    source.get_record_path(replace(record, rank=0)).write_text("[" * 300_000)
    before = {path: path.read_bytes() for path in source.iter_files()}

    with pytest.warns(CacheWarning, match="skipped 3 of 6 records"):
        graphconv.warm(source.root)

    assert sorted(record.rank for record in read_records(cache_dir)) == [0, 1, 2]
    assert {path: path.read_bytes() for path in source.iter_files()} == before
    code, out, _ = run_cli("cache", "list", "--dir", source.root)
    assert (code, out.count("unsupported: ")) == (0, 2)


def test_directory_without_plans_is_an_error(cache_dir, tmp_path):
    with pytest.raises(InvalidValueError, match="is a directory, but contains no readable plans"):
        graphconv.warm(tmp_path)
    assert not cache_dir.exists()


def test_gpu_requests_without_a_gpu_are_an_error_unless_device_is_cpu(stale_cache, monkeypatch):
    monkeypatch.setattr(warming, "gpu_count", lambda: 0)
    add_gpu_record(stale_cache)
    with pytest.raises(DeviceError, match="1 of the stored requests are for a GPU"):
        graphconv.warm(stale_cache)
    assert len(read_records(stale_cache)) == 4

    code, out, err = run_cli("warm", stale_cache, "--device", "cpu")
    assert code == 0 and "2 tuned, 1 selected by heuristic" in out
    assert "skipping the stored requests for cuda (1)" in err
    with pytest.raises(InvalidValueError, match="all stored requests are for cuda"):
        graphconv.warm([w for w in read(stale_cache) if w.device_type == "cuda"], device="cpu")


@pytest.mark.gpu
def test_each_request_is_warmed_on_its_device_type(stale_cache):
    add_gpu_record(stale_cache)
    results = graphconv.warm(stale_cache, tune="heuristic")
    actual = sorted((r.device.is_gpu, r.record.request["allow_tf32"]) for r in results)
    assert actual[:3] == [(False, False)] * 3
    assert set(actual[3:]) == {(True, True)}


def test_ranks_partition_the_requests_even_if_the_directory_grows(stale_cache):
    def get_shard(global_rank):
        shards = warming.assign_by_device_type(
            read(stale_cache), None, ProcessRank(global_rank, 2, 0)
        )
        return set(shards[CPU])

    workloads, first_shard = set(read(stale_cache)), get_shard(0)
    for length in range(10, 20):
        run_conv1d(length, OPTIONS[0])
    assert get_shard(1) & workloads == workloads - first_shard
