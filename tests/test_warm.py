"""Warmed plans are stored on disk and match real calls, and failures are reported."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import graphconv
from graphconv import GraphconvError, InvalidTypeError, InvalidValueError, NoPlanError, Options
from graphconv.cache import maintenance
from graphconv.cache.directory import CacheDirectory
from graphconv.cache.records import CandidateResult
from graphconv.devices import CPU, gpu_count
from graphconv.devices.host import HostDevice
from graphconv.workloads import read, warming
from graphconv.workloads.ranks import ProcessRank

ROOT = Path(__file__).parent.parent
TINY_TABLE = ROOT / "tests" / "fixtures" / "workloads" / "tiny.csv"
CACHED = Options(tune="cached")


def get_sources(results):
    return [result.source for result in results]


def warm_on_cpu(workloads=TINY_TABLE, options=None, **keywords):
    return graphconv.warm(workloads, options, "cpu", **keywords)


@pytest.fixture
def install_mock_gpus(monkeypatch):
    """Return a function that installs CPU-backed mock GPUs with the given model names."""

    def install_devices(*models):
        devices = [type("MockGpu", (HostDevice,), {"model": model})() for model in models]
        monkeypatch.setattr(warming, "gpu_count", lambda: len(devices))
        monkeypatch.setattr(warming, "get_gpu", devices.__getitem__)
        return devices

    return install_devices


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
def test_torch_calls_hit_warmed_plans(device, layout):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this build of torch cannot use the GPU")

    def make_ones(*shape):
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        array = torch.ones(shape, dtype=torch.float16, device=device)
        is_channels_last = layout == "channels_last" and len(shape) in formats
        return array.to(memory_format=formats[len(shape)]) if is_channels_last else array

    layers = [w for w in read(TINY_TABLE, batch=2, layout=layout) if w.problem.x.ndim > 3]
    graphconv.warm(layers, device=device, tune="quick")
    graphconv.clear_cache()
    x = graphconv.conv2d(
        make_ones(2, 1, 16, 16),
        make_ones(8, 1, 3, 3),
        make_ones(8),
        2,
        1,
        activation="relu",
        options=CACHED,
    )
    fused = {"residual": x, "activation": "leaky_relu", "options": CACHED}
    x = graphconv.conv2d(x, make_ones(8, 1, 3, 3), make_ones(8), padding=1, groups=8, **fused)
    graphconv.conv_transpose2d(x, make_ones(8, 4, 2, 2), make_ones(4), 2, options=CACHED)
    fused = {"residual": make_ones(2, 4, 4, 6, 6), "activation": "silu", "options": CACHED}
    graphconv.conv3d(
        make_ones(2, 2, 4, 6, 6), make_ones(4, 2, 1, 3, 3), make_ones(4), 1, (0, 1, 1), **fused
    )
    info = graphconv.cache_info()
    assert (info.disk_hits, info.tunings, info.compilations) == (4, 0, 0)


def test_numpy_call_hits_warmed_plan():
    warm_on_cpu()
    graphconv.clear_cache()
    x, w = np.ones((1, 120, 4), np.float16), np.ones((6, 5, 2), np.float16)
    graphconv.conv1d(x, w, None, 2, 0, 2, 2, activation="gelu", data_format="NWC", options=CACHED)
    assert graphconv.cache_info().disk_hits == 1


def test_mixed_paths_graphs_and_workloads_warm_each_problem_once():
    graph = graphconv.conv_graph(np.ones((1, 2, 9)), np.ones((2, 2, 3)))
    assert (
        get_sources(warm_on_cpu([str(TINY_TABLE), graph, graph, *read(TINY_TABLE)]))
        == ["tuned"] * 6
    )
    with pytest.raises(InvalidTypeError, match="paths, Graphs or Workloads, not 3"):
        warm_on_cpu(3)


@pytest.mark.parametrize(
    ("options", "tune", "tuning_level"),
    [
        (None, None, 2),
        (Options(deterministic=False), None, 2),
        (CACHED, None, 2),
        (Options(tune="quick"), None, 1),
        (None, "heuristic", 0),
    ],
)
def test_tuning_level_defaults_to_full(options, tune, tuning_level):
    (result,) = warm_on_cpu(read(TINY_TABLE)[0], options, tune=tune)
    assert result.record.rank == tuning_level


def test_stored_plans_are_tuned_again_only_with_retune():
    warm_on_cpu(read(TINY_TABLE)[:2])
    assert get_sources(warm_on_cpu()) == ["disk"] * 2 + ["tuned"] * 3
    assert get_sources(warm_on_cpu(retune=True)) == ["tuned"] * 5


def test_warmed_plans_are_not_evicted_by_pruning(cache_dir):
    warm_on_cpu()
    maintenance.prune_directory(CacheDirectory(cache_dir), 0)
    assert get_sources(warm_on_cpu()) == ["disk"] * 5


def test_gain_is_first_timed_candidate_time_over_selected_time():
    (result,) = warm_on_cpu(read(TINY_TABLE)[0])
    outcomes = (
        CandidateResult("a", dropped="no"),
        CandidateResult("b", 3.0),
        CandidateResult("c", 2.0),
        CandidateResult("d", 9.0),
    )
    assert replace(result, record=replace(result.record, winner="c", outcomes=outcomes)).gain == 1.5


def test_failure_is_raised_after_remaining_problems_are_warmed():
    first, *rest = read(TINY_TABLE)
    unsupported = replace(first, options=Options(exclude_engines=["cpu"]))
    with pytest.raises(NoPlanError, match=r"1 of 5 problems failed.*\ntiny:2: no candidate"):
        warm_on_cpu([unsupported, *rest])
    assert get_sources(warm_on_cpu(rest)) == ["disk"] * 4


@pytest.mark.filterwarnings("ignore::graphconv.CacheWarning")
@pytest.mark.parametrize("failure_mode", ["path is a file", "world-writable"])
def test_unusable_cache_directory_stops_warming(cache_dir, failure_mode):
    if failure_mode == "world-writable":
        warm_on_cpu()
        cache_dir.chmod(0o777)
    else:
        cache_dir.touch()
    graphconv.clear_cache()
    with pytest.raises(GraphconvError, match="plans cannot be stored in"):
        warm_on_cpu()
    assert graphconv.cache_info().tunings == 1


def test_problems_are_sharded_within_each_gpu_model(install_mock_gpus):
    devices = install_mock_gpus("A", "B", "A")
    results = graphconv.warm(TINY_TABLE)
    warmed_lines = [
        [r.workload.name[-1] for r in results if r.device is device] for device in devices
    ]
    assert warmed_lines == [list("246"), list("23456"), list("35")]
    assert get_sources(results) == ["tuned"] * 10


@pytest.mark.gpu
def test_every_visible_gpu_is_used():
    results = graphconv.warm(TINY_TABLE, tune="quick", batch=range(1, gpu_count() + 1))
    assert {result.device.ordinal for result in results} == set(range(gpu_count()))


@pytest.mark.parametrize(("visible_count", "expected_index"), [(4, 2), (1, 0)])
def test_rank_shard_is_assigned_to_local_gpu(install_mock_gpus, visible_count, expected_index):
    devices, workloads = install_mock_gpus(*"A" * visible_count), list(range(20))
    assert warming.assign_workloads(workloads, None, ProcessRank(6, 8, 2)) == {
        devices[expected_index]: [6, 14]
    }
    assert warming.assign_workloads(workloads, "cpu", ProcessRank(6, 8, 2)) == {CPU: [6, 14]}


SRUN = {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4", "SLURM_LOCALID": "1"}


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        (SRUN, ProcessRank(3, 4, 1)),
        (SRUN | {"RANK": "9", "WORLD_SIZE": "16", "LOCAL_RANK": "5"}, ProcessRank(9, 16, 5)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_LOCALID": "0"}, ProcessRank(0, 1, 0)),
    ],
    ids=["srun", "torchrun under srun", "batch script without srun"],
)
def test_rank_is_read_from_the_launcher(monkeypatch, variables, rank):
    monkeypatch.setattr(os, "environ", variables)
    assert ProcessRank.from_environment() == rank


def test_invalid_rank_is_rejected_unless_split_is_false(monkeypatch):
    for name, value in {"RANK": "2", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    assert len(warm_on_cpu(split=False)) == 5
    with pytest.raises(InvalidValueError, match="RANK=2, WORLD_SIZE=2"):
        warm_on_cpu()


def test_torchrun_ranks_together_fill_one_cache_directory():
    pytest.importorskip("torch")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *loopback, "-m", "graphconv", "warm", TINY_TABLE, "--device", "cpu"]
    stdout = subprocess.check_output(command, cwd=ROOT, text=True, timeout=120)
    assert sorted(re.findall(r"rank (\d) of 2: (\d) tuned", stdout)) == [("0", "3"), ("1", "2")]
    assert get_sources(warm_on_cpu()) == ["disk"] * 5


def test_reader_warnings_reach_the_logger(tmp_path, caplog):
    path = tmp_path / "commands.txt"
    path.write_text("MIOpenDriver conv -n 1 -c 2 -H 5 -W 5 -k 2 -F 1 --future_flag 1\n")

    graphconv.warm(path, device="cpu", tune="heuristic")

    assert "--future_flag" in caplog.text
