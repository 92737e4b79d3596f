"""The guard's library, as python/binding/guard_seam.h declares it. Under the command it is already loaded."""

import ctypes
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .core import NATIVE, SOURCES
from .seam import Header

LIBRARY = NATIVE / "lib" / "libsteptime_guard.so"

_header = Header(SOURCES / "python" / "binding" / "guard_seam.h")
_functions = _header.bind(ctypes.CDLL(str(LIBRARY), use_errno=True), "steptime::guard_api", lambda: None)
globals().update({name.removeprefix("guard_"): function for name, function in _functions.items()})

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...


def checked(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def run_folder() -> Path | None:
    """Where the command leaves its request and finds the outcome. None where no guard is up."""
    return Path(store, "run") if (store := _functions["guard_root"]()) else None


def note_held_back(what: str) -> None:
    """For the report, which is shared around, so `what` must hold no secret."""
    checked(_functions["guard_note_request"](what))
