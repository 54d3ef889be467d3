"""Test cases: Case describes a convolution, and Example adds seeded data and verification."""

import math
import zlib
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

import graphconv
from graphconv.graph.layer import build_layer_graph
from tests.support import reference
from tests.support.accuracy import assert_close, get_error_bound
from tests.support.layouts import CHANNELS_FIRST, Layout, get_numpy_dtype, has_unmodified_gaps

PER_CHANNEL = "per_channel"
_OPERAND_NAMES = {
    "forward": ("x", "w"),
    "transposed": ("x", "w"),
    "dgrad": ("dy", "w"),
    "wgrad": ("x", "dy"),
}


@dataclass(frozen=True, repr=False)
class Case:
    """A convolution's arguments. The repr seeds the data, so renaming a field changes the data.

    Shapes are N, C, spatial, even if `indexed_last` makes the call use a channels-last format.
    Attributes:
        x, w: The shapes of the input and the filter, even if one of them is the result.
        bias, residual: The operand's dtype, or True for that of x or of the result.
        activation: A name, or a name and a dictionary of parameters.
        alpha, out_scale: A scalar or PER_CHANNEL.
        layout: The layout of every operand that has no entry in `layouts`.
        out: None to let the call allocate, a layout, or "residual".
    """

    x: tuple[int, ...]
    w: tuple[int, ...]
    kind: str = "forward"
    dtype: str = "float32"
    out_dtype: str | None = None
    stride: int | tuple = 1
    padding: int | tuple = 0
    dilation: int | tuple = 1
    output_padding: int | tuple = 0
    groups: int = 1
    flip: bool = False
    bias: bool | str = False
    residual: bool | str = False
    residual_repeats: tuple[int, ...] = ()
    activation: str | tuple | None = None
    add_after_activation: bool = False
    alpha: float | str = 1.0
    beta: float = 1.0
    out_scale: float | str | None = None
    indexed_last: bool = False
    layout: Layout = CHANNELS_FIRST
    layouts: dict[str, Layout] | None = None
    out: Layout | str | None = None

    def with_changes(self, **changes):
        return replace(self, **changes)

    def expand_per_axis(self, value):
        return value if isinstance(value, tuple) else (value,) * (len(self.x) - 2)

    @property
    def geometry(self):
        padding = tuple(
            p if isinstance(p, tuple) else (p, p) for p in self.expand_per_axis(self.padding)
        )
        stride, dilation = self.expand_per_axis(self.stride), self.expand_per_axis(self.dilation)
        return reference.Geometry(stride, padding, dilation, self.groups, self.flip)

    @property
    def y(self):
        """The shape of the convolution's output."""
        sizes, filter_sizes = self.x[2:], self.w[2:]
        if self.kind != "transposed":
            return (self.x[0], self.w[0], *self.geometry.get_output_sizes(sizes, filter_sizes))
        sizes = self.geometry.get_transposed_sizes(
            sizes, filter_sizes, self.expand_per_axis(self.output_padding)
        )
        return (self.x[0], self.w[1] * self.groups, *sizes)

    @property
    def result_shape(self):
        return {"dgrad": self.x, "wgrad": self.w}.get(self.kind, self.y)

    @property
    def result_dtype(self):
        return self.out_dtype or self.dtype

    @property
    def reduction_size(self):
        if self.kind == "wgrad":
            return math.prod(self.y) // self.y[1]
        return math.prod(self.w) // self.result_shape[1]

    @property
    def seed(self):
        return zlib.crc32(repr(self).encode())

    def __repr__(self):
        names = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        return f"Case({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


class Example:
    """A case with seeded data, on one backend.

    `values` contains the operands as NumPy arrays, indexed N, C, spatial. A test may modify them
    before it accesses a cached property, such as `graph` or `expected`.
    """

    def __init__(self, case, backend):
        self.case, self.backend = case, backend
        self._rng = np.random.default_rng(case.seed)
        self.values = {
            name: self._apply_layout(name, array) for name, array in self._generate_operands()
        }

    def make_operands(self):
        """Return new copies of the operands on the backend, by name, in the call's data format."""
        arrays = {
            name: self.backend.from_numpy(array)
            for name, array in self._get_call_operands().items()
        }
        return arrays | ({"out": arrays["residual"]} if self.case.out == "residual" else {})

    def call_function(self, operands=None, **keywords):
        """Run the public function of the case's kind."""
        case, rank = self.case, len(self.case.x) - 2
        arguments = (
            case.geometry._asdict() | self._get_epilogue_arguments() | {"data_format": self._format}
        )
        arguments |= (operands or self.make_operands()) | keywords
        if case.kind == "forward":
            return getattr(graphconv, f"conv{rank}d")(**arguments)
        if case.kind == "transposed":
            function = getattr(graphconv, f"conv_transpose{rank}d")
            return function(output_padding=case.output_padding, **arguments)
        shape = {"input_shape" if case.kind == "dgrad" else "weight_shape": self._result_shape}
        return getattr(graphconv, f"conv_{case.kind}")(**shape, **arguments)

    @cached_property
    def graph(self):
        case, arrays = self.case, self._get_call_operands()
        tensors = {name: _describe_array(array) for name, array in arrays.items()}
        if case.out == "residual":
            tensors["out"] = tensors["residual"]
        a, b = map(tensors.pop, _OPERAND_NAMES[case.kind])
        builder, conv = graphconv.GraphBuilder(self._format), graphconv.ConvDesc(*case.geometry)
        if case.kind == "forward":
            builder.conv(a, b, conv)
        elif case.kind == "transposed":
            builder.conv_transpose(a, b, conv, case.output_padding)
        else:
            getattr(builder, case.kind)(a, b, self._result_shape, conv)
        return build_layer_graph(builder, **self._get_epilogue_arguments() | tensors)

    def make_plan(self, options=None, candidate=None):
        return graphconv.plan(self.graph, options, self.backend.device, candidate=candidate)

    def list_candidate_names(self, options=None):
        """Return the names of the candidates in heuristic order."""
        return [c.name for c in graphconv.engine_configs(self.graph, options, self.backend.device)]

    def run_plan(self, plan, operands=None, **keywords):
        operands = operands or self.make_operands()
        return plan(*map(operands.get, self.graph.names), out=operands.get("out"), **keywords)

    def run_and_verify(self, options=None, *, plan=None):
        """Run `plan` or the public function, and return `verify_result` of the output."""
        with self._add_failure_context(options, plan):
            return self.verify_result(
                self.run_plan(plan) if plan else self.call_function(options=options)
            )

    def verify_result(self, result, bound=None):
        """Assert the documented accuracy, and return `result` as a NumPy array N, C, spatial."""
        case, actual = self.case, self.backend.to_numpy(result)
        assert actual.dtype.name == case.result_dtype
        assert has_unmodified_gaps(actual), "the memory between the result's elements was written"
        actual = np.moveaxis(actual, -1, 1) if case.indexed_last else actual
        if actual.dtype.kind == "i":
            assert actual.shape == self.expected.shape
            errors = np.abs(actual - reference.quantize(self.expected, actual.dtype))
            assert errors.max(initial=0) <= (case.result_dtype == "int8")
        else:
            bound = bound or get_error_bound(case.dtype, case.result_dtype, case.reduction_size)
            assert_close(actual, self.expected, bound, self._estimate_sensitivity(bound))
        return actual

    @cached_property
    def expected(self):
        return self._apply_epilogue(self.accumulators)

    @cached_property
    def accumulators(self):
        return self._run_reference(lambda array: array)

    def _run_reference(self, prepare):
        case = self.case
        operands = [
            prepare(self.values[name].astype(np.float64)) for name in _OPERAND_NAMES[case.kind]
        ]
        extra = {"forward": [], "transposed": [case.expand_per_axis(case.output_padding)]}
        extra = extra.get(case.kind, [case.result_shape])
        with np.errstate(invalid="ignore"):
            return getattr(reference, case.kind)(*operands, *extra, case.geometry)

    def _apply_epilogue(self, accumulators):
        case, spatial = self.case, (1,) * (accumulators.ndim - 2)
        inputs = {"alpha": case.alpha, "bias": 0, "residual": 0, "out_scale": case.out_scale or 1}
        for name in inputs.keys() & self.values.keys():
            array = self.values[name].astype(np.float64)
            inputs[name] = array.reshape(-1, *spatial) if array.ndim == 1 else array
        name, parameters = self._activation
        residual, after = case.beta * inputs["residual"], case.add_after_activation
        with np.errstate(all="ignore"):
            value = inputs["alpha"] * accumulators + inputs["bias"] + (0 if after else residual)
            value = reference.ACTIVATIONS[name](value, **parameters) + (residual if after else 0)
        return value / inputs["out_scale"]

    def _estimate_sensitivity(self, bound):
        """Return the change in each output if its accumulator has the relative error `bound`."""
        magnitude = np.abs(self.accumulators)
        if magnitude.size < 4096:  # With more outputs, cancellation averages out.
            magnitude = np.maximum(magnitude, np.sqrt(self._run_reference(np.square)))
        with np.errstate(invalid="ignore"):
            deviations = [
                abs(
                    self._apply_epilogue(self.accumulators + sign * bound * magnitude)
                    - self.expected
                )
                for sign in (-1, 1)
            ]
        # Activations have an absolute error, however small their result.
        min_tolerance = (
            8 * np.finfo(np.float64 if self.case.result_dtype == "float64" else np.float32).eps
        )
        return np.maximum(np.nan_to_num(np.fmax(*deviations), posinf=0), min_tolerance)

    def _generate_operands(self):
        """Yield named operands for which the activation's input is of order 1."""
        case, channels = self.case, self.case.result_shape[1:2]
        shapes, (a, b) = {"x": case.x, "w": case.w, "dy": case.y}, _OPERAND_NAMES[case.kind]
        # float8 has too little range for small weights, so alpha normalizes its accumulators.
        std = 1 if case.dtype == "float8_e4m3fn" else max(case.reduction_size, 1) ** -0.5
        yield a, self._sample_values(shapes[a], case.dtype)
        yield b, self._sample_values(shapes[b], case.dtype, std)
        if case.bias:
            dtype = case.dtype if case.bias is True else case.bias
            yield "bias", self._sample_values(channels, dtype)
        if case.residual:
            shape = [
                1 if axis in case.residual_repeats else size
                for axis, size in enumerate(case.result_shape)
            ]
            dtype = case.result_dtype if case.residual is True else case.residual
            yield "residual", self._sample_values(shape, dtype)
        typical_scales = {
            "alpha": get_normalizing_alpha(case),
            "out_scale": 1 / 40 if case.out_dtype == "int8" else 1,
        }
        for name, scale in typical_scales.items():
            if getattr(case, name) == PER_CHANNEL:
                yield name, (scale * self._rng.uniform(0.5, 1.5, channels)).astype(np.float32)
        if isinstance(case.out, Layout):
            yield "out", np.full(case.result_shape, 77, get_numpy_dtype(case.result_dtype))

    def _sample_values(self, shape, dtype, std=1):
        if dtype.startswith("int"):
            return self._rng.integers(-128, 128, shape, dtype)
        samples = self._rng.standard_normal(shape, "float64" if dtype == "float64" else "float32")
        return (std * samples).astype(get_numpy_dtype(dtype))

    def _apply_layout(self, name, array):
        layout = self.case.out if name == "out" else self.case.layout
        layout = (self.case.layouts or {}).get(name, layout)
        if not self.backend.has_negative_strides:
            layout = layout._replace(reversed=None)
        return layout.copy_array(array)

    def _get_call_operands(self):
        is_last = self.case.indexed_last
        return {
            name: np.moveaxis(array, 1, -1) if is_last and array.ndim > 1 else array
            for name, array in self.values.items()
        }

    @property
    def _format(self):
        space = "DHW"[5 - len(self.case.x) :]
        return f"N{space}C" if self.case.indexed_last else f"NC{space}"

    @property
    def _result_shape(self):
        batch, channels, *sizes = shape = self.case.result_shape
        return (batch, *sizes, channels) if self.case.indexed_last else shape

    @property
    def _activation(self):
        activation = self.case.activation or "identity"
        return activation if isinstance(activation, tuple) else (activation, {})

    def _get_epilogue_arguments(self):
        name, parameters = self._activation
        names = ("add_after_activation", "alpha", "beta", "out_scale", "out_dtype")
        activation = graphconv.PointwiseDesc(name, **parameters) if parameters else name
        return {key: getattr(self.case, key) for key in names} | {"activation": activation}

    @contextmanager
    def _add_failure_context(self, options, plan):
        """Add the case, the backend and the plan's explanation to any exception."""
        try:
            yield
        except Exception as error:
            error.add_note(f"{self.case} on {self.backend}")
            with suppress(Exception):  # Planning itself may be what failed.
                error.add_note((plan or self.make_plan(options)).explain())
            raise


def get_normalizing_alpha(case):
    """Return the alpha that scales the accumulators of an Example of `case` to order 1."""
    variance = {"int8": 128**2 / 3, "float8_e4m3fn": 1}.get(case.dtype)
    return 1 / (variance * math.sqrt(case.reduction_size)) if variance else 1.0


def _describe_array(array):
    strides = [stride // array.itemsize for stride in array.strides]
    return graphconv.TensorDesc(array.shape, array.dtype, strides, math.gcd(array.ctypes.data, 16))
