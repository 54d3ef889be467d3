"""A mock engine, whose candidates wrap each launch of a problem's real plan in a test's hook."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from graphconv import Options
from graphconv.arrays import get_default_backend
from graphconv.cache.directory import CacheDirectory
from graphconv.cache.disk import DiskCache
from graphconv.cache.keys import PlanKey
from graphconv.devices.host import view_host_memory
from graphconv.engines.base import Candidate, Engine
from graphconv.engines.candidate_id import CandidateId
from graphconv.planning.planner import Planner
from graphconv.runtime.program import Program


class MockLaunch:
    """One launch of a MockProgram. `run` enqueues the real program, whose output is correct."""

    def __init__(self, program, addresses, scales, stream):
        self.run = partial(program.real_program.run, addresses, scales, stream)
        self.device, self.stream, self.output = program.device, stream, program.problem.output
        self.output_start, self.output_end = (
            addresses[-2] + offset for offset in self.output.extent
        )
        self.workspace_end = addresses[-1] + program.workspace_size
        self.problem, self.scales, self._addresses = program.problem, scales, addresses

    def read_tensor(self, index):
        """Return a copy of one of the problem's tensors. It must be on the CPU."""
        return view_host_memory(self.problem.tensors[index], self._addresses[index]).copy()

    def zero_range(self, start, stop):
        self.device.fill_memory(start, 0, stop - start, self.stream)

    def transform_output(self, function):
        """Replace the output with `function(output)`."""
        memory = self.device.read_memory(
            self.output_start, self.output_end - self.output_start, self.stream
        ).copy()
        dtype = self.output.dtype.numpy
        strides = [stride * dtype.itemsize for stride in self.output.strides]
        output = np.ndarray(self.output.shape, dtype, memory, 0, strides)
        output[...] = function(output)
        self.device.write_memory(self.output_start, memory, self.stream)


def run_real_program(launch):
    launch.run()


def with_delay(seconds):
    """Return a hook that sleeps before a correct launch. Only CPU timing measures the sleep."""
    return lambda launch: (time.sleep(seconds), launch.run())


def write_past_output(launch):
    launch.run()
    launch.zero_range(launch.output_end, launch.output_end + 4)


@dataclass
class MockCandidate:
    """The definition and call counters of the candidate "planted:<name>".

    Attributes:
        on_launch: Called in place of each launch.
        traits: Keyword arguments for Candidate.
        code: The binaries that the program exports.
        build_error: If set, every build raises it.
    """

    name: str
    on_launch: Callable[[MockLaunch], object] = run_real_program
    traits: dict = field(default_factory=dict)
    workspace_size: int = 0
    code: dict[str, bytes] = field(default_factory=dict)
    build_error: Exception | None = None
    build_count: int = 0
    launch_count: int = 0


class MockEngine(Engine):
    """Stores the real plans' records in `directory`, apart from the cache under test."""

    id = CandidateId("planted")  # The records in fixtures/cache-format-1 contain this name.

    def __init__(self, candidates, directory):
        self._candidates = candidates
        self._real_planner = Planner(get_disk=lambda: DiskCache(CacheDirectory(directory)))

    def iter_candidates(self, problem, target):
        for candidate in self._candidates:
            build = partial(self._build_program, candidate, problem, target.device)
            yield Candidate(
                CandidateId.parse_name(f"{self.id}:{candidate.name}"), build, **candidate.traits
            )

    def _build_program(self, candidate, problem, device):
        candidate.build_count += 1
        if candidate.build_error:
            raise candidate.build_error
        options = Options(tune="heuristic")
        key = PlanKey.from_options(problem, device, options)
        selection = self._real_planner.get_selection(key, options, get_default_backend(device))
        return MockProgram(candidate, selection.program, problem, device)


class MockProgram(Program):
    def __init__(self, candidate, real_program, problem, device):
        self.candidate, self.real_program = candidate, real_program
        self.problem, self.device = problem, device
        self.workspace_size = max(candidate.workspace_size, real_program.workspace_size)

    def run(self, addresses, scales, stream):
        self.candidate.launch_count += 1
        self.candidate.on_launch(MockLaunch(self, addresses, scales, stream))

    def export_code(self):
        return self.candidate.code
