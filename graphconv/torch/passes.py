"""Installation of graphconv's passes in Inductor's settings."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph

from graphconv.arrays.torch_private import CustomGraphPass, get_hash_for_files, inductor_config
from graphconv.torch import fusion_hooks
from graphconv.torch.channels_last import save_channels_last
from graphconv.torch.fusion import fuse_convolutions, get_requested_tune_mode
from graphconv.torch.launch_operator import lower_to_launch_operator

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The files that determine the passes' output. Their hash is part of Inductor's cache key.
_SOURCE_PATTERNS = ("graph/*.py", "dispatch/*.py", "torch/*.py", "arrays/torch_private.py")
_SOURCE_PATHS = tuple(
    sorted(str(path) for pattern in _SOURCE_PATTERNS for path in _PACKAGE_DIRECTORY.glob(pattern))
)


def add_passes(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with graphconv's passes, each ahead of any user pass on the same hook."""

    def get_setting(name: str) -> Any:
        return settings.get(name, getattr(inductor_config, name))

    # Inductor's condition for freezing. When the pass runs, grad mode is no longer the caller's.
    is_frozen = bool(get_setting("freezing")) and not torch.is_grad_enabled()
    passes: dict[str, Any] = {
        "joint_custom_pre_pass": (fuse_convolutions, is_frozen),
        # On a later hook, Inductor would retrace the changed calls and lose the required strides.
        "joint_custom_post_pass": (lower_to_launch_operator,),
        "post_grad_custom_post_pass": (save_channels_last,),
    }
    if get_setting("fx_wrapper"):  # That wrapper rejects the Python line that `launch` generates.
        del passes["joint_custom_post_pass"]
    return settings | {
        name: _ChainedPass(get_setting(name), *pass_arguments)
        for name, pass_arguments in passes.items()
    }


class _ChainedPass(CustomGraphPass):  # type: ignore[misc]
    """Runs `function(graph, *arguments)`, and then the user's passes for the same hook."""

    def __init__(self, user_passes: Any, function: Callable[..., None], *arguments: Any) -> None:
        self._function, self._arguments = function, arguments
        self._user_passes = list(
            filter(None, user_passes if isinstance(user_passes, list | tuple) else [user_passes])
        )

    def __call__(self, graph: Graph) -> None:
        self._function(graph, *self._arguments)
        for user_pass in self._user_passes:
            user_pass(graph)

    def uuid(self) -> Any:
        """Return the cache key, or None to disable Inductor's caches, whose hits skip the pass."""
        user_uuids = [
            p.uuid() if isinstance(p, CustomGraphPass) else None for p in self._user_passes
        ]
        if fusion_hooks.has_side_effects() or not all(user_uuids):
            return None
        # The graph contains the requested tune mode, but Inductor's key omits `cudnn.benchmark`.
        tune = get_requested_tune_mode()
        return get_hash_for_files(_SOURCE_PATHS), tune, *self._arguments, *user_uuids
