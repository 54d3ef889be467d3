"""The lookup of a kernel's binary: in memory, then in the disk cache, then by compiling it."""

import threading
from concurrent.futures import BrokenExecutor, Future
from contextlib import suppress
from dataclasses import astuple
from functools import cache
from multiprocessing.util import Finalize
from typing import Any

from cachetools import LRUCache

from graphconv.cache.keys import compute_digest
from graphconv.engines import versions
from graphconv.engines.base import Target, compilation_counts
from graphconv.engines.triton import toolchain
from graphconv.engines.triton.arguments import Kernel, RuntimeArg, map_leaves
from graphconv.engines.triton.binary import Binary
from graphconv.errors import UnsupportedError

_WORKER_IDLE_TIMEOUT_SECONDS = 30
_MAX_WORKERS = 32

_binaries: LRUCache[str, Future[Binary]] = LRUCache(4096)
_lock = threading.Lock()


def compute_code_key(kernel: Kernel, capability: int) -> str:
    """Return the cache key of the binary, which does not depend on runtime values."""
    arguments = map_leaves(_serialize_leaf, kernel.erase_values().arguments)
    version = versions.get_triton_version()
    return compute_digest(
        [kernel.name, arguments, kernel.warp_count, kernel.stage_count, capability, version]
    )


def start_compilation(kernel: Kernel, target: Target) -> None:
    """Start compiling in a worker process, unless the binary is cached or already pending."""
    capability = target.device.capability
    key = compute_code_key(kernel, capability)
    if _find_binary(key, target) or toolchain.find_toolchain_error(target.device):
        return
    # Unlike multiprocessing's, loky's workers neither fork nor import the caller's main module.
    import loky

    worker_count = min(loky.cpu_count(), _MAX_WORKERS)
    # A daemonic process cannot have children. `get_binary` then compiles in this process.
    with _lock, suppress(AssertionError, BrokenExecutor, OSError):
        pool = loky.get_reusable_executor(worker_count, timeout=_WORKER_IDLE_TIMEOUT_SECONDS)
        _register_shutdown(pool)
        _binaries[key] = pool.submit(_compile_binary, kernel.erase_values(), capability)
        compilation_counts["triton"] += 1


@cache
def _register_shutdown(pool: Any) -> None:
    """Without this, a multiprocessing child would block at exit until the workers time out."""
    Finalize(None, pool.shutdown, kwargs={"kill_workers": True}, exitpriority=100)


def get_binary(kernel: Kernel, key: str, target: Target) -> Binary:
    """Return the binary with `key`, waiting for a worker or compiling it if necessary."""
    future = _find_binary(key, target)
    # Any other exception, such as KeyboardInterrupt, is a failure of the worker, not of the kernel.
    if future and isinstance(future.exception(), UnsupportedError | None):
        return future.result()
    toolchain.require_toolchain(target.device)
    compilation_counts["triton"] += 1
    binary = _compile_binary(kernel.erase_values(), target.device.capability)
    return _cache_binary(key, binary).result()


def _find_binary(key: str, target: Target) -> Future[Binary] | None:
    with _lock:
        future = _binaries.get(key)
    if future is None and (code := target.load_code(key)):
        return _cache_binary(key, Binary.from_bytes(code))
    return future


def _cache_binary(key: str, binary: Binary) -> Future[Binary]:
    future: Future[Binary] = Future()
    future.set_result(binary)
    with _lock:
        _binaries[key] = future
    return future


def _compile_binary(kernel: Kernel, capability: int) -> Binary:
    from graphconv.engines.triton.compiler import compile_kernel

    return compile_kernel(kernel, capability)


def _serialize_leaf(leaf: Any) -> Any:
    if isinstance(leaf, RuntimeArg):
        return {type(leaf).__name__: astuple(leaf)}
    return leaf.hex() if isinstance(leaf, float) else leaf
