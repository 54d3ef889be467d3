"""The base class of the MegEngine-style operators."""

from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any, ClassVar

from graphconv.arrays import get_default_backend
from graphconv.arrays.torch_tracing import disable_dynamo
from graphconv.devices import Device, get_default_device, parse_device
from graphconv.errors import InvalidTypeError, InvalidValueError
from graphconv.graph import ConvKind
from graphconv.megengine import algorithms
from graphconv.megengine.algorithms import AlgoAttribute, AlgorithmInfo
from graphconv.megengine.lowering import (
    LoweredOperator,
    NamedTensorLayouts,
    deduce_output_layout,
    lower_operator,
)
from graphconv.megengine.param import NonlineMode, Param
from graphconv.megengine.policy import NO_LIMIT, ExecutionPolicy
from graphconv.megengine.preprocessing import PreprocessedFilter
from graphconv.megengine.tensors import (
    TensorLayout,
    TensorND,
    Workspace,
    get_array_layouts,
    get_placement,
    get_workspace_size,
    inspect_argument,
    read_nonnegative_integer,
    read_raw_workspace,
)
from graphconv.options import Options, resolve_options
from graphconv.planning.selection import Selection
from graphconv.runtime.bound_call import BoundCall
from graphconv.runtime.call_cache import CallCache, CallSlot
from graphconv.runtime.placement import Placement
from graphconv.runtime.program import Program

_OPTIONAL_TENSORS = ("bias", "z")
_DEFAULT_PARAM = Param()


class _OperatorCall(BoundCall):
    """A bound call, with the program that the policy selected for it."""

    program: Program


class Operator:
    """The parameters and execution policy of one convolution.

    An operator retains no tensors, and threads may share it. Its methods take tensors or layouts
    positionally in the order of `names`, or as keywords with those names.

    Args:
        param: The convolution's parameters and tensor format.
        device: The device to run on. By default, `exec` uses the device of its tensors, and a query
            by layouts uses the current GPU, or the CPU if there is no GPU.
        options: The settings that the execution policy does not override, such as `allow_tf32`.
    """

    names: ClassVar[tuple[str, ...]]
    _kind: ClassVar[ConvKind]

    def __init__(
        self, param: Param = _DEFAULT_PARAM, *, device: Any = None, options: Options | None = None
    ) -> None:
        if not isinstance(param, Param):
            raise InvalidTypeError(f"param must be a Param, not {param!r}")
        if param.nonline_mode is not NonlineMode.IDENTITY and "bias" not in self.names:
            raise InvalidValueError(
                f"nonline_mode is {param.nonline_mode!r}, which only ConvBiasForward applies"
            )
        self._param, self._options = param, resolve_options(options)
        self._device = None if device is None else parse_device(device)
        self._policy = ExecutionPolicy()
        self._calls = CallCache[_OperatorCall](find_inspector=attrgetter("get_key_and_address"))
        self._latest_call = CallSlot[_OperatorCall]()
        # The minimum workspace size reported for each set of layouts, which must stay sufficient.
        self._reported_sizes: dict[Hashable, int] = {}

    @property
    def param(self) -> Param:
        return self._param

    def execution_policy(self) -> ExecutionPolicy:
        """Return the operator's mutable policy. Changes take effect at the next call."""
        return self._policy

    def get_workspace_in_bytes(
        self, *layouts: Any, preprocessed_filter: PreprocessedFilter | None = None, **named: Any
    ) -> int:
        """Select an algorithm, and return a workspace size that stays sufficient after tuning.

        Args:
            *layouts: The TensorLayout of each tensor in `names`. bias and z may be None.
            preprocessed_filter: If given, the size is for calls with this filter, and excludes
                the filter's staging buffer.
            **named: Layouts by name.

        Example:
            >>> size = operator.get_workspace_in_bytes(src.layout, filter.layout, dst=dst.layout)
        """
        named_layouts = self._bind_layouts(layouts, named)
        if preprocessed_filter is not None:
            preprocessed = PreprocessedFilter.check_instance(preprocessed_filter)
            lowered = self._lower_layouts(
                named_layouts, preprocessed.device, {"filter": preprocessed.source_address}
            )
            lowered, program = preprocessed.bind_operator(lowered)
            return lowered.get_workspace_size(program)
        placement = self._get_default_placement()
        lowered = self._lower_layouts(named_layouts, placement.device)
        selection = self._policy.select_algorithm(self._options, lowered, placement)
        size, key = lowered.get_workspace_size(selection.program), _make_layouts_key(named_layouts)
        self._reported_sizes[key] = min(size, self._reported_sizes.get(key, size))
        return size

    def get_all_algorithms_info(self, *layouts: Any, **named: Any) -> list[AlgorithmInfo]:
        """Return the algorithms that can be pinned, in heuristic order, without compiling any.

        Args:
            *layouts: The TensorLayout of each tensor in `names`. bias and z may be None.
            **named: Layouts by name.

        Example:
            >>> infos = operator.get_all_algorithms_info(src.layout, filter.layout, dst=dst.layout)
            >>> operator.execution_policy().algo = infos[0]
        """
        named_layouts = self._bind_layouts(layouts, named)
        device = self._get_default_placement().device
        lowered = self._lower_layouts(named_layouts, device)
        options = self._policy.resolve_options(self._options, lowered)
        return algorithms.list_algorithms(lowered.problem, device, options)

    def get_algorithm_info_heuristic(
        self,
        *layouts: Any,
        workspace_limit_in_bytes: int = NO_LIMIT,
        positive_attr: AlgoAttribute = AlgoAttribute.DEFAULT,
        negative_attr: AlgoAttribute = AlgoAttribute.DEFAULT,
        **named: Any,
    ) -> AlgorithmInfo:
        """Return a validated algorithm that meets the constraints, without timing any.

        Args:
            *layouts: The TensorLayout of each tensor in `names`. bias and z may be None.
            workspace_limit_in_bytes: The maximum workspace size, including staging buffers.
            positive_attr: The attributes that the algorithm must have.
            negative_attr: The attributes that the algorithm must not have.
            **named: Layouts by name.

        Raises:
            NoPlanError: If no algorithm meets the constraints.

        Example:
            >>> info = operator.get_algorithm_info_heuristic(*layouts, workspace_limit_in_bytes=0)
        """
        named_layouts, placement = self._bind_layouts(layouts, named), self._get_default_placement()
        lowered = self._lower_layouts(named_layouts, placement.device)
        limit = read_nonnegative_integer(workspace_limit_in_bytes, "workspace_limit_in_bytes")
        options = self._policy.resolve_options(self._options, lowered, limit)
        required = AlgoAttribute(read_nonnegative_integer(positive_attr, "positive_attr"))
        forbidden = AlgoAttribute(read_nonnegative_integer(negative_attr, "negative_attr"))
        return algorithms.select_heuristic_algorithm(
            lowered.problem, placement, options, required, forbidden
        )

    def _lower_layouts(
        self, layouts: NamedTensorLayouts, device: Device, addresses: dict[str, int] | None = None
    ) -> LoweredOperator:
        return lower_operator(self._kind, self._param, layouts, device, addresses)

    def _deduce_layout(self, inputs: Sequence[Any], preset: Any) -> TensorLayout:
        layouts = _filter_present(dict(zip(self.names, inputs, strict=False)), TensorLayout)
        return deduce_output_layout(self._kind, self._param, layouts, preset)

    def _preprocess_filter(self, arguments: Sequence[Any], stream: Any) -> PreprocessedFilter:
        """Prepack the filter. `arguments` are layouts, except for the filter, which is a tensor."""
        named = dict(zip(self.names, arguments, strict=True))
        filter = _filter_present({"filter": named["filter"]}, TensorND)["filter"]
        layouts = _filter_present(named | {"filter": filter.layout}, TensorLayout)
        lowered = self._lower_layouts(
            layouts, filter.device, {"filter": filter.get_key_and_address()[1]}
        )
        placement = get_placement({"filter": filter}, self._device)
        with placement.make_current(stream):
            selection = self._select_algorithm(layouts, lowered, placement, None)
            return PreprocessedFilter(filter, lowered, selection, placement.backend)

    def _execute_call(self, tensors: Sequence[Any], workspace: Any, stream: Any) -> None:
        available_bytes: Hashable
        if workspace is None:
            available_bytes = address = None
        elif isinstance(workspace, Workspace):
            address, available_bytes = workspace
            # An equal key of another type, such as 256.0, would skip validation in `_bind_call`.
            if not (type(address) is type(available_bytes) is int and address > 0):
                available_bytes, address = read_raw_workspace(workspace)
        else:
            available_bytes, address = inspect_argument(workspace, "workspace")
        policy = self._policy
        key = available_bytes, policy.algo, policy.strategy, policy.workspace_limit
        try:
            call, addresses = self._calls.lookup_call(
                tensors,
                lambda *_: self._bind_call(tensors, workspace, stream),
                self._latest_call,
                key,
            )
        except AttributeError:
            _filter_present(dict(zip(self.names, tensors, strict=True)), TensorND)
            raise
        call.run_program(
            call.program, addresses, (tensors[-1].array,), call.scales, address, stream
        )

    @disable_dynamo
    def _bind_call(self, arguments: Sequence[Any], workspace: Any, stream: Any) -> _OperatorCall:
        named = dict(zip(self.names, arguments, strict=True))
        tensors = _filter_present(named, TensorND)
        placement = get_placement(tensors, self._device)
        available_bytes = (
            NO_LIMIT if workspace is None else get_workspace_size(workspace, placement.device)
        )
        with placement.make_current(stream):
            lowered, program = self._select_program(tensors, placement, available_bytes)
        if (required_bytes := lowered.get_workspace_size(program)) > available_bytes:
            raise InvalidValueError(
                f"workspace has {available_bytes} bytes, but this call requires {required_bytes}; "
                "get_workspace_in_bytes returns the required size"
            )
        signature, layouts = lowered.schedule.signature, get_array_layouts(tensors)
        call = _OperatorCall(
            signature, named, layouts, placement, lowered.scales, lowered.problem.flops
        )
        with placement.make_current(stream):
            call.program = lowered.link_program(program, *placement)
        return call

    def _select_program(
        self, tensors: dict[str, TensorND], placement: Placement, available_bytes: int
    ) -> tuple[LoweredOperator, Program]:
        layouts = {name: tensor.layout for name, tensor in tensors.items()}
        addresses = {name: tensor.get_key_and_address()[1] for name, tensor in tensors.items()}
        if isinstance(preprocessed := tensors.get("filter"), PreprocessedFilter):
            addresses["filter"] = preprocessed.source_address
            return preprocessed.bind_operator(
                self._lower_layouts(layouts, placement.device, addresses)
            )
        lowered = self._lower_layouts(layouts, placement.device, addresses)
        return lowered, self._select_algorithm(layouts, lowered, placement, available_bytes).program

    def _select_algorithm(
        self,
        layouts: NamedTensorLayouts,
        lowered: LoweredOperator,
        placement: Placement,
        available_bytes: int | None,
    ) -> Selection:
        """Select an algorithm, within the reported size if the best one exceeds `available_bytes`.

        `available_bytes` defaults to the size that `get_workspace_in_bytes` reported.
        """
        selection = self._policy.select_algorithm(self._options, lowered, placement)
        required_bytes = lowered.get_workspace_size(selection.program)
        reported_bytes = self._reported_sizes.get(_make_layouts_key(layouts), NO_LIMIT)
        if available_bytes is None:
            available_bytes = reported_bytes
        if self._policy.algo is None and reported_bytes <= available_bytes < required_bytes:
            return self._policy.select_algorithm(self._options, lowered, placement, reported_bytes)
        return selection

    def _bind_layouts(self, positional: Sequence[Any], named: dict[str, Any]) -> NamedTensorLayouts:
        if len(positional) > len(self.names) or named.keys() - self.names[len(positional) :]:
            raise InvalidTypeError(
                f"{type(self).__name__} takes the layouts of {', '.join(self.names)}, each once; "
                f"got {len(positional)} by position and {', '.join(named) or 'none'} by name"
            )
        named_layouts = (
            dict.fromkeys(self.names) | dict(zip(self.names, positional, strict=False)) | named
        )
        return _filter_present(named_layouts, TensorLayout)

    def _get_default_placement(self) -> Placement:
        device = self._device or get_default_device()
        return Placement(get_default_backend(device), device)


def _make_layouts_key(layouts: NamedTensorLayouts) -> Hashable:
    """Return a key for `layouts` that ignores their quantization scales."""
    return frozenset((name, layout.to_tensor_desc()) for name, layout in layouts.items())


def _filter_present(arguments: dict[str, Any], expected_type: type[Any]) -> dict[str, Any]:
    """Check the type of each argument, and omit a bias or z that is None or has no axes."""
    present = {}
    for name, value in arguments.items():
        if value is None and name in _OPTIONAL_TENSORS:
            continue
        if not isinstance(value, expected_type):
            raise InvalidTypeError(
                f"{name} must be a {expected_type.__name__}, not {type(value).__name__}"
            )
        if name not in _OPTIONAL_TENSORS or getattr(value, "layout", value).ndim:
            present[name] = value
    return present
