"""The bytes that each CTA prefetches into L2 before it waits for the previous kernel.

L2 is coherent, so a prefetch is safe even while the previous kernel still writes those bytes.
"""

from collections.abc import Sequence

from graphconv.devices import Device
from graphconv.engines.triton.arguments import IntArg, PointerArg
from graphconv.engines.triton.iteration_space import A_SLOT, B_SLOT, LINE_BYTES
from graphconv.engines.triton.kernel_params import Prefetch, supports_pdl
from graphconv.graph import ConvKind, DType, Problem, TensorDesc
from graphconv.graph.tensor import FULL_ALIGNMENT

# A larger head of an image tensor would delay the first CTAs' loads. All CTAs read all weights.
_HEAD_BYTES, _WEIGHT_HEAD_BYTES = 2 << 20, 8 << 20
# The prefetch instruction takes less than 1 MiB, and the offsets are 32-bit.
_MAX_BYTES_PER_CTA, _MAX_TENSOR_BYTES = 512 << 10, 1 << 30


def plan_prefetches(
    problem: Problem, device: Device, cta_count: int, is_sequential: bool = True
) -> tuple[Prefetch, ...]:
    """`is_sequential` means that consecutive CTAs read the images in memory order."""
    skips_pixels = problem.kind is ConvKind.FORWARD and any(a.taps < a.stride for a in problem.axes)
    prefetches = []
    for slot, tensor in enumerate(problem.inputs):
        if problem.kind is ConvKind.WGRAD:
            prefetches += _plan_prefetch(slot, tensor, device, cta_count, _HEAD_BYTES, False)
        elif slot == B_SLOT:
            prefetches += _plan_prefetch(slot, tensor, device, cta_count, _WEIGHT_HEAD_BYTES, False)
        elif slot != A_SLOT or not skips_pixels:
            prefetches += _plan_prefetch(
                slot, tensor, device, cta_count, _HEAD_BYTES, is_sequential
            )
    return tuple(prefetches)


def plan_streaming_prefetches(
    tensors: Sequence[TensorDesc], device: Device, cta_count: int
) -> tuple[Prefetch, ...]:
    """Return the prefetches of a kernel that reads each of `tensors` once, in memory order."""
    return tuple(
        prefetch
        for slot, tensor in enumerate(tensors)
        for prefetch in _plan_prefetch(slot, tensor, device, cta_count, _HEAD_BYTES, True)
    )


def _plan_prefetch(
    slot: int,
    tensor: TensorDesc,
    device: Device,
    cta_count: int,
    max_head_bytes: int,
    is_sequential: bool,
) -> list[Prefetch]:
    if not supports_pdl(device) or tensor.alignment < FULL_ALIGNMENT:
        return []
    is_dense = tensor.extent == (0, tensor.nbytes) and tensor.nbytes <= _MAX_TENSOR_BYTES
    total_bytes = tensor.nbytes // FULL_ALIGNMENT * FULL_ALIGNMENT if is_dense else 0
    first_wave_size = max(min(cta_count, device.sm_count), 1)
    head_bytes_per_cta = _divide_bytes(min(max_head_bytes, total_bytes), first_wave_size)
    tail_bytes_per_cta = _divide_bytes(total_bytes, max(cta_count, 1)) if is_sequential else 0
    head_bytes = min(head_bytes_per_cta * first_wave_size, total_bytes)
    sizes = (head_bytes, head_bytes_per_cta, total_bytes, tail_bytes_per_cta)
    return [Prefetch(PointerArg(slot, DType.INT8, FULL_ALIGNMENT), *map(IntArg, sizes))]


def _divide_bytes(nbytes: int, cta_count: int) -> int:
    """Return the bytes per CTA, rounded up to whole cache lines."""
    return min(-(-nbytes // (cta_count * LINE_BYTES)) * LINE_BYTES, _MAX_BYTES_PER_CTA)
