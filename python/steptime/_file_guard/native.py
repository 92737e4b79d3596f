"""The guard in the core library, as python/binding/guard_binding.cpp exports it."""

import contextlib
import enum
import os
from collections.abc import Iterator
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_int
from typing import Any

from .._core import checked, declare, library


class Purpose(enum.IntEnum):
    """See tracer/file_guard/policy.h."""

    UNKNOWN = 0
    LOG = 1
    LASTING = 2
    PASSING = 3
    SAVER = 4


_TakesName = CFUNCTYPE(None, c_char_p)

begin = declare(library, "guard_begin", c_char_p, c_char_p)
end = declare(library, "guard_end", None)
guard_new_libraries = declare(library, "guard_new_libraries", c_char_p)
seal = declare(library, "guard_seal", None, c_bool)
adopt = declare(library, "guard_adopt", c_char_p, c_char_p)
copy_with_holes = declare(library, "guard_copy", c_char_p, c_char_p, c_char_p)
_set_purpose = declare(library, "guard_set_purpose", c_int, c_int)
_reconsider = declare(library, "guard_reconsider", c_char_p, c_int, c_int)
_withheld = declare(library, "guard_withheld", c_char_p, _TakesName)


@contextlib.contextmanager
def opening_for(purpose: Purpose) -> Iterator[None]:
    """For the files that this thread opens meanwhile. Within a saver, all are the saver's."""
    outer = _set_purpose(purpose)
    if outer == Purpose.SAVER:
        _set_purpose(outer)
    try:
        yield
    finally:
        _set_purpose(outer)


def reconsider(file: Any, purpose: Purpose) -> bool:
    """Makes an open file temporary if its purpose calls for that, and says whether it is. Takes any other value too."""
    try:
        descriptor = file.fileno()
    except (AttributeError, OSError, ValueError):
        return False
    return bool(checked(_reconsider(descriptor, purpose)))


def withheld() -> list[str]:
    names: list[bytes] = []
    checked(_withheld(_TakesName(names.append)))
    return [os.fsdecode(name) for name in names]


def real_path_of(file: Any) -> str:
    return os.readlink(f"/proc/self/fd/{file.fileno()}")
