"""Offers a stand-in for a whole package to the user's own imports. Libraries that look for it do not find it, since
they would switch to its kernels."""

import functools
import importlib
import importlib.abc
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import FrameType, MethodType, ModuleType
from typing import Any, NoReturn

from .._native import tracer
from .._native.core import InputError
from .._native.source import OWN_FOLDER, location
from .._patching.patches import Patches

Contents = dict[str, dict[str, Any]]  # of each module, parents first

_IMPORT_MACHINERY = ("<frozen importlib._bootstrap", importlib.__file__)
_NOT_THE_USERS = ("<frozen ", sysconfig.get_path("stdlib") + os.sep, OWN_FOLDER)
_OFTEN_CHECKED_OUT = {"accelerate", "deepspeed", "lightning", "megatron", "pytorch_lightning", "timm", "transformers"}


class _NoSuchModule(InputError, ImportError):
    """A script with a fallback can take it."""


class _NoSuchName(InputError, AttributeError):
    """hasattr() says no."""


def refuse(what: str, kind: type[InputError] = InputError) -> NoReturn:
    raise kind(f"{location()} needs {what}, which steptime's stand-in does not cover")


def wrap_method(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """For one object. `wrapper` gets the bound original first. Learning-rate schedulers insist on a true method."""
    original = getattr(owner, name)
    wrapped = functools.wraps(original)(lambda _, *args, **kwargs: wrapper(original, *args, **kwargs))
    setattr(owner, name, MethodType(wrapped, owner))


def _is_users(frame: FrameType) -> bool:
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_IMPORT_MACHINERY):
        frame = frame.f_back
    path, package = frame.f_code.co_filename, frame.f_globals.get("__name__", "").partition(".")[0]
    if package in _OFTEN_CHECKED_OUT:
        return False
    program = (getattr(sys.modules["__main__"], "__package__", None) or "").partition(".")[0]  # as with `-m`
    if f"-packages{os.sep}" in path:
        return package in ("__main__", program)
    return not path.startswith(_NOT_THE_USERS)


def _refuse_name(module: str, name: str) -> NoReturn:
    refuse(f"{module}.{name}", _NoSuchName)


class _Offer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(
        self, patches: Patches, package: str, build: Callable[[Patches], Contents], is_needed: Callable[[], bool]
    ) -> None:
        self._patches, self._package, self._build, self._is_needed = patches, package, build, is_needed

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] != self._package:
            return None
        caller = sys._getframe(2)
        if caller.f_code.co_name != "_find_and_load_unlocked" or not _is_users(caller):
            return None
        if name == self._package:
            return ModuleSpec(name, self, is_package=True) if self._is_needed() else None
        if getattr(sys.modules.get(self._package), "__loader__", None) is not self:
            return None
        message = f"The stand-in for {self._package} has no {name}, so the script went on without it."
        tracer.assume("library", message, location(), warning=True)  # seen only if the script catches the refusal
        refuse(name, _NoSuchModule)

    def exec_module(self, root: ModuleType) -> None:
        for name, contents in self._build(self._patches).items():
            module = root
            if name != self._package:
                # As packages, so that `from module import unknown` comes back to find_spec.
                module = sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, self, is_package=True))
                parent, _, child = name.rpartition(".")
                setattr(sys.modules[parent], child, module)
            vars(module).update(contents, __getattr__=functools.partial(_refuse_name, name))
            self._patches.callback(sys.modules.pop, name, None)


def offer(
    patches: Patches, package: str, build: Callable[[Patches], Contents], is_needed: Callable[[], bool] = lambda: True
) -> None:
    finder = _Offer(patches, package, build, is_needed)
    sys.meta_path.insert(0, finder)
    patches.callback(sys.meta_path.remove, finder)
