"""GPU virtual address ranges that alias a much smaller amount of physical memory."""

from collections.abc import Collection
from contextlib import ExitStack

from graphconv.devices.base import PAGE_BYTES
from graphconv.devices.driver import check_cuda, cuda


def map_aliased_range(
    cleanup: ExitStack, ordinal: int, nbytes: int, ring_pages: int, private_pages: Collection[int]
) -> int:
    """Reserve and map `nbytes` of virtual memory, and return its address.

    Virtual page `i` aliases physical page `i % ring_pages`, except that each of `private_pages` has
    its own physical page. Closing `cleanup` releases the range, so the GPU must be idle by then.
    """
    properties = cuda.CUmemAllocationProp()
    properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    access = cuda.CUmemAccessDesc()
    access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for location in (properties.location, access.location):
        location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        location.id = ordinal

    page_count = -(-nbytes // PAGE_BYTES)
    base_address = int(
        check_cuda(cuda.cuMemAddressReserve(page_count * PAGE_BYTES, PAGE_BYTES, 0, 0))
    )
    cleanup.callback(cuda.cuMemAddressFree, base_address, page_count * PAGE_BYTES)
    handles = {}
    for page in range(page_count):
        physical_page = ring_pages + page if page in private_pages else page % ring_pages
        if physical_page not in handles:
            handles[physical_page] = check_cuda(cuda.cuMemCreate(PAGE_BYTES, properties, 0))
            cleanup.callback(cuda.cuMemRelease, handles[physical_page])
        address = base_address + page * PAGE_BYTES
        check_cuda(cuda.cuMemMap(address, PAGE_BYTES, 0, handles[physical_page], 0))
        cleanup.callback(cuda.cuMemUnmap, address, PAGE_BYTES)
    check_cuda(cuda.cuMemSetAccess(base_address, page_count * PAGE_BYTES, [access], 1))
    return base_address
