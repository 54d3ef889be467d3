"""Programmatic dependent launch (PDL): L2 prefetches, and the wait for the previous kernel."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphconv.engines.triton.kernel_params import KernelSettings, Prefetch


@triton.jit
def wait_for_previous_kernel(settings: KernelSettings) -> None:
    """Call this before the first load or store. Earlier code overlaps with the previous kernel."""
    if settings.use_pdl:
        for index in tl.static_range(len(settings.prefetches)):
            _prefetch_tensor(settings.prefetches[index])
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _prefetch_tensor(prefetch: Prefetch) -> None:
    cta = tl.program_id(0).to(tl.int64)
    _prefetch_range(
        prefetch.pointer,
        cta * prefetch.head_bytes_per_cta,
        prefetch.head_bytes_per_cta,
        prefetch.head_bytes,
    )
    _prefetch_range(
        prefetch.pointer,
        prefetch.head_bytes + cta * prefetch.tail_bytes_per_cta,
        prefetch.tail_bytes_per_cta,
        prefetch.total_bytes,
    )


@triton.jit
def _prefetch_range(
    pointer: tl.tensor, start: tl.tensor, max_bytes: tl.tensor, end: tl.tensor
) -> None:
    nbytes = tl.minimum(end - start, max_bytes)
    if nbytes > 0:
        prefetch_to_l2((pointer + start).to(tl.int64), nbytes.to(tl.int32))


@triton.jit
def prefetch_to_l2(address: tl.tensor, nbytes: tl.tensor) -> None:
    """Issue a bulk prefetch from the CTA's first thread. Both arguments are multiples of 16."""
    tl.inline_asm_elementwise(
        """{
        .reg .pred first; .reg .u32 thread; mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;
        @first cp.async.bulk.prefetch.L2.global [$1], $2;
        }""",
        "=r,l,r", [address, nbytes], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
