"""Patches a library when it is imported, so that a script that does without it is spared the import."""

import importlib.abc
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from .patches import Patches


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self._name, self._patch = name, patch

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        # Another watcher may want the same module.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        finders = [finder for finder in later if isinstance(finder, _Watcher)] + [PathFinder]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            if self in sys.meta_path:
                self._patch(module)

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def when_imported(patches: Patches, name: str, patch: Callable[[ModuleType], None]) -> None:
    """Calls `patch` with the module: now if it is loaded, else on its import while `patches` lasts."""
    if name in sys.modules:
        patch(sys.modules[name])
        return
    watcher = _Watcher(name, patch)
    sys.meta_path.insert(0, watcher)
    patches.callback(lambda: sys.meta_path.remove(watcher))
