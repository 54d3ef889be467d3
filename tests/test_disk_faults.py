"""Calls succeed despite a corrupt or unusable cache, concurrent writers and killed writers."""

import os
import stat
import time

import pytest

import graphconv
from graphconv import CacheWarning
from graphconv.cache import maintenance
from graphconv.cache.disk import DiskCache, get_user_directory
from tests.support import processes
from tests.support.cases import Example
from tests.support.engines import MockCandidate
from tests.support.layers import PLAIN

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and signals")

LAYERS = [PLAIN.with_changes(x=(batch, 8, 4, 4)) for batch in (1, 2, 3)]


def collect_plan_sources(host_backend):
    """Run LAYERS as a new process would, and return the set of their plans' sources."""
    graphconv.clear_cache()
    examples = [Example(case, host_backend) for case in LAYERS]
    for example in examples:
        example.run_and_verify()
    return {example.make_plan().selection.source for example in examples}


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data.replace(b"cpu:", b"gpu:"),
        lambda data: b"\xff\xfe" + data,
        lambda data: b"[]",
        lambda data: b"[" * 300_000,
        lambda data: b'{"format":1,"checksum":"","a":' + b"[" * 5000 + b"]" * 5000 + b"}",
    ],
    ids=[
        "truncated",
        "empty",
        "altered",
        "not text",
        "not a record",
        "unclosed nesting",
        "deep nesting",
    ],
)
def test_corrupt_records_warn_once_and_are_replaced(host_backend, corrupt):
    collect_plan_sources(host_backend)
    for path in get_user_directory().list_record_paths():
        path.write_bytes(corrupt(path.read_bytes()))

    with pytest.warns(CacheWarning, match="is corrupt") as warnings:
        assert collect_plan_sources(host_backend) == {"heuristic"}
        assert collect_plan_sources(host_backend) == {"disk"}
    assert len(warnings) == 1


def test_corrupt_code_is_not_loaded(host_backend, install_candidates):
    install_candidates(MockCandidate("compiled", code={"kernel": b"cubin"}))
    collect_plan_sources(host_backend)
    path = get_user_directory().get_code_path("kernel")
    path.write_bytes(path.read_bytes()[:-1])

    with pytest.warns(CacheWarning, match="is corrupt"):
        assert DiskCache.from_environment().load_code("kernel") is None


def test_cache_directory_is_private_despite_permissive_umask(host_backend, cache_dir):
    umask = os.umask(0)
    try:
        collect_plan_sources(host_backend)
    finally:
        os.umask(umask)
    assert stat.S_IMODE(cache_dir.stat().st_mode) == 0o700
    assert collect_plan_sources(host_backend) == {"disk"}


@pytest.mark.parametrize("relative_path", [".", "plans"])
def test_world_writable_directory_warns_once_and_is_not_read(
    host_backend, cache_dir, relative_path
):
    collect_plan_sources(host_backend)
    (cache_dir / relative_path).chmod(0o777)

    with pytest.warns(CacheWarning, match="world-writable") as warnings:
        assert collect_plan_sources(host_backend) == {"heuristic"}
    assert len(warnings) == 1


def test_regular_file_at_cache_path_warns_once(host_backend, cache_dir):
    cache_dir.write_text("not a directory")
    with pytest.warns(CacheWarning) as warnings:
        assert collect_plan_sources(host_backend) == {"heuristic"}
    assert len(warnings) == 1


def test_missing_home_directory_warns_once(host_backend, tmp_path, monkeypatch):
    for name in ("GRAPHCONV_CACHE_DIR", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)

    with pytest.warns(CacheWarning, match="set GRAPHCONV_CACHE_DIR") as warnings:
        assert collect_plan_sources(host_backend) == {"heuristic"}
    assert len(warnings) == 1
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("failure_mode", ["full", "read-only"])
def test_unwritable_cache_directory_warns_once_and_returns_plan(cache_dir, failure_mode):
    def program(failure_mode):
        import os
        import pathlib
        import resource
        import warnings

        import numpy as np

        import graphconv

        def run_convolution(length):
            return graphconv.conv1d(np.ones((1, 1, length)), np.ones((1, 1, 3))).sum()

        run_convolution(4)
        graphconv.clear_cache()
        if failure_mode == "full":
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        else:
            # Root ignores permissions, and another user cannot traverse the parent directories.
            os.chdir(os.environ["GRAPHCONV_CACHE_DIR"])
            os.environ["GRAPHCONV_CACHE_DIR"] = "."
            for path in [pathlib.Path(), *pathlib.Path().rglob("*")]:
                path.chmod(0o555)
            if os.geteuid() == 0:
                os.seteuid(65534)
        with warnings.catch_warnings(record=True, action="always") as caught:
            results = [run_convolution(length) for length in (4, 5, 6)]
        return results, graphconv.cache_info().disk_hits, [w.category.__name__ for w in caught]

    assert processes.run_function(program, failure_mode) == [[6, 9, 12], 1, ["CacheWarning"]]
    assert len(list(get_user_directory().iter_files())) == 1


def test_processes_sharing_a_directory_select_the_same_candidates(tmp_path):
    def program(temporary_directory):
        import multiprocessing
        import pathlib
        import warnings

        import graphconv
        from graphconv.planning.planner import PLANNER
        from tests.support.engines import MockCandidate, MockEngine

        warnings.simplefilter("error", graphconv.CacheWarning)
        context = multiprocessing.get_context("fork")
        barrier, results = context.Barrier(16, timeout=60), context.Queue()

        def run_worker(rank):
            # Without the shared cache, each process would select a different candidate.
            candidates = [
                MockCandidate(f"own{(rank + n) % 16}", code={"shared": b"cubin"}) for n in range(16)
            ]
            engine = MockEngine(candidates, pathlib.Path(temporary_directory, str(rank)))
            PLANNER._list_engines, names = lambda problem, target: [engine], []
            for length in range(1, 7):
                x = graphconv.TensorDesc((1, 1, length), "float32")
                barrier.wait()
                names.append(graphconv.plan(graphconv.conv_graph(x, x), device="cpu").name)
            results.put(names)

        for rank in range(16):
            context.Process(target=run_worker, args=(rank,)).start()
        return [results.get(timeout=90) for _ in range(16)]

    names = processes.run_function(program, str(tmp_path))

    stored = [
        record_file.record.winner
        for record_file in maintenance.iter_record_files(get_user_directory())
    ]
    assert names == [names[0]] * 16
    assert sorted(stored) == sorted(names[0])
    assert len(list(get_user_directory().iter_files())) == len(stored) + 1


def test_killed_writers_lose_and_corrupt_no_records():
    def write_records(name):
        import itertools

        from graphconv.cache.disk import DiskCache
        from graphconv.cache.records import Record

        cache, empty_fields = DiskCache.from_environment(), {"constraints": {}, "environment": {}}
        for index in itertools.count():
            key = f"{name}{index}"
            fields = {"rank": 0, "winner": key, "workspace_size": 0, "outcomes": (), "code": (key,)}
            cache.pin_record(
                Record(request={"key": key}, **empty_fields, **fields), {key: bytes(1 << 18)}
            )
            print(key, flush=True)

    written = set()
    for delay, name in enumerate("abcd"):
        with processes.start_function(write_records, name) as process:
            try:
                assert process.stdout.readline(), process.stderr.read()
                time.sleep(0.007 * delay)
            finally:
                process.kill()
            written |= {f"{name}0", *process.stdout.read().split()}

    record_files = list(maintenance.iter_record_files(directory := get_user_directory()))
    assert not any(record_file.is_corrupt for record_file in record_files)
    assert written <= {record_file.record.winner for record_file in record_files}
    keys = {record_file.record.winner for record_file in record_files} | {
        p.stem for p in directory.root.rglob("*.bin")
    }
    assert all(directory.read_code(key) == bytes(1 << 18) for key in keys)
