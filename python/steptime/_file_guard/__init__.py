"""Keeps a traced script from changing existing files or leaving made-up weights on disk.

tracer/file_guard does that where files are opened, in the C library. This package tells it what each is for.
"""

import contextlib
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._core import checked
from .._patches import Patches
from . import native
from .file_calls import replace_file_calls
from .replacements import Replacements
from .savers import replace_savers

__all__ = ["FileGuard"]


class FileGuard:
    """A context manager that applies the rules of docs/files.md to this process and its forks."""

    def __init__(
        self, gpu_bytes: Callable[[], int], gpu_used: Callable[[], bool], scratch_parent: Path | None = None
    ) -> None:
        self._gpu_bytes = gpu_bytes
        self._gpu_used = gpu_used
        self._scratch_parent = scratch_parent
        self._owner = 0  # the process that put it up
        self._withheld: list[str] = []
        self._lasting: weakref.WeakSet[Any] = weakref.WeakSet()
        self._patches = Patches()

    @property
    def withheld(self) -> list[str]:
        """The absolute paths whose writing, replacing or removal was held back, once each and in order."""
        return native.withheld() if self._owner else self._withheld

    def __enter__(self) -> "FileGuard":
        with Patches() as patches:
            root = checked(native.begin(os.fsencode(self._scratch_parent or "")))
            patches.callback(self._close)
            self._owner = os.getpid()
            replacements = Replacements(patches)
            replace_file_calls(replacements, root, self._gpu_used, self._lasting)
            replace_savers(replacements, self._gpu_bytes)
            replacements.install()
            checked(native.guard_new_libraries())
            self._patches = patches.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        # A forked child that unwinds this far stays guarded and leaves the files to its parent.
        if os.getpid() == self._owner:
            self._patches.close()

    def seal(self) -> None:
        """From here on nothing lasts but caches: logs end where they stand, and new files are temporary."""
        native.seal(True)
        for stream in list(self._lasting):
            with contextlib.suppress(OSError, ValueError, RuntimeError):  # it is closed, or is being written now
                stream.flush()
                native.reconsider(stream, native.Purpose.LOG)

    def unseal(self) -> None:
        native.seal(False)

    def _close(self) -> None:
        self._withheld, self._owner = self.withheld, 0
        native.end()
