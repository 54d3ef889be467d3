"""Descriptions of candidates as MegDNN algorithms."""

from contextlib import suppress
from dataclasses import replace
from enum import IntFlag
from typing import NamedTuple

from graphconv.cache.keys import PlanKey
from graphconv.devices import Device
from graphconv.engines.base import Candidate
from graphconv.engines.candidate_id import CandidateId
from graphconv.errors import NoPlanError
from graphconv.graph import Problem
from graphconv.options import Options
from graphconv.planning.planner import PLANNER
from graphconv.runtime.placement import Placement


class AlgoAttribute(IntFlag):
    """Properties of an algorithm, with MegDNN's names and values.

    Attributes:
        REPRODUCIBLE: Results are bitwise identical from run to run.
        NAIVE: The algorithm is a slow fallback.
        USABLE_DEPEND_ON_SHAPE: Support depends on the shapes. All algorithms have this attribute.
        ACCURACY_DEPEND_ON_BATCH: Rounding may depend on the batch size. All algorithms have it.
    """

    DEFAULT = 0
    REPRODUCIBLE = 1
    NAIVE = 2
    USABLE_DEPEND_ON_SHAPE = 4
    ACCURACY_DEPEND_ON_BATCH = 8


# Candidates are specific to one problem, and no engine is bitwise invariant across batch sizes.
_COMMON_ATTRIBUTES = AlgoAttribute.USABLE_DEPEND_ON_SHAPE | AlgoAttribute.ACCURACY_DEPEND_ON_BATCH


class AlgorithmDesc(NamedTuple):
    """The identity of an algorithm.

    Attributes:
        handle_type: "CUDA" or "CPU".
        type: The candidate's name without its settings, such as "triton:gemm".
        param: The candidate's settings, such as its tile sizes.
        name: The candidate's full name, which identifies the algorithm.
    """

    handle_type: str
    type: str
    param: str
    name: str


class AlgorithmInfo(NamedTuple):
    """An algorithm and its attributes. Assign one to `ExecutionPolicy.algo` to pin it."""

    desc: AlgorithmDesc
    attribute: AlgoAttribute


def list_algorithms(problem: Problem, device: Device, options: Options) -> list[AlgorithmInfo]:
    """Return the supported algorithms in heuristic order, including nondeterministic ones."""
    return [
        _make_info(c.id, _get_attributes(c), device)
        for c in _list_candidates(problem, device, options)
    ]


def select_heuristic_algorithm(
    problem: Problem,
    placement: Placement,
    options: Options,
    required: AlgoAttribute,
    forbidden: AlgoAttribute,
) -> AlgorithmInfo:
    """Return a validated algorithm with every `required` and no `forbidden` attribute.

    The planner's untimed selection is preferred. Otherwise the result is the first matching
    candidate that passes validation.
    """
    backend, device = placement
    deterministic = options.deterministic and AlgoAttribute.REPRODUCIBLE not in forbidden
    options = replace(
        options,
        tune="heuristic" if options.tuning_level else options.tune,
        deterministic=deterministic or AlgoAttribute.REPRODUCIBLE in required,
    )
    key = PlanKey.from_options(problem, device, options)
    selected_id = CandidateId.parse_name(PLANNER.get_selection(key, options, backend).record.winner)
    if not problem.output.size:
        return _make_info(selected_id, AlgoAttribute.REPRODUCIBLE, device)
    matching = [
        candidate
        for candidate in _list_candidates(problem, device, options)
        if required in _get_attributes(candidate) and not forbidden & _get_attributes(candidate)
    ]
    for candidate in matching:
        if selected_id in (candidate.id, candidate.specialized_id):
            return _make_info(selected_id, _get_attributes(candidate), device)
    for candidate in matching:
        with suppress(NoPlanError):
            PLANNER.select_by_name(key, str(candidate.id), backend)
            return _make_info(candidate.id, _get_attributes(candidate), device)
    raise NoPlanError(
        f"no algorithm within the workspace limit has all of {required.name} and none of "
        f"{forbidden.name}; get_all_algorithms_info lists their attributes\n{problem}"
    )


def _list_candidates(problem: Problem, device: Device, options: Options) -> list[Candidate]:
    key = PlanKey.from_options(problem, device, replace(options, deterministic=False))
    return PLANNER.filter_candidates(key)[0]


def _get_attributes(candidate: Candidate) -> AlgoAttribute:
    reproducible = AlgoAttribute.REPRODUCIBLE * candidate.deterministic
    return _COMMON_ATTRIBUTES | reproducible | AlgoAttribute.NAIVE * candidate.is_fallback


def _make_info(
    candidate_id: CandidateId, attribute: AlgoAttribute, device: Device
) -> AlgorithmInfo:
    family, settings = str(candidate_id.family_id), "_".join(candidate_id.settings)
    handle_type = "CUDA" if device.is_gpu else "CPU"
    return AlgorithmInfo(AlgorithmDesc(handle_type, family, settings, str(candidate_id)), attribute)
