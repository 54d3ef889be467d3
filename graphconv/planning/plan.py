"""The public Plan: a graph bound to its selected program."""

import copy
from collections.abc import Sequence
from typing import Any

from graphconv.arrays import ArrayLayout, ForeignArrayError, dlpack, inspect_array
from graphconv.arrays.base import WORKSPACE_ALIGNMENT
from graphconv.arrays.streams import get_stream_handle
from graphconv.arrays.torch_tracing import disable_dynamo
from graphconv.errors import InvalidTypeError, InvalidValueError
from graphconv.graph import Graph, TensorDesc
from graphconv.planning.selection import Selection
from graphconv.runtime.bound_call import BoundCall
from graphconv.runtime.call_cache import CallCache, CallSlot
from graphconv.runtime.constants import prepack_constant
from graphconv.runtime.placement import Placement
from graphconv.runtime.program import Program

_MAX_CACHED_CALLS = 64


class Plan:
    """A callable that runs one graph on one device. `graphconv.plan` creates it.

    A plan is immutable and thread-safe, and keeps no reference to the caller's arrays.

    Attributes:
        graph: The graph that the plan computes.
        selection: The selected program, with the record of its search.
        workspace_size: The bytes of scratch memory that a call requires.

    Example:
        >>> x = np.ones((1, 8, 16, 16), np.float32)
        >>> w = np.ones((4, 8, 3, 3), np.float32)
        >>> plan = graphconv.plan(graphconv.conv_graph(x, w, padding=1))
        >>> plan(x, w).shape
        (1, 4, 16, 16)
    """

    def __init__(self, graph: Graph, selection: Selection) -> None:
        self.graph, self.selection = graph, selection
        self._set_program(selection.program, {})

    def _set_program(self, program: Program, constants: dict[str, int]) -> None:
        """`constants` contains the address of each input that `program` has prepacked."""
        self._program, self._constants = program, constants
        self.workspace_size = program.workspace_size
        self._input_names = tuple(name for name in self.graph.names if name not in constants)
        self._calls = CallCache[BoundCall](_MAX_CACHED_CALLS)
        # The latest call with `out`, and the latest without.
        self._call_slots = (CallSlot[BoundCall](), CallSlot[BoundCall]())

    @property
    def name(self) -> str:
        """The name of the selected candidate, which `graphconv.plan(candidate=...)` accepts."""
        return self.selection.record.winner

    def explain(self) -> str:
        """Return a report: how the plan was selected, and each candidate's time or rejection."""
        return self.selection.explain()

    def __call__(
        self,
        *inputs: Any,
        out: Any = None,
        workspace: Any = None,
        stream: Any = None,
        **scales: Any,
    ) -> Any:
        """Enqueue the graph without synchronizing.

        Args:
            inputs: Arrays in the order of `graph.names`, with the shapes, dtypes, strides and
                alignments in `graph.inputs`. A frozen plan takes no `w`.
            out: The array for the result, matching `graph.output`. It may be the residual, but
                must not overlap another input. By default, a new array is allocated.
            workspace: A writable, contiguous array of at least `workspace_size` bytes, aligned to
                256 bytes. By default, the inputs' allocator provides the workspace.
            stream: A CuPy or torch stream, or an integer handle. By default, the current stream.
            scales: New values for the graph's scales, by name, such as `alpha=0.5`.

        Returns:
            The result, which is `out` if that is given.

        Raises:
            InvalidTypeError: If the number of inputs, a dtype or a scale's name is wrong.
            InvalidValueError: If an array's layout or device differs from the plan's.
        """
        if len(inputs) != len(self._input_names):
            raise InvalidTypeError(
                f"this plan takes {', '.join(self._input_names)}, not {len(inputs)} arrays"
            )
        arrays, slot = inputs if out is None else (*inputs, out), self._call_slots[out is None]
        try:
            call, addresses = self._calls.lookup_call(arrays, self._bind_call, slot)
        except ForeignArrayError:
            return self._call_with_dlpack(arrays, workspace, stream, scales)
        values = call.read_scales(self._merge_scales(scales)) if scales else call.scales
        if workspace is not None:
            workspace = self._get_workspace_address(workspace, call.placement)
        return call.run_program(self._program, addresses, (out,), values, workspace, stream)[0]

    @disable_dynamo
    def freeze(self, w: Any) -> "Plan":
        """Return a plan that owns a prepacked copy of the weights, and is called without `w`.

        This synchronizes the current stream, so that the copy is ready for use on any stream.

        Args:
            w: The weights, with the shape, dtype and strides that the graph declares.

        Example:
            >>> frozen = plan.freeze(w)
            >>> y = frozen(x)
        """
        if "w" in self._constants or "w" not in self.graph.problem.signature.inputs:
            raise InvalidValueError("the plan has no input w to freeze: it is frozen or a wgrad")
        with dlpack.import_foreign_arrays({"w": w}) as arrays:
            layout, address = inspect_array(arrays["w"])
            backend, device = self._check_layouts({"w": layout})
            if check_access := backend.make_access_check({"w": layout}, ()):
                check_access(())
            weights = prepack_constant(
                self._program, self.graph.signature, "w", address, backend, device
            )
        frozen = copy.copy(self)
        frozen._set_program(weights.program, self._constants | {"w": weights.address})
        return frozen

    def _call_with_dlpack(
        self, arrays: Sequence[Any], workspace: Any, stream: Any, scales: dict[str, Any]
    ) -> Any:
        operands = dict(zip((*self._input_names, "out"), arrays, strict=False))
        handle = None if stream is None else get_stream_handle(stream, self.selection.key.device)
        with dlpack.import_foreign_arrays(operands, handle) as native:
            out = native.pop("out", None)
            return self(*native.values(), out=out, workspace=workspace, **scales)

    @disable_dynamo
    def _bind_call(self, arrays: Sequence[Any], *_unused: Any) -> BoundCall:
        arguments = dict(zip((*self._input_names, "out"), arrays, strict=False))
        layouts = {name: inspect_array(array)[0] for name, array in arguments.items()}
        self._check_layouts(layouts)
        output = self.graph.output
        if "out" not in layouts and not output.is_dense_in(output.order):
            raise InvalidValueError(
                f"out is required, because the plan's output {output} is not dense"
            )
        return BoundCall.from_graph(self.graph, arguments, layouts, self._constants)

    def _check_layouts(self, layouts: dict[str, ArrayLayout]) -> Placement:
        _, device = placement = Placement.from_layouts(layouts)
        if device is not (plan_device := self.selection.key.device):
            raise InvalidValueError(
                f"{next(iter(layouts))} is on {device}, but the plan is for {plan_device}"
            )
        declared = dict(zip(self.graph.names, self.graph.inputs, strict=True))
        for name, layout in layouts.items():
            expected = declared.get(name, self.graph.output)
            actual = layout.to_tensor_desc(name, f"the plan requires {expected.dtype}")
            if not _matches_descriptor(actual, expected):
                error_type = (
                    InvalidValueError if actual.dtype is expected.dtype else InvalidTypeError
                )
                raise error_type(f"{name} is {actual}, but the plan is for {expected}")
        return placement

    def _merge_scales(self, scales: dict[str, Any]) -> dict[str, Any]:
        values = dict(self.graph.scales)
        if unknown := scales.keys() - values.keys():
            raise InvalidTypeError(
                f"the plan has no scale {min(unknown)!r}; it has {', '.join(values) or 'none'}"
                " (conv_graph adds alpha and beta only if one of them is not 1)"
            )
        return values | scales

    def _get_workspace_address(self, workspace: Any, placement: Placement) -> int:
        try:
            layout, address = inspect_array(workspace)
        except ForeignArrayError:
            raise InvalidTypeError(
                f"workspace must be a NumPy, CuPy or torch array, got {type(workspace).__name__}"
            ) from None
        placement.check_layout(layout, "workspace", self._input_names[0])
        if layout.backend.is_read_only(layout):
            raise InvalidValueError("workspace is read-only")
        if workspace.nbytes < self.workspace_size:
            raise InvalidValueError(
                f"workspace has {workspace.nbytes} bytes, but the plan needs {self.workspace_size}"
            )
        if self.workspace_size and (
            address % WORKSPACE_ALIGNMENT or not layout.backend.is_contiguous(workspace)
        ):
            raise InvalidValueError(
                f"workspace must be contiguous, and aligned to {WORKSPACE_ALIGNMENT} bytes"
            )
        return address

    def __deepcopy__(self, memo: dict[int, Any]) -> "Plan":
        """Return `self`: a plan is immutable, so copies of a model can share it."""
        return self

    def __repr__(self) -> str:
        return f"<Plan {self.name} on {self.selection.key.device}>"


def _matches_descriptor(actual: TensorDesc, expected: TensorDesc) -> bool:
    actual, expected = actual.canonical(), expected.canonical()
    is_equal = (actual.shape, actual.dtype, actual.strides) == (
        expected.shape,
        expected.dtype,
        expected.strides,
    )
    return is_equal and actual.alignment >= expected.alignment
