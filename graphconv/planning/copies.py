"""Validated programs for the copies in a front end's schedule."""

from functools import lru_cache

from graphconv.arrays import ArrayBackend
from graphconv.arrays.torch_tracing import disable_dynamo
from graphconv.cache.keys import MAX_MEMORY_ENTRIES
from graphconv.devices import Device
from graphconv.engines.copies import Copy, build_copy_program
from graphconv.errors import NoPlanError, UnsupportedError
from graphconv.planning.streams import acquire_planning_stream
from graphconv.runtime.program import Program
from graphconv.validation import Validator
from graphconv.validation.probes import build_copy_suite


@lru_cache(maxsize=MAX_MEMORY_ENTRIES)
@disable_dynamo
def plan_copy(copy: Copy, backend: ArrayBackend, device: Device) -> Program:
    """Return the validated program of `copy`. A cache miss synchronizes the current stream."""
    with device.as_current(), acquire_planning_stream(backend, device, copy) as stream:
        try:
            program = build_copy_program(copy, device)
            if copy.target.size:
                with Validator(build_copy_suite(*copy), backend, device, stream) as validator:
                    validator.validate_program(program)
        except UnsupportedError as error:
            raise NoPlanError(f"cannot copy {copy.source} to {copy.target}: {error}") from None
    return program
