"""The coordinates of TMA boxes of images x spatial positions. Each tuple has one entry per axis."""

from typing import Any

import triton
import triton.language as tl

from graphconv.engines.triton.kernel_params import TmaTiling


@triton.jit
def compute_box_start(box_index: tl.tuple, tiling: TmaTiling) -> Any:
    """Return the index of a box's first output, counted within its stride phase."""
    start = ()
    for axis in tl.static_range(len(box_index)):
        start = start + (box_index[axis] * tiling.box_shape[axis],)
    return start


@triton.jit
def compute_input_position(output_index: tl.tuple, tap: tl.tuple, tiling: TmaTiling) -> Any:
    """Return the position in the input that an output reads through a filter tap."""
    position = ()
    for axis in tl.static_range(len(output_index)):
        base = output_index[axis] * tiling.output_steps[axis] + tiling.origins[axis]
        position = position + (
            (base + tap[axis] * tiling.tap_steps[axis]) // tiling.phase_counts[axis],
        )
    return position


@triton.jit
def offset_within_phase(start: tl.tuple, index: tl.tuple, tiling: TmaTiling) -> Any:
    """Advance `start` by `index` outputs or taps of the same stride phase."""
    result = ()
    for axis in tl.static_range(len(index)):
        result = result + (start[axis] + index[axis] * tiling.phase_counts[axis],)
    return result


@triton.jit
def get_phase_taps(phase: tl.tuple, tiling: TmaTiling) -> Any:
    """Return the first filter tap that contributes to a stride phase, and the number of such taps.

    Along an axis with several phases, the tap step must be 1 or -1.
    """
    first_tap, tap_counts = (), ()
    for axis in tl.static_range(len(phase)):
        tap, count = 0, tiling.tap_counts[axis]
        if tiling.phase_counts[axis] > 1:
            residue = phase[axis] + tiling.origins[axis] % tiling.phase_counts[axis]
            tap = (
                residue
                * (-tiling.tap_steps[axis] % tiling.phase_counts[axis])
                % tiling.phase_counts[axis]
            )
            count = tl.cdiv(count - tap, tiling.phase_counts[axis])
        first_tap, tap_counts = first_tap + (tap,), tap_counts + (count,)
    return first_tap, tap_counts
