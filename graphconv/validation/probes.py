"""The runs that a program must pass: their input data, and the expected outputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphconv.cache.keys import PlanKey
from graphconv.engines.host_epilogue import Array, run_epilogue
from graphconv.graph import DType, Signature, TensorDesc
from graphconv.validation import data
from graphconv.validation.comparison import ExpectedIntervals, ExpectedOutput
from graphconv.validation.data import Pattern
from graphconv.validation.reference import ReferenceAccumulators, SampledReference

_COPY_SAMPLES = 64


class Probe(NamedTuple):
    """One run. `label` starts the error message; with `in_place`, the output is an input too."""

    label: str
    patterns: list[Pattern]
    scales: list[float]
    find_error: Callable[[Array], str | None]
    in_place: bool = False


class ProbeSuite(NamedTuple):
    """The probes of one signature, of which the first has ordinary data that also suits timing.

    `sample_offsets` contains the element offset of each checked output.
    """

    signature: Signature
    probes: list[Probe]
    sample_offsets: Array


def build_problem_suite(key: PlanKey) -> ProbeSuite:
    """Return the probes of a convolution, which docs/accuracy.md lists."""
    problem, reference = key.problem, SampledReference(key.problem)
    probes = _ProbeBuilder(key, reference).build_probes()
    return ProbeSuite(problem.signature, probes, reference.get_sample_offsets(problem.output))


def build_copy_suite(source: TensorDesc, target: TensorDesc) -> ProbeSuite:
    """Return the probe of a copy, which compares the first, the last and random elements."""
    indices = np.random.default_rng(0).integers(source.shape, size=(_COPY_SAMPLES, source.ndim))
    indices[0], indices[-1] = 0, np.subtract(source.shape, 1)
    pattern = data.make_pattern(source.dtype, 0, 6)
    expected = pattern.stored[indices @ source.strides % len(pattern.stored)]

    def find_error(actual: Array) -> str | None:
        return None if np.array_equal(actual, expected) else "an element differs from its source"

    signature = Signature({"source": source}, {"target": target})
    return ProbeSuite(signature, [Probe("", [pattern], [], find_error)], indices @ target.strides)


class _ProbeBuilder:
    def __init__(self, key: PlanKey, reference: SampledReference) -> None:
        self._key, self._problem, self._reference = key, key.problem, reference
        self._patterns, self._scales = data.make_data(key.problem)
        self._bound = key.problem.get_error_bound(key.allow_tf32)
        # For each epilogue operand, the pattern index that each sample reads.
        self._sample_indices = [
            reference.get_sample_offsets(operand) % len(pattern.exact)
            for operand, pattern in zip(
                key.problem.epilogue_inputs, self._patterns[2:], strict=True
            )
        ]

    def build_probes(self) -> list[Probe]:
        problem, (a, b, *operands) = self._problem, self._patterns
        aliased_inputs = [
            problem.signature.inputs[name] for name, _ in problem.signature.aliases[:1]
        ]
        in_place = any(operand.alignment <= problem.output.alignment for operand in aliased_inputs)
        ordinary = for_nan = for_infinity = for_cancellation = (a, b)
        is_integer = problem.dtype.is_integer or problem.output.dtype.is_integer
        scales = self._scales
        # TF32 has a narrower range, and subnormal arithmetic is very slow on a CPU.
        if self._key.device.is_gpu and not self._key.allow_tf32 and not is_integer:
            for_nan, for_infinity = (data.make_extreme_operands(problem.dtype, i) for i in (0, 1))
            scales = data.make_unit_scales(problem)
        can_round_early = bool(problem.steps) and problem.output.dtype.itemsize == 2
        if can_round_early and problem.dtype.itemsize > 1:
            for_cancellation = data.make_large_operands(problem)
        pairs = [*dict.fromkeys([ordinary, for_nan, for_infinity, for_cancellation])]
        accumulators = dict(zip(pairs, self._reference.compute_accumulators(pairs), strict=True))

        probes = [self._build_probe("", self._patterns, self._scales, accumulators[ordinary])]
        if not is_integer:
            probe = self._build_nonfinite_probe(
                np.nan, for_nan, operands, scales, accumulators[for_nan]
            )
            probes.append(probe._replace(in_place=in_place))
        elif in_place:
            probes.append(probes[0]._replace(label="in place, ", in_place=True))
        if not is_integer and problem.dtype is not DType.FLOAT8:  # float8 has no infinity.
            operands = self._poison_epilogue_operands()
            probes.append(
                self._build_nonfinite_probe(
                    np.inf, for_infinity, operands, scales, accumulators[for_infinity]
                )
            )
        if can_round_early:
            probes.append(
                self._build_cancellation_probe(for_cancellation, accumulators[for_cancellation])
            )
        return probes

    def _build_probe(
        self,
        label: str,
        patterns: list[Pattern],
        scales: list[float],
        accumulators: ReferenceAccumulators,
    ) -> Probe:
        operands = self._gather_operands(patterns)
        expected = ExpectedOutput(
            self._problem,
            accumulators.clean,
            accumulators.product_norms,
            operands,
            scales,
            self._bound,
        )
        return Probe(label, patterns, scales, expected.find_error)

    def _build_nonfinite_probe(
        self,
        value: float,
        pair: tuple[Pattern, Pattern],
        operands: list[Pattern],
        scales: list[float],
        accumulators: ReferenceAccumulators,
    ) -> Probe:
        """Set one element of operand a's pattern to `value`, which is NaN or infinity."""
        label, expected = "given infinity", accumulators.poisoned
        if np.isnan(value):
            label = "given NaN"
            expected = np.where(np.isfinite(accumulators.poisoned), accumulators.clean, np.nan)
        if pair[0] is not self._patterns[0]:
            label += " among subnormal and maximal operands"
        patterns = [pair[0].with_values(accumulators.poison_index, value), pair[1], *operands]
        return self._build_probe(
            f"{label}, ", patterns, scales, accumulators._replace(clean=expected)
        )

    def _poison_epilogue_operands(self) -> list[Pattern]:
        """Return the epilogue's patterns, each float one with a NaN at a different sample."""
        operands = self._patterns[2:]
        for index, sample_indices in enumerate(self._sample_indices):
            if not self._problem.inputs[2 + index].dtype.is_integer:
                nan_index = sample_indices[(-1 - index) % len(sample_indices)]
                operands[index] = operands[index].with_values(nan_index, np.nan)
        return operands

    def _build_cancellation_probe(
        self, pair: tuple[Pattern, Pattern], accumulators: ReferenceAccumulators
    ) -> Probe:
        """Make the last added tensor cancel the value before it, to expose earlier rounding."""
        problem, patterns, scales = self._problem, [*pair, *self._patterns[2:]], self._scales
        additions = [
            (step_index, input_index, scale_index)
            for step_index, (step, input_index, scale_index) in enumerate(
                problem.iter_indexed_steps()
            )
            if step.op == "add" and input_index and not problem.inputs[input_index].dtype.is_integer
        ]
        for step_index, input_index, scale_index in additions[-1:]:
            prefix = replace(problem, steps=problem.steps[:step_index])
            operands = self._gather_operands(patterns)
            values, perturbed = (
                run_epilogue(prefix, accumulators.clean * factor, operands, scales)
                for factor in (1, 1 + 2.0**-17)
            )
            # The intervals scale with the effect of accumulation error, which a clamp or a cast can
            # remove. Such a value keeps a remainder far above the epilogue's own rounding error.
            with np.errstate(invalid="ignore"):
                values[np.abs(perturbed - values) < np.abs(values) * 2.0**-20] *= 1 - 2.0**-7
            values /= -1 if scale_index is None else -scales[scale_index]
            limit = float(data.get_float_limits(problem.inputs[input_index].dtype).max)
            patterns[input_index] = patterns[input_index].with_values(
                self._sample_indices[input_index - 2], np.nan_to_num(values).clip(-limit, limit)
            )
        expected = ExpectedIntervals(
            self._key,
            accumulators.clean,
            accumulators.product_norms,
            self._gather_operands(patterns),
            scales,
        )
        return Probe("given large accumulators, ", patterns, scales, expected.find_error)

    def _gather_operands(self, patterns: Sequence[Pattern]) -> list[Array]:
        """Return each epilogue operand's values at the samples."""
        operands = zip(patterns[2:], self._sample_indices, strict=True)
        return [pattern.exact[indices] for pattern, indices in operands]
