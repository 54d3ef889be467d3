"""Running jobs on a thread pool. NumPy releases the GIL while it computes."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

# More threads would only wait for the GIL, which is held between NumPy calls.
_MAX_THREADS = 8


@cache
def get_thread_count() -> int:
    """Return the usable core count, limited by _MAX_THREADS and, like BLAS, OMP_NUM_THREADS."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores or 1, _MAX_THREADS, int(limit) if limit.isdecimal() else _MAX_THREADS) or 1


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_THREADS - 1, "graphconv")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)


def run_jobs(jobs: Iterator[Callable[[], None]], thread_count: int) -> None:
    """Run `jobs` on the calling thread and `thread_count - 1` workers.

    No job is still running when this function returns or raises.
    """
    queue_lock, stop_event = threading.Lock(), threading.Event()
    worker_locks = [threading.Lock() for _ in range(thread_count - 1)]
    errors: list[Exception] = []

    def get_next_job() -> Callable[[], None] | None:
        with queue_lock:
            return None if stop_event.is_set() else next(jobs, None)

    def run_worker(worker_lock: threading.Lock) -> None:
        with worker_lock:
            try:
                while job := get_next_job():
                    job()
            except Exception as error:
                errors.append(error)
                stop_event.set()

    def stop_workers() -> None:
        stop_event.set()
        for worker_lock in worker_locks:
            with worker_lock:
                pass

    try:
        # After the main thread has exited, `submit` raises and the calling thread runs every job.
        with suppress(RuntimeError):
            for worker_lock in worker_locks:
                _get_thread_pool().submit(run_worker, worker_lock)
        while job := get_next_job():
            job()
        stop_workers()
    finally:
        stop_workers()  # KeyboardInterrupt may also interrupt the call above.
    if errors:
        raise errors[0]
