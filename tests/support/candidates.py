"""Pinning candidates by name, so that one test covers every engine."""

import random

from graphconv import NoPlanError
from tests.support.failures import check_each


def get_engine_path(name):
    """Return a candidate's rewrites and engine: its name without the kernel configuration."""
    prefix = name.partition("_")[0]
    return prefix.partition(":")[0] if "cudnn:" in prefix else prefix


def group_by_engine_path(names):
    names_by_path = {}
    for name in names:
        names_by_path.setdefault(get_engine_path(name), []).append(name)
    return names_by_path


def pin_candidate(example, name):
    """Return the plan of the candidate `name`, or None if the planner rejects it.

    Some cuDNN engines fail to build or fail validation. graphconv's own must never fail validation.
    """
    try:
        return example.make_plan(candidate=name)
    except NoPlanError as error:
        if "failed validation" in str(error) and "cudnn:" not in name:
            error.add_note(repr(example.case))
            raise
        return None


def plan_each_engine_path(example, predicate=lambda path: True, max_attempts=2):
    """Return a plan for each supported engine path, from its first `max_attempts` candidates."""
    plans = {}
    for name, candidates in group_by_engine_path(example.list_candidate_names()).items():
        pinned = (pin_candidate(example, candidate) for candidate in candidates[:max_attempts])
        if predicate(name) and (plan := next(filter(None, pinned), None)):
            plans[name] = plan
    return plans


def sample_alternative_plan(example):
    """Return the plan of a seeded random non-default candidate. Engine paths are equally likely."""
    default, rng = example.make_plan().name, random.Random(example.case.seed)
    names_by_path = group_by_engine_path(
        name for name in example.list_candidate_names() if name != default
    )
    return (
        pin_candidate(example, rng.choice(rng.choice([*names_by_path.values()])))
        if names_by_path
        else None
    )


def check_every_engine_path(example):
    """Verify the default plan, and one plan of each engine path."""
    example.run_and_verify()
    check_each(
        plan_each_engine_path(example).values(), lambda plan: example.run_and_verify(plan=plan)
    )
