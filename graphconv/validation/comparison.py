"""Comparing sampled outputs with the reference."""

from collections.abc import Sequence

import numpy as np

from graphconv.cache.keys import PlanKey
from graphconv.engines.host_epilogue import Array, round_to_dtype, run_epilogue
from graphconv.graph import DType, Problem
from graphconv.graph.dtypes import ERROR_BOUNDS

# A sample only estimates the error, so validation allows this fraction of the documented bound.
# One correct rounding to float16 or bfloat16 still always passes.
_MARGIN = 0.7


class ExpectedOutput:
    """The expected values of the samples, with a tolerance on the norm of the error."""

    def __init__(
        self,
        problem: Problem,
        accumulators: Array,
        product_norms: Array,
        operands: Sequence[Array],
        scales: Sequence[float],
        bound: float,
    ) -> None:
        def apply_epilogue(value: Array) -> Array:
            return run_epilogue(problem, value.copy(), operands, scales)

        self._problem, self._bound = problem, bound
        self._values = apply_epilogue(accumulators)
        # An accumulator's error scales with the norm of its products, even if they cancel.
        epsilon = float(np.finfo(problem.epilogue_dtype.numpy).eps)
        perturbation = product_norms * max(bound * _MARGIN, 8 * epsilon)
        with np.errstate(invalid="ignore"):
            deviations = [
                np.abs(apply_epilogue(accumulators + sign * perturbation) - self._values)
                for sign in (-1, 1)
            ]
        self._sensitivity = np.nan_to_num(np.fmax(*deviations), posinf=0)
        self._absolute_tolerance = 16 * epsilon + (
            2.0**-24 if problem.output.dtype is DType.FLOAT16 else 0
        )

    def find_error(self, output: Array) -> str | None:
        """Return an error message if the samples in `output` are out of tolerance, else None."""
        actual, dtype = output.astype(np.float64), self._problem.output.dtype
        rounded = round_to_dtype(self._values, dtype).astype(np.float64)
        if dtype.is_integer:
            return self._find_integer_error(actual, rounded)
        is_finite = np.isfinite(rounded)
        if not np.isfinite(actual[is_finite]).all():
            return "an output is NaN or infinite, but the reference is finite"
        if not np.array_equal(actual[~is_finite], rounded[~is_finite], equal_nan=True):
            return "an output does not propagate a NaN or infinity of the reference"
        expected = self._values[is_finite]
        error, norm = np.linalg.norm(actual[is_finite] - expected), np.linalg.norm(expected)
        tolerances = [self._bound * _MARGIN * norm, np.linalg.norm(self._sensitivity[is_finite])]
        # A cast within the epilogue can add a rounding step to the error of the final rounding.
        has_cast = any(step.op == "cast" for step in self._problem.steps)
        if error <= (sum if has_cast else max)(tolerances) + self._absolute_tolerance * np.sqrt(
            expected.size
        ):
            return None
        return (
            f"relative error {error / (norm or 1):.1e} exceeds {_MARGIN} x the error bound "
            f"{self._bound:.0e}"
        )

    def _find_integer_error(self, actual: Array, rounded: Array) -> str | None:
        problem = self._problem
        is_exact = problem.dtype.is_integer and np.array_equal(rounded, self._values)
        tolerance = np.floor(self._sensitivity) + (0 if is_exact and not problem.scale_count else 1)
        errors = np.abs(actual - rounded)
        return (
            f"integer outputs are off by up to {errors.max():.0f}"
            if (errors > tolerance).any()
            else None
        )


class ExpectedIntervals:
    """An interval for each sample, which allows for accumulation error and one final rounding.

    A norm would hide a few cancelled samples among many large ones.
    """

    def __init__(
        self,
        key: PlanKey,
        accumulators: Array,
        product_norms: Array,
        operands: Sequence[Array],
        scales: Sequence[float],
    ) -> None:
        problem = key.problem
        # Tensor cores truncate the accumulator after every 16 products.
        accumulation_error = ERROR_BOUNDS[DType.FLOAT32] + problem.reduction_size / 16 * 2.0**-23
        if key.allow_tf32 or problem.dtype is DType.FLOAT8:
            accumulation_error += 4 * ERROR_BOUNDS[DType.FLOAT16]
        perturbation = (product_norms + np.abs(accumulators)) * accumulation_error
        expected, *perturbed = (
            run_epilogue(problem, accumulators + sign * perturbation, operands, scales)
            for sign in (0, -1, 1)
        )
        with np.errstate(invalid="ignore"):
            tolerance = np.maximum(*np.abs(perturbed - expected)) + 2.0**-20
            tolerance += np.abs(expected) * problem.get_error_bound(key.allow_tf32)
            self._is_constrained = np.isfinite(tolerance)
            self._low, self._high = (
                round_to_dtype(expected + sign * tolerance, problem.output.dtype).astype(np.float64)
                for sign in (-1, 1)
            )
        self._expected = expected

    def find_error(self, output: Array) -> str | None:
        """Describe the first sample outside its interval, if there is one."""
        actual = output.astype(np.float64)
        is_wrong = self._is_constrained & ~((self._low <= actual) & (actual <= self._high))
        if not is_wrong.any():
            return None
        index = is_wrong.argmax()
        return (
            f"an output is {actual[index]:g} instead of {self._expected[index]:g}, "
            "as if the accumulator were rounded before the epilogue"
        )
