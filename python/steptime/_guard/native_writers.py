"""Leads libraries that would go around the guard's functions back through the overlay."""

import ctypes
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._native import guard
from .._patching.imports import when_imported
from .._patching.patches import Patches


def _open_library(open_library: Callable[..., Any], name: Any, *args: Any, **kwargs: Any) -> Any:
    """The guard's library has the C library behind it, so it serves in its place."""
    is_the_c_library = name is not None and os.path.basename(os.fsdecode(name)) == "libc.so.6"
    return open_library(str(guard.LIBRARY) if is_the_c_library else name, *args, **kwargs)


def _serialize_file(serialize: Callable[..., Any], tensor_dict: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
    """safetensors renames its draft by a system call of its own, so it is given the path in the overlay."""
    if os.path.isdir(os.path.dirname(filename) or "."):  # else it has its own error
        with open(filename, "wb") as file:
            filename = os.readlink(f"/proc/self/fd/{file.fileno()}")
    return serialize(tensor_dict, filename, *args, **kwargs)


def guide_native_writers(patches: Patches) -> None:
    def guide_safetensors(module: ModuleType) -> None:
        patches.wrap(module, "serialize_file", _serialize_file)

    patches.wrap(ctypes, "_dlopen", _open_library)
    for name in "safetensors.torch", "safetensors.numpy":
        when_imported(patches, name, guide_safetensors)
