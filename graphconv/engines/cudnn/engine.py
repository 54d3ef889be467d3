"""cuDNN's engine configs as candidates: the heuristic list, then the fallback list."""

import re
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any, NamedTuple

from graphconv.cache.keys import compute_digest
from graphconv.engines.base import Candidate, Engine, Target, compilation_counts
from graphconv.engines.candidate_id import CandidateId
from graphconv.engines.cudnn import get_cudnn_version, get_frontend_version
from graphconv.engines.cudnn.frontend import (
    FRONTEND_ERRORS,
    BackendGraph,
    cudnn,
    get_planning_handle,
    translate_errors,
)
from graphconv.engines.cudnn.lowering import lower_problem
from graphconv.engines.cudnn.program import CudnnProgram
from graphconv.engines.priority import LayerTraits, Priority, Tier, get_specialized_priority
from graphconv.engines.versions import PROGRAM_SOURCES, compute_source_digest
from graphconv.errors import UnsupportedError
from graphconv.graph import DType, Problem
from graphconv.graph.serialization import serialize_problem
from graphconv.runtime.program import Program

_Note, _Behavior = cudnn.numerical_note, cudnn.behavior_note
_SPREADS_NAN = "the Winograd or FFT transform spreads NaN beyond the filter's window"
_ACCURACY_ISSUES = {
    _Note.TENSOR_CORE: "the engine rounds float32 to TF32, but allow_tf32=False",
    _Note.DOWN_CONVERT_INPUTS: "the engine converts its inputs to a lower precision",
    _Note.REDUCED_PRECISION_REDUCTION: "the engine accumulates in reduced precision",
    _Note.WINOGRAD: _SPREADS_NAN,
    # Some engines have only the numerical note for their Winograd tile size.
    _Note.WINOGRAD_TILE_4x4: _SPREADS_NAN,
    _Note.WINOGRAD_TILE_6x6: _SPREADS_NAN,
    _Note.WINOGRAD_TILE_13x13: _SPREADS_NAN,
    _Note.FFT: _SPREADS_NAN,
}
_REMEDIES = {_ACCURACY_ISSUES[_Note.TENSOR_CORE]: "allow_tf32=True"}
_REORDER_BEHAVIORS = {
    _Behavior.REQUIRES_FILTER_INT8x32_REORDER,
    _Behavior.REQUIRES_BIAS_INT8x32_REORDER,
}


class _EngineConfig(NamedTuple):
    engine: int
    knobs: dict[Any, int]

    @property
    def id(self) -> CandidateId:
        knobs = sorted((int(knob.value), value) for knob, value in self.knobs.items())
        settings = tuple(f"k{knob}={value}" for knob, value in knobs)
        return CandidateId("cudnn", f"eng{self.engine}", settings)

    @classmethod
    def from_id(cls, candidate_id: CandidateId) -> "_EngineConfig":
        engine = re.fullmatch(r"eng(\d+)", candidate_id.family)
        knobs = [re.fullmatch(r"k(\d+)=(-?\d+)", setting) for setting in candidate_id.settings]
        if not engine or not all(knobs):
            raise UnsupportedError(f"{candidate_id} is not a valid cuDNN config name")
        return cls(int(engine[1]), {cudnn.knob_type(int(k[1])): int(k[2]) for k in knobs if k})


class CudnnEngine(Engine):
    """Proposes cuDNN's engine configs.

    Args:
        device_properties: cuDNN's JSON description of a GPU, to list candidates without that GPU.
    """

    id = CandidateId("cudnn")
    can_store_accumulator = False

    def __init__(self, device_properties: str | None = None) -> None:
        self._device_properties = device_properties and cudnn.create_device_properties(
            device_properties
        )

    def get_priority(self, layer: LayerTraits, rewritten_id: CandidateId) -> Priority | None:
        if rewritten_id.has_rewrite("diagonal"):
            # Merged groups fill the tensor cores better than small groups do.
            is_supported = layer.is_grouped and layer.is_wgrad
            return get_specialized_priority(layer.has_small_groups) if is_supported else None
        if rewritten_id.has_rewrite("repack-float32"):
            return None if layer.cudnn_rounds_once else Priority(Tier.CUDNN, (2,))
        is_repacked, is_unfused = map(rewritten_id.has_rewrite, ("repack", "split"))
        transposes = not layer.is_channels_last and (layer.problem.steps or not layer.is_pointwise)
        if transposes and layer.problem.dtype.itemsize == 2:
            # graphconv's transpositions are faster than those within cuDNN's engines.
            return Priority(Tier.CUDNN, (not is_repacked, not is_unfused))
        if layer.has_precompiled_epilogue:
            return Priority(Tier.CUDNN, (is_repacked, is_unfused))
        return Priority(Tier.CUDNN, (not is_unfused, is_repacked))

    def iter_candidates(self, problem: Problem, target: Target) -> Iterator[Candidate]:
        factory, seen_ids, rejection = (
            _CandidateFactory(problem, target, self._device_properties),
            set(),
            None,
        )
        for mode in (cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK):
            try:
                configs = factory.list_configs(mode)
            except UnsupportedError as error:
                configs, rejection = [], error
            for config in configs:
                if config.id not in seen_ids:
                    seen_ids.add(config.id)
                    yield factory.make_candidate(config, mode == cudnn.heur_mode.FALLBACK)
        if rejection and not seen_ids:
            raise rejection

    def restore_candidate(
        self, problem: Problem, target: Target, candidate_id: CandidateId
    ) -> Candidate:
        factory = _CandidateFactory(problem, target, self._device_properties)
        return factory.make_candidate(_EngineConfig.from_id(candidate_id), False)


class _EngineTraits(NamedTuple):
    deterministic: bool
    accuracy_issue: str | None
    compiles_at_runtime: bool


class _CandidateFactory:
    """Lists and builds the configs of one problem."""

    def __init__(self, problem: Problem, target: Target, device_properties: Any) -> None:
        self._problem, self._target, self._device_properties = problem, target, device_properties
        self._traits: dict[int, _EngineTraits] = {}

    def list_configs(self, mode: Any) -> list[_EngineConfig]:
        with translate_errors(self._target.device):
            graph = self._build_operation_graph()
            graph.create_execution_plans([mode])
            indices = range(graph.get_execution_plan_count())
            return [_EngineConfig(*graph.get_engine_and_knobs_at_index(index)) for index in indices]

    def make_candidate(self, config: _EngineConfig, is_fallback: bool) -> Candidate:
        if config.engine not in self._traits:
            with translate_errors(self._target.device):
                self._traits[config.engine] = self._read_traits(config)
        deterministic, accuracy_issue, compiles_at_runtime = self._traits[config.engine]

        @cache
        def get_built_graph() -> Any:
            with translate_errors(self._target.device):
                return (
                    self._load_or_compile_plan(config)
                    if compiles_at_runtime
                    else self._build_plan(config)
                )

        def build_program() -> Program:
            code_key = self._compute_code_key(config) if compiles_at_runtime else None
            with translate_errors(self._target.device):
                return CudnnProgram(get_built_graph(), self._problem, self._target.device, code_key)

        return Candidate(
            config.id,
            build_program,
            get_workspace_size=lambda: (
                0 if compiles_at_runtime else int(get_built_graph().get_workspace_size())
            ),
            deterministic=deterministic,
            accuracy_issue=UnsupportedError(accuracy_issue, _REMEDIES.get(accuracy_issue))
            if accuracy_issue
            else None,
            compiles_per_shape=compiles_at_runtime,
            is_fallback=is_fallback,
        )

    def _build_operation_graph(self) -> Any:
        if self._device_properties:
            return lower_problem(self._problem, device_property=self._device_properties)
        return lower_problem(self._problem, handle=get_planning_handle(self._target.device))

    def _build_plan(self, config: _EngineConfig) -> Any:
        graph = self._build_operation_graph()
        graph.create_execution_plan(*config)
        graph.build_plan_at_index(0)
        return graph

    def _load_or_compile_plan(self, config: _EngineConfig) -> Any:
        """Return a runtime-compiled plan, from the disk cache if possible."""
        if code := self._target.load_code(self._compute_code_key(config)):
            handle = get_planning_handle(self._target.device)
            graph = BackendGraph(handle=handle)
            graph.deserialize(handle, code, run_warmup=False)
            return graph
        compilation_counts["cudnn"] += 1
        return self._build_plan(config)

    def _compute_code_key(self, config: _EngineConfig) -> str:
        device, source_digest = self._target.device, compute_source_digest(*PROGRAM_SOURCES)
        versions = [get_cudnn_version(), get_frontend_version(), source_digest]
        environment = [device.model, device.capability, device.sm_count, *versions]
        return compute_digest([serialize_problem(self._problem), str(config.id), environment])

    def _read_traits(self, config: _EngineConfig) -> _EngineTraits:
        notes = list(_ACCURACY_ISSUES)
        if self._problem.dtype is not DType.FLOAT32 or self._target.allow_tf32:
            notes.remove(_Note.TENSOR_CORE)
        deterministic = not self._has_any_note(config, [_Note.NONDETERMINISTIC])
        accuracy_issue = None
        if self._has_any_note(config, notes):
            accuracy_issue = next(
                (_ACCURACY_ISSUES[n] for n in notes if self._has_any_note(config, [n])),
                "the engine has an unidentified numerical note",
            )
        behaviors = set(
            self._query_graph.get_behavior_notes_for_plan_at_index(self._last_plan_index)
        )
        if behaviors & _REORDER_BEHAVIORS:
            accuracy_issue = "the engine requires an INT8x32-reordered filter or bias"
        return _EngineTraits(
            deterministic, accuracy_issue, _Behavior.RUNTIME_COMPILATION in behaviors
        )

    def _has_any_note(self, config: _EngineConfig, notes: list[Any]) -> bool:
        """Return whether `config` has one of the numerical `notes`.

        The frontend cannot list these notes, but can reject a plan that has one. `_query_graph`
        rejects every config by name, so nothing is built. The frontend checks notes before names,
        so the error message tells which check failed.
        """
        self._query_graph.create_execution_plan(*config)
        self._query_graph.deselect_numeric_notes(notes)
        try:
            self._query_graph.build_plan_at_index(self._last_plan_index)
        except FRONTEND_ERRORS as error:
            return "with name" not in str(error)
        return False

    @property
    def _last_plan_index(self) -> int:
        return int(self._query_graph.get_execution_plan_count()) - 1

    @cached_property
    def _query_graph(self) -> Any:
        graph = self._build_operation_graph()
        graph.deselect_engines(["eng"])
        return graph
