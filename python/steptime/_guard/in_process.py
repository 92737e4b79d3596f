"""The guard for the Python API, whose process did not preload it."""

import _imp
import ctypes
import os
from collections.abc import Callable, Sequence
from typing import Any

from .._native import core, guard
from .._patching.patches import Patches
from . import patch_libraries


def _and_guard_what_it_loaded(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    loaded = load(*args, **kwargs)
    guard.checked(guard.new_libraries())
    return loaded


def _leave(owner: int, first_folder: str) -> None:
    if os.getpid() != owner:
        return  # a fork that unwinds this far stays guarded, and leaves the overlay to its parent
    guard.leave()
    core.close_sandbox()
    if not os.path.exists(os.readlink("/proc/self/cwd")):  # it had moved into a folder of the overlay
        os.chdir(first_folder)


def guard_this_process(patches: Patches, keep: Sequence[str] = (), allow_network: bool = False) -> None:
    """Until `patches` closes. A process that is guarded already stays as it is."""
    if guard.root() is not None:
        return
    root = core.open_sandbox(keep, allow_network)
    patches.callback(_leave, os.getpid(), os.getcwd())
    guard.checked(guard.join(root))
    patches.wrap(_imp, "create_dynamic", _and_guard_what_it_loaded)
    patches.wrap(ctypes, "_dlopen", _and_guard_what_it_loaded)
    patch_libraries(patches)
