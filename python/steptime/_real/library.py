"""The C++ code that runs things for real: the functions of device_api in python/binding/seam.h."""

import ctypes
from typing import TYPE_CHECKING, Any

from .._native import tracer  # noqa: F401  (the library links to it)
from .._native.build import device_library
from .._native.core import SEAM, raise_failure

globals().update(SEAM.names | SEAM.bind(ctypes.CDLL(str(device_library())), "device_api", raise_failure))

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
