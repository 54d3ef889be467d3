"""Isolation between tests, and the devices and array libraries that they run on."""

import os

# These are read on import, so they are set first. JAX would preallocate most GPU memory, and
# parallel workers would each start a BLAS thread for every core.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest

pytest.register_assert_rewrite("tests.support")

import graphconv  # noqa: E402
from graphconv.devices import gpu_count  # noqa: E402
from graphconv.engines import registry  # noqa: E402
from graphconv.planning.planner import PLANNER  # noqa: E402
from tests.support import backends  # noqa: E402
from tests.support.engines import MockEngine  # noqa: E402


def pytest_collection_modifyitems(items):
    gpu_items = [item for item in items if item.get_closest_marker("gpu")]
    if gpu_items and not gpu_count():
        for item in gpu_items:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU and a GPU extra"))


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    """An empty cache in memory and on disk. The directory does not exist yet."""
    directory = tmp_path_factory.mktemp("cache") / "graphconv"
    monkeypatch.setenv("GRAPHCONV_CACHE_DIR", str(directory))
    graphconv_variables = ("GRAPHCONV_TUNE", "GRAPHCONV_SHIPPED_CACHE", "GRAPHCONV_RECORD")
    for name in [*os.environ]:
        if name.startswith((*graphconv_variables, "RANK", "LOCAL_RANK", "WORLD_SIZE", "SLURM_")):
            monkeypatch.delenv(name)
    graphconv.clear_cache()
    return directory


@pytest.fixture(params=backends.ALL_BACKENDS)
def backend(request):
    """Each array library on each of its devices. `backends.run_on` selects a subset."""
    return backends.load_backend(request.param)


@pytest.fixture
def install_candidates(monkeypatch, tmp_path):
    """A function that installs MockCandidates before the real ones, or instead if `exclusive`."""

    def install_candidates(*candidates, exclusive=False):
        mock_engine = MockEngine(candidates, tmp_path / "real plans")

        def list_engines(problem, target):
            return [mock_engine, *([] if exclusive else registry.list_engines(problem, target))]

        monkeypatch.setattr(PLANNER, "_list_engines", list_engines)

    return install_candidates


@pytest.fixture
def host_backend():
    """The NumPy backend, for behaviour that does not depend on the device."""
    return backends.load_backend("numpy")
