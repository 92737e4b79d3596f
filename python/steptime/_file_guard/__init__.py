"""Keeps a traced script from changing existing files or leaving made-up weights on disk.

No existing file is ever touched and then restored, so a kill at any moment loses nothing. Code in this
package reaches the disk through `posix` and `_io`, which the guard leaves unpatched.
"""

import os
from collections.abc import Callable
from pathlib import Path

from .._patches import Patches
from .changes import Changes
from .file_calls import replace_file_calls
from .replacements import Replacements
from .savers import replace_savers
from .scratch import Scratch

__all__ = ["FileGuard"]


class FileGuard:
    """A context manager that applies the rules of docs/files.md to this process and its forks."""

    def __init__(
        self, gpu_bytes: Callable[[], int], gpu_used: Callable[[], bool], scratch_parent: Path | None = None
    ) -> None:
        self._gpu_bytes = gpu_bytes
        self._gpu_used = gpu_used
        self._scratch_parent = scratch_parent
        self._scratch: Scratch | None = None
        self._withheld: list[str] = []
        self._patches = Patches()

    @property
    def withheld(self) -> list[str]:
        """The absolute paths whose writing, replacing or removal was held back, once each and in order."""
        return self._scratch.withheld() if self._scratch else self._withheld

    def __enter__(self) -> "FileGuard":
        with Patches() as patches:
            self._scratch = Scratch(self._scratch_parent)
            patches.callback(self._close, self._scratch)
            changes = Changes(self._scratch)
            replacements = Replacements(patches)
            replace_file_calls(replacements, changes, self._gpu_used)
            replace_savers(replacements, changes, self._gpu_bytes)
            replacements.install()
            self._owner = os.getpid()
            self._patches = patches.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        # A forked child that unwinds this far stays guarded and leaves the files to its parent.
        if os.getpid() == self._owner:
            self._patches.close()

    def remove_files(self) -> None:
        """Clean up but stay on guard, for a process that is about to end with its threads still running."""
        if self._scratch is not None:
            self._scratch.remove()

    def _close(self, scratch: Scratch) -> None:
        self._withheld = scratch.withheld()
        self._scratch = None
        scratch.remove()

    def seal(self) -> None:
        pass
