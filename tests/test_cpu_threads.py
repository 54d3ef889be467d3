"""The CPU engine's worker threads write to the caller's memory, so none may outlive its call."""

import os
import signal
import threading
import time
from functools import partial

import pytest

from graphconv.engines.cpu import threads
from tests.support import processes


def test_each_job_runs_once():
    completed = []

    threads.run_jobs((partial(completed.append, index) for index in range(1000)), 4)

    assert sorted(completed) == list(range(1000))


@pytest.mark.parametrize("in_worker", [False, True])
def test_job_error_is_raised_after_other_thread_finishes(in_worker):
    caller, barrier, finished = threading.current_thread(), threading.Barrier(2, timeout=30), []

    def run_job():
        barrier.wait()
        if (threading.current_thread() is not caller) == in_worker:
            raise MemoryError
        time.sleep(0.2)
        finished.append(True)

    with pytest.raises(MemoryError):
        threads.run_jobs(iter([run_job, run_job]), 2)

    assert finished


def test_keyboard_interrupt_waits_for_workers():
    caller, barrier, finished = threading.current_thread(), threading.Barrier(2, timeout=30), []

    def run_job():
        barrier.wait()
        if threading.current_thread() is not caller:
            time.sleep(0.1)
            signal.pthread_kill(caller.ident, signal.SIGINT)
            time.sleep(0.2)
            finished.append(True)

    with pytest.raises(KeyboardInterrupt):
        threads.run_jobs(iter([run_job, run_job]), 2)

    assert finished


@pytest.mark.parametrize(
    ("omp_num_threads", "max_thread_count"), [("1", 1), ("0", 1), ("4,2", 8), ("", 8), ("999", 8)]
)
def test_omp_num_threads_limits_thread_count(monkeypatch, omp_num_threads, max_thread_count):
    monkeypatch.setenv("OMP_NUM_THREADS", omp_num_threads)

    assert 1 <= threads.get_thread_count.__wrapped__() <= max_thread_count


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_creates_new_thread_pool():
    def run_child():
        import os
        import threading

        from graphconv.engines.cpu.threads import run_jobs

        barrier = threading.Barrier(2, timeout=30)
        run_jobs(iter([barrier.wait] * 2), 2)
        if os.fork():
            os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
        run_jobs(iter([barrier.wait] * 2), 2)
        return "child"

    assert processes.run_function(run_child) == "child"


def test_jobs_run_after_main_thread_exits():
    def run_child():
        import json
        import threading

        from graphconv.engines.cpu.threads import run_jobs

        def run_after_main_thread():
            threading.main_thread().join()
            completed = []
            run_jobs(iter([lambda: completed.append("late")] * 2), 2)
            print(json.dumps(completed))  # The parent parses only the last line.

        run_jobs(iter([threading.Barrier(2, timeout=30).wait] * 2), 2)
        threading.Thread(target=run_after_main_thread).start()

    assert processes.run_function(run_child) == ["late", "late"]
