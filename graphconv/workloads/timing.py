"""Timing of a plan with the device's clock."""

import statistics
from collections.abc import Callable
from functools import partial

from graphconv.arrays import get_default_backend
from graphconv.cache.keys import PlanKey
from graphconv.errors import GraphconvError, ValidationError
from graphconv.options import Options
from graphconv.planning.planner import PLANNER
from graphconv.planning.profiler import Profiler
from graphconv.validation import Validator
from graphconv.validation.probes import build_problem_suite

_ROUND_SECONDS, _ROUND_COUNT, _MAX_REPETITIONS = 2e-3, 7, 48


def measure_median_time(timer: Callable[[int, int], list[float]]) -> float:
    """Return the median seconds per run. `timer` takes a repetition count and a round count."""
    estimate = max(min(timer(1, 1)), 1e-6)
    repetitions = min(max(round(_ROUND_SECONDS / estimate), 1), _MAX_REPETITIONS)
    return statistics.median(timer(repetitions, _ROUND_COUNT if estimate < 0.1 else 1))


def time_plan(key: PlanKey, options: Options) -> tuple[str, float]:
    """Return the name of the candidate selected for `key`, and its seconds per call."""
    device, backend = key.device, get_default_backend(key.device)
    selection = PLANNER.get_selection(key, options, backend)
    suite, name = build_problem_suite(key), selection.record.winner
    with (
        device.as_current(),
        Validator(suite, backend, device, backend.get_current_stream(device)) as validator,
    ):
        # The first run of a plan from disk may load code, which must happen before the timing.
        try:
            validator.validate_program(selection.program)
        except ValidationError as error:
            raise GraphconvError(f"{name} failed validation: {error}") from None
        return name, measure_median_time(
            partial(Profiler(validator).time_program, selection.program)
        )
