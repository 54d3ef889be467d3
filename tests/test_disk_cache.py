"""Matching, replacing and evicting stored records. `clear_cache` simulates a new process."""

import os
import shutil
from pathlib import Path

import pytest

import graphconv
from graphconv import Options
from graphconv.cache import disk, maintenance
from graphconv.cache.directory import CacheDirectory
from graphconv.errors import UnsupportedError
from graphconv.planning import environment
from tests.support import backends, processes
from tests.support.cases import Example
from tests.support.engines import MockCandidate
from tests.support.layers import FUSED, PLAIN

pytestmark = pytest.mark.filterwarnings("error::graphconv.CacheWarning")

FORMAT_1 = Path(__file__).parent / "fixtures" / "cache-format-1"


@pytest.fixture
def example(host_backend):
    return Example(PLAIN, host_backend)


def replan(example, options=None):
    graphconv.clear_cache()
    return example.make_plan(options)


def warm_and_get_name(example, **keywords):
    graphconv.warm(example.graph, device="cpu", tune="quick", **keywords)
    return replan(example, Options(tune="cached")).name


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@backends.on_each_device
def test_second_process_loads_plans_from_disk_with_identical_results(backend):
    def program(name):
        import zlib

        import graphconv
        from tests.support import backends, cases, layers

        backend = backends.load_backend(name)
        # One tuned plan, one that Triton must compile, and one that cuDNN must compile.
        silu, tanh = (layers.FUSED.with_changes(activation=name) for name in ("silu", "tanh"))
        requests = [
            (layers.FUSED, graphconv.Options(tune="quick")),
            (silu, graphconv.Options(exclude_engines=["cudnn"])),
            (tanh, graphconv.Options(exclude_engines=["triton", "split"])),
        ]
        results = [
            cases.Example(case, backend).run_and_verify(options) for case, options in requests
        ]
        return [zlib.crc32(r.tobytes()) for r in results], graphconv.cache_info()._asdict()

    checksums, first_info = processes.run_function(program, backend.name)
    second_checksums, second_info = processes.run_function(program, backend.name)

    assert (first_info["tunings"], first_info["compilations"] > 0) == (1, backend.is_gpu)
    assert (second_info["tunings"], second_info["compilations"], second_info["disk_hits"]) == (
        0,
        0,
        3,
    )
    assert checksums == second_checksums


def test_record_for_other_environment_is_explained_miss_and_is_kept(example, monkeypatch):
    get_environment = environment.get_environment
    with monkeypatch.context() as patch:
        patch.setattr(
            environment,
            "get_environment",
            lambda device: get_environment(device) | {"device": "Z80"},
        )
        example.make_plan(Options(tune="quick"))

    plan = replan(example)

    assert plan.selection.source == "heuristic"
    assert "was not used: created for device Z80" in plan.explain()
    assert len(disk.get_user_directory().list_record_paths()) == 2


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (Options(workspace_limit=100), "needs 4096 bytes"),
        (Options(exclude_engines=["planted"]), "contains 'planted'"),
    ],
)
def test_record_violating_caller_constraints_is_miss_and_is_kept(
    example, install_candidates, options, reason
):
    install_candidates(MockCandidate("scratch", workspace_size=4096))
    example.make_plan()

    limited = replan(example, options)

    assert limited.name.startswith("cpu:") and reason in limited.explain()
    assert replan(example, Options(tune="cached")).name == "planted:scratch"


def test_constrained_record_does_not_match_unconstrained_call(example, install_candidates):
    install_candidates(MockCandidate("best"))
    example.make_plan(Options(exclude_engines=["planted"]))
    assert replan(example).name == "planted:best"


def test_record_of_nonexistent_candidate_is_replaced(example, install_candidates):
    install_candidates(MockCandidate("old"))
    example.make_plan()
    install_candidates(MockCandidate("new"))

    assert "has no candidate planted:old" in replan(example).explain()
    assert replan(example, Options(tune="cached")).name == "planted:new"


def test_stored_record_is_kept_until_retune(example, install_candidates):
    install_candidates(MockCandidate("first"), exclusive=True)
    warm_and_get_name(example)
    install_candidates(
        MockCandidate("second"),
        MockCandidate("first", traits={"is_fallback": True}),
        exclusive=True,
    )

    assert warm_and_get_name(example) == "planted:first"
    assert warm_and_get_name(example, retune=True) == "planted:second"


def test_shipped_cache_is_read_but_never_written(example, cache_dir, tmp_path, monkeypatch):
    example.make_plan(Options(tune="quick"))
    shipped = cache_dir.rename(tmp_path / "shipped")
    before = read_tree(shipped)
    monkeypatch.setenv("GRAPHCONV_SHIPPED_CACHE", str(shipped))

    assert replan(example, Options(tune="cached")).selection.record.rank == 1
    example.make_plan(Options(tune="full"))
    assert replan(example).selection.record.rank == 2
    graphconv.clear_cache(disk=True)
    assert read_tree(shipped) == before


def test_automatic_eviction_keeps_warmed_records(example, install_candidates, monkeypatch):
    monkeypatch.setattr(disk, "MAX_UNPINNED_BYTES", 16 << 10)
    monkeypatch.setattr(disk, "_WRITES_PER_PRUNE", 1)
    install_candidates(
        candidate := MockCandidate("compiled", code={"warmed": b"cubin"}), exclusive=True
    )
    warm_and_get_name(example)
    for path in (directory := disk.get_user_directory()).iter_files():
        os.utime(path, (0, 0))

    for batch in range(3, 13):
        candidate.code = {f"batch{batch}": b"cubin"}
        Example(PLAIN.with_changes(x=(batch, 8, 4, 4)), example.backend).make_plan()

    assert len(directory.list_record_paths()) <= 5
    assert directory.read_code("warmed") == b"cubin"
    assert replan(example, Options(tune="cached")).selection.record.rank == 1


def test_prune_keeps_old_code_that_newer_record_loads(host_backend, install_candidates):
    install_candidates(MockCandidate("compiled", code={"shared": b"cubin"}), exclusive=True)
    directory = disk.get_user_directory()
    for batch in (1, 2, 3):
        for path in directory.iter_files():
            os.utime(path, (0, path.stat().st_mtime - 60))
        Example(PLAIN.with_changes(x=(batch, 8, 4, 4)), host_backend).make_plan()

    maintenance.prune_directory(directory, 2 * 4096)

    (kept,) = maintenance.iter_record_files(directory)
    assert kept.record.request["problem"]["output"]["shape"][0] == 3
    assert directory.read_code("shared") == b"cubin"


def test_warming_does_not_trigger_pruning(example, monkeypatch):
    monkeypatch.setattr(disk, "_WRITES_PER_PRUNE", 1)
    monkeypatch.setattr(disk, "MAX_UNPINNED_BYTES", 0)
    prune_calls = []
    monkeypatch.setattr(
        disk.maintenance, "prune_directory", lambda *arguments: prune_calls.append(arguments)
    )

    warm_and_get_name(example)

    assert not prune_calls


def test_size_check_reads_no_files_below_the_limit(example, monkeypatch):
    monkeypatch.setattr(disk, "_WRITES_PER_PRUNE", 1)
    monkeypatch.delattr(maintenance, "find_owned_files")
    assert example.make_plan().selection.source == "heuristic"


def test_heuristic_record_does_not_replace_tuned_record_that_failed_to_load(
    example, install_candidates
):
    install_candidates(tuned := MockCandidate("tuned"), exclusive=True)
    warm_and_get_name(example)
    install_candidates(tuned, MockCandidate("untuned"), exclusive=True)
    tuned.build_error = UnsupportedError("not with this driver")
    assert replan(example).name == "planted:untuned"
    assert replan(example).selection.source == "disk"

    tuned.build_error = None

    assert replan(example, Options(tune="cached")).name == "planted:tuned"


def test_clear_cache_on_disk_keeps_user_files(example, cache_dir):
    warm_and_get_name(example)
    (cache_dir / "notes.txt").write_text("mine")
    graphconv.clear_cache(disk=True)
    assert list(read_tree(cache_dir)) == [cache_dir / "notes.txt"]


def test_later_format_record_is_silent_miss_and_is_kept(example):
    example.make_plan()
    (path,) = disk.get_user_directory().list_record_paths()
    path.write_text('{"format": 999}')

    assert replan(example).selection.source == "heuristic"
    assert path.read_text() == '{"format": 999}'


def test_format_1_cache_loads_every_record(
    host_backend, install_candidates, cache_dir, monkeypatch
):
    """Users have cache directories of this format, so the fixture is never regenerated."""
    shutil.copytree(FORMAT_1, cache_dir)
    for path in (cache_dir, *cache_dir.rglob("*")):
        path.chmod(0o700)
    directory = CacheDirectory(cache_dir)
    record_files = sorted(
        maintenance.iter_record_files(directory), key=lambda record_file: record_file.record.rank
    )
    heuristic, quick, full = (record_file.record for record_file in record_files)
    monkeypatch.setattr(environment, "get_environment", lambda device: heuristic.environment)
    install_candidates(MockCandidate("kept"), exclusive=True)

    assert [record_file.warmed for record_file in record_files] == [False, True, False]
    assert [directory.read_code(key) for key in quick.code] == [b"cubin"]
    for record, case, limit in [
        (heuristic, PLAIN.with_changes(kind="wgrad"), None),
        (quick, FUSED, None),
        (full, PLAIN.with_changes(alpha=2.0, activation=("elu", {"alpha": 0.5})), 4096),
    ]:
        plan = Example(case, host_backend).make_plan(Options(tune="cached", workspace_limit=limit))
        assert plan.selection.record == record
