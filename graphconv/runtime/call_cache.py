"""The warm-call lookup: from the caller's arguments to a BoundCall and its addresses."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

from graphconv.arrays import get_inspector
from graphconv.cache.keys import MAX_MEMORY_ENTRIES
from graphconv.runtime.bound_call import BoundCall


class CallSlot[Call: BoundCall]:
    """A mutable reference to a bound call, which is initially empty."""

    __slots__ = ("call",)

    def __init__(self) -> None:
        self.call: Call | None = None


class CallCache[Call: BoundCall]:
    """A thread-safe LRU cache of bound calls, by their arguments' layouts and any further key.

    Args:
        find_inspector: Returns, for an argument's type, the function that returns its hashable
            layout and its address. Only the default, which is for arrays, enables tensor guards.
        check_parameters: Called with the parameters of each new key, which it rejects by raising.

    Attributes:
        get_slot: Returns the slot for a key and parameters. The latter are also compared by type.
    """

    __slots__ = ("_check_parameters", "_find_inspector", "_inspectors", "_max_entries", "get_slot")

    def __init__(
        self,
        max_entries: int = MAX_MEMORY_ENTRIES,
        find_inspector: Callable[[Any], Callable[[Any], tuple[Any, int]]] = get_inspector,
        check_parameters: Callable[[tuple[Any, ...]], object] = hash,
    ) -> None:
        def create_slot(_key: Hashable, *parameters: Any) -> CallSlot[Call]:
            check_parameters(parameters)
            return CallSlot()

        self._max_entries, self._find_inspector = max_entries, find_inspector
        self._check_parameters = check_parameters
        self._inspectors: dict[type, Callable[[Any], tuple[Any, int]]] = {}
        self.get_slot = lru_cache(max_entries, typed=True)(create_slot)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy or pickle as an empty cache, so that the cache's owner can be pickled."""
        return CallCache, (self._max_entries, self._find_inspector, self._check_parameters)

    def lookup_call(
        self,
        arguments: Sequence[Any],
        bind: Callable[[Sequence[Any], Any, Any], Call],
        latest_slot: CallSlot[Call] | None,
        extra_key: Any = None,
        parameters: tuple[Any, ...] = (),
    ) -> tuple[Call, list[int]]:
        """Return the call for `arguments`, and their addresses in its signature's order.

        Args:
            arguments: One array per argument, or None for an absent one.
            bind: Validates and binds on a miss. It takes `arguments`, `extra_key` and `parameters`.
            latest_slot: Stores the previous call, which is matched fastest. Calls that share a
                slot must have equal `parameters`. If their backend has tensor guards, they must
                also have equal `extra_key` and omit the same arguments.
            extra_key, parameters: The call's dependencies other than the layouts. `parameters`
                are also compared by type, so that 1.0 does not match 1.
        """
        call = previous_call = latest_slot and latest_slot.call
        if (
            call
            and call.tensor_guard
            and (guard_addresses := call.tensor_guard(call.get_arrays(arguments)))
        ):
            return call, guard_addresses
        inspectors, key, addresses = self._inspectors, [extra_key], []
        for argument in arguments:
            if argument is None:
                key.append(None)
            else:
                if (inspect := inspectors.get(type(argument))) is None:
                    inspect = inspectors[type(argument)] = self._find_inspector(type(argument))
                layout, address = inspect(argument)
                key.append(layout)
                addresses.append(address)
        if not call or call.key != key:
            slot = self.get_slot(tuple(key), *parameters)
            if (call := slot.call) is None:
                call = bind(arguments, extra_key, parameters)
                call.key, slot.call = key, call
        # A guard also compares state that layouts omit, such as inference mode, so one that has
        # just rejected its own layouts is replaced.
        if latest_slot:
            latest_slot.call, needs_guard = call, call is previous_call or not call.tensor_guard
            if needs_guard and self._find_inspector is get_inspector:
                call.tensor_guard = call.backend.make_tensor_guard(call.get_arrays(arguments))
        return call, [*call.sort_addresses(addresses)]
