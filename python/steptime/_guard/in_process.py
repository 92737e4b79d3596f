"""The guard for the Python API, whose process did not preload it."""

import _imp
import ctypes
import os
from collections.abc import Callable, Sequence
from typing import Any

from .. import _core
from .._patches import Patches
from . import native, patch_libraries


def _and_guard_what_it_loaded(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    loaded = load(*args, **kwargs)
    native.checked(native.new_libraries())
    return loaded


def _leave(owner: int, first_folder: str) -> None:
    if os.getpid() != owner:
        return  # a fork that unwinds this far stays guarded, and leaves the overlay to its parent
    native.leave()
    _core.close_sandbox()
    if not os.path.exists(os.readlink("/proc/self/cwd")):  # it had moved into a folder of the overlay
        os.chdir(first_folder)


def guard_this_process(patches: Patches, keep: Sequence[str] = (), allow_network: bool = False) -> None:
    """Until `patches` closes. A process that is guarded already stays as it is."""
    if native.root() is not None:
        return
    root = _core.open_sandbox(keep, allow_network)
    patches.callback(_leave, os.getpid(), os.getcwd())
    native.checked(native.join(root))
    patches.wrap(_imp, "create_dynamic", _and_guard_what_it_loaded)
    patches.wrap(ctypes, "_dlopen", _and_guard_what_it_loaded)
    patch_libraries(patches)
