"""The program that executes a cuDNN execution plan."""

from array import array
from collections.abc import Sequence
from typing import Any

from graphconv.engines.cudnn import frontend
from graphconv.graph import DType, Problem
from graphconv.runtime.program import Program, captured_programs


class CudnnProgram(Program):
    """Runs the built plan of `graph`. Only a runtime-compiled plan has a `code_key` for storage."""

    def __init__(self, graph: Any, problem: Problem, device: Any, code_key: str | None) -> None:
        self.workspace_size = graph.get_workspace_size()
        self._graph, self._device, self._code_key = graph, device, code_key
        self._has_scales = bool(problem.scale_count)
        self._scale_typecode = "d" if problem.epilogue_dtype is DType.FLOAT64 else "f"
        self._execute = frontend.get_executor(device).execute

    def run(self, addresses: Sequence[int], scales: Sequence[float], stream: int) -> None:
        pointers = array("Q", addresses)
        if self._has_scales:
            host_scales = array(self._scale_typecode, scales)  # cuDNN reads scales from the host.
            scales_address = host_scales.buffer_info()[0]
            for index in range(len(host_scales)):
                pointers.insert(-1, scales_address + index * host_scales.itemsize)
        # Runtime-compiled code is unloaded with its plan, so a CUDA graph must keep the plan alive.
        if self._code_key and self._device.is_captured_by_caller(stream):
            captured_programs.add(self)
        try:
            self._execute(self._graph, pointers, stream)
        except frontend.FRONTEND_ERRORS as error:
            raise frontend.translate_error(error, self._device) from None

    def export_code(self) -> dict[str, bytes]:
        if self._code_key is None:
            return {}
        try:
            return {self._code_key: self._graph.serialize(as_bytes=True)}
        except frontend.FRONTEND_ERRORS:
            return {}  # Some engines cannot be serialized. Their plans are rebuilt from the name.
