"""A signature bound to argument layouts: the host-side work of a warm call around the launch."""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from types import MappingProxyType
from typing import Any, Self

from graphconv.arrays import ArrayLayout
from graphconv.arrays.base import WORKSPACE_ALIGNMENT, TensorGuard
from graphconv.arrays.overlap import OverlapChecker
from graphconv.arrays.streams import get_stream_handle
from graphconv.graph import Graph, Signature, TensorDesc
from graphconv.graph.scalars import ScaleSpec
from graphconv.runtime.placement import Placement
from graphconv.runtime.program import Program


class BoundCall:
    """Runs a program on arguments with fixed layouts. It references no arrays and is thread-safe.

    Args:
        signature: The program's tensors, under the caller's names.
        arguments: The caller's arguments by name, in the caller's order. An absent one is None.
        layouts: The layouts of the arguments that are arrays and not raw addresses, by name.
        scales: The default value of each scale.
        flops: The FLOP count of one call, for the backend's FLOP counter.
        scale_specs: The constraints on the scales that a call may override.
        constants: The address of each input that is prepacked and so is not an argument.
        allocated_outputs: All outputs in the caller's data format, unless they are arguments.

    Attributes:
        get_arrays: Returns the arguments that the signature names, in its order.
        sort_addresses: Does the same for the addresses of the arguments that are not None.
        requires_grad: Whether an argument is a torch tensor that requires grad.
        key, tensor_guard: The key and the guard with which `CallCache` matches arguments.
    """

    def __init__(
        self,
        signature: Signature,
        arguments: Mapping[str, Any],
        layouts: Mapping[str, ArrayLayout],
        placement: Placement,
        scales: Sequence[float],
        flops: int,
        *,
        scale_specs: Sequence[ScaleSpec] = (),
        constants: Mapping[str, int] = MappingProxyType({}),
        allocated_outputs: Sequence[TensorDesc] = (),
    ) -> None:
        self.backend, self._device = self.placement = placement
        self.scales = scales
        self._scale_readers = [(spec.name, spec.read_value) for spec in scale_specs]
        self._constants = sorted((signature.get_index(name), constants[name]) for name in constants)
        signature = signature.drop_inputs(constants)
        names = signature.inputs if allocated_outputs else signature.tensors
        present_names = [name for name, argument in arguments.items() if argument is not None]
        self.get_arrays = _make_getter([*map([*arguments].index, names)])
        self.sort_addresses = _make_getter([*map(present_names.index, names)])
        self.requires_grad = any(map(self.backend.requires_grad, layouts.values()))
        self.key: list[Any] = []
        self.tensor_guard: TensorGuard | None = None
        self._check_access = self.backend.make_access_check(layouts, signature.outputs, flops)
        self._overlap_checker = OverlapChecker(signature)
        self._allocators = [self.backend.make_allocator(t, self._device) for t in allocated_outputs]

    @classmethod
    def from_graph(
        cls,
        graph: Graph,
        arguments: Mapping[str, Any],
        layouts: Mapping[str, ArrayLayout],
        constants: Mapping[str, int] = MappingProxyType({}),
    ) -> Self:
        """Bind `graph` to `arguments`. If `layouts` has no "out", calls allocate the output."""
        scales = dict(graph.scales)
        return cls(
            graph.signature,
            arguments,
            layouts,
            Placement.from_layouts(layouts),
            list(scales.values()),
            graph.problem.flops,
            scale_specs=graph.problem.make_scale_specs(scales),
            constants=constants,
            allocated_outputs=() if "out" in layouts else (graph.output,),
        )

    def read_scales(self, values: Mapping[str, Any]) -> list[float]:
        """Validate `values`, which contains every scale by name, and return them in order."""
        return [read_value(values[name]) for name, read_value in self._scale_readers]

    def run_program(
        self,
        program: Program,
        addresses: list[int],
        outputs: Sequence[Any],
        scales: Sequence[float],
        workspace: int | None = None,
        stream: Any = None,
        check_access: bool = True,
    ) -> Sequence[Any]:
        """Enqueue `program` without synchronizing, and return the output arrays.

        Args:
            addresses: The addresses that `CallCache.lookup_call` returned. Modified in place.
            outputs: The output arrays. Ignored if the call allocates them.
            scales: `self.scales`, or the result of `read_scales`.
            workspace: An address, which is rounded up to 256 bytes. None allocates the workspace.
            stream: A stream or its handle. None is the backend's current stream.
            check_access: False if the caller has already ruled out tracers and autograd.
        """
        device, allocators = self._device, self._allocators
        if stream is not None:
            if allocators or (workspace is None and program.workspace_size):
                with self.placement.make_current(stream):
                    return self.run_program(
                        program, addresses, outputs, scales, workspace, None, check_access
                    )
            stream = get_stream_handle(stream, device)
        if not allocators:
            self._overlap_checker.check_outputs(addresses)
        if workspace is not None:
            workspace += -workspace % WORKSPACE_ALIGNMENT
            self._overlap_checker.check_workspace(addresses, workspace, program.workspace_size)
        if check_access and self._check_access:
            self._check_access(outputs)
        for index, address in self._constants:
            addresses.insert(index, address)
        pushed_context = device.push_context()
        try:
            if stream is None:
                stream = self.backend.get_current_stream(device)
            if allocators:
                outputs = []
                for allocate in allocators:
                    output, address = allocate()
                    outputs.append(output)
                    addresses.append(address)
            if workspace is None and (nbytes := program.workspace_size):
                _owner, workspace = self.backend.allocate_scratch(nbytes, device, stream)
                if workspace % WORKSPACE_ALIGNMENT:  # torch's CPU allocator aligns to 64 bytes.
                    nbytes += WORKSPACE_ALIGNMENT
                    _owner, workspace = self.backend.allocate_scratch(nbytes, device, stream)
                    workspace += -workspace % WORKSPACE_ALIGNMENT
            addresses.append(workspace or 0)
            program.run(addresses, scales, stream)
        finally:
            if pushed_context:
                _owner = None  # A stream-ordered allocator frees on the current device.
                device.pop_context()
        return outputs


def _make_getter(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Return an `itemgetter` that returns a sequence even for a single index."""
    return itemgetter(*indices) if indices[1:] else itemgetter(slice(indices[0], indices[0] + 1))
