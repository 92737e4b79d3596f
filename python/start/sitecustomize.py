"""Python runs this at its start in every process of a guarded script, since the guard puts this folder on PYTHONPATH.

It may be any interpreter on the machine, with or without steptime installed, so the package is loaded by its path.
"""

import ctypes
import importlib.machinery
import importlib.util
import os
import sys

FOLDER = os.path.dirname(__file__)
PACKAGE = os.path.realpath(FOLDER + "/../../..")


def keep_bytecode_in(cache: str) -> None:
    """New __pycache__ files do not last, so packages that were installed without them would compile in every run."""
    importer = sys.modules["_frozen_importlib_external"]
    usual_path = importer.cache_from_source

    def bytecode_path(source: str, *args: object, **kwargs: object) -> str:
        path: str = usual_path(source, *args, **kwargs)
        is_installed = "-packages/" in path or path.startswith((PACKAGE + "/", os.path.dirname(os.__file__) + "/"))
        return cache + "/bytecode" + path if is_installed and not is_fresh(path, source) else path

    importer.cache_from_source = bytecode_path  # type: ignore[attr-defined]


def is_fresh(bytecode: str, source: str) -> bool:
    try:
        return int(os.stat(bytecode).st_mtime) >= int(os.stat(source).st_mtime)
    except OSError:
        return False


def run(spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec is not None and spec.loader is not None:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def main() -> None:
    guard_cache = getattr(ctypes.CDLL(None), "steptime_guard_cache", None)
    # Under an older Python the C library still guards the files, and refuses every connection.
    if guard_cache is not None and sys.version_info >= (3, 10):
        guard_cache.restype = ctypes.c_char_p
        if guard_cache() is not None:
            keep_bytecode_in(os.fsdecode(guard_cache()))
            run(importlib.util.spec_from_file_location("steptime", PACKAGE + "/__init__.py"))
            importlib.import_module("steptime._run.children").begin_process()
    sys.path.remove(FOLDER)
    run(importlib.machinery.PathFinder.find_spec("sitecustomize"))  # the one that this one stands in front of


main()
