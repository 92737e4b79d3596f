"""What Python knows better than the C library: whether a file is text, who writes it, and what it is a copy of."""

import _imp
import _io
import ctypes
import os
import shutil
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from .._core import checked
from . import native
from .native import Purpose
from .replacements import Function, Replacements

# These open their files in Python, some of them in threads of their own.
_SAVER_MODULES = (
    "numpy.lib._npyio_impl",
    "numpy.lib.npyio",
    "onnx",
    "torch.distributed.checkpoint",
    "torch.export",
    "torch.onnx",
    "torch.serialization",
)
# Enough to see through pathlib, zipfile and contextlib, but not a saver that is running the model's code.
_SAVER_DEPTH = 5


def _called_by_saver() -> bool:
    frame: types.FrameType | None = sys._getframe()
    callers: list[str] = []
    while frame is not None and len(callers) < _SAVER_DEPTH:
        if frame.f_globals.get("__package__") != __package__:
            callers.append(str(frame.f_globals.get("__name__")))
        frame = frame.f_back
    return any(caller.startswith(_SAVER_MODULES) for caller in callers)


def _guarding_what_it_loads(load: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        loaded = load(*args, **kwargs)
        checked(native.guard_new_libraries())
        return loaded

    return call


def replace_file_calls(
    replacements: Replacements, scratch: str, gpu_used: Callable[[], bool], lasting: "weakref.WeakSet[Any]"
) -> None:
    """Adds the streams that write real files to `lasting`."""
    copy_in_full = shutil.copyfile

    def purpose_of(mode: str) -> Purpose:
        if "b" not in mode:
            return Purpose.LOG if "a" in mode else Purpose.LASTING
        return Purpose.SAVER if _called_by_saver() else Purpose.PASSING if gpu_used() else Purpose.LASTING

    def open_file(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not isinstance(mode, str) or set(mode).isdisjoint("wax+"):
            return _io.open(file, mode, *args, **kwargs)
        with native.opening_for(purpose := purpose_of(mode)):
            stream = _io.open(file, mode, *args, **kwargs)
        if purpose < Purpose.PASSING:
            lasting.add(stream)
        elif isinstance(file, int):
            native.reconsider(stream, purpose)
        return stream

    def copyfile(src: Any, dst: Any, *, follow_symlinks: bool = True) -> Any:
        """A copy of a temporary file is temporary wherever it goes, and as sparse."""
        is_file = os.path.isfile(src) and (follow_symlinks or not os.path.islink(src))
        if is_file and not (os.path.exists(dst) and os.path.samefile(src, dst)):
            with _io.open(src, "rb") as source:
                if (original := native.real_path_of(source)).startswith(scratch):
                    with native.opening_for(Purpose.SAVER), _io.open(dst, "wb") as copy:
                        checked(native.copy_with_holes(os.fsencode(original), os.fsencode(native.real_path_of(copy))))
                    return dst
        return copy_in_full(src, dst, follow_symlinks=follow_symlinks)

    replacements.function(_io.open, open_file)
    replacements.function(copy_in_full, copyfile)
    for load in _imp.create_dynamic, vars(ctypes)["_dlopen"]:
        replacements.function(load, _guarding_what_it_loads(load))
