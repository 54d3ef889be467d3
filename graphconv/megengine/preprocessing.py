"""MegDNN's preprocessed filter: weights that are prepacked for one algorithm."""

from dataclasses import replace

from graphconv.arrays import ArrayBackend
from graphconv.engines.copies import Copy
from graphconv.errors import InvalidTypeError, InvalidValueError
from graphconv.graph import TensorDesc
from graphconv.megengine.lowering import LoweredOperator
from graphconv.megengine.tensors import RawTensor, TensorND
from graphconv.planning.copies import plan_copy
from graphconv.planning.selection import Selection
from graphconv.runtime.constants import prepack_constant
from graphconv.runtime.program import Program


class PreprocessedFilter(RawTensor):
    """A private copy of a filter, prepacked for one algorithm. `exec_preprocess` creates it.

    Calls with this filter keep using that algorithm, regardless of later tuning.

    Attributes:
        source_address: The address of the original filter. Only its alignment is used.
    """

    def __init__(
        self,
        filter: TensorND,
        lowered: LoweredOperator,
        selection: Selection,
        backend: ArrayBackend,
    ) -> None:
        device, self._problem = selection.key.device, selection.key.problem
        address = self.source_address = filter.get_key_and_address()[1]
        copy, nbytes, _ = lowered.schedule.extract_copy("filter") or (None, 0, None)
        if isinstance(copy, Copy):
            stream = backend.get_current_stream(device)
            _owner, address = backend.allocate_scratch(nbytes, device, stream)
            plan_copy(copy, backend, device).run([self.source_address, address, 0], (), stream)
        self._weights = prepack_constant(
            selection.program, self._problem.signature, "w", address, backend, device
        )
        super().__init__(self._weights.address, filter.layout, device)
        # Operators cache calls under a unique token, so that they do not keep this memory alive.
        self._key_and_address = object(), self._weights.address

    @staticmethod
    def check_instance(value: object) -> "PreprocessedFilter":
        if not isinstance(value, PreprocessedFilter):
            raise InvalidTypeError(
                f"preprocessed_filter must come from exec_preprocess, not {value!r}"
            )
        return value

    def bind_operator(self, lowered: LoweredOperator) -> tuple[LoweredOperator, Program]:
        """Return `lowered` without the filter's staging copy, and the program for this filter."""
        if lowered.problem != self._problem:
            raise InvalidValueError(
                "preprocessed_filter supports only the layouts that it was created for, at "
                f"addresses aligned to 16 bytes. Expected\n{self._problem}\nbut this call is\n"
                f"{lowered.problem}"
            )
        *_, schedule = lowered.schedule.extract_copy("filter") or (lowered.schedule,)
        # The prepacked filter is in private memory, so it cannot overlap another tensor.
        inputs = {**schedule.signature.inputs, "filter": TensorDesc((0,), self._problem.dtype)}
        schedule = replace(schedule, signature=replace(schedule.signature, inputs=inputs))
        return replace(lowered, schedule=schedule), self._weights.program
