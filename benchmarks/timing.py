"""The measurement loop, and its two timers: the host clock and CUDA graph replays.

Importing this module does not import torch, which would distort start-up time and peak memory.
"""

import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, SupportsFloat

type TimedCall = Callable[[], Any]
# Runs one round and returns the seconds per call. Converting them to float may wait for the GPU.
type RoundTimer = Callable[[], SupportsFloat]

_HOST_ROUND_SECONDS = 0.03
_MIN_CAPTURED_CALLS, _SINGLE_SET_CAPTURED_CALLS = 24, 6


def measure_seconds(
    timers: Mapping[str, RoundTimer],
    round_count: int,
    *,
    statistic: Callable[[list[float]], float] = statistics.median,
    wait_for_device: TimedCall | None = None,
) -> dict[str, float]:
    """Return each timer's seconds per call, as `statistic` over `round_count` rounds.

    A warm-up round comes first. The timers are interleaved, because the host's speed drifts.
    `wait_for_device` lets other processes run before each round, so each then needs a warm-up.
    """
    samples: dict[str, list[SupportsFloat]] = {name: [] for name in timers}
    for round_index in range(round_count):
        if wait_for_device:
            wait_for_device()
        if wait_for_device or round_index == 0:
            for timer in timers.values():
                timer()
        for name, timer in timers.items():
            samples[name].append(timer())
    return {name: statistic(list(map(float, values))) for name, values in samples.items()}


def measure_median(timer: RoundTimer, round_count: int) -> float:
    """Return the median seconds per call of a single timer."""
    return measure_seconds({"timer": timer}, round_count)["timer"]


def time_calls(calls: Sequence[TimedCall], call_count: int = 1) -> float:
    """Return the mean wall time of `call_count` calls that cycle through `calls`.

    This includes their GPU work, so the slower of the host and the GPU determines the result.
    """
    synchronize_gpu()
    start = time.perf_counter()
    for call in itertools.islice(itertools.cycle(calls), call_count):
        call()
    synchronize_gpu()
    return (time.perf_counter() - start) / call_count


def make_host_timer(call: TimedCall, min_call_count: int = 1) -> RoundTimer:
    """Return a host-clock timer whose rounds take about 30 ms, or `min_call_count` calls."""
    call()  # The first call may compile or tune.
    call_count = round(_HOST_ROUND_SECONDS / time_calls([call], 2))
    return partial(time_calls, [call], max(call_count, min_call_count))


def synchronize_gpu() -> None:
    """Wait for the GPU, if torch has initialized it."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()


class ReplayTimer:
    """Times CUDA graph replays between two events. Needs a non-default current stream.

    The graph cycles through `calls`, one per operand set. Rounds are only enqueued, so the GPU
    runs them back to back and the launch latency of a replay is excluded.
    """

    def __init__(self, calls: Sequence[TimedCall]) -> None:
        import torch

        min_call_count = _MIN_CAPTURED_CALLS if len(calls) > 1 else _SINGLE_SET_CAPTURED_CALLS
        self._call_count = len(calls) * math.ceil(min_call_count / len(calls))
        self._calls = calls  # They own the memory that the graph reads.
        self._make_event = partial(torch.cuda.Event, enable_timing=True)
        self._graph = torch.cuda.CUDAGraph()
        outputs = {}  # Live outputs make the allocator rotate through addresses, like the inputs.
        self._graph.capture_begin()
        try:
            for index in range(self._call_count):
                outputs[index % len(calls)] = calls[index % len(calls)]()
        finally:
            self._graph.capture_end()

    def __call__(self) -> SupportsFloat:
        start, end = self._make_event(), self._make_event()
        start.record()
        self._graph.replay()
        end.record()
        return _PendingSeconds(start, end, self._call_count)


@dataclass(frozen=True)
class _PendingSeconds:
    start: Any
    end: Any
    call_count: int

    def __float__(self) -> float:
        self.end.synchronize()
        return float(self.start.elapsed_time(self.end)) / 1e3 / self.call_count
