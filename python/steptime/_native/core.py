"""The C++ library that needs no torch: the functions of core_api in python/binding/seam.h."""

import ctypes
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .seam import Header

NATIVE = Path(__file__).resolve().parents[1] / "native"
SOURCES = NATIVE / "share" / "steptime" / "src"
CORE_LIBRARY = NATIVE / "lib" / "libsteptime_core.so"
SEAM = Header(SOURCES / "python" / "binding" / "seam.h", (SOURCES, NATIVE / "include"))


class InputError(ValueError):
    """A fault in what was supplied: an unknown GPU, a broken file, a step that the GPU cannot run."""


def raise_failure() -> None:
    """Raises the exception that this thread's last call into C++ ended with, if any."""
    if failure := _last_failure():
        error = InputError if failure == SEAM.names["CallFailure"].INPUT_ERROR else RuntimeError
        raise error(_functions["failure_message"]())


library = ctypes.CDLL(str(CORE_LIBRARY))
_functions = SEAM.bind(library, "core_api", raise_failure)
_last_failure = ctypes.PyDLL(str(CORE_LIBRARY)).steptime_failure  # this one keeps Python's lock, as the tracer's do
_last_failure.restype = ctypes.c_uint8
globals().update(SEAM.names | _functions)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
